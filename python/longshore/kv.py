"""Moves an LLM's KV cache between GPU and host.

The first axis of an array is the slot: a token in SGLang, a block in vLLM. What follows is the row,
of any shape, strides and dtype. Indices are one-dimensional arrays of int32 or int64, on the host
or on the GPU; or lists, tuples or ranges of ints.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from longshore import _memory, _native
from longshore._native import Transfer

__all__ = ["HostPool", "PageFormat", "Transfer", "copy_rows"]

_Layout = Literal["page_first", "layer_first", "page_major"]
_Carrier = Literal["kernel", "copy_engine"]
_Codec = Literal["exact", "lossy8", "lossy5", "lossy4"]
_Fields = str | Sequence[str | Sequence[str | None] | None]


def copy_rows(
    dst: Any,
    dst_indices: Any,
    src: Any,
    src_indices: Any,
    block_quota: int | None = None,
    stream: Any = None,
) -> Transfer:
    """`dst[n][dst_indices] = src[n][src_indices]`, where `dst` and `src` are one array each or equally long lists.

    An entry of a list may be a tuple of arrays such as (K, V), as in a pool's `layers`.

    If any array is on a GPU, the others must be on it or pinned. The work then goes on `stream`, by
    default torch's current one, and the call returns at once. `block_quota` is as a pool's.
    If all are on the host, the CPU copies before the call returns.

    A slot that is a destination twice, or a destination and a source, ends up with unspecified bytes
    from those rows.
    """
    return _native.copy_rows(dst, dst_indices, src, src_indices, block_quota, stream)


class HostPool:
    """Pinned host memory for the slots of a KV cache, with transfers to and from it.

    Args:
        layers: The engine's cache. One entry a layer: an array, or a tuple of arrays such as (K, V).
            One with no rows is skipped. One that several layers have beside arrays of their own is kept
            once, and moves with any of them.
        slots: How many slots the pool holds. They start as zeros.
        page_slots: How many slots usually come as one aligned run, a page. Any indices are valid.
        layout: "page_major" keeps each layer's rows of a page together, so that the copy engine can carry
            a load layer by layer; it spares a running model most. "page_first" keeps a slot's layers
            together, and "layer_first" each buffer by itself.
        block_quota: The most blocks that any kernel of a transfer uses. The default is
            `LONGSHORE_BLOCK_QUOTA`. With neither, a kernel that crosses the link uses 4 on NVIDIA and 32
            on AMD, and the short ones that serve the copy engine use any number.
        packed: Keeps bf16 rows in 12 bits a value, without loss, so that they cross the link faster.
            Other rows, and those that are not aligned multiples of 128 bytes, stay plain, with a warning.
            The pool takes about as much memory as a plain one, and has no `host_layers`.
        name: Shares the pool with this user's other processes that give the same name, such as
            tensor-parallel ranks that hold the same MLA cache. The first creates it and later ones
            attach; one whose slots, layout, row shapes or dtypes differ is refused. A rank may load
            what another has saved once that transfer is done, and telling it so is up to you. The
            memory is freed when the last rank has gone, however it went.
        carrier: "kernel" or "copy_engine" uses that wherever it can be used, even where the other is
            faster. The default is `LONGSHORE_CARRIER`. `Transfer.carrier` tells what a transfer took.
        codec: Fits more slots in the same memory. "exact" takes bf16, and gives back every bit; a save of more
            than about a fiftieth of its pool waits for the stream. "lossy8", "lossy5" or "lossy4" keeps bf16,
            fp16 and fp8 rows in about so many bits a value, WHICH LOSES PRECISION. Rows that it cannot take
            stay plain, with a warning. The pool has its own layout, and no `host_layers`.
        fields: Which bytes of a row a codec may change, and as what type: "512 float8_e4m3fn, 16 bytes,
            64 bfloat16". They repeat to the row's end; give each head, or at least each token, its own.
            "bytes" alone keeps a whole array as it is. One text serves all arrays; or give a list shaped like
            `layers`, in which None means the default: an array's own dtype, along its last axis.
        pages: Keeps a plain or lossy pool in memory of yours, pinned if the cache is on a GPU: an array of bytes
            with a row of `PageFormat.nbytes` for each page. Such a row can be stored as it lies. The slots start as
            what the memory holds, whatever `layout` says, and no byte between the rows is ever written.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        slots: int,
        page_slots: int = 1,
        layout: _Layout = "page_first",
        block_quota: int | None = None,
        packed: bool = False,
        name: str | None = None,
        *,
        carrier: _Carrier | None = None,
        codec: _Codec | None = None,
        fields: _Fields | None = None,
        pages: Any = None,
    ) -> None:
        layers = _listed("layers", layers)
        choices = _Choices(page_slots, layout, block_quota, packed, name, carrier, codec, _of_each(layers, fields))
        pool = _native.HostPool(layers, slots, choices, pages, _memory.PinningLog())
        self._bind(pool, layers, [], "packed" if packed else codec)

    @classmethod
    def over(
        cls,
        layers: Sequence[Any],
        host_layers: Sequence[Any],
        *,
        block_quota: int | None = None,
        carrier: _Carrier | None = None,
    ) -> HostPool:
        """A pool in memory that you have laid out, and pinned if the cache is on a GPU.

        `host_layers` has an array for each array of `layers`, with the same dtype and rows, and any strides. Its
        first axis is the slot; or, if it has one axis more, its first two are the page and the slot in that page.
        No byte between the rows is ever written.
        """
        layers, host_layers = _listed("layers", layers), _listed("host_layers", host_layers)
        pool, choices = cls.__new__(cls), _Choices(block_quota=block_quota, carrier=carrier)
        pool._bind(_native.HostPool.over(layers, host_layers, choices), layers, host_layers, None)
        return pool

    @staticmethod
    def slots_for(
        layers: Sequence[Any],
        nbytes: int,
        *,
        page_slots: int = 1,
        layout: _Layout = "page_first",
        block_quota: int | None = None,
        packed: bool = False,
        name: str | None = None,
        carrier: _Carrier | None = None,
        codec: _Codec | None = None,
        fields: _Fields | None = None,
    ) -> int:
        """The most slots, in whole pages, that a pool with these options can have in `nbytes`."""
        layers = _listed("layers", layers)
        choices = _Choices(page_slots, layout, block_quota, packed, name, carrier, codec, _of_each(layers, fields))
        return _native.HostPool.slots_for(layers, nbytes, choices)

    def _bind(self, pool: _native.HostPool, layers: list[Any], host_layers: list[Any], code: str | None) -> None:
        self._pool, self._layers, self._host_layers, self._code = pool, layers, host_layers, code

    def save(
        self, device_indices: Any, host_indices: Any, layers: Iterable[int] | None = None, stream: Any = None
    ) -> Transfer:
        """Copies slots from the cache to the pool: of the numbered `layers`, or of all.

        It returns at once, unless it is a large save to a pool whose codec is `exact`.
        """
        return self._pool.send(True, device_indices, host_indices, layers, stream)

    def load(
        self, device_indices: Any, host_indices: Any, layers: Iterable[int] | None = None, stream: Any = None
    ) -> Transfer:
        """Copies slots from the pool to the cache, early layers first. It returns at once.

        Give it a side stream, and call `wait_layer` on the result, to run the model meanwhile.
        """
        return self._pool.send(False, device_indices, host_indices, layers, stream)

    def export_slots(self, host_indices: Any, *, stream: Any = None) -> bytes:
        """These slots as bytes that can be stored, with their rows' shapes, types and code, and a checksum.

        It first waits for `stream`, by default torch's current one. Wait yourself for saves on other streams.
        """
        return self._pool.export_slots(host_indices, stream)

    def import_slots(self, host_indices: Any, data: Any, *, stream: Any = None) -> None:
        """Puts exported slots into these. They may come from a pool of any size and layout with the same rows and code.

        If `data` is damaged, cut short or of another format, it raises ValueError and writes nothing. Any buffer but
        `bytes` is copied first, since it could change once it has been checked.

        It first waits for `stream`, by default torch's current one. Wait yourself for other streams' transfers of
        these slots.
        """
        self._pool.import_slots(host_indices, _frozen("data", data), stream)

    @property
    def slots(self) -> int:
        """How many slots it has."""
        return self._pool.slots

    @property
    def nbytes(self) -> int:
        """The host memory that it takes, which grows if an exact pool's reserve does. Over yours, its rows' bytes."""
        return self._pool.bytes

    @property
    def block_quota(self) -> int:
        """The most blocks of a kernel that crosses the link."""
        return self._pool.block_quota

    @property
    def host_layers(self) -> list[Any]:
        """A plain pool's contents, as strided views shaped like `layers`. Those that are kept outlive `close`.

        In "page_major" with pages of several slots, a view's first two axes are the page and the slot in it.
        """
        if self._code:
            article = "an" if self._code == "exact" else "a"
            raise ValueError(f"{article} {self._code} pool has no host_layers: its bytes are not rows")
        if not self._host_layers:
            self._host_layers = _memory.view_layers(self._pool.memory(), self._pool.places(), self._layers)
            self._pool.note_views(self._host_layers)
        return list(self._host_layers)

    def close(self) -> None:
        """Waits for the GPU and frees the pool. It raises a failure that nobody has asked about."""
        try:
            self._pool.close()
        finally:
            if self._pool.is_closed:
                self._layers, self._host_layers = [], []

    def __enter__(self) -> HostPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PageFormat:
    """The form of a page in a pool with `pages`: one run of bytes, with all that its slots hold and a checksum.

    The arguments are that pool's. Only the type and shape of the rows count, so `layers` may be small stand-ins on
    the host. A pool with overflow has no such pages, and its codec is refused.
    """

    def __init__(
        self, layers: Sequence[Any], *, page_slots: int = 1, codec: _Codec | None = None, fields: _Fields | None = None
    ) -> None:
        layers = _listed("layers", layers)
        self._format = _native.PageFormat(layers, _Choices(page_slots, codec=codec, fields=_of_each(layers, fields)))

    @property
    def nbytes(self) -> int:
        """The size of a page."""
        return self._format.bytes

    @property
    def identity(self) -> str:
        """32 hexadecimal digits that differ from format to format, and stay the same from release to release."""
        return self._format.identity

    def seal(self, pages: Iterable[Any], keys: Iterable[bytes]) -> None:
        """Clears each page's padding, and writes a checksum of its bytes, this format and its key.

        A page is an array of `nbytes` bytes, and the saves to it must be done. Its key names what it holds.
        """
        self._format.seal(list(pages), list(keys))

    def verify(self, pages: Iterable[Any], keys: Iterable[bytes]) -> list[bool]:
        """Whether each page is, in every byte, as it was when it was sealed in this format and under this key."""
        return self._format.verify(list(pages), list(keys))


@dataclass
class _Choices:
    """A pool's options. The types of the texts are checked here, and all else in the native module."""

    page_slots: int = 1
    layout: str = "page_first"
    block_quota: int | None = None
    packed: bool = False
    name: str | None = None
    carrier: str | None = None
    codec: str | None = None
    fields: Sequence[Sequence[str | None]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.layout, str):
            raise TypeError(f"layout: expected a str, found {type(self.layout)}")
        for option, value in (("name", self.name), ("carrier", self.carrier), ("codec", self.codec)):
            if not isinstance(value, str | None):
                raise TypeError(f"{option}: expected a str or None, found {type(value)}")


def _frozen(name: str, data: Any) -> bytes:
    try:
        return data if isinstance(data, bytes) else memoryview(data).tobytes()
    except TypeError:
        raise TypeError(f"{name}: expected bytes or another buffer, found {type(data)}") from None


def _listed(name: str, layers: Sequence[Any]) -> list[Any]:
    """A copy that the caller cannot change."""
    if not isinstance(layers, list | tuple):
        # An array would do as a sequence, but which of its axes is the layer would be a guess.
        raise TypeError(f"{name}: expected a list with one entry a layer, found {type(layers)}")
    return [tuple(layer) if isinstance(layer, list) else layer for layer in layers]


def _of_each(layers: list[Any], fields: _Fields | None) -> list[list[str | None]]:
    """The fields of each array of each layer."""

    def spread(name: str, entry: Any, count: int) -> list[Any]:
        if isinstance(entry, str | None):
            return [entry] * count
        if not isinstance(entry, list | tuple):
            raise TypeError(f"{name}: expected a str, a list or None, found {type(entry)}")
        if len(entry) != count:
            raise ValueError(f"{name}: it has {len(entry)} entries, but {name.replace('fields', 'layers')} has {count}")
        return list(entry)

    of_each = [
        spread(f"fields[{n}]", entry, len(layer) if isinstance(layer, tuple) else 1)
        for n, (layer, entry) in enumerate(zip(layers, spread("fields", fields, len(layers)), strict=True))
    ]
    for n, texts in enumerate(of_each):
        if not all(isinstance(text, str | None) for text in texts):
            raise TypeError(f"fields[{n}]: expected a str or None for each array, found {texts!r}")
    return of_each
