"""Moves an LLM's KV cache between GPU and host.

The first axis of an array is the slot: a token in SGLang, a block in vLLM. What follows is the row,
of any shape, strides and dtype. Indices are one-dimensional arrays of int32 or int64, on the host
or on the GPU.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from longshore import _native, _views
from longshore._native import Transfer
from longshore._watch import CacheWatch

__all__ = ["HostPool", "Transfer", "copy_rows"]

_log = logging.getLogger("longshore")


def copy_rows(
    dst: Any,
    dst_indices: Any,
    src: Any,
    src_indices: Any,
    block_quota: int | None = None,
    stream: Any = None,
) -> Transfer:
    """`dst[n][dst_indices] = src[n][src_indices]`, where `dst` and `src` are one array each or equally long lists.

    If any array is on a GPU, the others must be on it or pinned. The work then goes on `stream`, by
    default torch's current one, uses at most `block_quota` blocks, and the call returns at once.
    If all are on the host, the CPU copies before the call returns.

    A slot that is a destination twice, or a destination and a source, ends up with unspecified bytes
    from those rows.
    """
    return _native.copy_rows(dst, dst_indices, src, src_indices, block_quota, stream)


class HostPool:
    """Pinned host memory for the slots of a KV cache, with transfers to and from it.

    Args:
        layers: The engine's cache. One entry a layer: an array, or a tuple of arrays such as (K, V).
        slots: How many slots the pool holds. They start as zeros.
        page_slots: How slots usually come in runs. It is a hint: any indices are valid.
        layout: "page_first" keeps a slot's layers together, and saves fastest. "layer_first" keeps
            each buffer by itself.
        block_quota: The most blocks that a transfer's kernel uses. The default is
            `LONGSHORE_BLOCK_QUOTA`, or else 4 on NVIDIA and 32 on AMD.
        packed: Keeps bf16 rows in 12 bits a value, without loss, so that they cross the link faster.
            Other rows, and those that are not aligned multiples of 128 bytes, stay plain. The pool
            takes about as much memory as a plain one, and has no `host_layers`.
        name: Shares the pool with this user's other processes that give the same name, such as
            tensor-parallel ranks that hold the same MLA cache. The first creates it and later ones
            attach; one whose slots, layout, row shapes or dtypes differ is refused. A rank may load
            what another has saved once that transfer is done, and telling it so is up to you. The
            memory is freed when the last rank has gone, however it went.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        slots: int,
        page_slots: int = 1,
        layout: Literal["page_first", "layer_first"] = "page_first",
        block_quota: int | None = None,
        packed: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(layers, list | tuple):
            # An array would do as a sequence, but which of its axes is the layer would be a guess.
            raise TypeError(f"layers: expected a list with one entry a layer, found {type(layers)}")
        if not isinstance(layout, str):
            raise TypeError(f"layout: expected a str, found {type(layout)}")
        if not isinstance(name, str | None):
            raise TypeError(f"name: expected a str or None, found {type(name)}")
        self._pool = _native.HostPool(layers, slots, page_slots, layout, block_quota, packed, name, _PinningLog())
        self._is_packed, self._slots = packed, int(slots)
        self._layers = [tuple(layer) if isinstance(layer, list) else layer for layer in layers]
        self._host_layers: list[Any] = []
        self._watch = CacheWatch(layers)

    def save(
        self, device_indices: Any, host_indices: Any, layers: Iterable[int] | None = None, stream: Any = None
    ) -> Transfer:
        """Copies slots from the cache to the pool: of the numbered `layers`, or of all. It returns at once."""
        self._watch.check()
        return self._pool.send(True, device_indices, host_indices, layers, stream)

    def load(
        self, device_indices: Any, host_indices: Any, layers: Iterable[int] | None = None, stream: Any = None
    ) -> Transfer:
        """Copies slots from the pool to the cache, early layers first. It returns at once.

        Give it a side stream, and call `wait_layer` on the result, to run the model meanwhile.
        """
        self._watch.check()
        return self._pool.send(False, device_indices, host_indices, layers, stream)

    @property
    def host_layers(self) -> list[Any]:
        """A plain pool's contents, as strided views shaped like `layers`. Those that are kept outlive `close`."""
        if self._is_packed:
            raise ValueError("a packed pool has no host_layers: its bytes are not rows")
        if not self._host_layers:
            self._host_layers = _views.view_layers(self._pool.memory(), self._pool.places(), self._slots, self._layers)
        return list(self._host_layers)

    def close(self) -> None:
        """Waits for the GPU and frees the pool. It raises a failure that nobody has asked about."""
        self._layers, self._host_layers, self._watch = [], [], CacheWatch([])
        self._pool.close()

    def __enter__(self) -> HostPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _PinningLog:
    """Logs how far pinning has come, once a second and at the end."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def __call__(self, ready: int, total: int) -> None:
        now = time.monotonic()
        if ready == total or now - self._last >= 1:
            self._last = now
            _log.info("pinned %.1f of %.1f GiB in %.1f s", ready / 2**30, total / 2**30, now - self._start)
