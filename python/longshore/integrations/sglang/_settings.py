"""The plug-in's environment variables, and the server's arguments."""

import os
from typing import Any


def choice(name: str, default: str, other: str) -> str:
    value = os.environ.get(name) or default
    if value not in (default, other):
        raise ValueError(f"{name}: expected {default} or {other}, found {value!r}")
    return value


def switch(name: str) -> bool:
    return choice(name, "0", "1") == "1"


def server_argument(namespace: str, name: str) -> Any:
    """None where pools are built with no server around them."""
    from sglang.srt.runtime_context import get_context

    context = get_context()
    return getattr(context.config_bag(namespace), name) if context.is_config_namespace_published(namespace) else None
