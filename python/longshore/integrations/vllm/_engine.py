"""All that we assume of vLLM. Each assumption is tried at start-up, and one that fails is named.

vLLM is imported only within functions, so that this module loads beside any version of it.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

TESTED_VERSIONS = "0.33.0 to 0.35.0"
# vLLM lists and unregisters only the metrics with its prefix, and shows only the loggers beneath its own.
HELD_TOKENS = "vllm:longshore_held_tokens"
log = logging.getLogger("vllm.longshore")


class MisfitError(RuntimeError):
    """This vLLM is not as we assume."""


@contextmanager
def _assuming(assumption: str) -> Iterator[None]:
    try:
        yield
    except MisfitError:
        raise
    except Exception as cause:
        version = getattr(sys.modules.get("vllm"), "__version__", "of unknown version")
        raise MisfitError(
            f"Longshore does not fit vLLM {version}. It assumes that {assumption}, but met "
            f"{type(cause).__name__}: {cause}. It is tested with vLLM {TESTED_VERSIONS}."
        ) from cause


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{found} in place of {expected}")


# The classes


def spec_base() -> Any:
    with _assuming("CPUOffloadingSpec has the methods that LongshoreSpec replaces"):
        from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

        # One that vLLM had renamed would never be called, and vLLM's own would run in silence.
        for method in ("create_worker", "get_manager", "build_metric_definitions", "_uses_shared_region"):
            getattr(CPUOffloadingSpec, method)
        _expect(len(inspect.signature(CPUOffloadingSpec.create_worker).parameters), 2)
    return CPUOffloadingSpec


def worker_base() -> Any:
    with _assuming("there is an OffloadingWorker"):
        from vllm.v1.kv_offload.base import OffloadingWorker
    return OffloadingWorker


def result_type() -> Any:
    with _assuming("a TransferResult is a job's id, success, bytes and seconds"):
        from vllm.v1.kv_offload.base import TransferResult

        result = TransferResult(7, True, 8, 9.0)
        _expect((result.job_id, result.success, result.transfer_size, result.transfer_time), (7, True, 8, 9.0))
    return TransferResult


def probe(worker: Any) -> None:
    """Tries all that needs neither a model nor a GPU. `worker` is our subclass of `worker_base()`."""
    import torch

    spec_base()
    result_type()
    with _assuming("a worker needs no other methods than ours"):
        _expect(sorted(worker.__abstractmethods__), [])
    for method in ("submit_store", "submit_load", "get_finished", "wait", "shutdown"):
        with _assuming(f"a worker's {method} takes the arguments that ours does"):
            _expect(_arguments(getattr(worker_base(), method)), _arguments(getattr(worker, method)))
    with _assuming("a cache is tensors of pages, and each group's references to them"):
        from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor

        pages = torch.empty(4, 24, dtype=torch.int8, device="cpu").split([8, 16], dim=1)
        caches = CanonicalKVCaches(
            [CanonicalKVCacheTensor(tensor, tensor.shape[1]) for tensor in pages],
            [[CanonicalKVCacheRef(1, 12), CanonicalKVCacheRef(0, 8)], [CanonicalKVCacheRef(0, 4)]],
        )
        _expect(read_cache(caches).reaches, [{0: 8, 1: 12}, {0: 4}])
    job_reader(caches)


def _arguments(method: Any) -> list[str]:
    """vLLM gives by name only those with a default, and has renamed the others."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return ["a value" if p.default is p.empty and p.kind != p.KEYWORD_ONLY else p.name for p in parameters]


# The configuration


def when_configured(spec_name: str, module: str, check: Callable[[Mapping[str, Any], str], None]) -> None:
    """Once vLLM has made its configuration, gives `check` the extra config of each use of the spec, and the dtype.

    vLLM has no hook there, so this wraps the method that makes it. It leaves alone a vLLM that has no such method.
    """
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (create := getattr(arguments, "create_engine_config", None)) is None:
        return

    def uses(connector: str | None, extra: Any) -> Iterator[Mapping[str, Any]]:
        if connector == "MultiConnector":
            for child in extra.get("connectors", []):
                yield from uses(child.get("kv_connector"), child.get("kv_connector_extra_config", {}))
        elif connector and (extra.get("spec_name"), extra.get("spec_module_path")) == (spec_name, module):
            yield extra

    @functools.wraps(create)
    def create_and_check(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        transfer = getattr(config, "kv_transfer_config", None)
        for extra in uses(getattr(transfer, "kv_connector", None), getattr(transfer, "kv_connector_extra_config", {})):
            with _assuming("its configuration has the cache's dtype"):
                dtype = config.cache_config.cache_dtype
                dtype = str(config.model_config.dtype if dtype == "auto" else dtype).removeprefix("torch.")
            check(extra, dtype)
        return config

    arguments.create_engine_config = create_and_check


def extra_config_and_dtype(config: Any) -> tuple[Mapping[str, Any], str]:
    """Of what a spec is made from. Some models choose their cache's dtype only as they load."""
    with _assuming("an OffloadingConfig has the extra config and the cache's dtype"):
        return {**config.extra_config, "canonical_layout": config.canonical_layout}, config.model.dtype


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
    with _assuming("CPUOffloadingSpec sizes the pool, in chunks"):
        tokens = spec.cpu_info.cpu_kv_cache_size_tokens
        return Sizing(spec.num_chunks, spec.blocks_per_chunk, tokens, spec.replicated_layout, spec.config.engine_id)


def decline_async_init(spec: Any) -> None:
    """From 0.35 vLLM can serve with no offloading until its workers have pinned. Ours are ready once made."""
    if getattr(spec, "async_init", False):
        log.warning("async_init has no effect: Longshore pins its pool before the server starts")
        spec.async_init = False


def from_first_rank(value: str) -> str | None:
    """The first tensor-parallel rank's `value`, or None where there are no ranks."""
    with _assuming("the tensor-parallel group can broadcast"):
        from vllm.distributed import parallel_state

        if not parallel_state.model_parallel_is_initialized():
            return None
        broadcast = parallel_state.get_tp_group().broadcast_object
    return str(broadcast(value, src=0))


# The cache and the jobs


class Cache(NamedTuple):
    # Bytes, with a row for each block.
    tensors: list[Any]
    # For each cache group, how many bytes it uses of a row of each tensor that it uses.
    reaches: list[dict[int, int]]


def read_cache(kv_caches: Any) -> Cache:
    import torch

    with _assuming("a cache is tensors of pages, and each group's references to them"):
        return Cache(
            [cache.tensor.view(torch.int8).view(-1, cache.page_size_bytes) for cache in kv_caches.tensors],
            [
                {ref.tensor_idx: ref.page_size_bytes for ref in sorted(refs, key=lambda ref: ref.page_size_bytes)}
                for refs in kv_caches.group_data_refs
            ],
        )


# For each cache group: its count of blocks, the first one's position in its request, and the blocks. Then the chunks.
Job = tuple[list[tuple[int, int, Any]], Any]
JobReader = Callable[[Any, Any], Job]


def job_reader(kv_caches: Any) -> JobReader:
    """It takes a job's GPU side and its host side. It has been tried on a job that vLLM made for this cache."""
    with _assuming("a job's GPU side is a GPULoadStoreSpec or DevicePointers"):
        base = worker_base()
        store, load = (list(inspect.signature(m).parameters.values()) for m in (base.submit_store, base.submit_load))
        form, load_form = (getattr(p.annotation, "__name__", p.annotation) for p in (store[2], load[3]))
        _expect(load_form, form)
        has_pointers = {"GPULoadStoreSpec": False, "DevicePointers": True}[form]

    with _assuming(f"a job's blocks can be read from its {form}, and its chunks from its CPULoadStoreSpec"):
        from vllm.v1.kv_offload.base import GPULoadStoreSpec
        from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec

        groups, last = kv_caches.group_data_refs, len(kv_caches.tensors[0].tensor) - 1
        shares = [(3, n + 1, [last, 0, n % (last + 1)]) for n in range(len(groups))]
        gpu = GPULoadStoreSpec([b for *_, blocks in shares for b in blocks], [3] * len(groups), [s[1] for s in shares])
        read: JobReader = _read_blocks
        if has_pointers:
            from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

            gpu, read = resolve_device_pointers(gpu, kv_caches), _pointer_reader(kv_caches)
        found, chunks = read(gpu, CPULoadStoreSpec([5, 2]))
        _expect(chunks.tolist(), [5, 2])
        for refs, share, (count, position, blocks) in zip(groups, shares, found, strict=True):
            _expect((count, position, blocks.tolist() if refs else share[2]), share)
    return read


def _read_blocks(gpu: Any, host: Any) -> Job:
    """Until 0.33."""
    shares, start = [], 0
    for count, position in zip(gpu.group_sizes, gpu.block_indices, strict=True):
        shares.append((count, position, gpu.block_ids[start : start + count]))
        start += count
    return shares, host.block_ids


def _pointer_reader(kv_caches: Any) -> JobReader:
    """From 0.34 a job lists addresses by group, reference and block. Those of a group's first reference suffice."""
    places = []
    for refs in kv_caches.group_data_refs:
        tensor = kv_caches.tensors[refs[0].tensor_idx if refs else 0].tensor
        places.append((len(refs), tensor.data_ptr(), tensor.stride(0) * tensor.element_size()))

    def read(gpu: Any, host: Any) -> Job:
        addresses, shares, start = gpu.ptrs.view(np.int64), [], 0
        for (refs, base, stride), count, position in zip(
            places, gpu.group_block_counts, gpu.block_indices, strict=True
        ):
            offsets = addresses[start : start + count if refs else start] - base
            blocks = offsets // stride
            if (blocks * stride).tobytes() != offsets.tobytes():
                raise ValueError("the job has an address at which no block of the cache starts")
            shares.append((count, position, blocks))
            start += count * refs
        if start != len(addresses):
            raise ValueError(f"the job's blocks have {start} addresses, but it lists {len(addresses)}")
        return shares, host.block_ids

    return read


# The metrics


def metric_definitions() -> dict[str, Any]:
    """vLLM exports the pool's room and its traffic, but not how much it holds."""
    with _assuming("a spec can define a gauge"):
        from vllm.v1.kv_offload.base import OffloadingGaugeMetadata

        return {HELD_TOKENS: OffloadingGaugeMetadata("Tokens in Longshore's host pool, or on their way into it.")}


def export_held_tokens(manager: Any, size: Sizing) -> None:
    """Adds the gauge to the manager's statistics. Offloading works without it, so a misfit is only a warning."""
    try:
        with _assuming("its manager counts its free chunks, and reports gauges"):
            from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats

            own_stats, free_chunks = manager.get_stats, manager._get_num_free_chunks  # noqa: SLF001
            _expect(free_chunks(), size.chunks)

            def get_stats() -> Any:
                stats = own_stats() or OffloadingConnectorStats()
                stats.set_gauge(HELD_TOKENS, (size.tokens or 0) * (size.chunks - free_chunks()) // max(size.chunks, 1))
                return stats

            get_stats()
            manager.get_stats = get_stats
    except MisfitError as misfit:
        log.warning("%s is off. %s", HELD_TOKENS, misfit)
