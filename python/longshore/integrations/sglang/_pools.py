"""Hooks on the building of SGLang's host pools: which we take, their memory, and the kernels they no longer need."""

import inspect
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, MLABufferInfo
from sglang.srt.mem_cache.pool_host import common, mha, mla
from sglang.srt.mem_cache.storage.mmap.mmap_allocator import hugepage_size_requested

from longshore import pinned_zeros
from longshore.integrations.sglang import _own_bytes
from longshore.integrations.sglang._carrier import Carrier
from longshore.integrations.sglang._layouts import LAYOUTS
from longshore.integrations.sglang._settings import server_argument

_log = logging.getLogger(__package__)

_CLASSES = (mha.MHATokenToKVPoolHost, mha.AsymmetricMHATokenToKVPoolHost, mla.MLATokenToKVPoolHost)


@dataclass
class _Build:
    device: Any = None
    """Where the cache is, if the pool is ours."""
    own_options: dict[str, Any] | None = None
    """Those of our own pool, if the slots lie there and not in SGLang's buffer."""
    pinning_seconds: float = 0.0


_build: ContextVar[_Build | None] = ContextVar("longshore_build", default=None)


def _ours() -> _Build | None:
    build = _build.get()
    return build if build and build.device else None


def refusal(pool: Any, buffer_info: Any, layout: str, pin_memory: bool) -> str | None:
    """Why SGLang's own code must carry this pool, if it must."""
    if type(pool) not in _CLASSES:
        return "its class has transfers of its own"
    if isinstance(buffer_info, mla.MLAHostAllocation):
        return "it holds no data on this rank"
    if layout not in LAYOUTS:
        return f"its layout is {layout}"
    if buffer_info.device.type not in ("cuda", "cpu"):
        return f"its cache is on {buffer_info.device}"
    if buffer_info.device.type == "cuda" and not pin_memory:
        return "its memory is not pinned"
    if server_argument("memory", "enable_hisparse"):
        return "HiSparse copies from it by itself"
    if isinstance(buffer_info, MLABufferInfo):
        if not isinstance(buffer_info.buffers, tuple):
            return "its cache is split into K and V"
        return None if buffer_info.buffers else "it has no layers on this rank"
    if buffer_info.transfer_buffers is not None:
        return "its cache may move"
    if buffer_info.buffers.layout not in (KVBufferLayout.NHD, KVBufferLayout.HND):
        return f"its cache's layout is {buffer_info.buffers.layout.value}"
    return None if buffer_info.buffers.k else "it has no layers on this rank"


def build_pool(original: Callable[..., None], unhooked: list[str], pool: Any, *args: Any, **kwargs: Any) -> None:
    """Runs a pool's `__init__`, and takes the pool over if we can."""
    call = inspect.signature(original).bind(pool, *args, **kwargs)
    call.apply_defaults()
    info, layout, pin_memory = (call.arguments[name] for name in ("buffer_info", "layout", "pin_memory"))
    if unhooked:
        _log.error("LONGSHORE IS OFF, though LONGSHORE_SGLANG is set: SGLang did not hook %s", ", ".join(unhooked))
    elif reason := refusal(pool, info, layout, pin_memory):
        _log.warning("Longshore leaves %s to SGLang: %s", type(pool).__name__, reason)
    build = _Build() if unhooked or reason else _Build(info.device, _own_bytes.pool_options(info.dtype))
    if build.own_options:
        call.arguments["pin_memory"] = False  # SGLang's own buffer will have no memory.

    token = _build.set(build)
    try:
        original(*call.args, **call.kwargs)
    finally:
        _build.reset(token)
    pool.longshore_carrier = None
    if build.device:
        _take_over(pool, build)


def _take_over(pool: Any, build: _Build) -> None:
    start, own = time.monotonic(), build.own_options or {}
    carrier = pool.longshore_carrier = Carrier(pool, build.own_options)
    if build.own_options:
        build.pinning_seconds = time.monotonic() - start
        _own_bytes.forbid_reading(pool)
    pool.backup_from_device_all_layer = carrier.backup_from_device_all_layer
    pool.load_to_device_per_layer = carrier.load_to_device_per_layer
    # Saves share staging memory, as SGLang's staged ones do, so it keeps them on one stream.
    pool.can_use_write_back_jit = pool.layout in ("page_first", "page_unified")
    _log.info(
        "Longshore carries the %s pool: %s, %.2f GB pinned in %.1f s, block quota %d for loads and %d for saves",
        pool.pool_label,
        "packed" if "packed" in own else own.get("layout", pool.layout),
        pool.size * pool.size_per_token / 1e9,
        build.pinning_seconds,
        *carrier.quotas(),
    )


def destroy(original: Callable[..., None], self: Any) -> None:
    if carrier := getattr(self, "longshore_carrier", None):
        self.longshore_carrier = None
        carrier.close()
        # Our memory is unpinned when its last view goes.
        self.k_data_refs = self.v_data_refs = self.host_kv_data_refs = self.data_refs = []
    original(self)


def alloc_with_host_register(
    original: Callable[..., Any], dims: Any, dtype: Any, device: str, pin_memory: bool, allocator: Any, **kwargs: Any
) -> Any:
    build, start = _ours(), time.monotonic()
    if build and build.own_options:
        return torch.empty(dims, dtype=dtype, device="meta")
    is_plain = type(allocator) is common.HostTensorAllocator and not common.hip_host_memory_is_gtt(allocator)
    # A storage back end's memory, hugetlb pages and ROCm's GTT are the operator's choices, and stay.
    if build and pin_memory and is_plain and not hugepage_size_requested():
        buffer = _registered(dims, dtype, build.device)
    else:
        buffer = original(dims, dtype, device, pin_memory, allocator, **kwargs)
    if build:
        build.pinning_seconds += time.monotonic() - start
    return buffer


def _registered(dims: Any, dtype: Any, device: Any) -> Any:
    buffer = pinned_zeros(dims, torch.empty(0, dtype=dtype, device=device))
    setattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR, [])  # There is nothing for SGLang to unregister.
    common._mlock_host_buffer(buffer)
    return buffer


def unless_ours(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Skips what would start nvcc, or take staging memory, for a pool of ours."""
    return False if _ours() else original(*args, **kwargs)


def only_for_theirs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang prepares staging before it builds any pool. One that stays its own gets it when it is built."""
    return original(*args, **kwargs) if _build.get() and not _ours() else None
