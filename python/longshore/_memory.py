"""Pinned memory, and arrays that view it."""

import ctypes
import logging
import math
import operator
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from longshore import _native

_log = logging.getLogger("longshore")

Place = tuple[int, Sequence[int], Sequence[int]]
"""An offset in bytes, and the lengths and strides in bytes of the axes that come before a row's own."""


def pinned_zeros(shape: Sequence[int], like: Any) -> Any:
    """Zeros on the host, with the library and dtype of the array `like`, and pinned for the GPU that holds it.

    If `like` is on the host, that is torch's current GPU, and no GPU unless torch has started one.
    It is a pool's kind of memory: on that GPU's NUMA node, in huge pages where the system allows, and quick to
    make in gigabytes. It is freed with its last view.
    """
    shape = [operator.index(length) for length in shape]
    if min(shape, default=0) < 0:
        raise ValueError(f"shape: it has a negative length: {shape}")
    memory = _native.pinned_zeros(math.prod(shape), like, PinningLog())
    return _view(_as_bytes(memory), (0, (), ()), shape, like)


def view_layers(memory: _native.PinnedMemory, places: Iterable[Place], layers: Sequence[Any]) -> list[Any]:
    """One view for each buffer of `layers`, nested as they are."""
    raw, place = _as_bytes(memory), iter(places)

    def view(like: Any) -> Any:
        return _view(raw, next(place), like.shape[1:], like)

    return [tuple(map(view, layer)) if isinstance(layer, list | tuple) else view(layer) for layer in layers]


class PinningLog:
    """Logs how far pinning has come, once a second and at the end."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def __call__(self, ready: int, total: int) -> None:
        now = time.monotonic()
        if ready == total or now - self._last >= 1:
            self._last = now
            _log.info("pinned %.1f of %.1f GiB in %.1f s", ready / 2**30, total / 2**30, now - self._start)


def _as_bytes(memory: _native.PinnedMemory) -> Any:
    """A buffer that keeps `memory` alive. Both libraries keep the buffer for as long as a view of it lives."""
    raw: Any = (ctypes.c_uint8 * max(memory.bytes, 1)).from_address(memory.address)
    raw.owner = memory
    return raw


def _view(raw: Any, place: Place, row: Sequence[int], like: Any) -> Any:
    (offset, lengths, outer_strides), item = place, like.itemsize
    shape = (*lengths, *row)
    strides = [*outer_strides, *(item * math.prod(row[axis + 1 :]) for axis in range(len(row)))]

    torch = sys.modules.get("torch")
    if torch is None or not isinstance(like, torch.Tensor):
        return sys.modules["numpy"].ndarray(shape, like.dtype, raw, offset, strides)
    if 0 in shape:
        return torch.empty(shape, dtype=like.dtype, device="cpu")
    elements = torch.frombuffer(raw, dtype=like.dtype, offset=offset, count=(len(raw) - offset) // item)
    return elements.as_strided(shape, [stride // item for stride in strides])
