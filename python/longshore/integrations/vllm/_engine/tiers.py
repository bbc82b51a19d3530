"""vLLM's secondary tiers. They run in the scheduler's process, on a shared region with a row for each chunk."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from longshore.integrations.vllm._engine.misfit import assuming, expect, log


def spec_base() -> Any:
    with assuming("there is a TieringOffloadingSpec"):
        from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
    return TieringOffloadingSpec


def probe_tiers(extra_config: Any) -> None:
    """It also has vLLM find the class of each tier."""
    spec_base().build_metric_definitions(extra_config)
    with assuming("the manager registers each job of a tier"):
        from vllm.v1.kv_offload.tiering import manager

        register = manager.TieringOffloadingManager._register_job  # noqa: SLF001
        expect(list(inspect.signature(register).parameters)[:2], ["self", "transfer_job"])
    with assuming("a tier's job has keys and chunks, and its result says which keys were loaded"):
        from vllm.v1.kv_offload.tiering.base import JobResult

        job = getattr(manager, "TieringTransferJob", manager.TransferJob)
        store = job(job_id=7, req_context=None, keys=[b"key"], chunk_ids=[3], is_promotion=False)
        expect((store.job_id, store.is_promotion, _chunks_of(store)), (7, False, {b"key": 3}))
        if hasattr(job, "materialize"):
            expect(_chunks_of(job(8, None, [b"key"], is_promotion=True, alloc_fn=print)), {})
        expect({"job_id", "success", "successful_keys"} - {own.name for own in dataclasses.fields(JobResult)}, set())
    with assuming("a SharedOffloadRegion can be pinned and unlinked"):
        module = _region_module()
        expect(all(map(callable, (module.pin_mmap_region, module.SharedOffloadRegion._unlink))), True)  # noqa: SLF001


def _region_module() -> Any:
    package = "vllm.v1.kv_offload.cpu"
    has_endpoints = importlib.util.find_spec(f"{package}.endpoints")  # From 0.36.
    return importlib.import_module(f"{package}.endpoints.local" if has_endpoints else f"{package}.gpu_worker")


def _chunks_of(job: Any) -> dict[bytes, int]:
    """By their keys. From 0.36 a load gets its chunks only as the tier starts on it, and may end without any."""
    if hasattr(job, "is_materialized") and not job.is_materialized():
        return {}
    return dict(zip(job.keys, job.chunk_ids, strict=True))


def rename_model(spec: Any, suffix: str) -> str:
    """The tiers name their folders, objects and peers after the model. Gives its new name."""
    with assuming("an OffloadingConfig has the model's name"):
        model = dataclasses.replace(spec.config.model, name=spec.config.model.name + suffix)
        spec.config = dataclasses.replace(spec.config, model=model)
        return str(model.name)


def shape_region(spec: Any, name: str, pages: Sequence[int]) -> int:
    """Has the spec make a region of this name, whose rows have room for pages of these sizes. Gives a row's bytes."""
    with assuming("TieringOffloadingSpec has the name and the sizes of its region"):
        expect({"_engine_id", "kv_bytes_per_chunk", "cpu_page_size_per_worker"} - set(vars(spec)), set())
        row_bytes: int = sum(pages) + -sum(pages) % spec.BLOCK_SIZE_ALIGNMENT
    spec._engine_id, spec.kv_bytes_per_chunk = name, row_bytes  # noqa: SLF001
    # It only says which bytes each worker touches first, and so has on its NUMA node.
    spec.cpu_page_size_per_worker = sum(pages) // len(pages)
    return row_bytes


class Region:
    """A worker's mapping of it."""

    def __init__(self, spec: Any, number: int, is_pinned: bool) -> None:
        from vllm.v1.kv_offload.tiering import spec as tiering

        options, module = {}, _region_module()
        if hasattr(tiering, "REGION_SEGMENTS"):  # From 0.35 it is several files.
            options["num_segments"] = tiering.REGION_SEGMENTS
        if hasattr(tiering, "get_device_runtime"):  # From 0.36 it stays unpinned without this.
            options["registrar"] = tiering.get_device_runtime()
        self._chunks, sizes = spec.num_chunks, (spec.kv_bytes_per_chunk, spec.cpu_page_size_per_worker)
        self._region = module.SharedOffloadRegion(spec._engine_id, self._chunks, number, *sizes, **options)  # noqa: SLF001
        if is_pinned:
            module.pin_mmap_region(self._region)

    def rows(self) -> Any:
        return self._region.base_tensor.view(self._chunks, -1)

    def close(self) -> None:
        self._region.cleanup()


def unlink_region(spec: Any) -> None:
    """If the workers have made it, the scheduler is the last to map it. With no name, it goes even after SIGKILL."""
    with assuming("TieringOffloadingSpec keeps the scheduler's region"):
        if not (region := spec._scheduler_mmap)._creator:  # noqa: SLF001
            region._unlink()  # noqa: SLF001


class Seals(Protocol):
    """Each is given the region's rows, and a job's chunks and their keys."""

    def seal(self, rows: Any, chunks: Sequence[int], keys: Sequence[bytes]) -> None: ...
    def verify(self, rows: Any, chunks: Sequence[int], keys: Sequence[bytes]) -> list[bool]: ...


def guard(manager: Any, seals: Seals) -> None:
    """Seals each chunk that a tier or a peer is about to read, and verifies each that a tier has written."""
    with assuming("a TieringOffloadingManager has a primary tier and secondary ones"):
        view, register = manager.primary_tier.get_kv_memoryview(), manager._register_job  # noqa: SLF001
        tiers = list(manager.secondary_tiers)

    def seal_and_register(transfer_job: Any, *args: Any, **kwargs: Any) -> Any:
        if not transfer_job.is_promotion:
            seals.seal(np.asarray(view), transfer_job.chunk_ids, list(transfer_job.keys))
        return register(transfer_job, *args, **kwargs)

    manager._register_job = seal_and_register  # noqa: SLF001
    for tier in tiers:
        _Inspector(tier, lambda chunks, keys: seals.verify(np.asarray(view), chunks, keys))


class _Inspector:
    """Takes the place of some of a tier's methods, so that a load which brings a damaged chunk fails for that key."""

    _METHODS = ("lookup", "submit_store", "submit_load", "get_finished_jobs")

    def __init__(self, tier: Any, verify: Callable[[Sequence[int], Sequence[bytes]], list[bool]]) -> None:
        from vllm.v1.kv_offload.base import LookupResult

        self._tier, self._verify, self._miss = tier, verify, LookupResult.MISS
        self._loads: dict[int, Any] = {}
        # The tier still says that it has these, and a request would load them for ever.
        self._damaged: set[bytes] = set()
        self._own = {name: getattr(tier, name) for name in self._METHODS}
        for name in self._METHODS:
            setattr(tier, name, getattr(self, name))

    def lookup(self, key: bytes, *args: Any, **kwargs: Any) -> Any:
        return self._miss if key in self._damaged else self._own["lookup"](key, *args, **kwargs)

    def submit_store(self, job: Any) -> Any:
        self._damaged.difference_update(job.keys)
        return self._own["submit_store"](job)

    def submit_load(self, job: Any) -> Any:
        self._loads[job.job_id] = job
        return self._own["submit_load"](job)

    def get_finished_jobs(self) -> Iterator[Any]:
        for result in self._own["get_finished_jobs"]():
            chunks = _chunks_of(self._loads.pop(result.job_id)) if result.job_id in self._loads else {}
            keys = list(chunks if result.success else result.successful_keys or ())
            verdicts = dict(zip(keys, self._verify([chunks[key] for key in keys], keys), strict=True)) if keys else {}
            if damaged := [key for key in keys if not verdicts[key]]:
                self._discard(damaged)
                result = dataclasses.replace(result, success=False, successful_keys=tuple(filter(verdicts.get, keys)))
            yield result

    def _discard(self, keys: list[bytes]) -> None:
        log.warning("%d chunks from the %s tier fail their checksums, and are misses", len(keys), self._tier.tier_type)
        self._damaged.update(keys)
        # The file tier never writes over a file, so a damaged one would cut its prefix short for good.
        may_write = getattr(getattr(self._tier, "access_mode", None), "can_write", True)
        if self._tier.tier_type == "fs" and may_write:
            for key in keys:
                with suppress(OSError):
                    Path(self._tier.file_mapper.get_file_name(key)).unlink()
