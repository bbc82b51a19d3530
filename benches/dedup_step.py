"""Times a TorchRec training step of a sharded `EmbeddingCollection` on one device, with each dedup and with none.

    python benches/dedup_step.py [--device cpu] [--width N] [--max-rows N] [CASE ...]

A step looks up a batch, puts each id's row through a linear head to a loss, and goes back through both, with FBGEMM's
fused SGD on float32 tables. Times are medians in microseconds, to an idle device. The profile of one more step follows.
On a GPU it needs FBGEMM's GPU build. Its CPU build cannot dedup.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from dedup import has_fbgemm
from dedup_cases import CASES, batch
from report import Tables
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise

from longshore.integrations import torchrec as integration

RUNS, PROFILED_LINES = 31, 8


def configs(case: str, width: int, max_rows: int) -> list[Any]:
    return [
        torchrec.EmbeddingConfig(
            name=f"t{t}",
            num_embeddings=min(rows, max_rows),
            embedding_dim=width,
            feature_names=[f"t{t}f{f}" for f in range(len(features))],
        )
        for t, (rows, features) in enumerate(CASES[case].tables)
    ]


def loader(case: str, tables: list[Any], max_rows: int, device: torch.device) -> Callable[[], Any]:
    """Gives the batch as a new `KeyedJaggedTensor` each time, since one remembers what was computed from it."""
    _, _, offsets, ids = batch(case)
    keys = [feature for table in tables for feature in table.feature_names]
    per_key = np.diff(offsets[:: CASES[case].samples]).tolist()
    ids, lengths = (torch.from_numpy(array).to(device) for array in (ids % max_rows, np.diff(offsets)))
    return lambda: torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths, length_per_key=per_key)


def sharded(tables: list[Any], way: str, device: torch.device) -> Any:
    module = torchrec.EmbeddingCollection(tables, device=torch.device("meta"), use_gather_select="gather" in way)
    if "sorted" in way:
        module.set_use_sorted_select(True)
    sharder = EmbeddingCollectionSharder(fused_params={"learning_rate": 0.01}, use_index_dedup=way != "no dedup")
    whole = {table.name: table_wise(rank=0, compute_kernel="fused") for table in tables}
    plan = construct_module_sharding_plan(module, whole, sharder, local_size=1, world_size=1, device_type=device.type)
    return sharder.shard(module, plan, torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD), device)


def measure(model: Any, next_batch: Callable[[], Any], head: torch.Tensor) -> tuple[float, dict[str, float]]:
    """A step's time, and that of each kernel in it, or on the CPU of each operator."""

    def step() -> float:
        start, features = time.perf_counter(), next_batch()
        scores = torch.cat([rows.values() @ head for rows in model(features).wait().values()])
        (scores - 1).square().mean().backward()
        if head.is_cuda:
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    times = [step() for _ in range(3 + RUNS)][3:]
    activity = torch.profiler.ProfilerActivity.CUDA if head.is_cuda else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
    own_time = "self_device_time_total" if head.is_cuda else "self_cpu_time_total"
    return statistics.median(times), {event.key: getattr(event, own_time) for event in profile.key_averages()}


def print_profile(title: str, profile: dict[str, float]) -> None:
    print(f"\n{title}: {sum(profile.values()):,.0f} in all")
    for name in sorted(profile, key=profile.__getitem__, reverse=True)[:PROFILED_LINES]:
        print(f"{profile[name]:10,.0f}  {name.removeprefix('void ').replace('at::native::', '')[:70]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["dlrm-8k", "sequences"], help=", ".join(CASES))
    parser.add_argument("--device", type=torch.device, default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--max-rows", type=int, default=10_000_000, help="larger tables are folded onto this many rows")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    device, ways = options.device, ["Longshore", "no dedup"]
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    if has_fbgemm(device):
        ways += ["FBGEMM", "FBGEMM, gather"]
        ways += ["FBGEMM, sorted"] if hasattr(torchrec.EmbeddingCollection, "set_use_sorted_select") else []
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)

    report = Tables()
    head = torch.randn(options.width, device=device, requires_grad=True)
    for case in options.cases:
        tables, times = configs(case, options.width, options.max_rows), {}
        next_batch = loader(case, tables, options.max_rows, device)
        for way in ways:
            (integration.enable if way == "Longshore" else integration.disable)()
            times[way], profile = measure(sharded(tables, way, device), next_batch, head)
            print_profile(f"{case}, {way}", profile)
            gc.collect()  # Only that frees the tables.
            torch.cuda.empty_cache()
        report["A training step"][case] = {way: f"{time:,.0f}" for way, time in times.items()}
        report["Times as long as Longshore's"][case] = {
            way: f"{times[way] / times['Longshore']:.2f}" for way in ways[1:]
        }
    print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
