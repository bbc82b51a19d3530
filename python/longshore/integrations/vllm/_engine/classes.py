"""The classes that ours derive from, and what vLLM's spec decides."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from longshore.integrations.vllm._engine.misfit import assuming, expect, log


def spec_base() -> Any:
    with assuming("CPUOffloadingSpec has the methods that LongshoreSpec replaces"):
        from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

        # One that vLLM had renamed would never be called, and vLLM's own would run in silence.
        for method in ("create_worker", "get_manager", "build_metric_definitions", "_uses_shared_region"):
            getattr(CPUOffloadingSpec, method)
        expect(len(inspect.signature(CPUOffloadingSpec.create_worker).parameters), 2)
    return CPUOffloadingSpec


def worker_base() -> Any:
    with assuming("there is an OffloadingWorker"):
        from vllm.v1.kv_offload.base import OffloadingWorker
    return OffloadingWorker


def result_type() -> Any:
    with assuming("a TransferResult is a job's id, success, bytes and seconds"):
        from vllm.v1.kv_offload.base import TransferResult

        result = TransferResult(7, True, 8, 9.0)
        expect((result.job_id, result.success, result.transfer_size, result.transfer_time), (7, True, 8, 9.0))
    return TransferResult


def probe_classes(worker: Any) -> None:
    """`worker` is our subclass of `worker_base()`."""
    spec_base()
    result_type()
    with assuming("a worker needs no other methods than ours"):
        expect(sorted(worker.__abstractmethods__), [])
    newer = {"make_compute_wait"} & set(dir(worker_base()))  # From 0.36.
    for method in ("submit_store", "submit_load", "get_finished", "wait", "shutdown", *newer):
        with assuming(f"a worker's {method} takes the arguments that ours does"):
            expect(_arguments(getattr(worker_base(), method)), _arguments(getattr(worker, method)))


def _arguments(method: Any) -> list[str]:
    """vLLM gives by name only those with a default, and has renamed the others."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return ["a value" if p.default is p.empty and p.kind != p.KEYWORD_ONLY else p.name for p in parameters]


class Sizing(NamedTuple):
    """What vLLM has decided of the pool."""

    chunks: int
    blocks_per_chunk: int
    # For requests of the model's greatest length, if vLLM knows that.
    tokens: int | None
    # All ranks hold the same data, and only the first on each host stores it.
    is_shared: bool
    engine_id: str


def sizing(spec: Any) -> Sizing:
    with assuming("CPUOffloadingSpec sizes the pool, in chunks"):
        tokens = spec.cpu_info.cpu_kv_cache_size_tokens
        return Sizing(spec.num_chunks, spec.blocks_per_chunk, tokens, spec.replicated_layout, spec.config.engine_id)


def accepted_keys(spec_class: Any, extra_config: Mapping[str, Any]) -> frozenset[str]:
    """From 0.36 vLLM refuses a key of the extra config that the spec does not list."""
    with assuming("a spec lists the keys of the extra config that it takes"):
        return frozenset(spec_class.get_extra_config_keys(extra_config))


class Budget(NamedTuple):
    """`cpu_bytes_to_use`, and the pools among which it is divided."""

    bytes: int
    pools: int
    is_shared: bool


def budget(spec: Any) -> Budget:
    with assuming("cpu_bytes_to_use is for all ranks together"):
        ranks, is_shared = spec.config.parallel.world_size, spec.replicated_layout
        # Until 0.34, ranks share only if all are on one host.
        hosts = ranks // getattr(spec.config.parallel, "local_world_size", ranks)
        return Budget(int(spec.extra_config["cpu_bytes_to_use"]), hosts if is_shared else ranks, is_shared)


def with_budget(config: Any) -> Any:
    """From 0.36 `cpu_bytes_to_use` may be left out beside HiSparse. This fills in what vLLM's own pools would take."""
    if config.extra_config.get("cpu_bytes_to_use") or not getattr(config, "default_num_blocks", None):
        return config
    with assuming("a default size is a count of plain blocks, whose chunks are aligned"):
        parallel, blocks = config.parallel, config.cache.blocks_per_chunk
        pools = parallel.world_size // (parallel.local_world_size if config.replicated_layout else 1)
        chunk_bytes = config.worker_kv_bytes_per_block * blocks
        chunk_bytes += -chunk_bytes % spec_base().BLOCK_SIZE_ALIGNMENT
        size = math.ceil(config.default_num_blocks / blocks) * chunk_bytes * pools
        return dataclasses.replace(config, extra_config={**config.extra_config, "cpu_bytes_to_use": size})


class Sharing(NamedTuple):
    """What one pool for all of a host's ranks would be."""

    bytes: int
    """Of all such pools on the host."""
    ranks: int


def wanted_sharing(spec: Any) -> Sharing | None:
    """None unless vLLM finds that all ranks hold the same data. It may be asked while the spec is being made."""
    with assuming("a spec has its config before it chooses whether ranks share"):
        parallel = spec.config.parallel
        if not spec.config.replicated_layout:
            return None
        ranks = getattr(parallel, "local_world_size", parallel.world_size)
        # vLLM does not say how many data-parallel engines a host has, so any of them may be here.
        engines = parallel.data_parallel_size if ranks == parallel.world_size else 1
        return Sharing(int(spec.extra_config["cpu_bytes_to_use"]) * ranks // parallel.world_size * engines, ranks)


def resize(spec: Any, chunks: int, size: int) -> None:
    """Has the spec's manager and its metrics count on so many chunks, in `size` bytes over all pools."""
    with assuming("CPUOffloadingSpec's chunks can be set anew"):
        info = type(spec.cpu_info).from_config(spec.config, chunks, size // max(chunks, 1))
        expect(info.cpu_num_chunks, chunks)
        spec.num_chunks, spec.cpu_info = chunks, info


def decline_async_init(spec: Any) -> None:
    """From 0.35 vLLM can serve with no offloading until its workers have pinned. Ours are ready once made."""
    if getattr(spec, "async_init", False):
        log.warning("async_init has no effect: Longshore pins its pool before the server starts")
        spec.async_init = False


def from_first_rank(value: str) -> str | None:
    """The first tensor-parallel rank's `value`, or None where there are no ranks."""
    with assuming("the tensor-parallel group can broadcast"):
        from vllm.distributed import parallel_state

        if not parallel_state.model_parallel_is_initialized():
            return None
        broadcast = parallel_state.get_tp_group().broadcast_object
    return str(broadcast(value, src=0))
