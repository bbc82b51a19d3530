"""Moves rows between a pool and tensors that come and go.

A pool is bound to its arrays, while a dynamic cache replaces its own at every token. So the pool is bound to the
dock, a buffer of ours on the model's device, and rows pass through that.
"""

from collections.abc import Sequence
from typing import Any

import torch

from longshore import kv
from longshore.integrations.transformers._layers import Layer, Rows
from longshore.integrations.transformers._pages import PAGE_TOKENS

_DOCK_BYTES = 128 << 20
_MOST_DOCK_PAGES = 32


class Dock:
    """Its calls are over when they return, so the next may come on any stream."""

    def __init__(self, layers: Sequence[Layer], nbytes: int, codec: Any) -> None:
        page_bytes = PAGE_TOKENS * sum(like.shape[1:].numel() * like.itemsize for one in layers for like in one.empty)
        self._tokens = PAGE_TOKENS * max(1, min(_DOCK_BYTES // page_bytes, _MOST_DOCK_PAGES))
        with torch.inference_mode(False):  # Or it could be written in that mode alone.
            self._arrays = [layer.new_rows(0, self._tokens).arrays for layer in layers]
        self._layers, self._device = layers, self._arrays[0][0].device
        options: dict[str, Any] = {"page_slots": PAGE_TOKENS, "layout": "page_major", "codec": codec}
        slots = kv.HostPool.slots_for(self._arrays, nbytes, **options)
        if not slots:
            raise ValueError(f"nbytes: {nbytes} is too few for one page of {PAGE_TOKENS} tokens")
        self.pool = kv.HostPool(self._arrays, slots, **options)

    def load(self, slots: Any) -> list[Rows]:
        """The rows that the token after these can see."""
        rows = [layer.new_rows(max(0, len(slots) - layer.reach), len(slots)) for layer in self._layers]
        transfers = []
        try:
            for start in range(min(own.first for own in rows), len(slots), self._tokens):
                part = slots[start : start + self._tokens]
                wanted = [n for n, own in enumerate(rows) if own.first < start + len(part)]
                transfers.append(self.pool.load(range(len(part)), part, wanted))
                for n in wanted:
                    for docked, array in self._overlap(n, rows[n], start, len(part)):
                        array.copy_(docked)
        finally:
            self._settle()
        for transfer in transfers:
            transfer.synchronize()
        return rows

    def save(self, rows: Sequence[Rows], layers: Sequence[int], first: int, slots: Any) -> None:
        """Saves these layers' rows from the position `first` on, and zeros for those that a layer has dropped."""
        try:
            for offset in range(0, len(slots), self._tokens):
                start, part = first + offset, slots[offset : offset + self._tokens]
                for n in layers:
                    if rows[n].first > start:
                        for docked in self._arrays[n]:
                            docked.zero_()  # Or an earlier prompt's rows would reach the folder under this one.
                    for docked, array in self._overlap(n, rows[n], start, len(part)):
                        docked.copy_(array)
                self.pool.save(range(len(part)), part, layers).synchronize()
        finally:
            self._settle()

    def close(self) -> None:
        self.pool.close()
        self._arrays = []

    def _overlap(self, layer: int, rows: Rows, start: int, count: int) -> list[tuple[Any, Any]]:
        """Views of the same tokens in the dock, which has `count` from the position `start`, and in `rows`."""
        low, high = max(start, rows.first), start + count
        pairs = zip(self._arrays[layer], rows.arrays, strict=True) if low < high else ()
        return [(docked[low - start : count], own[low - rows.first : high - rows.first]) for docked, own in pairs]

    def _settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
