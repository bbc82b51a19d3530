"""A packed or page-major pool's bytes are not SGLang's, so it can serve only where nothing else reads them."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from longshore.integrations.sglang._settings import choice, server_argument, switch

_log = logging.getLogger(__package__)

_PACKED, _LAYOUT = "LONGSHORE_SGLANG_PACKED", "LONGSHORE_SGLANG_LAYOUT"

# The pool's methods that hand out its bytes or their addresses.
_READERS = (
    "get_contiguous_buf_infos",
    "get_data_page",
    "get_hybrid_pool_buffer",
    "get_page_buffer_meta",
    "get_split_heads_page_buffer_meta",
    "set_from_flat_data_page",
)


def setting() -> str | None:
    """The variable that asks for bytes of our own, if one does."""
    return _LAYOUT if _is_page_major() else _PACKED if switch(_PACKED) else None


def pool_options(dtype: Any) -> dict[str, Any] | None:
    """For a pool of our own bytes, or None if it keeps SGLang's. It raises if ours are asked for and would be wrong."""
    if not setting():
        return None
    if backend := server_argument("memory", "hicache_storage_backend"):
        _refuse(f"the storage back end {backend!r}")
    if server_argument("disagg", "disaggregation_decode_host_receive_threshold") not in (None, 1):
        _refuse("--disaggregation-decode-host-receive-threshold")
    options: dict[str, Any] = {"layout": "page_major"} if _is_page_major() else {}
    if switch(_PACKED) and dtype == torch.bfloat16:
        options["packed"] = True
    elif switch(_PACKED):
        _log.warning("Longshore leaves a pool of %s plain, though %s is set: only bfloat16 packs", dtype, _PACKED)
    return options or None


def forbid_reading(pool: Any) -> None:
    for name in _READERS:
        setattr(pool, name, lambda *args, _name=name, **kwargs: _refuse(_name))


def attach_storage_backend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A running server can be given one."""
    return _refuse("a storage back end") if setting() else original(*args, **kwargs)


def _is_page_major() -> bool:
    return choice(_LAYOUT, "sglang", "page_major") == "page_major"


def _refuse(reader: str) -> NoReturn:
    raise ValueError(f"{setting()} cannot be used with {reader}, which needs the host pool's bytes in SGLang's layout")
