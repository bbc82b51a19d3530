"""Importing this defines index dedup as PyTorch operators, which `torch.compile` and `torch.export` can trace.

`torch.ops.longshore.jagged_unique_indices`, `jagged_hash_size_cumsum` and `jagged_acc_weights_and_counts` have the
signatures of FBGEMM's operators of those names. None of them has a gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from longshore import jagged

__all__: list[str] = []


def _fake_unique_indices(hash_size_cumsum: Any, hash_size_offsets: Any, offsets: Any, indices: Any) -> tuple[Any, ...]:
    unique = torch.library.get_ctx().new_dynamic_size()
    return (
        indices.new_empty(offsets.shape[0] - 1),
        indices.new_empty(offsets.shape),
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
    kernel: Callable[..., Any]
    fake: Callable[..., Any]


_OPERATORS = {
    "jagged_unique_indices": _Operator(
        "(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        jagged.unique_indices,
        _fake_unique_indices,
    ),
    "jagged_hash_size_cumsum": _Operator(
        "(Tensor offsets, Tensor indices, SymInt batch_size) -> (Tensor, Tensor)",
        jagged.hash_size_cumsum,
        _fake_hash_size_cumsum,
    ),
    "jagged_acc_weights_and_counts": _Operator(
        "(Tensor weights, Tensor reverse_indices, SymInt num_unique_indices) -> Tensor",
        jagged.acc_weights_and_counts,
        _fake_acc_weights_and_counts,
    ),
}
# ROCm's torch calls its GPUs CUDA too.
_DEVICES = "CPU", "CUDA"
# Left to itself, autograd says that an output requires a gradient, and then silently gives the inputs none.
_NO_GRADIENT = torch.library.fallthrough_kernel


def _define() -> Any:
    library = torch.library.Library("longshore", "FRAGMENT")
    for name, operator in _OPERATORS.items():
        # They wait for the GPU, which keeps them out of the graphs that the compiler captures.
        library.define(name + operator.signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
        for device in _DEVICES:
            library.impl(name, operator.kernel, device)
        library.impl(name, _NO_GRADIENT, "Autograd")
        torch.library.register_fake(f"longshore::{name}", operator.fake, lib=library)
    return library


_library = _define()
