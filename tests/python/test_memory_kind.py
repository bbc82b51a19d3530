"""`longshore.memory_kind`, for memory from every source."""

import numpy as np
import pytest
import torch
from test_package import python

import longshore
from longshore import kv


def test_ordinary_arrays_are_host_memory():
    arrays = [np.zeros(8), np.zeros(8)[3:], np.zeros(0), torch.zeros(8), torch.zeros(0)]
    assert {longshore.memory_kind(array) for array in arrays} == {"host"}
    with pytest.raises(TypeError, match="array: expected"):
        longshore.memory_kind([1, 2])


@pytest.mark.gpu
def test_tensors_and_their_views_have_their_kinds():
    on_gpu, pinned = torch.zeros(8, 4, device="cuda"), torch.zeros(8).pin_memory()
    with kv.HostPool([on_gpu], 4) as pool:
        assert {longshore.memory_kind(array) for array in (on_gpu, on_gpu[5:, 1], on_gpu[:0])} == {"device"}
        assert {longshore.memory_kind(array) for array in (pinned[3:], pinned.numpy(), pool.host_layers[0])} == {
            "pinned"
        }


@pytest.mark.gpu
def test_expandable_segments_are_device_memory():
    script = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import longshore, torch
tensor = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.memory_snapshot()[0]["is_expandable"], *map(longshore.memory_kind, (tensor, tensor[-1:])))
"""
    assert python("-c", script).split() == ["True", "device", "device"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="it calls CUDA's driver")
def test_memory_from_another_library_is_known_and_asking_starts_no_driver():
    script = """
import ctypes, longshore, numpy as np
cuda, context, pinned, managed = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
print(longshore.memory_kind(np.zeros(8)), cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != 0)
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemHostAlloc(ctypes.byref(pinned), ctypes.c_size_t(4096), 0) == 0
assert cuda.cuMemAllocManaged(ctypes.byref(managed), ctypes.c_size_t(4096), 1) == 0
for memory in pinned, managed:
    print(longshore.memory_kind(np.frombuffer((ctypes.c_char * 4096).from_address(memory.value), np.uint8)[9:]))
"""
    assert python("-c", script).split() == ["host", "True", "pinned", "managed"]
