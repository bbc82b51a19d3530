"""Where the plug-in meets SGLang."""

import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from longshore.integrations.sglang import _own_bytes, _pools, _submit

_log = logging.getLogger(__package__)

TESTED_VERSION = "1.0.1"


def _build_pool(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    # SGLang only logs a hook that fails to apply, and some of ours without the others would be wrong.
    unhooked = [target for target in HOOKS if target not in HookRegistry._patched]
    _pools.build_pool(original, unhooked, *args, **kwargs)


_KERNELS = "sglang.kernels.ops.kvcache.hicache"
_POOLS = "sglang.srt.mem_cache.pool_host"
_ENGINE = "sglang.srt.mem_cache.l2_transfer.L2TransferEngine"
_CONTROLLER = "sglang.srt.managers.cache_controller.HiCacheController"
_HYBRID_CONTROLLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"

# Each target with its hook, and the parameters of it that we rely on.
HOOKS: dict[str, tuple[Callable[..., Any], str]] = {
    f"{_POOLS}.mha.MHATokenToKVPoolHost.__init__": (_build_pool, "buffer_info layout pin_memory"),
    f"{_POOLS}.mla.MLATokenToKVPoolHost.__init__": (_build_pool, "buffer_info layout pin_memory"),
    f"{_POOLS}.base.HostKVCache.destroy": (_pools.destroy, ""),
    f"{_POOLS}.common.alloc_with_host_register": (
        _pools.alloc_with_host_register,
        "dims dtype device pin_memory allocator",
    ),
    f"{_KERNELS}.can_use_hicache_jit_kernel": (_pools.unless_ours, ""),
    f"{_KERNELS}.can_use_write_back_jit_kernel": (_pools.unless_ours, ""),
    f"{_POOLS}.base.HostKVCache._init_page_unified_staging": (_pools.unless_ours, ""),
    f"{_POOLS}.base.prepare_page_unified_write_back_staging": (_pools.only_for_theirs, ""),
    f"{_POOLS}.mha.prepare_mha_write_back_staging": (_pools.only_for_theirs, ""),
    f"{_ENGINE}.submit_device_to_host": (_submit.submit_device_to_host, "transfers"),
    f"{_ENGINE}.submit_host_to_device": (_submit.submit_host_to_device, "transfers transfer_layer_id_max"),
    f"{_CONTROLLER}.attach_storage_backend": (_own_bytes.attach_storage_backend, ""),
    f"{_CONTROLLER}.move_indices": (_submit.move_indices, "host_indices device_indices"),
    f"{_HYBRID_CONTROLLER}._move_pool_indices": (_submit.move_pool_indices, "host_pool host_indices device_indices"),
}


def register() -> None:
    """Registers every hook, or raises ImportError or AttributeError and registers none."""
    for target, (_, parameters) in HOOKS.items():
        if missing := set(parameters.split()) - set(inspect.signature(pkgutil.resolve_name(target)).parameters):
            raise AttributeError(f"{target} has no parameter {min(missing)}")
    if sglang.__version__ != TESTED_VERSION:
        _log.warning("Longshore was tested with SGLang %s, and this is %s", TESTED_VERSION, sglang.__version__)
    for target, (hook, _) in HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)
