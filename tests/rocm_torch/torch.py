"""Stands in for ROCm's torch on the virtual GPU, where torch's own kernels cannot run.

It has what Longshore asks of torch. Like the real one it loads HIP itself, calls its GPUs "cuda",
and sets `version.hip`. Tensors are two-dimensional bytes or one-dimensional int64.
"""

import ctypes
import sys
from types import SimpleNamespace

hip = ctypes.CDLL("libamdhip64.so.6")
version = SimpleNamespace(hip="6.3", cuda=None)
uint8, int32, int64 = "torch.uint8", "torch.int32", "torch.int64"


def call(name, *arguments):
    assert getattr(hip, name)(*arguments) == 0, name


class Stream:
    def __init__(self, device):
        handle = ctypes.c_void_p()
        call("hipSetDevice", device)
        call("hipStreamCreateWithFlags", ctypes.byref(handle), 1)
        self.device_index, self.cuda_stream = device, handle.value


cuda = SimpleNamespace(Stream=Stream, is_initialized=lambda: True, current_device=lambda: 0)
sys.modules["torch._C"] = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: 0)


class Tensor:
    """On the GPU numbered `device`, or pinned."""

    def __init__(self, array, device=None):
        self._like, self._device, self._pointer = array, device, ctypes.c_void_p()
        self.is_cuda, self.is_cpu = device is not None, device is None
        self.shape, self.itemsize, self.dtype = array.shape, array.itemsize, globals()[array.dtype.name]
        call("hipSetDevice", device or 0)
        call("hipMalloc" if self.is_cuda else "hipHostMalloc", ctypes.byref(self._pointer), array.nbytes, 0)
        call("hipMemcpy", self._pointer, array.ctypes, array.nbytes, 4)

    def numpy(self):
        array = self._like.copy()
        call("hipMemcpy", array.ctypes, self._pointer, array.nbytes, 4)
        return array

    def get_device(self):
        return self._device

    def data_ptr(self):
        return self._pointer.value

    def stride(self):
        return [stride // self.itemsize for stride in self._like.strides]

    def untyped_storage(self):
        return self

    def is_conj(self):
        return False

    is_neg = is_conj
