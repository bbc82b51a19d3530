"""A packed pool's bytes are not SGLang's, so it can serve only where nothing else reads them."""

import logging
from typing import Any, NoReturn

import torch

from longshore.integrations.sglang._settings import server_argument, switch

_log = logging.getLogger(__package__)

SWITCH = "LONGSHORE_SGLANG_PACKED"

# The pool's methods that hand out its bytes or their addresses.
_READERS = (
    "get_contiguous_buf_infos",
    "get_data_page",
    "get_hybrid_pool_buffer",
    "get_page_buffer_meta",
    "get_split_heads_page_buffer_meta",
    "set_from_flat_data_page",
)


def packs(dtype: Any) -> bool:
    """Whether a pool of ours is to be packed. It raises if that is asked for and would be wrong."""
    if not switch(SWITCH):
        return False
    if backend := server_argument("memory", "hicache_storage_backend"):
        _refuse(f"the storage back end {backend!r}")
    if server_argument("disagg", "disaggregation_decode_host_receive_threshold") not in (None, 1):
        _refuse("--disaggregation-decode-host-receive-threshold")
    if dtype != torch.bfloat16:
        _log.warning("Longshore leaves a pool of %s plain, though %s is set: only bfloat16 packs", dtype, SWITCH)
    return bool(dtype == torch.bfloat16)


def forbid_reading(pool: Any) -> None:
    for name in _READERS:
        setattr(pool, name, lambda *args, _name=name, **kwargs: _refuse(_name))


def attach_storage_backend(*args: Any, **kwargs: Any) -> NoReturn:
    """A running server can be given one."""
    _refuse("a storage back end")


def _refuse(reader: str) -> NoReturn:
    raise ValueError(f"{SWITCH} cannot be used with {reader}, which needs the host pool's bytes in SGLang's layout")
