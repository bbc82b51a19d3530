"""All that the plug-in assumes of SGLang, and the probes that check it. No other module imports SGLang."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import sglang
from sglang.kernels.ops.kvcache.hicache import hicache_block_quota_from_env
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import envs
from sglang.srt.mem_cache import device_pool_info, hicache_storage, memory_pool_host
from sglang.srt.mem_cache.pool_host import base, common, dsa, mamba, mha, mha_mxfp8, minimax_m3_nvfp4, mla, qsa, unified
from sglang.srt.mem_cache.storage.mmap.mmap_allocator import HUGEPAGE_MODE_OFF, hugepage_mode, hugepage_size_requested
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context
from sglang.srt.utils import get_device_module

TESTED_VERSION = "1.0.1"
VERSION: str = sglang.__version__

Event: Any = get_device_module().Event
HostPool: Any = base.HostKVCache
PoolWithNoRows: Any = memory_pool_host.LogicalHostPool
AllocatorOnly: Any = mla.MLAHostAllocation
IndexerInfo: Any = device_pool_info.IndexKeyBufferInfo
LatentInfo: Any = device_pool_info.MLABufferInfo
MAIN_POOL: Any = hicache_storage.PoolName.KV


class Kind(NamedTuple):
    """Host pools that are described alike. Nothing else of such a pool is read than is listed here."""

    name: str
    parameters: str
    """Of its `__init__`, besides `layout` and `pin_memory`."""
    attributes: str
    """Besides `layout`, `page_size` and `size`."""
    prepares_indices: bool = False
    """Whether it overrides `prepare_transfer_indices`. Its description must then do as that does."""


_HEADS = "pool_label kv_buffer k_buffer v_buffer device_k_buffers device_v_buffers head_num head_dim v_head_dim"
_MHA = Kind("mha", "buffer_info", f"{_HEADS} target_layer_num")
_MXFP8 = Kind(
    "mxfp8", "buffer_info", f"{_MHA.attributes} k_scale_host v_scale_host k_scale_device_rows v_scale_device_rows"
)
_MLA = Kind(
    "mla",
    "buffer_info",
    "pool_label kv_buffer device_kv_buffers kv_cache_dim dcp_size dcp_rank"
    " _buffer_index_by_layer _host_layer_by_controller _target_layer_indices",
)
_K_ONLY = Kind("k_only", "buffer_info", "k_buffer device_k_buffers")
_DSA = Kind(
    "dsa",
    "buffer_info is_dummy",
    "index_k_with_scale_buffer packed_device_index_buffers logical_page_size _device_to_host_layer",
)
_MAMBA = Kind(
    "mamba",
    "buffer_info",
    "temporal_buffer temporal_device_layers conv_buffer conv_device_layers"
    " slot_state_buffers slot_state_device_tensors",
)
_V4_PAGED = Kind("v4_paged", "device_buffers", "pool_name kv_buffer device_buffers slot_page_size")
_QSA = Kind("qsa", "buffer_info", _V4_PAGED.attributes)
_V4_STATE = Kind("v4_state", "state_infos", "pool_name kv_buffer device_page_views swa_page_size")
_NVFP4_INDEX = Kind("nvfp4_index", "buffer_info", "kv_buffer device_rows", prepares_indices=True)
_NVFP4 = Kind("nvfp4", "buffer_info", "pool_label kv_buffer device_rows", prepares_indices=True)
_ENVELOPE = Kind(
    "envelope",
    "device_pool",
    "pool_label _device_page_buffer _host_page_buffer_view _shared_backing",
    prepares_indices=True,
)

KINDS: dict[type, Kind] = {
    mha.MHATokenToKVPoolHost: _MHA,
    mha.AsymmetricMHATokenToKVPoolHost: _MHA,
    mha.MHATokenToKOnlyPoolHost: _K_ONLY,
    mha_mxfp8.MHATokenToKVPoolMXFP8Host: _MXFP8,
    mla.MLATokenToKVPoolHost: _MLA,
    dsa.DSAIndexerPoolHost: _DSA,
    qsa.QSAIndexerPoolHost: _QSA,
    mamba.MambaPoolHost: _MAMBA,
    memory_pool_host.DeepSeekV4PagedHostPool: _V4_PAGED,
    memory_pool_host.DeepSeekV4StateHostPool: _V4_STATE,
    minimax_m3_nvfp4.MiniMaxM3Nvfp4IndexKPoolHost: _NVFP4_INDEX,
    minimax_m3_nvfp4.MiniMaxM3Nvfp4MainKVPoolHost: _NVFP4,
    unified.UnifiedPageEnvelopeHostPool: _ENVELOPE,
}

# The methods of a pool that hand out its bytes or their addresses.
READERS = (
    "get_contiguous_buf_infos",
    "get_data_page",
    "get_hybrid_pool_buffer",
    "get_page_buffer_meta",
    "get_split_heads_page_buffer_meta",
    "set_from_flat_data_page",
)

# The methods of a pool that ours replace, with their parameters.
_SAVE = "self device_pool host_indices device_indices io_backend"
_LOAD = "self device_pool host_indices device_indices layer_id io_backend is_draft"
_REPLACED = {
    "prepare_transfer_indices": "self host_indices device_indices io_backend",
    "backup_from_device_all_layer": _SAVE,
    "backup_from_device_all_layer_physical": _SAVE,
    "load_to_device_per_layer": _LOAD,
    "load_to_device_per_layer_physical": _LOAD,
}

_CACHE = "sglang.srt.mem_cache"
_POOLS = f"{_CACHE}.pool_host"
_INFOS = f"{_CACHE}.device_pool_info"
_KERNELS = "sglang.kernels.ops.kvcache.hicache"
_ENGINE = f"{_CACHE}.l2_transfer.L2TransferEngine"
_CONTROLLERS = "sglang.srt.managers.cache_controller"
_HYBRID_CONTROLLER = f"{_CACHE}.hybrid_cache.hybrid_cache_controller.HybridCacheController"
_ASSEMBLER = f"{_CACHE}.hybrid_cache.hybrid_pool_assembler"
_COLLECTOR = "sglang.srt.observability.metrics_collector.RadixCacheMetricsCollector"
_ARGUMENTS = "sglang.srt.arg_groups"


def _methods(name: str, *kinds: Kind) -> list[str]:
    return [f"{cls.__module__}.{cls.__name__}.{name}" for cls, kind in KINDS.items() if not kinds or kind in kinds]


# For each hook, its targets. Then their parameters, or None if the hook passes on whatever it gets.
TARGETS: dict[str, tuple[list[str], str | None]] = {
    "check_arguments": ([f"{_ARGUMENTS}.validation_hook.check_server_args"], "server_args"),
    "build_pool": (_methods("__init__"), None),
    "destroy_pool": (_methods("destroy"), "self"),
    "agree_on_size": ([f"{_POOLS}.base.sync_fixed_hicache_size"], None),
    "book_memory": ([f"{_POOLS}.base.host_memory_preflight"], "mapping_lengths allocator device auto_size book"),
    "allocate": (
        [f"{_POOLS}.common.alloc_with_host_register"],
        "dims dtype device pin_memory allocator registration_granularity_bytes",
    ),
    "compile_kernel": (
        [f"{_KERNELS}.can_use_hicache_jit_kernel", *_methods("_init_page_row_transfer", _NVFP4_INDEX)],
        None,
    ),
    "compile_staged_kernel": ([f"{_KERNELS}.can_use_write_back_jit_kernel"], None),
    "take_staging": (_methods("_init_write_back_staging_buffers", _MHA, _MLA, _DSA, _V4_PAGED, _V4_STATE), None),
    "prepare_staging": (
        [f"{_POOLS}.base.prepare_page_unified_write_back_staging", f"{_POOLS}.mha.prepare_mha_write_back_staging"],
        None,
    ),
    "assemble_pools": (
        [f"{_ASSEMBLER}.attach_hybrid_pool_to_unified_cache"],
        "cache params server_args load_cache_event storage_backend storage_extra_config storage_prefetch_threshold",
    ),
    "build_kv_pool": (
        [f"{_ASSEMBLER}.build_kv_host_pool"],
        "kv_pool page_size host_size mtp_draft_device_pools pool_label",
    ),
    "size_pool": ([f"{_POOLS}.base.HostKVCache._allocate_host_buffer"], "self"),
    "count_v4_pages": ([f"{_ASSEMBLER}._deepseek_v4_num_host_pages"], None),
    "attach_pools": ([f"{_ASSEMBLER}._apply_stack_result"], "cache kvcache params result"),
    "attach_storage": ([f"{_CONTROLLERS}.HiCacheController.attach_storage_backend"], None),
    "create_backend": ([f"{_CACHE}.storage.backend_factory.StorageBackendFactory.create_backend"], None),
    "merge_operations": ([f"{_CONTROLLERS}.CacheOperation.merge_ops"], "ops"),
    "move_indices": ([f"{_CONTROLLERS}.HiCacheController.move_indices"], "self host_indices device_indices"),
    "move_pool_indices": (
        [f"{_HYBRID_CONTROLLER}._move_pool_indices"],
        "self host_pool host_indices device_indices write_back_jit",
    ),
    "submit_save": ([f"{_ENGINE}.submit_device_to_host"], "self transfers after_stream"),
    "submit_load": (
        [f"{_ENGINE}.submit_host_to_device"],
        "self transfers transfer_layer_id_max start_event on_layer_done",
    ),
    "create_metrics": ([f"{_COLLECTOR}.__init__"], None),
    "count_bytes": ([f"{_COLLECTOR}.increment_{way}_num_bytes" for way in ("backup", "load_back")], None),
}

# What we read of other modules and classes, or rely on them to call.
MEMBERS = {
    f"{_POOLS}.common": "HostTensorAllocator hip_host_memory_is_gtt"
    " _CUDA_HOST_REGISTERED_RANGES_ATTR _cuda_host_unregister _mlock_host_buffer",
    f"{_POOLS}.group.HostPoolGroup": "entry_map",
    f"{_POOLS}.group.PoolEntry": "host_pool layer_mapper",
    f"{_POOLS}.base.HostKVCache": "available_size logical_size can_use_write_back_jit",
    f"{_CACHE}.memory_pool_host.LogicalHostPool": "available_size logical_size",
    f"{_CACHE}.kv.memory.host_backing._SharedPageEnvelopeHostBacking": "translate_indices",
    f"{_CACHE}.hicache_storage.PoolTransfer": "name indices_from_pool host_indices device_indices",
    f"{_CACHE}.hicache_storage.SidecarPoolSpec": "pool_name indices_from_pool",
    f"{_CACHE}.deepseek_v4_buffer_info.DSV4StateBufferInfo": "pages",
    f"{_CACHE}.l2_transfer.TransferCompletion": "finish_event",
    f"{_INFOS}.MHABufferInfo": "buffers transfer_buffers dtype",
    f"{_INFOS}.KVBuffers": "k layout",
    f"{_INFOS}.MLABufferInfo": "buffers dtype",
    f"{_INFOS}.IndexKeyBufferInfo": "buffers",
    f"{_INFOS}.MambaStateBufferInfo": "temporal conv",
    f"{_INFOS}.PageRowBufferInfo": "rows",
    _ENGINE: "prepare_transfer_indices backup_from_device_all_layer_physical load_to_device_per_layer_physical",
    f"{_CONTROLLERS}.HiCacheController": "mem_pool_host transfer_layer_id_max",
    f"{_CONTROLLERS}.CacheOperation": "host_indices device_indices pool_transfers",
    f"{_CONTROLLERS}.LayerLoadingEvent": "finish_event",
    f"{_ASSEMBLER}.StackBuildResult": "host_pool_group cache_controller sidecars",
    _COLLECTOR: "labels _counter_cls",
    f"{_ARGUMENTS}.fields.memory.Memory": "enable_hierarchical_cache enable_hisparse hicache_storage_backend",
    f"{_ARGUMENTS}.fields.model.Model": "kv_cache_dtype",
    f"{_ARGUMENTS}.fields.disagg.Disagg": "disaggregation_decode_host_receive_threshold"
    " disaggregation_decode_enable_offload_kvcache disaggregation_decode_retraction_backup",
    "sglang.srt.environ.Envs": "SGLANG_HICACHE_LOAD_BLOCK_QUOTA",
    "sglang.srt.plugins.hook_registry.HookRegistry": "_patched",
    "sglang.srt.runtime_context.RuntimeContext": "config_bag is_config_namespace_published",
}

# We may merge several transfers into one, so a field that we do not know would be lost.
_TRANSFER = f"{_CACHE}.l2_transfer.L2Transfer"
_TRANSFER_FIELDS = "host_pool device_pool host_indices device_indices layer_mapper is_draft device_translate"

# The arguments under which ranks may hold different data, each with the value that leaves it off.
UNSHARED_MODES: dict[tuple[str, str], Any] = {
    ("parallel", "attn_dp_size"): 1,
    ("parallel", "dcp_size"): 1,
    ("parallel", "attn_cp_size"): 1,
    ("parallel", "enable_prefill_cp"): False,
    ("parallel", "enable_dsa_cache_layer_split"): False,
    ("parallel", "enable_kv_cache_sharding"): False,
    ("memory", "enable_unified_memory"): False,  # An MHA draft's heads may lie in the MLA cache's pages.
    ("memory", "enable_hisparse"): False,
}

# What is read only to let a pool grow, only to share it, and only to code it.
_GROWTH_MEMBERS = {
    f"{_CACHE}.cache_init_params.CacheInitParams": "tp_cache_group attn_cp_cache_group pp_cache_group"
    " token_to_kv_pool_allocator mtp_draft_device_pools sidecar_draft_device_pools",
    f"{_POOLS}.base.HostKVCache": "page_num size_per_token dcp_size pool_label",
    f"{_CACHE}.memory_pool.KVCache": "dtype follows_target_swa_ids get_device_pool_infos",
    f"{_CACHE}.memory_pool.HybridLinearKVPool": "full_kv_pool",
    f"{_CACHE}.memory_pool.MiniMaxSparseKVPool": "index_k_pool",
    f"{_CACHE}.swa_memory_pool.SWAKVPool": "full_kv_pool swa_kv_pool swa_uses_full_indices",
    f"{_INFOS}.IndexKeyBufferInfo": "key_layout page_bytes page_size",
    f"{_INFOS}.MHABufferInfo": "head_num head_dim v_head_dim scales",
    f"{_INFOS}.MLABufferInfo": "kv_cache_dim",
}
_SHARING_MEMBERS = {f"{_ARGUMENTS}.fields.device.Device": "watchdog_timeout"}
_SHARING_MLA_PARAMETERS = "dcp_size layer_shard_enabled"
_CODEC_MEMBERS = {
    f"{_INFOS}.KVBuffers": "v",
    f"{_INFOS}.MLABufferInfo": "kv_lora_rank qk_rope_head_dim packed_fp8",
    f"{_ARGUMENTS}.fields.parallel.Parallel": "enable_kv_cache_sharding",
}
_CODEC_PARAMETERS = "page_size draft_buffer_infos"

# What is read, or replaced, only to store coded pages.
_STORAGE = f"{_CACHE}.hicache_storage"
_STORAGE_MEMBERS = {
    f"{_CONTROLLERS}.HiCacheController": "storage_host_pool storage_config storage_backend page_size"
    " page_get_func page_set_func",
    f"{_STORAGE}.HiCacheStorageConfig": "model_name should_split_heads is_rank_replicated"
    " tp_rank tp_size pp_rank pp_size dcp_rank",
    f"{_STORAGE}.HiCacheFile": "file_path metadata_cache _get_component_key",
    f"{_STORAGE}.PoolTransfer": "keys",
    f"{_ARGUMENTS}.fields.memory.Memory": "hicache_storage_key_scheme",
}
_STORAGE_PARAMETERS = {
    f"{_CONTROLLERS}.HiCacheController._generic_page_get": "self operation hash_values host_indices extra_info",
    f"{_CONTROLLERS}.HiCacheController._generic_page_set": "self hash_values host_indices extra_info",
    f"{_STORAGE}.HiCacheStorage.register_mem_pool_host": "self mem_pool_host",
    f"{_STORAGE}.HiCacheStorage.register_mem_host_pool_v2": "self host_pool host_pool_name",
    f"{_STORAGE}.HiCacheStorage.batch_get_v2": "self transfers extra_info",
    f"{_STORAGE}.HiCacheStorage.batch_set_v2": "self transfers extra_info",
}


def misfits() -> Iterator[str]:
    """What keeps the whole plug-in off. It raises if a target or a class is missing."""
    for targets, parameters in TARGETS.values():
        for target in targets:
            yield from _other_parameters(target, pkgutil.resolve_name(target), parameters)
    yield from _missing_members(MEMBERS)
    if (fields := " ".join(pkgutil.resolve_name(_TRANSFER)._fields)) != _TRANSFER_FIELDS:
        yield f"L2Transfer has the fields ({fields}), not ({_TRANSFER_FIELDS})"


def pool_misfits(cls: Any) -> Iterator[str]:
    """What leaves the pools of one of the `KINDS` to SGLang."""
    kind = KINDS[cls]
    yield from _missing(cls, " ".join(_attributes(kind)))
    yield from _not_taken(cls, f"layout pin_memory {kind.parameters}")
    for name, parameters in _REPLACED.items():
        if hasattr(cls, name):
            yield from _other_parameters(f"{cls.__name__}.{name}", getattr(cls, name), parameters)
        else:
            yield f"{cls.__name__} has no {name}"
    if kind.prepares_indices == (cls.prepare_transfer_indices is HostPool.prepare_transfer_indices):
        yield f"{cls.__name__} has another prepare_transfer_indices"


def sharing_misfits() -> Iterator[str]:
    """What keeps ranks from sharing their pools."""
    for namespace, name in UNSHARED_MODES:
        yield from _missing(pkgutil.resolve_name(f"{_ARGUMENTS}.fields.{namespace}.{namespace.title()}"), name)
    yield from _missing_members(_GROWTH_MEMBERS, _SHARING_MEMBERS)
    yield from _not_taken(mla.MLATokenToKVPoolHost, _SHARING_MLA_PARAMETERS)
    if getattr(pkgutil.resolve_name(f"{_CACHE}.kv.memory.views.MLAKVView"), "storage_rank_replicated", 0) is not True:
        yield "MLAKVView is not storage_rank_replicated, so ranks may hold different caches"


def codec_misfits() -> Iterator[str]:
    """What keeps pools from being coded."""
    yield from _missing_members(_GROWTH_MEMBERS, _CODEC_MEMBERS)
    for cls in (mha.MHATokenToKVPoolHost, mla.MLATokenToKVPoolHost):
        yield from _not_taken(cls, _CODEC_PARAMETERS)


def storage_misfits() -> Iterator[str]:
    """What keeps coded pages from being stored."""
    yield from _missing_members(_STORAGE_MEMBERS)
    for target, parameters in _STORAGE_PARAMETERS.items():
        yield from _other_parameters(target, pkgutil.resolve_name(target), parameters)


def _missing_members(*tables: dict[str, str]) -> Iterator[str]:
    for table in tables:
        for owner, names in table.items():
            yield from _missing(pkgutil.resolve_name(owner), names)


def _not_taken(cls: Any, parameters: str) -> Iterator[str]:
    taken = inspect.signature(cls.__init__).parameters
    return (f"{cls.__name__} takes no {name}" for name in parameters.split() if name not in taken)


def _other_parameters(name: str, function: Any, expected: str | None) -> Iterator[str]:
    if expected is not None and (found := " ".join(inspect.signature(function).parameters)) != expected:
        yield f"{name} takes ({found}), not ({expected})"


def _missing(owner: Any, names: str) -> Iterator[str]:
    """An instance's attributes are looked for in its class's code, since no instance exists at start-up."""
    known = set(dir(owner))
    for cls in getattr(owner, "__mro__", ()):
        known.update(inspect.get_annotations(cls))
        for member in filter(inspect.isfunction, vars(cls).values()):
            known.update(inspect.unwrap(member).__code__.co_names)
    return (f"{owner.__name__} has no {name}" for name in names.split() if name not in known)


def _attributes(kind: Kind) -> list[str]:
    return f"layout page_size size {kind.attributes}".split()


def attributes_of(pool: Any) -> SimpleNamespace:
    """Those that its kind lists, without their leading underscores."""
    return SimpleNamespace(**{name.lstrip("_"): getattr(pool, name) for name in _attributes(KINDS[type(pool)])})


def register(hooks: dict[str, Callable[..., Any]]) -> None:
    for name, (targets, _) in TARGETS.items():
        for target in targets:
            HookRegistry.register(target, hooks[name], HookType.AROUND)


def unhooked() -> list[str]:
    """SGLang only logs a hook that fails to apply, and some of ours without the others would be wrong."""
    return [target for targets, _ in TARGETS.values() for target in targets if target not in HookRegistry._patched]


def server_argument(namespace: str, name: str) -> Any:
    """None where pools are built with no server around them."""
    context = get_context()
    return getattr(context.config_bag(namespace), name) if context.is_config_namespace_published(namespace) else None


def launch_arguments(server_args: Any) -> Any:
    """The same in the launcher, before they are published."""
    return resolving_view(server_args)


def load_block_quota() -> int | None:
    quota: int | None = hicache_block_quota_from_env(envs.SGLANG_HICACHE_LOAD_BLOCK_QUOTA)
    return quota


def memory_choice() -> str | None:
    """The variable by which the operator has chosen a kind of host memory, if there is one."""
    if common.hip_host_memory_is_gtt(common.HostTensorAllocator):
        return "HSA_USERPTR_FOR_PAGED_MEM=0"
    size = hugepage_size_requested()
    return "SGLANG_HUGEPAGE_SIZE" if size and hugepage_mode(size) != HUGEPAGE_MODE_OFF else None


def is_storage_allocator(allocator: Any) -> bool:
    return type(allocator) is not common.HostTensorAllocator


def adopt(buffer: Any) -> None:
    """Locks memory that we have pinned as SGLang locks its own, and leaves it nothing to unregister."""
    setattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR, [])
    if not buffer.is_meta:
        common._mlock_host_buffer(buffer)


def unregister(buffer: Any) -> None:
    if getattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR, None):
        common._cuda_host_unregister(buffer)  # noqa: SLF001


def remove_stored_file(backend: Any, key: str, pool_name: Any) -> None:
    """The file back ends never write over a page, so a damaged one would cut its prefix short for good."""
    if isinstance(backend, hicache_storage.HiCacheFile):
        stem = backend._get_component_key(key, pool_name)  # noqa: SLF001
        with suppress(OSError):
            Path(backend.file_path, f"{stem}.bin").unlink()
        if backend.metadata_cache is not None:
            backend.metadata_cache.remove(stem)


def counter_class(collector: Any) -> Any:
    """A deployment may give SGLang one that is not Prometheus's."""
    # It must not be imported before SGLang has set its variables.
    return collector._counter_cls or pkgutil.resolve_name("prometheus_client.Counter")  # noqa: SLF001
