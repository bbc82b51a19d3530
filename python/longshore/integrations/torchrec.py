"""Takes over FBGEMM's three dedup operators, which TorchRec calls when it is given `use_index_dedup=True`."""

import importlib
import warnings
from typing import Any

import torch

from longshore.torch_ops import _DEVICES, _OPERATORS

__all__ = ["disable", "enable"]

_library: Any = None


def enable() -> None:
    """Runs them on Longshore from now on, in this process, on GPUs and on the CPU. A second call does nothing.

    Those that have no fake kernel get one, so that `torch.compile` can trace them.
    """
    global _library
    if _library is not None:
        return
    importlib.import_module("fbgemm_gpu")
    _library = torch.library.Library("fbgemm", "IMPL")
    for name, operator in _OPERATORS.items():
        if not hasattr(torch.ops.fbgemm, name):  # Older releases have only the first two.
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in _DEVICES:
                _library.impl(name, operator.kernel, device, allow_override=True)
            _library.impl(name, operator.autograd, "Autograd", allow_override=True)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", "Meta"):
            # `torch.library.register_fake` accepts fake kernels only from the module that FBGEMM names for them.
            fakes = torch._library.simple_registry.singleton.find(f"fbgemm::{name}").fake_impl
            _library._registration_handles.append(fakes.register(operator.fake, __name__, lib=_library))


def disable() -> None:
    """Gives the operators back to FBGEMM, as they were before `enable`."""
    global _library
    if _library is not None:
        _library._destroy()
        _library = None
