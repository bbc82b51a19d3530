"""`longshore.Kernel` on tensors in a virtual GPU's own memory. Run this file alone: it gives torch a DLPack table."""

import ctypes
import gc
import weakref
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object

import numpy as np
import pytest
import torch

from longshore import Kernel, Sampler

SOURCE = """struct Args { const float* x; float* out; float factor; };
LS_KERNEL(scale, Args, 4) { args.out[threadIdx.x] = args.x[threadIdx.x] * args.factor; }"""
SCALE = Kernel(SOURCE, "scale")


class Described(ctypes.Structure):
    _fields_ = (
        *[("data", c_void_p), ("device_type", c_int32), ("device", c_int32), ("axes", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
    )


@ctypes.PYFUNCTYPE(c_int, py_object, POINTER(Described))
def describe(tensor, out):
    tensor.lists = [(c_int64 * len(tensor.shape))(*numbers) for numbers in (tensor.shape, tensor.stride())]
    device = (10, tensor.get_device()) if tensor.is_cuda else (1, 0)
    dtype = 2 if tensor.dtype == torch.float32 else 0, 8 * tensor.itemsize, 1
    out[0] = Described(tensor.data_ptr(), *device, len(tensor.shape), *dtype, *tensor.lists, 0)
    return 0


TABLE, NAME = (c_void_p * 7)(1, 0, 0, 0, 0, ctypes.cast(describe, c_void_p), 0), b"dlpack_exchange_api"
new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
torch.Tensor.__dlpack_c_exchange_api__ = new_capsule(TABLE, NAME, None)
torch.Tensor.record_stream = lambda tensor, stream: vars(tensor).setdefault("streams", []).append(stream.cuda_stream)
torch.Storage.resizable = lambda storage: not hasattr(storage, "is_foreign")


def floats(value, device=0):
    return torch.Tensor(np.full(4, value, np.float32), device)


def result(tensor):
    torch.call("hipSetDevice", tensor.get_device())
    torch.cuda.synchronize()
    return tensor.numpy().tolist()


def test_the_launch_is_on_its_tensors_gpu_and_takes_no_others():
    for device in (1, 0):
        out = floats(0, device)
        SCALE.launch(1, 4, factor=2, x=floats(3, None), out=out)
        assert result(out) == [6] * 4
    with pytest.raises(ValueError, match="out: it is on hip:1, but the launch is on hip:0"):
        SCALE.launch(1, 4, x=floats(3), out=floats(0, 1), factor=2)
    with pytest.raises(ValueError, match="x: it is on hip:0, but the launch is on hip:1"):
        SCALE.launch(1, 4, stream=torch.cuda.Stream(1), x=floats(3), out=floats(0), factor=2)
    with pytest.raises(TypeError, match="x: expected an array of float32, found one of int32"):
        SCALE.launch(1, 4, x=torch.Tensor(np.zeros(4, np.int32), 0), out=floats(0), factor=2)
    read = Kernel("struct Args { float* out; ls::Sampler image; }; LS_KERNEL(k, Args, 1) {}", "k")
    with pytest.raises(ValueError, match="image: it is on hip:1, but the launch is on hip:0"):
        read.launch(1, 1, out=floats(0), image=Sampler(floats(0, 1)))


def test_torch_is_told_once_of_each_stream_that_uses_a_tensor():
    x, out, (current, given) = floats(3), floats(0), (torch.cuda.Stream(), torch.cuda.Stream())
    for _ in range(2):
        SCALE.launch(1, 4, x=x, out=out, factor=2)
    with torch.cuda.stream(current):
        for stream in (None, None, given, given):
            SCALE.launch(1, 4, stream=stream, x=x, out=out, factor=2)
    assert x.streams == [0, current.cuda_stream, given.cuda_stream] and result(out) == [6] * 4

    # Other memory under the same object.
    x._storage = floats(4)._storage
    SCALE.launch(1, 4, stream=given, x=x, out=out, factor=2)
    assert len(x.streams) == 4 and result(out) == [8] * 4

    # Another storage at the same address, as after the first was resized to nothing.
    first, x._storage = x._storage, floats(5)._storage
    first.pointer, x._storage.pointer = x._storage.pointer, first.pointer
    SCALE.launch(1, 4, stream=given, x=x, out=out, factor=2)
    assert len(x.streams) == 5 and result(out) == [8] * 4


def test_a_launch_leaves_no_reference_that_swap_tensors_would_refuse():
    x = floats(3)
    storage = weakref.ref(x.untyped_storage())
    SCALE.launch(1, 4, x=x, out=x, factor=2)
    assert x.streams == [0] and result(x) == [6] * 4 and not weakref.getweakrefs(x)
    del x
    assert storage() is None


def test_a_negated_number_is_refused_where_a_plain_one_was():
    x, out = torch.Tensor(np.ones(1, np.float32), 0), floats(0)
    SCALE.launch(1, 1, x=x, out=out, factor=2)
    x.is_neg = lambda: True
    with pytest.raises(TypeError, match="x: its memory does not hold its values"):
        SCALE.launch(1, 1, x=x, out=out, factor=2)


@pytest.mark.parametrize("device", [0, None])
def test_memory_that_torch_will_not_keep_is_held_until_the_kernel_ends(device):
    x, out, stream = floats(3, device), floats(0), torch.cuda.Stream()
    x.untyped_storage().is_foreign, alive = True, weakref.ref(x.untyped_storage())
    SCALE.launch(1, 4, x=out, out=out, factor=1)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)
        SCALE.launch(1, 4, x=x, out=out, factor=2)
    del x
    assert alive() is not None and result(out) == [6] * 4
    SCALE.launch(1, 4, x=out, out=out, factor=1)
    assert alive() is None


@pytest.mark.parametrize("arguments", [None, "heavy"])
def test_a_graph_replays_a_launch_and_keeps_its_kernel(arguments):
    scale, x, stream = Kernel(SOURCE, "scale"), floats(1), torch.cuda.Stream()
    handle, graph, replay = c_void_p(stream.cuda_stream), c_void_p(), c_void_p()
    torch.call("hipStreamBeginCapture", handle, 0)
    scale.launch(1, 4, stream=stream, arguments=arguments, x=x, out=x, factor=2)
    torch.call("hipStreamEndCapture", handle, byref(graph))
    del scale
    gc.collect()
    torch.call("hipGraphInstantiate", byref(replay), graph, None, None, ctypes.c_size_t())
    for _ in range(3):
        torch.call("hipGraphLaunch", replay, handle)
    assert result(x) == [8] * 4
