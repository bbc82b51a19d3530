"""The cache and the jobs that a worker is given."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from longshore.integrations.vllm._engine.classes import worker_base
from longshore.integrations.vllm._engine.misfit import assuming, expect


class Cache(NamedTuple):
    # Bytes, with a row for each block.
    tensors: list[Any]
    # For each cache group, how many bytes it uses of a row of each tensor that it uses.
    reaches: list[dict[int, int]]


def read_cache(kv_caches: Any) -> Cache:
    import torch

    with assuming("a cache is tensors of pages, and each group's references to them"):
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
    with assuming("a job's GPU side is a GPULoadStoreSpec or DevicePointers"):
        base = worker_base()
        store, load = (list(inspect.signature(m).parameters.values()) for m in (base.submit_store, base.submit_load))
        form, load_form = (getattr(p.annotation, "__name__", p.annotation) for p in (store[2], load[3]))
        expect(load_form, form)
        has_pointers = {"GPULoadStoreSpec": False, "DevicePointers": True}[form]

    with assuming(f"a job's blocks can be read from its {form}, and its chunks from its CPULoadStoreSpec"):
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
        expect(chunks.tolist(), [5, 2])
        for refs, share, (count, position, blocks) in zip(groups, shares, found, strict=True):
            expect((count, position, blocks.tolist() if refs else share[2]), share)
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


def probe_jobs() -> None:
    import torch

    with assuming("a cache is tensors of pages, and each group's references to them"):
        from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor

        pages = torch.empty(4, 24, dtype=torch.int8, device="cpu").split([8, 16], dim=1)
        caches = CanonicalKVCaches(
            [CanonicalKVCacheTensor(tensor, tensor.shape[1]) for tensor in pages],
            [[CanonicalKVCacheRef(1, 12), CanonicalKVCacheRef(0, 8)], [CanonicalKVCacheRef(0, 4)]],
        )
        expect(read_cache(caches).reaches, [{0: 8, 1: 12}, {0: 4}])
    job_reader(caches)
