"""The engines' compiled libraries, where they are missing or will not load beside this torch."""

import ctypes
import importlib.util
import sys
import types
from pathlib import Path

import torch


class _Absent(types.ModuleType):
    """It can be imported from, but nothing in it can be called."""

    def __init__(self, name):
        super().__init__(name)
        self.__spec__ = importlib.util.spec_from_loader(name, None)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} is not installed")

        return absent


def for_sglang():
    """`sgl_kernel` is only imported. The kernels that SGLang compiles at run time are the real ones."""
    if torch.cuda.is_available() and not importlib.util.find_spec("sgl_kernel"):
        sys.modules.update({name: _Absent(name) for name in ("sgl_kernel", "sgl_kernel.kvcacheio")})


def for_sglangs_tree():
    """Its module imports the server's checks of JSON schemas, which it never calls."""
    names = ("jsonschema", "referencing")
    sys.modules.update({name: _Absent(name) for name in names if not importlib.util.find_spec(name)})


def for_vllm():
    """`swap_blocks_batch` of `vllm._C_stable_libtorch` is one call to the driver, which is made here instead."""
    if not torch.cuda.is_available():
        return
    try:
        torch.ops.load_library(Path(importlib.util.find_spec("vllm").origin).with_name("_C_stable_libtorch.abi3.so"))
    except OSError:
        sys.modules["vllm._C_stable_libtorch"] = _Absent("vllm._C_stable_libtorch")
        importlib.import_module("vllm._custom_ops").swap_blocks_batch = _swap_blocks_batch


def _swap_blocks_batch(src, dst, sizes, is_src_access_order_any=False):
    attributes = (ctypes.c_int * 6)(3 if is_src_access_order_any else 1)  # CUmemcpyAttributes.srcAccessOrder
    status = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2(
        *(ctypes.c_void_p(table.data_ptr()) for table in (dst, src, sizes)),
        ctypes.c_size_t(len(sizes)),
        attributes,
        (ctypes.c_size_t * 1)(0),
        ctypes.c_size_t(1),
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
    )
    if status:
        raise RuntimeError(f"cuMemcpyBatchAsync returned {status}")
