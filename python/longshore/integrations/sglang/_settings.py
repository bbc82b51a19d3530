"""The plug-in's environment variables, and the server's arguments."""

import os
from typing import Any


def switch(name: str) -> bool:
    value = os.environ.get(name) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{name}: expected 0 or 1, found {value!r}")
    return value == "1"


def server_argument(namespace: str, name: str) -> Any:
    """None where pools are built with no server around them."""
    from sglang.srt.runtime_context import get_context

    context = get_context()
    return getattr(context.config_bag(namespace), name) if context.is_config_namespace_published(namespace) else None
