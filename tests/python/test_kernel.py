"""`longshore.Kernel`, against torch. On the virtual GPU, run this file alone: its tensors are then pinned ones."""

import ctypes
import gc
import os
import runpy
import struct
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import longshore
from longshore import Kernel, Sampler

EXAMPLE = Path(__file__).parents[2] / "examples/rms_norm.py"
IS_VIRTUAL = "VGPU_ARCH" in os.environ
NARROW = {"f16": torch.float16, "bf16": torch.bfloat16, "f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
WHOLE = {f"{sign[0]}{bits}": getattr(torch, f"{sign}{bits}") for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
TYPES = NARROW | WHOLE | {"float": torch.float32, "double": torch.float64, "bool": torch.bool}

SCALE = """struct Args { const float* x; float* out; u32 count; float factor; };
LS_KERNEL(scale, Args, 256) {
  for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) args.out[i] = args.x[i] * args.factor;
}"""


def kernel(fields, body, **options):
    return Kernel(f"struct Args {{ {fields} }};\nLS_KERNEL(k, Args, 256) {{ {body} }}", "k", **options)


def pinned(tensor):
    return longshore.pinned_zeros(tensor.shape, tensor).copy_(tensor)


class RealGpu:
    def __call__(self, tensor):
        return tensor.cuda()

    def fetch(self, tensor):
        torch.cuda.synchronize()
        return tensor.cpu()


class VirtualGpu:
    def __call__(self, tensor):
        return pinned(tensor)

    def fetch(self, tensor):
        assert ctypes.CDLL("libamdhip64.so.6").hipDeviceSynchronize() == 0
        return tensor


@pytest.fixture
def gpu(monkeypatch):
    if not IS_VIRTUAL:
        if not torch.cuda.is_available():
            assert not os.environ.get("LONGSHORE_TEST_GPUS"), "torch finds no GPU"
            pytest.skip("it needs a GPU, real or virtual")
        torch.cuda.init()
        return RealGpu()
    # All that Longshore asks of ROCm's torch about tensors on the host.
    monkeypatch.setattr(torch.version, "hip", "6.3")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
    return VirtualGpu()


def on_real_gpu(test):
    return pytest.mark.skipif(IS_VIRTUAL, reason="it needs torch's own streams")(pytest.mark.gpu(test))


@pytest.fixture
def architecture():
    """One whose compiler is at hand."""
    return os.environ.get("VGPU_ARCH", "gfx942" if torch.version.hip else "sm_90")


@pytest.fixture(scope="module")
def scale():
    return Kernel(SCALE, "scale")


def assert_same_bits(found, expected):
    """But for which NaN a NaN is."""
    is_nan, whole = expected.float().isnan(), getattr(torch, f"int{8 * expected.itemsize}")
    assert torch.equal(found.float().isnan(), is_nan)
    assert torch.equal(found.view(whole)[~is_nan], expected.view(whole)[~is_nan])


# The widest row needs more than 48 KiB of shared memory.
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (70, 300), (3, 30_001)])
def test_the_example_agrees_with_torch(gpu, rows, width):
    torch.manual_seed(0)
    (x, residual, out), weight = torch.randn(3, rows, width).bfloat16(), torch.randn(width).bfloat16()
    arrays = [gpu(array) for array in (x, residual, weight, out)]
    runpy.run_path(EXAMPLE)["add_rms_norm"](*arrays)
    assert torch.equal(gpu.fetch(arrays[1]), x + residual)
    expected = torch.nn.functional.rms_norm((x + residual).float(), [width], weight.float(), 1e-6).bfloat16()
    torch.testing.assert_close(gpu.fetch(arrays[3]), expected, rtol=2**-7, atol=0)
    assert (gpu.fetch(arrays[3]) != expected).float().mean() < 0.01


@pytest.mark.skipif(IS_VIRTUAL, reason="it makes tensors on the GPU")
def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert ("agrees" if torch.cuda.is_available() else "There is no GPU") in capsys.readouterr().out


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_convert_as_torch_does(gpu, name):
    dtype = NARROW[name]
    convert = kernel(
        "const T* narrow; float* widened; const float* wide; T* narrowed; u32 patterns, count; T one;",
        """for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) {
             if (i < args.patterns) args.widened[i] = float(args.narrow[i]);
             args.narrowed[i] = i == 0 ? args.one : T(args.wide[i]);
           }""",
        defines={"T": name},
    )
    patterns = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    values = patterns.float()
    # Each value, the midpoint to the next and the floats on either side of that, and floats of every size.
    middles = (values + (values - values.roll(1)) / 2).view(torch.int32)
    noise = torch.randint(-(2**31), 2**31, (10_000,), generator=torch.Generator().manual_seed(0)).int()
    wide = torch.cat([values.view(torch.int32), middles - 1, middles, middles + 1, noise]).view(torch.float32)
    fields = {"narrow": gpu(patterns), "widened": gpu(torch.zeros(len(patterns))), "patterns": len(patterns)}
    fields |= {"wide": gpu(wide), "narrowed": gpu(torch.zeros(len(wide)).to(dtype))}

    convert.launch(16, 256, **fields, count=len(wide), one=0)
    assert_same_bits(gpu.fetch(fields["widened"]), values)
    assert_same_bits(gpu.fetch(fields["narrowed"]), wide.to(dtype))
    # The host narrows a field's number.
    for one in [-0.0, 1.0625, 1.1875, -1e-7, 3e-3, 1e-40, 464, 465, 61_440, -65_520, 1e39, float("nan")]:
        convert.launch(1, 1, **fields, count=1, one=one)
        assert_same_bits(gpu.fetch(fields["narrowed"])[:1], torch.tensor([one], dtype=torch.float64).float().to(dtype))


def test_every_type_travels_as_a_number_and_takes_only_its_own_arrays(gpu):
    store = kernel(
        "".join(f"{name} {name}_value; {name}* {name}_out;" for name in TYPES),
        "".join(f"*args.{name}_out = args.{name}_value;" for name in TYPES),
    )
    outs = {f"{name}_out": gpu(torch.zeros(1).to(dtype)) for name, dtype in TYPES.items()}
    for end, others in [("min", -1.5), ("max", np.float32(2))]:
        values = {name: getattr(torch.iinfo(TYPES[name]), end) if name in WHOLE else others for name in TYPES}
        values["bool"] = end == "max"
        fields = {f"{name}_value": value for name, value in values.items()} | outs
        store.launch(1, 1, **fields)
        assert {name: gpu.fetch(outs[f"{name}_out"]).item() for name in TYPES} == values
        for name in WHOLE:
            with pytest.raises(ValueError, match=rf"{name}_value: -?\d+ does not fit in"):
                store.launch(1, 1, **fields | {f"{name}_value": values[name] + (1 if end == "max" else -1)})
    for field in outs:
        for other in outs.keys() - {field}:
            with pytest.raises(TypeError, match=f"{field}: expected an array of"):
                store.launch(1, 1, **fields | {field: outs[other]})


@pytest.mark.parametrize("arguments", [None, "light", "heavy", "global"])
def test_arrays_structs_and_null_travel_each_way(gpu, arguments):
    gather = kernel(
        "i64* out; const i64* inputs[2]; u16 grid[20][20]; struct { i32 a, b; } pair; const void* nothing;",
        """const i64 found[] = {*args.inputs[0], *args.inputs[1], args.grid[19][18], args.pair.b,
                                args.nothing == nullptr, LS_ARGUMENT_PATH};
           for (u32 i = 0; i < 6; ++i) args.out[i] = found[i];""",
    )
    out, inputs = gpu(torch.zeros(6, dtype=torch.int64)), [gpu(torch.tensor([7])), pinned(torch.tensor([8])).numpy()]
    fields = {"out": out, "inputs": inputs, "grid": [*range(400)], "pair": struct.pack("ii", 1, -2), "nothing": None}
    gather.launch(1, 1, arguments=arguments, **fields)
    assert gpu.fetch(out).tolist() == [7, 8, 398, -2, 1, {"light": 0, "global": 2}.get(arguments, 1)]
    for change, message in [
        ({"inputs": inputs[:1]}, "inputs: expected 2 values, found 1"),
        ({"inputs": [out, 0]}, r"inputs\[1\]: expected a torch tensor or a numpy array"),
        ({"grid": 0}, "grid: expected a list or tuple of 400"),
        ({"pair": b"1"}, "pair: expected 8 bytes, found 1"),
        ({"pair": (1, 2)}, "pair: expected its 8 bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gather.launch(1, 1, **fields | change)


def test_the_policy_caps_the_grid(gpu):
    blocks, out = kernel("i32* out;", "*args.out = gridDim.x;"), gpu(torch.zeros(1, dtype=torch.int32))
    blocks.launch(30_000, 1, policy="cap_on_overflow", out=out)
    assert gpu.fetch(out).item() == 30_000
    blocks.launch(30_000, 1, policy="always_cap", out=out)
    assert gpu.fetch(out).item() in range(64, 30_000, 64)


def test_a_kernel_reads_a_sampler(gpu):
    read = kernel("ls::Sampler image; float x; float* out;", "*args.out = ls::sample(args.image, args.x, 0.75f);")
    pixels, out = torch.tensor([[0.0, 0.0], [4.0, 8.0]]), gpu(torch.zeros(1))
    for image, x, expected in [
        (Sampler(pixels), 1.25, 8),
        (Sampler(pixels.numpy()[1], addressing="wrap"), 1.25, 4),
        (Sampler(gpu(pixels), filter="linear"), 0.5, 6),
        (Sampler(pixels, addressing="border", computed=True), 1.25, 0),
    ]:
        read.launch(1, 1, image=image, x=x, out=out)
        assert gpu.fetch(out).item() == expected
    with pytest.raises(TypeError, match=r"image: expected a longshore\.Sampler"):
        read.launch(1, 1, image=pixels, x=0, out=out)
    for bad in [pixels.double(), pixels.t(), pixels[None], pixels[:0]]:
        with pytest.raises((TypeError, ValueError), match="pixels: "):
            Sampler(bad)


def test_mistakes_are_refused_before_anything_runs(gpu, scale):
    x, out = gpu(torch.ones(4)), gpu(torch.zeros(4))
    read_only = pinned(torch.ones(4)).numpy()
    read_only.flags.writeable = False
    fields = {"x": x, "out": out, "count": 4, "factor": 2}
    for change, error, message in [
        ({"outt": out}, TypeError, r"scale has the fields \(x, out, count, factor\): outt is unknown"),
        ({"x": x.double()}, TypeError, "x: expected an array of float32, found one of float64"),
        ({"x": x.data_ptr()}, TypeError, "x: expected a torch tensor or a numpy array"),
        ({"x": x[::2]}, ValueError, "x: it is not contiguous"),
        ({"x": x[:1].expand(4)}, ValueError, "x: it is not contiguous"),
        ({"x": x._neg_view()}, TypeError, "x: its memory does not hold its values"),
        ({"x": x.to_sparse()}, TypeError, "x: it is not a plain strided tensor"),
        ({"x": x.to("meta")}, TypeError, "x: tensors on meta are not supported"),
        ({"x": torch.ones(4)}, ValueError, "x: it is ordinary host memory"),
        ({"out": read_only}, ValueError, "out: it is read-only"),
        ({"count": 4.0}, TypeError, "count: expected an int"),
        ({"count": True}, TypeError, "count: expected an int"),
        ({"count": torch.tensor(4)}, TypeError, "count: expected an int"),
        ({"factor": "2"}, TypeError, "factor: expected a float"),
        ({"shared_bytes": 1 << 20}, ValueError, r"shared_bytes: 1048576 is too much: \w+:0 gives a block \d+"),
        ({"arguments": "fast"}, ValueError, "arguments: expected one of"),
        ({"stream": 0}, TypeError, "stream: expected a torch.cuda.Stream"),
    ]:
        with pytest.raises(error, match=message):
            scale.launch(1, 32, **fields | change)
    with pytest.raises(TypeError, match="factor is missing"):
        scale.launch(1, 32, x=x, out=out, count=4)
    with pytest.raises(ValueError, match="threads: scale takes 1 to"):
        scale.launch(1, 2048, **fields)
    with pytest.raises(TypeError, match="blocks and threads by position"):
        scale.launch(blocks=1, threads=32, **fields)
    with pytest.raises(ValueError, match="x: its address is no multiple of 16"):
        kernel("const float4* x;", "").launch(1, 1, x=x[1:])
    scale.launch(0, 32, **fields)
    scale.launch(1, 32, x=x[:0], out=out[:0], count=0, factor=2)
    assert not gpu.fetch(out).any()
    scale.launch(1, 32, **fields | {"x": read_only, "count": np.int64(4)})
    assert gpu.fetch(out).tolist() == [2] * 4


def test_a_source_is_checked_with_no_gpu(architecture):
    assert Kernel(SCALE, "scale").cross_compile(architecture).startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"(?s)scale\.cu[(:]3\b.*faktor"):
        Kernel(SCALE.replace("args.factor", "args.faktor"), "scale").cross_compile(architecture)
    with pytest.raises(RuntimeError, match="no kernel named scales"):
        Kernel(SCALE, "scales").cross_compile(architecture)
    with pytest.raises(ValueError, match="stream: launch has an option of this name"):
        kernel("u32 stream;", "").cross_compile(architecture)
    with pytest.raises(ValueError, match="architecture: expected one like"):
        Kernel(SCALE, "scale").cross_compile("h100")


def test_a_vendors_own_name_gets_a_hint_either_way(architecture, capfd):
    nvidias, amds = "__shfl_xor_sync(~0u, 1, 1)", "__shfl_xor(1, 1)"
    own, other = (nvidias, amds) if architecture.startswith("sm_") else (amds, nvidias)
    # The warning comes with a compilation, so the source is one that no cache holds.
    kernel("i32* out;", f"*args.out = {own}; /* {time.time()} */").cross_compile(architecture)
    assert "write ls::shuffle" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match=r"hint: only \w+'s compiler may know `__shfl_xor\w*`: write ls::shuffle"):
        kernel("i32* out;", f"*args.out = {other};").cross_compile(architecture)


def test_defines_and_options_reach_the_compiler(architecture):
    check = 'static_assert(N == 3 && ON && SCALE == -0.5 && sizeof(T) == 2 && FROM_OPTION == LS_NVIDIA + 1, "");'
    defines = {"N": 3, "ON": True, "SCALE": -0.5, "T": "bf16"}
    options = {"cuda": ["-DFROM_OPTION=2"], "hip": ["-DFROM_OPTION=1"]}
    kernel("", check, defines=defines, options=options).cross_compile(architecture)
    with pytest.raises(RuntimeError, match="FROM_OPTION"):
        kernel("", check, defines=defines).cross_compile(architecture)
    with pytest.raises(ValueError, match=r"N: .* must consist of letters"):
        kernel("", "", defines={"N": "1; f()"})
    with pytest.raises(TypeError, match="N: expected a number or a str"):
        kernel("", "", defines={"N": None})
    with pytest.raises(ValueError, match="options: expected one of"):
        kernel("", "", options={"nvidia": []})


@pytest.mark.skipif(IS_VIRTUAL or torch.cuda.is_available(), reason="there is a GPU")
def test_a_launch_with_no_gpu_says_so(scale):
    with pytest.raises(RuntimeError, match="torch finds none"):
        scale.launch(1, 1, x=torch.ones(1), out=torch.ones(1), count=1, factor=1)


def busy_stream(scale):
    """One with a quarter of a second of work. Loading the kernel would wait for that, so it is loaded first."""
    scale.launch(0, 1, x=None, out=None, count=0, factor=0)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
    return stream


@on_real_gpu
@pytest.mark.parametrize("is_given", [False, True])
def test_a_launch_follows_its_streams_work(scale, is_given):
    x, out = torch.zeros(2, 4, device="cuda")
    stream = busy_stream(scale)
    with torch.cuda.stream(stream):
        x.fill_(3)
    with torch.cuda.stream(None if is_given else stream):
        scale.launch(1, 32, stream=stream if is_given else None, x=x, out=out, count=4, factor=2)
    stream.synchronize()
    assert out.tolist() == [6] * 4


@on_real_gpu
def test_a_dropped_tensors_memory_outlasts_the_kernel_and_its_object_need_not(scale):
    x, out = torch.full((1 << 22,), 3.0, device="cuda"), torch.zeros(4, device="cuda")
    stream, address, alive = busy_stream(scale), x.data_ptr(), weakref.ref(x)
    scale.launch(1, 32, stream=stream, x=x, out=out, count=4, factor=2)
    del x
    others = [torch.zeros(1 << 22, device="cuda") for _ in range(4)]
    assert alive() is None
    assert stream.query() or address not in [other.data_ptr() for other in others]
    stream.synchronize()
    assert out.tolist() == [6] * 4


@on_real_gpu
def test_a_pinned_array_is_held_until_the_kernel_ends(scale):
    out = torch.zeros(4, device="cuda")
    x = pinned(torch.ones(4)).numpy()
    stream, alive = busy_stream(scale), weakref.ref(x)
    scale.launch(1, 32, stream=stream, x=x, out=out, count=4, factor=2)
    del x
    assert alive() is not None
    stream.synchronize()
    scale.launch(1, 32, x=out, out=out, count=4, factor=2)
    assert alive() is None and out.tolist() == [4] * 4


@on_real_gpu
def test_unusual_tensors_are_taken_or_refused(scale):
    out = torch.zeros(4, device="cuda")
    subclass, ones = type("Subclass", (torch.Tensor,), {}), torch.ones(4, device="cuda")
    for n, x in enumerate([torch.nn.Parameter(ones), ones.as_subclass(subclass), torch.from_dlpack(ones)], 1):
        scale.launch(1, 32, x=x, out=out, count=4, factor=n)
        assert out.tolist() == [n] * 4
    shrunk = torch.ones(8, device="cuda")[4:]
    scale.launch(1, 32, x=shrunk, out=out, count=4, factor=1)
    shrunk.untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError), match="x: "):
        scale.launch(1, 32, x=shrunk, out=out, count=4, factor=1)


@on_real_gpu
@pytest.mark.parametrize("arguments", [None, "heavy", "global"])
def test_a_graph_replays_a_launch_and_keeps_its_kernel(arguments):
    scale, graph, x = Kernel(SCALE, "scale"), torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph):
        out = torch.empty_like(x)
        scale.launch(1, 32, arguments=arguments, shared_bytes=60_000, x=x + 1, out=out, count=4, factor=2)
    del scale
    gc.collect()
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert out.tolist() == [2 * value + 2] * 4
