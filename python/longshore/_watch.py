"""Notices when a cache's memory is no longer where a pool saw it."""

from collections.abc import Sequence
from typing import Any


class CacheWatch:
    """A pool keeps each storage alive, but `resize_` replaces its memory and `set_` gives its tensor another."""

    def __init__(self, layers: Sequence[Any]) -> None:
        arrays = [array for layer in layers for array in (layer if isinstance(layer, list | tuple) else [layer])]
        self._askers = [array.data_ptr for array in arrays if hasattr(array, "data_ptr")]
        self._addresses = [ask() for ask in self._askers]

    def check(self) -> None:
        if [ask() for ask in self._askers] != self._addresses:
            raise ValueError("layers: a tensor's memory was resized or moved after the pool was made; make a new pool")
