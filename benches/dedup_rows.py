"""Times `jagged.expand` and `jagged.sum_rows` beside torch's ways and TorchRec's two opt-in ones.

    python benches/dedup_rows.py [--device cpu] [--widths N,N] [--sorted-select FILE] [CASE ...]

Times are medians, in microseconds from the call in Python to an idle device, with all that a call allocates, clears or
sorts. The floor is one pass over both sets of rows and `reverse`. Each case's results are checked against torch's.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from dedup_cases import AWKWARD, CASES, batch
from report import Tables

from longshore import jagged

USUAL = ["dlrm-8k", "dlrm-8k-uniform", "sequences", "raw-ids"]
Call = Callable[[], object]


def microseconds(call: Call, device: torch.device) -> float:
    """After one call to warm up. A slow call is repeated less often."""
    wait, seconds, least = (torch.cuda.synchronize, 0.05, 1) if device.type == "cuda" else (lambda: None, 0.5, 3)
    times = []
    while len(times) <= least or (len(times) <= 21 and sum(times[1:]) < seconds):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:])


def deterministic_microseconds(call: Call, device: torch.device) -> float:
    """In this mode torch also fills each new tensor, ours too."""
    torch.use_deterministic_algorithms(True)
    try:
        return microseconds(call, device)
    finally:
        torch.use_deterministic_algorithms(False)


def check(rows: torch.Tensor, values: torch.Tensor, reverse: torch.Tensor) -> None:
    """On a few columns at each end, which spares time and memory."""
    ends = [0, 1, -2, -1]
    assert torch.equal(jagged.expand(rows, reverse)[:, ends], rows[:, ends][reverse])
    exact = rows[:, ends].double().zero_().index_add_(0, reverse, values[:, ends].double())
    sums = jagged.sum_rows(values, reverse, len(rows))[:, ends].double()
    torch.testing.assert_close(sums, exact, rtol=torch.finfo(rows.dtype).eps, atol=0.01)


def measure(
    rows: torch.Tensor, values: torch.Tensor, reverse: torch.Tensor, sorted_select: Any
) -> dict[str, dict[str, float]]:
    spread = reverse[:, None].expand(values.shape)
    expand = {
        "Longshore": lambda: jagged.expand(rows, reverse),
        "index_select": lambda: rows.index_select(0, reverse),
        "indexing": lambda: rows[reverse],
        "TorchRec's gather": lambda: rows.gather(0, spread),
    }
    sums = {
        "Longshore": lambda: jagged.sum_rows(values, reverse, len(rows)),
        "index_add_": lambda: torch.zeros_like(rows).index_add_(0, reverse, values),
        "embedding backward": lambda: torch.ops.aten.embedding_dense_backward(values, reverse, len(rows), -1, False),
        "TorchRec's gather": lambda: torch.zeros_like(rows).scatter_add_(0, spread, values),
    }
    if sorted_select:
        sums["TorchRec's sorted"] = lambda: sorted_select._sorted_segment_reduce_backward(values, reverse, len(rows))
    return {
        "expand": {name: microseconds(call, rows.device) for name, call in expand.items()},
        "sum_rows": {name: microseconds(call, rows.device) for name, call in sums.items()},
        "sum_rows, deterministic": {
            name: deterministic_microseconds(sums[name], rows.device) for name in list(sums)[:3]
        },
    }


def cells(times: dict[str, float], floor: float | None) -> dict[str, str]:
    ours, *peers = times.values()
    row = {name: f"{time:,.0f}" for name, time in times.items()} | {"faster than the best": f"{min(peers) / ours:.2f}x"}
    return row | ({"floor": f"{floor:,.0f}", "over the floor": f"{ours / floor:.2f}x"} if floor else {})


def load(file: str) -> Any:
    """By itself, so that it need not be of a TorchRec that runs with this torch."""
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=USUAL, help=", ".join(CASES | AWKWARD))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--widths", type=lambda text: [*map(int, text.split(","))], default="128,16,512")
    parser.add_argument(
        "--tb-per-s", type=float, default=3.0, help="the GPU's memory, for the floor; an H100's by default"
    )
    parser.add_argument(
        "--sorted-select", type=load, metavar="FILE", help="TorchRec 1.9's modules/sorted_index_select.py"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES | AWKWARD):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    device, on_gpu = options.device, options.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)

    with ThreadPoolExecutor() as pool:
        batches = pool.map(batch, options.cases)
    found = [jagged.unique_indices(*(torch.from_numpy(array).to(device) for array in arrays))[2:] for arrays in batches]
    for width in options.widths:
        tables = Tables()
        for name, (unique, reverse) in zip(options.cases, found, strict=True):
            for dtype in "float32", "bfloat16":
                like = {"dtype": getattr(torch, dtype), "device": device}
                rows, values = (torch.empty(len(ids), width, **like).uniform_(-1, 1) for ids in (unique, reverse))
                floor = (rows.nbytes + values.nbytes + reverse.nbytes) / options.tb_per_s / 1e6 if on_gpu else None
                check(rows, values, reverse)
                for title, times in measure(rows, values, reverse, options.sorted_select).items():
                    tables[f"{title}: rows of {width}"][f"{name}, {dtype}"] = cells(times, floor)
                del rows, values
        print(tables, flush=True)


if __name__ == "__main__":
    main()
