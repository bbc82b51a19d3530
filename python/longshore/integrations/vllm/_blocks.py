"""vLLM's cache groups, blocks and chunks as a pool's layers and slots."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

# About the share of the link that a kernel's save reaches. The copy engine fills it, but takes whole slots only.
_WORTH_A_WHOLE_SLOT = 0.75


class Group(NamedTuple):
    """Where a cache group's blocks lie among the pool's layers."""

    loaded: list[int]
    stored: list[int]
    block_bytes: int


def layers_and_groups(kv_caches: Any) -> tuple[list[Any], list[Group]]:
    """Groups overlay the same tensors, and each may pad a page differently, so a tensor is cut wherever
    some group's data ends. A load then never writes a group's padding."""
    ends: dict[int, set[int]] = {}
    for refs in kv_caches.group_data_refs:
        for ref in refs:
            ends.setdefault(ref.tensor_idx, {0}).add(ref.page_size_bytes)
    # First pieces come first, which keeps a group's layers together.
    pieces = sorted(
        (nth, tensor, start, end)
        for tensor, cuts in ends.items()
        for nth, (start, end) in enumerate(pairwise(sorted(cuts)))
    )
    pages = [cache.tensor.view(torch.int8).view(-1, cache.page_size_bytes) for cache in kv_caches.tensors]
    layers = [pages[tensor][:, start:end] for _, tensor, start, end in pieces]
    widths = [end - start for _, _, start, end in pieces]

    groups = []
    for refs in kv_caches.group_data_refs:
        reach = {ref.tensor_idx: ref.page_size_bytes for ref in sorted(refs, key=lambda ref: ref.page_size_bytes)}
        own = [n for n, (_, tensor, _, end) in enumerate(pieces) if end <= reach.get(tensor, 0)]
        block_bytes = sum(widths[n] for n in own)
        stored = list(range(len(layers))) if block_bytes >= _WORTH_A_WHOLE_SLOT * sum(widths) else own
        groups.append(Group(own, stored, block_bytes))
    return layers, groups


def as_bfloat16(layer: Any) -> Any:
    """vLLM hands over bytes. Those that cannot be whole values, such as another kind of state, stay bytes."""
    is_even = not (layer.shape[1] | layer.stride(0) | layer.storage_offset()) % 2
    return layer.view(torch.bfloat16) if is_even else layer


def blocks_and_slots(gpu_spec: Any, chunk_ids: Any, blocks_per_chunk: int) -> Iterator[tuple[Any, Any]]:
    """Each group's GPU blocks, and their slots in the pool. Its first and last chunk may be partial."""
    first_block = first_chunk = 0
    for count, position in zip(gpu_spec.group_sizes, gpu_spec.block_indices, strict=True):
        skipped = position % blocks_per_chunk if count else 0
        end_chunk = first_chunk - (-(skipped + count) // blocks_per_chunk)
        slots = chunk_ids[first_chunk:end_chunk]
        if blocks_per_chunk > 1:
            slots = (slots[:, None].astype(np.int64) * blocks_per_chunk + np.arange(blocks_per_chunk)).ravel()
        yield gpu_spec.block_ids[first_block : first_block + count], slots[skipped : skipped + count]
        first_block, first_chunk = first_block + count, end_chunk
    if first_chunk != len(chunk_ids):
        raise ValueError(f"the job's blocks lie in {first_chunk} chunks, but it names {len(chunk_ids)}")
