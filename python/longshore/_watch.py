"""Notices when torch moves the memory that a pool was made for."""

from collections.abc import Sequence
from typing import Any


class StorageWatch:
    """Holding a tensor's storage keeps it alive, but `resize_` and `share_memory_` still replace its memory."""

    def __init__(self, layers: Sequence[Any]) -> None:
        arrays = [array for layer in layers for array in (layer if isinstance(layer, list | tuple) else [layer])]
        storages = [array.untyped_storage() for array in arrays if hasattr(array, "untyped_storage")]
        self._askers = list({storage.data_ptr(): storage.data_ptr for storage in storages}.values())
        self._addresses = [ask() for ask in self._askers]

    def check(self) -> None:
        if [ask() for ask in self._askers] != self._addresses:
            raise ValueError("layers: a tensor's memory was resized or moved after the pool was made; make a new pool")
