"""vLLM's cache groups, blocks and chunks as a pool's layers and slots."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from longshore.integrations.vllm._engine.jobs import Cache, Job


class Group(NamedTuple):
    """Where a cache group's blocks lie among the pool's layers."""

    layers: list[int]
    block_bytes: int


def layers_and_groups(cache: Cache) -> tuple[list[tuple[Any, ...]], list[Group]]:
    """Groups overlay the same tensors, and each may pad a page differently, so a tensor is cut wherever
    some group's data ends. A transfer then never touches a group's padding.

    vLLM waits for whole jobs, never for a layer. So all pieces that the same groups use are one layer of the pool,
    and a block of them is one run of bytes on the host.
    """
    reaches = cache.reaches
    pieces: dict[frozenset[int], list[Any]] = {}
    for n, pages in enumerate(cache.tensors):
        for start, end in pairwise(sorted({0, *(reach.get(n, 0) for reach in reaches)})):
            users = frozenset(group for group, reach in enumerate(reaches) if end <= reach.get(n, 0))
            pieces.setdefault(users, []).append(pages[:, start:end])

    groups = []
    for group, reach in enumerate(reaches):
        groups.append(Group([layer for layer, users in enumerate(pieces) if group in users], sum(reach.values())))
    return [tuple(layer) for layer in pieces.values()], groups


def as_bfloat16(piece: Any) -> Any:
    """vLLM hands over bytes. Those that cannot be whole values, such as another kind of state, stay bytes."""
    is_even = not (piece.shape[1] | piece.stride(0) | piece.storage_offset()) % 2
    return piece.view(torch.bfloat16) if is_even else piece


def blocks_and_slots(job: Job, blocks_per_chunk: int) -> Iterator[tuple[Any, Any]]:
    """Each group's GPU blocks, and their slots in the pool. Its first and last chunk may be partial."""
    (shares, chunk_ids), first_chunk = job, 0
    for count, position, blocks in shares:
        skipped = position % blocks_per_chunk if count else 0
        end_chunk = first_chunk - (-(skipped + count) // blocks_per_chunk)
        slots = chunk_ids[first_chunk:end_chunk]
        if blocks_per_chunk > 1:
            slots = (slots[:, None].astype(np.int64) * blocks_per_chunk + np.arange(blocks_per_chunk)).ravel()
        yield blocks, slots[skipped : skipped + count]
        first_chunk = end_chunk
    if first_chunk != len(chunk_ids):
        raise ValueError(f"the job's blocks lie in {first_chunk} chunks, but it names {len(chunk_ids)}")
