"""Drops repeated ids from a jagged batch, with the results of FBGEMM's operators, and gives each id its row again.

Arrays lie on one device, and all but rows have one dimension. Results are of the kind that came in. Work goes on
`stream`, by default torch's current one, and is over when that stream is.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from longshore import _native

__all__ = [
    "Deduplicator",
    "Enqueued",
    "acc_weights_and_counts",
    "expand",
    "hash_size_cumsum",
    "sum_rows",
    "unique_indices",
]


def unique_indices(
    hash_size_cumsum: Any,
    hash_size_offsets: Any,
    offsets: Any,
    indices: Any,
    *,
    sorted: bool = True,
    return_counts: bool = False,
    return_features: bool = False,
    batch_sizes: Sequence[int] | None = None,
    stream: Any = None,
) -> tuple[Any, ...]:
    """FBGEMM's `jagged_unique_indices`. Returns `lengths, offsets, unique, reverse`, and waits once, for the count.

    Args:
        hash_size_cumsum: Each of the T features' first key, and the end of the last table. An id's key is its
            feature's first key plus the id. Features that share a table have the same first key.
        hash_size_offsets: Where each group of features starts, from 0 to T. A group's unique ids are dealt evenly
            to its samples in `lengths`.
        offsets: Where each sample's ids start, feature by feature: T * B + 1 entries, for a batch size of B.
        indices: The ids. Each array is int32 or int64, and the tables' two have the same type.
        sorted: If false, each table's unique ids may come in any order, which is faster for very large tables.
        return_counts: Also return how often each unique id occurs.
        return_features: Also return, last, the lowest feature that holds each unique id.
        batch_sizes: Each feature's own number of samples, on the host.
    """
    arrays = hash_size_cumsum, hash_size_offsets, offsets, indices
    if stream is not None:
        with _on(stream, *arrays):
            return _native.unique_indices(arrays, sorted, return_counts, return_features, None, True, batch_sizes)
    if all(map(_is_compiled, arrays)):
        return tuple(_operators()._unique_indices(*arrays, sorted, return_counts, return_features, batch_sizes))
    return _native.unique_indices(arrays, sorted, return_counts, return_features, None, True, batch_sizes)


def hash_size_cumsum(offsets: Any, indices: Any, batch_size: int, *, stream: Any = None) -> tuple[Any, Any]:
    """FBGEMM's `jagged_hash_size_cumsum`: a table for each feature, just large enough for its ids.

    Returns `hash_size_cumsum, hash_size_offsets`. It waits once, to learn whether the input was valid.
    """
    if stream is not None:
        with _on(stream, offsets, indices):
            return _native.hash_size_cumsum(offsets, indices, batch_size)
    return _native.hash_size_cumsum(offsets, indices, batch_size)


def acc_weights_and_counts(weights: Any, reverse: Any, num_unique: int, *, stream: Any = None) -> Any:
    """FBGEMM's `jagged_acc_weights_and_counts`: each unique id's sum of weights and count, as float32 `[U, 2]`.

    Weights are float16, bfloat16, float32 or float64. A count is exact, and rounded once. A sum of n weights is
    within `n * 2**-24` times the sum of their magnitudes. It waits once, to learn whether `reverse` was in range.
    """
    if stream is not None:
        with _on(stream, weights, reverse):
            return _native.acc_weights_and_counts(weights, reverse, num_unique)
    return _native.acc_weights_and_counts(weights, reverse, num_unique)


def expand(rows: Any, reverse: Any, *, stream: Any = None) -> Any:
    """`rows[reverse]`, for rows of float32, float16 or bfloat16 in two dimensions. Its gradient is `sum_rows`.

    It never waits. An entry of `reverse` that is out of range raises `IndexError` at once on the CPU. On a GPU it
    gives a row of zeros, and once the GPU has met it, the next call of this or of `sum_rows` there raises.
    """
    if stream is not None:
        with _on(stream, rows, reverse):
            return expand(rows, reverse)
    if _is_watched(rows):
        return _operators().expand(rows, _beside(rows, reverse))
    return _native.expand(rows, reverse)


def sum_rows(values: Any, reverse: Any, num_unique: int, *, stream: Any = None) -> Any:
    """Adds row i of `values` to row `reverse[i]` of `num_unique` rows of zeros. Its gradient is `expand`.

    Sums are kept in float32 and rounded once, and are the same in every run. It never waits. An entry of `reverse`
    that is out of range adds to nothing, and is raised as `expand` raises it.
    """
    if stream is not None:
        with _on(stream, values, reverse):
            return sum_rows(values, reverse, num_unique)
    if _is_watched(values):
        return _operators().sum_rows(values, _beside(values, reverse), _number(num_unique))
    return _native.sum_rows(values, reverse, num_unique)


@dataclass(frozen=True, eq=False)
class Enqueued:
    """What `Deduplicator.enqueue` leaves on the device.

    `unique`, `counts` and `features` are as long as the indices, and padded with 0, 0 and -1. After bad input they
    are all padding, and the other arrays are zeros. `status` is int64: the number of unique ids, then a word that
    is 0 unless the input was bad, then details for `check`.
    """

    status: Any
    lengths: Any
    offsets: Any
    unique: Any
    reverse: Any
    counts: Any
    features: Any
    _stream: Any = field(default=None, repr=False)

    @property
    def num_unique(self) -> Any:
        """The number of unique ids, as a view of one entry on the device. It does not wait."""
        return self.status[:1]

    def check(self) -> int:
        """Returns the number of unique ids, or raises what was wrong with the input.

        It waits for the stream that `enqueue` was given, or else for the current one.
        """
        if self._stream is not None:
            self._stream.synchronize()
        return _native.read_status(self.status.tolist())


class Deduplicator:
    """Deduplicates batches for one set of tables, in a workspace of its own.

    It makes room for batches of up to `max_ids`. A larger one makes the workspace grow, unless a graph is being
    captured. The tables are not copied, and each call reads them anew.
    """

    def __init__(self, hash_size_cumsum: Any, hash_size_offsets: Any, max_ids: int = 0) -> None:
        self._tables = hash_size_cumsum, hash_size_offsets
        self._workspace = _native.Workspace(hash_size_cumsum, hash_size_offsets, max_ids)

    @property
    def workspace_bytes(self) -> int:
        """The device memory that it holds."""
        return self._workspace.bytes

    def unique_indices(
        self,
        offsets: Any,
        indices: Any,
        *,
        sorted: bool = True,
        return_counts: bool = False,
        return_features: bool = False,
        batch_sizes: Sequence[int] | None = None,
        stream: Any = None,
    ) -> tuple[Any, ...]:
        """As the function `unique_indices`."""
        options = sorted, return_counts, return_features
        return self._call((*self._tables, offsets, indices), options, True, batch_sizes, stream)

    def enqueue(
        self,
        offsets: Any,
        indices: Any,
        *,
        sorted: bool = True,
        return_counts: bool = False,
        return_features: bool = False,
        batch_sizes: Sequence[int] | None = None,
        stream: Any = None,
    ) -> Enqueued:
        """As `unique_indices`, but the host never waits, so it can be captured in a CUDA graph."""
        options = sorted, return_counts, return_features
        status, lengths, offsets, unique, reverse, *more = self._call(
            (*self._tables, offsets, indices), options, False, batch_sizes, stream
        )
        counts, features = more[0] if return_counts else None, more[-1] if return_features else None
        return Enqueued(status, lengths, offsets, unique, reverse, counts, features, stream)

    def _call(
        self,
        arrays: tuple[Any, Any, Any, Any],
        options: tuple[bool, bool, bool],
        wait: bool,
        batch_sizes: Sequence[int] | None,
        stream: Any,
    ) -> tuple[Any, ...]:
        if stream is None:
            return _native.unique_indices(arrays, *options, self._workspace, wait, batch_sizes)
        with _on(stream, *arrays):
            return _native.unique_indices(arrays, *options, self._workspace, wait, batch_sizes)


def _is_compiled(array: Any) -> bool:
    """Whether it is a tensor that `torch.compile` is tracing."""
    torch = sys.modules.get("torch")
    # torch has the function from 2.3 on.
    is_tracing = torch is not None and getattr(torch.compiler, "is_dynamo_compiling", bool)()
    return is_tracing and isinstance(array, sys.modules["torch"].Tensor)


def _is_watched(array: Any) -> bool:
    """Whether autograd, a compiler or a mode has to see a call on it. Others are spared the dispatcher's time."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return False
    return bool(
        _is_compiled(array)
        or array.requires_grad
        or torch.jit.is_tracing()
        or type(array) is not torch.Tensor
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    )


def _beside(rows: Any, reverse: Any) -> Any:
    """`reverse` as an operator takes it. On another device it would choose that device's kernel, and `meta` has one."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    if numpy is not None and isinstance(reverse, numpy.ndarray):
        reverse = torch.tensor(reverse.copy())
    if not isinstance(reverse, torch.Tensor):
        raise TypeError(f"reverse: expected a torch tensor or a numpy array, found {type(reverse)}")
    if reverse.device != rows.device:
        raise ValueError(f"reverse: it is on {reverse.device}, but the rows are on {rows.device}")
    return reverse


def _number(count: Any) -> Any:
    """Turns a tensor such as `Enqueued.num_unique` into an int, which is all that a compiled operator takes."""
    return int(count) if isinstance(count, sys.modules["torch"].Tensor) else count


def _operators() -> Any:
    import longshore.torch_ops  # noqa: F401

    return sys.modules["torch"].ops.longshore


@contextmanager
def _on(stream: Any, *arrays: Any) -> Iterator[None]:
    """Makes `stream` current, and keeps torch from reusing the arrays' memory before it has passed the call."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream: expected a torch.cuda.Stream or None, found {type(stream)}")
    for array in arrays:
        if (device := getattr(array, "device", "cpu")) != stream.device:
            raise ValueError(f"stream: it is on {stream.device}, but an array is on {device}")
        array.record_stream(stream)
    with torch.cuda.stream(stream):
        yield
