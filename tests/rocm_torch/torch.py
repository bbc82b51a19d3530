"""Stands in for ROCm's torch on the virtual GPU, where torch's own kernels cannot run.

It has what Longshore, and scripts/stress.py, ask of torch. Like the real one it loads HIP itself, calls
its GPUs "cuda", and sets `version.hip`. Tensors are contiguous.
"""

import contextlib
import copy
import ctypes
import sys
import threading
from types import SimpleNamespace

import numpy as np

hip = ctypes.CDLL("libamdhip64.so.6")
version = SimpleNamespace(hip="6.3", cuda=None)
uint8, int16, int32, int64, bfloat16, float32 = "uint8", "int16", "int32", "int64", "bfloat16", "float32"
autograd = SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1))
compiler = SimpleNamespace(is_dynamo_compiling=lambda: False)
jit = SimpleNamespace(is_tracing=lambda: False)
OutOfMemoryError = MemoryError
_current = threading.local()


def call(name, *arguments):
    assert getattr(hip, name)(*arguments) == 0, name


def _current_stream(device=0):
    return getattr(_current, "stream", 0)


class Stream:
    def __init__(self, device=0):
        handle = ctypes.c_void_p()
        call("hipSetDevice", device)
        call("hipStreamCreateWithFlags", ctypes.byref(handle), 1)
        self.device_index, self.cuda_stream = device, handle.value


@contextlib.contextmanager
def _on_stream(stream):
    _current.stream = stream.cuda_stream
    yield
    _current.stream = 0


def _sleep(cycles):
    usleep, microseconds = ctypes.CDLL(None).usleep, ctypes.c_void_p(cycles // 2000)
    call("hipLaunchHostFunc", ctypes.c_void_p(_current_stream()), usleep, microseconds)


def _mem_get_info():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("hipMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


cuda = SimpleNamespace(
    Stream=Stream,
    stream=_on_stream,
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    current_stream=lambda device: SimpleNamespace(device_index=device, cuda_stream=_current_stream()),
    synchronize=lambda: call("hipDeviceSynchronize"),
    empty_cache=lambda: None,
    mem_get_info=_mem_get_info,
    _sleep=_sleep,
)
_C = SimpleNamespace(_cuda_getCurrentRawStream=_current_stream, _len_torch_dispatch_stack=lambda: 0)
sys.modules["torch._C"] = _C
sys.modules["torch.autograd.graph"] = SimpleNamespace(increment_version=lambda tensors: None)


class Storage:
    def __init__(self, size, device):
        self.pointer, self._free = ctypes.c_void_p(), hip.hipHostFree if device is None else hip.hipFree
        call("hipSetDevice", device or 0)
        call("hipHostMalloc" if device is None else "hipMalloc", ctypes.byref(self.pointer), size or 1, 0)
        self._size = size

    def data_ptr(self):
        return self.pointer.value

    def nbytes(self):
        return self._size

    def __del__(self):
        self._free(self.pointer)


class Tensor:
    """A copy of `array` on the GPU numbered `device`, or pinned."""

    def __init__(self, array, device=None):
        self._like, self._device, self._storage = array, device, Storage(array.nbytes, device)
        self.is_cuda, self.is_cpu = device is not None, device is None
        self.shape, self.itemsize, self.dtype = array.shape, array.itemsize, globals()[array.dtype.name]
        self._copy(self._storage.pointer, array.ctypes)

    def _copy(self, dst, src):
        stream = ctypes.c_void_p(_current_stream())
        call("hipMemcpyAsync", dst, src, self._like.nbytes, 4, stream)
        call("hipStreamSynchronize", stream)

    def numpy(self):
        array = np.empty_like(self._like)
        self._copy(array.ctypes, self._storage.pointer)
        return array

    def cpu(self):
        return self

    def view(self, dtype):
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def new_empty(self, shape, dtype=None):
        return Tensor(np.empty(shape, dtype or self.dtype), self._device)

    def resize_(self, length):
        self._like, self.shape = self._like[:length], (length,)
        return self

    def get_device(self):
        return self._device

    def data_ptr(self):
        return self._storage.pointer.value

    def stride(self):
        return [stride // self.itemsize for stride in self._like.strides]

    def untyped_storage(self):
        return self._storage

    def is_conj(self):
        return False

    is_neg, is_quantized, requires_grad = is_conj, False, False


nn = SimpleNamespace(Parameter=type("Parameter", (Tensor,), {}))


def from_numpy(array):
    return SimpleNamespace(to=lambda device: Tensor(np.ascontiguousarray(array), 0))
