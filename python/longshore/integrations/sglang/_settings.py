"""The plug-in's environment variables."""

import os

PACKED, LAYOUT, SHARED = "LONGSHORE_SGLANG_PACKED", "LONGSHORE_SGLANG_LAYOUT", "LONGSHORE_SGLANG_SHARED"
CODEC = "LONGSHORE_SGLANG_CODEC"


def choice(name: str, default: str, other: str) -> str:
    value = os.environ.get(name) or default
    if value not in (default, other):
        raise ValueError(f"{name}: expected {default} or {other}, found {value!r}")
    return value


def switch(name: str) -> bool:
    return choice(name, "0", "1") == "1"


def codec() -> str | None:
    return os.environ.get(CODEC) or None
