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


class Piece(NamedTuple):
    """Bytes of a tensor's rows that the same cache groups use, and what they hold if the pool has a codec."""

    tensor: int
    start: int
    end: int
    groups: frozenset[int]
    fields: str | None = None


def plain_pieces(cache: Cache) -> list[Piece]:
    """Groups overlay the same tensors, and each may pad a page differently, so a tensor is cut wherever
    some group's data ends. A transfer then never touches a group's padding.
    """
    pieces = []
    for n in range(len(cache.tensors)):
        ends = [reach.get(n, 0) for reach in cache.reaches]
        for start, end in pairwise(sorted({0, *ends})):
            pieces.append(Piece(n, start, end, frozenset(group for group, own in enumerate(ends) if end <= own)))
    return pieces


def arrange(
    tensors: list[Any], pieces: list[Piece], group_count: int
) -> tuple[list[tuple[Any, ...]], list[list[str | None]], list[Group]]:
    """A pool's layers, their fields, and the groups.

    vLLM waits for whole jobs, never for a layer. So all pieces that the same groups use are one layer of the pool,
    and a block of them is one run of bytes on the host.
    """
    layers: dict[frozenset[int], list[Piece]] = {}
    for piece in pieces:
        layers.setdefault(piece.groups, []).append(piece)

    groups = []
    for group in range(group_count):
        size = sum(piece.end - piece.start for piece in pieces if group in piece.groups)
        groups.append(Group([layer for layer, users in enumerate(layers) if group in users], size))
    arrays = [tuple(tensors[n][:, start:end] for n, start, end, *_ in layer) for layer in layers.values()]
    return arrays, [[piece.fields for piece in layer] for layer in layers.values()], groups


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
