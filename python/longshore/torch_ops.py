"""Importing this defines index dedup as PyTorch operators, which `torch.compile` and `torch.export` can trace.

`torch.ops.longshore.jagged_unique_indices`, `jagged_hash_size_cumsum` and `jagged_acc_weights_and_counts` have the
signatures of FBGEMM's operators of those names. None of them has a gradient. `expand` and `sum_rows` are those of
`longshore.jagged`, and each is the other's gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from longshore import _native

__all__: list[str] = []


def _fake_unique_indices(hash_size_cumsum: Any, hash_size_offsets: Any, offsets: Any, indices: Any) -> tuple[Any, ...]:
    unique = torch.library.get_ctx().new_dynamic_size()
    return (
        offsets.new_empty(offsets.shape[0] - 1),
        offsets.new_empty(offsets.shape),
        indices.new_empty(unique),
        indices.new_empty(indices.shape, dtype=torch.int64),
    )


def _fake_hash_size_cumsum(offsets: Any, indices: Any, batch_size: int) -> tuple[Any, Any]:
    features = (offsets.shape[0] - 1) // batch_size
    return indices.new_empty(features + 1), indices.new_empty(features + 1)


def _fake_acc_weights_and_counts(weights: Any, reverse_indices: Any, num_unique_indices: int) -> Any:
    return weights.new_empty((num_unique_indices, 2), dtype=torch.float32)


class _Operator(NamedTuple):
    signature: str
    # Never a function of `jagged`: after a graph break the compiler would trace that, and call the operator again.
    kernel: Callable[..., Any]
    fake: Callable[..., Any]
    # Left to itself, autograd says that an output requires a gradient, and then silently gives the inputs none.
    autograd: Callable[..., Any] = torch.library.fallthrough_kernel


_OPERATORS = {
    "jagged_unique_indices": _Operator(
        "(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        lambda *arrays: _native.unique_indices(arrays, True, False, False, None, True),
        _fake_unique_indices,
    ),
    "jagged_hash_size_cumsum": _Operator(
        "(Tensor offsets, Tensor indices, SymInt batch_size) -> (Tensor, Tensor)",
        _native.hash_size_cumsum,
        _fake_hash_size_cumsum,
    ),
    "jagged_acc_weights_and_counts": _Operator(
        "(Tensor weights, Tensor reverse_indices, SymInt num_unique_indices) -> Tensor",
        _native.acc_weights_and_counts,
        _fake_acc_weights_and_counts,
    ),
}
# ROCm's torch calls its GPUs CUDA too.
_DEVICES = "CPU", "CUDA"


def _unique_indices(*arguments: Any) -> list[Any]:
    *arrays, sorted, counts, features, batch_sizes = arguments
    return list(_native.unique_indices(tuple(arrays), sorted, counts, features, None, True, batch_sizes))


def _fake_with_options(*arguments: Any) -> list[Any]:
    *arrays, _, counts, features, _ = arguments
    lengths, offsets, unique, reverse = _fake_unique_indices(*arrays)
    return [lengths, offsets, unique, reverse, *(torch.empty_like(unique) for _ in range(counts + features))]


# What `jagged.unique_indices` becomes in a compiled graph.
_WITH_OPTIONS = {
    "_unique_indices": _Operator(
        "(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices,"
        " bool sorted, bool counts, bool features, SymInt[]? batch_sizes) -> Tensor[]",
        _unique_indices,
        _fake_with_options,
    )
}


def _fake_expand(rows: Any, reverse: Any) -> Any:
    return rows.new_empty((reverse.shape[0], *rows.shape[1:]))


def _fake_sum_rows(values: Any, reverse: Any, num_unique: int) -> Any:
    return values.new_empty((num_unique, *values.shape[1:]))


class _Expand(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, rows: Any, reverse: Any) -> Any:
        ctx.save_for_backward(reverse)
        ctx.save_for_forward(reverse)
        with torch._C._AutoDispatchBelowAutograd():
            expanded = torch.ops.longshore.expand.default(rows, reverse)
        ctx.num_unique = rows.shape[0]
        return expanded

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return torch.ops.longshore.sum_rows.default(gradient, *ctx.saved_tensors, ctx.num_unique), None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, _: None) -> Any:
        return torch.ops.longshore.expand.default(tangent, *ctx.saved_tensors)


class _SumRows(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, values: Any, reverse: Any, num_unique: int) -> Any:
        ctx.save_for_backward(reverse)
        ctx.save_for_forward(reverse)
        ctx.num_unique = num_unique
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.longshore.sum_rows.default(values, reverse, num_unique)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return torch.ops.longshore.expand.default(gradient, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, *_: None) -> Any:
        return torch.ops.longshore.sum_rows.default(tangent, *ctx.saved_tensors, ctx.num_unique)


_ON_ROWS = {
    "expand": _Operator("(Tensor rows, Tensor reverse) -> Tensor", _native.expand, _fake_expand, _Expand.apply),
    "sum_rows": _Operator(
        "(Tensor values, Tensor reverse, SymInt num_unique) -> Tensor", _native.sum_rows, _fake_sum_rows, _SumRows.apply
    ),
}


def _define() -> Any:
    library = torch.library.Library("longshore", "FRAGMENT")
    for name, operator in (_OPERATORS | _WITH_OPTIONS | _ON_ROWS).items():
        # The others wait for the GPU, which keeps them out of the graphs that the compiler captures.
        waits = () if name in _ON_ROWS else (torch.Tag.cudagraph_unsafe,)
        library.define(name + operator.signature, tags=(torch.Tag.pt2_compliant_tag, *waits))
        for device in _DEVICES:
            library.impl(name, operator.kernel, device)
        library.impl(name, operator.autograd, "Autograd")
        torch.library.register_fake(f"longshore::{name}", operator.fake, lib=library)
    return library


_library = _define()
