"""Arrays that view a pool's memory."""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from longshore._native import PoolMemory


def as_bytes(memory: PoolMemory) -> Any:
    """A buffer that keeps `memory` alive. Both libraries keep the buffer for as long as a view of it lives."""
    raw: Any = (ctypes.c_uint8 * max(memory.bytes, 1)).from_address(memory.address)
    raw.owner = memory
    return raw


def view_layers(memory: PoolMemory, places: Iterable[tuple[int, int]], slots: int, layers: Sequence[Any]) -> list[Any]:
    """One view for each buffer of `layers`, nested as they are. A place is an offset and a slot stride in bytes."""
    raw, place = as_bytes(memory), iter(places)

    def view(like: Any) -> Any:
        return _view(raw, *next(place), (slots, *like.shape[1:]), like)

    return [tuple(map(view, layer)) if isinstance(layer, list | tuple) else view(layer) for layer in layers]


def _view(raw: Any, offset: int, slot_stride: int, shape: tuple[int, ...], like: Any) -> Any:
    item = like.itemsize
    strides = [item]
    for length in reversed(shape[1:]):
        strides.insert(0, strides[0] * length)
    strides = [slot_stride, *strides[1:]]

    torch = sys.modules.get("torch")
    if torch is None or not isinstance(like, torch.Tensor):
        return sys.modules["numpy"].ndarray(shape, like.dtype, raw, offset, strides)
    if 0 in shape:
        return torch.empty(shape, dtype=like.dtype, device="cpu")
    elements = torch.frombuffer(raw, dtype=like.dtype, offset=offset, count=(len(raw) - offset) // item)
    return elements.as_strided(shape, [stride // item for stride in strides])
