"""Runs TorchRec's deduplicated lookup on Longshore. TorchRec makes one when it is given `use_index_dedup=True`."""

import functools
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from longshore import jagged
from longshore.integrations._keyed import deduplicate, regroup
from longshore.torch_ops import _DEVICES, _OPERATORS

__all__ = ["deduplicate", "disable", "enable"]

_undo: ExitStack | None = None


def enable() -> None:
    """Takes it over from now on, in this process, on GPUs and on the CPU. A second call does nothing.

    FBGEMM's three dedup operators become Longshore's, and can be traced by `torch.compile`. A sharded
    `EmbeddingCollection` gives each id its row with `jagged.expand`. Managed collision gets each id under a feature
    that sent it. Where TorchRec's code is not as expected, a warning says so, and that part stays TorchRec's own.
    """
    global _undo
    if _undo is not None:
        return
    with ExitStack() as undo:
        _take_over_operators(undo)
        if importlib.util.find_spec("torchrec"):
            for part, take_over in ("the expansion of rows", _expand_rows), ("managed collision", _keep_features):
                try:
                    take_over(undo)
                except (ImportError, AttributeError, TypeError) as misfit:
                    warnings.warn(
                        f"Longshore leaves {part} to this TorchRec, which does not fit: {misfit}", stacklevel=2
                    )
        _undo = undo.pop_all()


def disable() -> None:
    """Gives it all back to FBGEMM and TorchRec, as it was before `enable`."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _take_over_operators(undo: ExitStack) -> None:
    importlib.import_module("fbgemm_gpu")
    library = torch.library.Library("fbgemm", "IMPL")
    undo.callback(library._destroy)
    for name, operator in _OPERATORS.items():
        if not hasattr(torch.ops.fbgemm, name):  # Older releases have only the first two.
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in _DEVICES:
                library.impl(name, operator.kernel, device, allow_override=True)
            library.impl(name, operator.autograd, "Autograd", allow_override=True)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", "Meta"):
            # `torch.library.register_fake` accepts fake kernels only from the module that FBGEMM names for them.
            fakes = torch._library.simple_registry.singleton.find(f"fbgemm::{name}").fake_impl
            library._registration_handles.append(fakes.register(operator.fake, __name__, lib=library))


def _wrap(undo: ExitStack, owner: Any, name: str, parameters: set[str], wrapper: Callable[..., Any]) -> None:
    """Has `wrapper` take the calls of a function that has these parameters, with that function before them."""
    original = getattr(owner, name)
    if missing := parameters - inspect.signature(original).parameters.keys():
        raise TypeError(f"{name} has no parameter {min(missing)}")

    @functools.wraps(original)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, wrapped)
    undo.callback(setattr, owner, name, original)


def _expand_rows(undo: ExitStack) -> None:
    def construct(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        rows, reverse = named.get("embeddings"), named.get("reverse_indices")
        floats = torch.float32, torch.float16, torch.bfloat16
        if rows is not None and reverse is not None and rows.dtype in floats and rows.device.type in ("cpu", "cuda"):
            named.update(embeddings=jagged.expand(rows, reverse), reverse_indices=None)
        return original(*arguments, **named)

    module = importlib.import_module("torchrec.distributed.embedding")
    _wrap(undo, module, "construct_jagged_tensors", {"embeddings", "reverse_indices"}, construct)


def _keep_features(undo: ExitStack) -> None:
    def dedup(original: Callable[..., Any], self: Any, ctx: Any, features: list[Any]) -> Any:
        found = original(self, ctx, features)
        for n, (batch, features_of_tables) in enumerate(
            zip(features, self._sharding_per_table_feature_splits, strict=True)
        ):
            if max(features_of_tables) > 1:
                bases, groups = (self.get_buffer(f"_dedup_{name}_offsets_{n}") for name in ("hash", "feature"))
                owners = jagged.unique_indices(bases, groups, batch.offsets(), batch.values(), return_features=True)[-1]
                own = n - len(features)  # The context may hold earlier entries.
                found[n], ctx.reverse_indices[own] = regroup(found[n], ctx.reverse_indices[own], owners)
        return found

    module = importlib.import_module("torchrec.distributed.mc_modules")
    if not hasattr(module, "_restore_dedup_feature_boundary"):  # With that, TorchRec does the same itself.
        _wrap(undo, module.ShardedManagedCollisionCollection, "_dedup_indices", {"ctx", "features"}, dedup)
