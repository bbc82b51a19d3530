"""A pool with a codec: which of its bytes are coded, and how many chunks then fit."""

from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from longshore import kv
from longshore.integrations._codecs import LOSSY
from longshore.integrations.vllm._blocks import Piece, arrange
from longshore.integrations.vllm._engine.classes import Budget
from longshore.integrations.vllm._engine.misfit import log
from longshore.integrations.vllm._engine.pages import Content, Run, Stage

_VAST_POOL_BYTES = 1 << 50


class Room(NamedTuple):
    chunks: int
    # What one pool of each stage may take.
    pool_bytes: list[int]


def coded_pieces(stage: Stage, codec: str | None) -> list[Piece]:
    """Rows are cut wherever a layer's bytes start or end, and joined again where nothing differs.

    What lies between those on the GPU, and may be left from any request, is in no piece.
    """
    tensors: dict[int, list[Run]] = defaultdict(list)
    for run in stage.runs:
        tensors[run.tensor].append(run)
    pieces: list[Piece] = []
    fields = _lossy_fields if codec in LOSSY else _lossless_fields
    for tensor, runs in tensors.items():
        for start, end in pairwise(sorted({edge for run in runs for edge in (run.start, run.end)})):
            if overlaid := [run for run in runs if run.start <= start < run.end]:
                groups = frozenset(run.group for run in overlaid)
                piece = Piece(tensor, start, end, groups, fields(overlaid, start, end) if codec else "bytes")
                if pieces and pieces[-1] == piece._replace(start=pieces[-1].start, end=start):
                    piece = piece._replace(start=pieces.pop().start)
                pieces.append(piece)
    return pieces


def _lossy_fields(overlaid: list[Run], start: int, end: int) -> str:
    """Any group may take a host slot, so its bytes have to be coded in a way that suits each of these."""
    fields, cuts = overlaid[0].content.fields, [end - start, *(start - run.start for run in overlaid)]
    if all(run.content.fields == fields for run in overlaid):
        if not fields:
            return "bytes"
        if gcd(*cuts) % sum(field.bytes for field in fields) == 0:
            return ", ".join(f"{field.values} {field.type}" for field in fields)

    every = [field for run in overlaid for field in run.content.fields]
    if all(run.content.fields for run in overlaid) and len({field.type for field in every}) == 1:
        # Heads of several widths are all whole numbers of this one.
        width, rest = divmod(gcd(*cuts, *(field.bytes for field in every)), every[0].value_bytes)
        if not rest:
            return f"{width} {every[0].type}"
    kinds = " and ".join(f"{run.content.description} ({run.layer})" for run in _one_of_each_kind(overlaid))
    raise ValueError(f"codec: vLLM keeps {kinds} in the same bytes, and a pool cannot code those in two ways")


def _lossless_fields(overlaid: list[Run], start: int, end: int) -> str:
    """Any fields give back every bit. Bytes that some group fills with another type would overflow, so stay plain."""
    if all(run.content.fields for run in overlaid):
        with suppress(ValueError):
            return _lossy_fields(overlaid, start, end)
    is_bfloat16 = all(run.content.is_bfloat16 for run in overlaid) and start % 2 == end % 2 == 0
    return f"{(end - start) // 2} bfloat16" if is_bfloat16 else "bytes"


def _one_of_each_kind(runs: list[Run]) -> list[Run]:
    return list({(run.content, run.start): run for run in reversed(runs)}.values())


def check_contents(stages: list[Stage], codec: str) -> None:
    """Refuses a lossy codec that may touch nothing, and warns of what a lossless one cannot shrink."""
    contents = [run.content for stage in stages for run in stage.runs]
    if codec in LOSSY:
        if not any(content.fields for content in contents):
            raise ValueError(f"codec: nothing in this cache may be coded; it holds {_described(contents)}")
    elif others := [content for content in contents if not content.is_bfloat16]:
        log.warning(
            "Longshore's codec %s shrinks only bytes that are bfloat16 in every layer, and not those that hold %s",
            codec,
            _described(others),
        )


def _described(contents: list[Content]) -> str:
    return " and ".join(dict.fromkeys(content.description for content in contents))


def find_room(stages: list[Stage], budget: Budget, codec: Any, blocks_per_chunk: int) -> Room:
    """Every pool must hold the same chunks, so a stage's share of the budget follows the size of its coded blocks."""

    def chunks_in(size: int, stage: Stage) -> int:
        stand_ins: list[Any] = [np.empty((2, width), np.int8) for width in stage.row_bytes]
        layers, fields, _ = arrange(stand_ins, coded_pieces(stage, codec), len(stage.reaches))
        name = "any" if budget.is_shared else None
        slots = kv.HostPool.slots_for(layers, size, page_slots=blocks_per_chunk, name=name, codec=codec, fields=fields)
        return slots // blocks_per_chunk

    chunk_bytes = [_VAST_POOL_BYTES // chunks_in(_VAST_POOL_BYTES, stage) for stage in stages]
    pools_per_stage = budget.pools // len(stages)
    shares = [budget.bytes * own // (pools_per_stage * sum(chunk_bytes)) for own in chunk_bytes]
    return Room(min(map(chunks_in, shares, stages)), shares)
