"""Times the host's share of a launch from Python, beside CuPy's `RawKernel` where that is installed.

    python benches/launch.py [--rounds N]

The kernel adds two arrays of 256 floats into a third. Each round times 200 launches by each rival in turn, which the
driver's queue takes without waiting, and then lets the GPU catch up. Times are medians of the rounds, in microseconds a
launch. CuPy is timed with its own arrays, and with the addresses of the tensors, of which it then checks nothing.
"""

import argparse
import importlib.util
import statistics
import timeit
from contextlib import ExitStack
from typing import Any

import torch
from report import Tables

import longshore

COUNT, LAUNCHES = 256, 200
OURS = """struct Args { const float* x; const float* y; float* out; i64 count; };
LS_KERNEL(add, Args, 256) {
  for (i64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) args.out[i] = args.x[i] + args.y[i];
}"""
CUPYS = """extern "C" __global__ void add(const float* x, const float* y, float* out, long long count) {
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    out[i] = x[i] + y[i];
}"""

# Each rival's launch, and how it makes a new output.
RIVALS = {
    "Longshore": ("ours.launch(1, 256, x=x, y=y, out=out, count=256)", "out = torch.empty_like(x)"),
    "CuPy": ("cupys((1,), (256,), (own_x, own_y, own_out, 256))", "own_out = cupy.empty_like(own_x)"),
    "CuPy, on tensors": (
        "cupys((1,), (256,), (x.data_ptr(), y.data_ptr(), out.data_ptr(), 256))",
        "out = torch.empty_like(x)",
    ),
    "torch.add": ("torch.add(x, y, out=out)", "out = torch.empty_like(x)"),
}
# Whether it has a stream of its own, and a new output for each launch.
CASES = {"the default stream": (False, False), "another stream": (True, False), "with a new output": (False, True)}


def prepare() -> dict[str, Any]:
    """The names that the launches use. Each rival's result is checked."""
    x, y, out = (torch.randn(COUNT, device="cuda") for _ in range(3))
    names = {"torch": torch, "x": x, "y": y, "out": out, "ours": longshore.Kernel(OURS, "add")}
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        names |= {"cupy": cupy, "cupys": cupy.RawKernel(CUPYS, "add")}
        names |= {f"own_{name}": cupy.from_dlpack(names[name]) for name in ("x", "y", "out")}
    for launch, _ in rivals(names).values():
        out.zero_()
        exec(launch, names)
        assert torch.equal(out, x + y), launch
    return names


def rivals(names: dict[str, Any]) -> dict[str, tuple[str, str]]:
    return {rival: lines for rival, lines in RIVALS.items() if "cupy" in names or "CuPy" not in rival}


def measure(names: dict[str, Any], has_stream: bool, makes_output: bool, rounds: int) -> dict[str, float]:
    lines = {rival: f"{make}; {launch}" if makes_output else launch for rival, (launch, make) in rivals(names).items()}
    timers = {rival: timeit.Timer(line, globals=names) for rival, line in lines.items()}
    times: dict[str, list[float]] = {rival: [] for rival in timers}
    with ExitStack() as streams:
        if has_stream:
            streams.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            if "cupy" in names:
                streams.enter_context(names["cupy"].cuda.Stream(non_blocking=True))
        for _ in range(3 + rounds):
            for rival, timer in timers.items():
                times[rival].append(timer.timeit(LAUNCHES))
                torch.cuda.synchronize()
    return {rival: 1e6 * statistics.median(own[3:]) / LAUNCHES for rival, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=201)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU that torch can use")

    names, tables = prepare(), Tables()
    title = f"Host time of a launch with three arrays on {torch.cuda.get_device_name()}, in microseconds"
    for case, choices in CASES.items():
        row = measure(names, *choices, options.rounds)
        tables[title][case] = {rival: f"{microseconds:.2f}" for rival, microseconds in row.items()}
    print(tables)


if __name__ == "__main__":
    main()
