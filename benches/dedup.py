"""Times index dedup beside `torch.unique`, and beside FBGEMM where its GPU build is installed.

    python benches/dedup.py [--device cpu] [--json] [CASE ...]

Times are medians, in microseconds from the call in Python to an idle device. `torch.unique` is given keys that are
already linearised, and returns only the unique keys and the inverse. Each case's results are checked against it.
"""

import argparse
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from dedup_cases import AWKWARD, CASES, batch

from longshore import jagged


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    wait, runs = (torch.cuda.synchronize, 21) if device.type == "cuda" else (lambda: None, 5)
    times = []
    for _ in range(3 + runs):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[3:])


def graph_microseconds(call: Callable[[], object], replays: int = 20) -> float:
    """The GPU's time alone, from replays of a graph that follow each other."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        call()
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / replays


def measure(arrays: list[torch.Tensor], with_fbgemm: bool) -> dict[str, float]:
    bases, groups, offsets, ids = arrays
    batch_size = (len(offsets) - 1) // (len(bases) - 1)
    keys = ids + bases[:-1].repeat_interleave(offsets[::batch_size].diff())
    weights = torch.rand(len(ids), device=ids.device)

    _, starts, unique, reverse = jagged.unique_indices(*arrays)
    _, inverse, counts = torch.unique(keys, return_inverse=True, return_counts=True)
    assert torch.equal(reverse, inverse) and torch.equal(unique[reverse], ids) and starts[-1] == len(counts)
    assert torch.equal(jagged.acc_weights_and_counts(weights, reverse, len(unique))[:, 1], counts.float())

    calls = {
        "longshore": lambda: jagged.unique_indices(*arrays),
        "torch.unique": lambda: torch.unique(keys, return_inverse=True),
        "unsorted": lambda: jagged.unique_indices(*arrays, sorted=False),
        "hash sizes": lambda: jagged.hash_size_cumsum(offsets, ids, batch_size),
        "weights": lambda: jagged.acc_weights_and_counts(weights, reverse, len(unique)),
    }
    if with_fbgemm:
        calls["FBGEMM"] = lambda: torch.ops.fbgemm.jagged_unique_indices(*arrays)
        calls["its sizes"] = lambda: torch.ops.fbgemm.jagged_hash_size_cumsum(offsets, ids, batch_size)
        calls["its weights"] = lambda: torch.ops.fbgemm.jagged_acc_weights_and_counts(weights, reverse, len(unique))
    row = {"ids": len(ids), "unique": len(unique)}
    row |= {name: microseconds(call, ids.device) for name, call in calls.items()}
    if ids.is_cuda:
        deduplicator = jagged.Deduplicator(bases, groups, max_ids=len(ids))
        row["graph"] = graph_microseconds(lambda: deduplicator.enqueue(offsets, ids))
        row["unsorted graph"] = graph_microseconds(lambda: deduplicator.enqueue(offsets, ids, sorted=False))
        row["workspace MiB"] = deduplicator.workspace_bytes / 2**20
    return row


def has_fbgemm(device: torch.device) -> bool:
    if device.type != "cuda" or not importlib.util.find_spec("fbgemm_gpu"):
        return False
    importlib.import_module("fbgemm_gpu")
    return torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::jagged_unique_indices", "CUDA")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | AWKWARD))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", action="store_true", help="print one object for each case")
    options = parser.parse_args()
    names = options.cases or list(CASES | AWKWARD)
    if unknown := set(names) - set(CASES | AWKWARD):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device.index or 0)

    with ThreadPoolExecutor() as pool:
        batches = list(pool.map(batch, names))
    for name, arrays in zip(names, batches, strict=True):
        row = measure([torch.from_numpy(array).to(options.device) for array in arrays], has_fbgemm(options.device))
        if options.json:
            print(json.dumps({"case": name, **row}), flush=True)
            continue
        widths = {column: max(len(column), 10) for column in row}
        if name == names[0]:
            print(f"{'case':16}", *(f"{column:>{width}}" for column, width in widths.items()))
        print(f"{name:16}", *(f"{row[column]:>{width},.0f}" for column, width in widths.items()), flush=True)


if __name__ == "__main__":
    main()
