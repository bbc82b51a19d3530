"""A chunk as secondary tiers keep it: a sealed page of each rank's pool, side by side."""

import hashlib
import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from longshore import kv
from longshore.integrations.vllm._blocks import Group, arrange
from longshore.integrations.vllm._codes import coded_pieces
from longshore.integrations.vllm._engine.pages import Stage


def _blank_cache(stage: Stage, codec: Any, device: Any) -> tuple[list[Any], list[Any], list[Group]]:
    zeros = [torch.zeros(2, width, dtype=torch.int8, device=device) for width in stage.row_bytes]
    return arrange(zeros, coded_pieces(stage, codec), len(stage.reaches))


class Chunk:
    """The scheduler and every worker work it out alike, from the stages."""

    def __init__(self, stages: list[Stage], pools: int, codec: Any, blocks: int, cache_layout: str | None) -> None:
        def page_format(stage: Stage) -> kv.PageFormat:
            layers, fields, _ = _blank_cache(stage, codec, "cpu")
            return kv.PageFormat(layers, page_slots=blocks, codec=codec, fields=fields)

        self.formats = [own for own in map(page_format, stages) for _ in range(pools // len(stages))]
        """Of each pool."""
        self._starts = [0, *accumulate(own.nbytes for own in self.formats)]
        # A page's format knows rows of bytes, but not which layer, head or token each byte is of.
        runs = [(r.layer, r.group, r.tensor, r.start, r.end, r.content.fields) for stage in stages for r in stage.runs]
        facts = json.dumps([[own.identity for own in self.formats], cache_layout, runs])
        self.name = f"longshore-{codec or 'plain'}-{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
        """It differs wherever a chunk's bytes would mean something else."""

    def pages(self, rows: Any, pool: int) -> Any:
        return rows[:, self._starts[pool] : self._starts[pool + 1]]


class Seals:
    """A page's key says whose it is, so a sound page in the wrong place is as bad as a damaged one."""

    def __init__(self, chunk: Chunk, model: str) -> None:
        self._chunk, self._model = chunk, model

    def seal(self, rows: Any, chunks: Sequence[int], keys: Sequence[bytes]) -> None:
        for pool, own in enumerate(self._chunk.formats):
            own.seal(*self._keyed(rows, pool, chunks, keys))

    def verify(self, rows: Any, chunks: Sequence[int], keys: Sequence[bytes]) -> list[bool]:
        verdicts = [own.verify(*self._keyed(rows, pool, chunks, keys)) for pool, own in enumerate(self._chunk.formats)]
        return list(map(all, zip(*verdicts, strict=True)))

    def _keyed(
        self, rows: Any, pool: int, chunks: Sequence[int], keys: Sequence[bytes]
    ) -> tuple[list[Any], list[bytes]]:
        pages, owner = self._chunk.pages(rows, pool), f"{self._model} {pool} ".encode()
        return [pages[chunk] for chunk in chunks], [owner + key for key in keys]


class Eraser:
    """Saves zeros to what a store leaves unwritten of its chunks, which would else keep an earlier request's rows."""

    def __init__(self, stage: Stage, device: Any, pages: Any, options: dict[str, Any]) -> None:
        layers, _, groups = _blank_cache(stage, options["codec"], device)
        self._layers, self._blocks = set(range(len(layers))), options["page_slots"]
        is_needed = self._blocks > 1 or any(len(group.layers) < len(layers) for group in groups)
        self._pool = kv.HostPool(layers, len(pages) * self._blocks, pages=pages, **options) if is_needed else None

    def erase_around(self, group: Group, slots: Any, stream: Any) -> list[kv.Transfer]:
        if self._pool is None:
            return []
        whole = (np.unique(slots // self._blocks)[:, None] * np.int64(self._blocks) + np.arange(self._blocks)).ravel()
        parts = (np.setdiff1d(whole, slots), group.layers), (whole, sorted(self._layers.difference(group.layers)))
        return [
            self._pool.save(np.zeros_like(own), own, layers, stream) for own, layers in parts if len(own) and layers
        ]

    def close(self) -> None:
        if self._pool:
            self._pool.close()
