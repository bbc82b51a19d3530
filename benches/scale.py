"""Ten times the usual size, one dimension at a time, on a GPU. Time and memory should grow no faster.

python benches/scale.py [POOL_GIB]    the largest pool; 64 by default
"""

import sys
import time

import torch
from kv_timing import in_turns, wall_seconds
from report import Tables

from longshore import jagged, kv

ROW_BYTES, PAGE = 256, 16  # llama70b-tp8-p16


def pages(slots: int, count: int) -> torch.Tensor:
    return (torch.randperm(slots // PAGE)[: count // PAGE, None] * PAGE + torch.arange(PAGE)).flatten()


def transfer(tokens: int, layers: int, slots: int) -> dict[str, str]:
    cache = torch.randint(0, 256, (layers, 2, tokens, ROW_BYTES), dtype=torch.uint8, device="cuda")
    original, start = cache.clone(), time.perf_counter()
    with kv.HostPool([tuple(layer) for layer in cache], slots, PAGE, "page_major") as pool:
        made = time.perf_counter() - start
        device, host = pages(tokens, tokens).cuda(), pages(slots, tokens)
        pool.save(device, host)
        cache.zero_()
        seconds = in_turns({"load": lambda: pool.load(device, host), "save": lambda: pool.save(device, host)}, 3)
    if not torch.equal(cache, original):
        raise SystemExit("wrong bytes")
    size = f"{slots * layers * 2 * ROW_BYTES / 2**30:.1f}"
    return {"pool GiB": size, "made in s": f"{made:.2f}"} | {f"{k} ms": f"{v * 1e3:.1f}" for k, v in seconds.items()}


def dedup(ids: int, tables: int, rows: int) -> dict[str, str]:
    """Uniform ids, 8 to a sample."""
    bases, groups = torch.arange(tables + 1, device="cuda") * rows, torch.arange(tables + 1, device="cuda")
    offsets, indices = torch.arange(0, ids + 1, 8, device="cuda"), torch.randint(rows, (ids,), device="cuda")
    deduplicator = jagged.Deduplicator(bases, groups, ids)
    _, _, unique, reverse = deduplicator.unique_indices(offsets, indices)
    keys = indices + bases[:-1].repeat_interleave(ids // tables)
    if not torch.equal(unique[reverse], indices) or len(unique) != len(keys.unique()):
        raise SystemExit("wrong ids")
    seconds = in_turns({"call": lambda: deduplicator.unique_indices(offsets, indices)}, 5, wall_seconds)["call"]
    return {"microseconds": f"{seconds * 1e6:.0f}", "workspace MiB": f"{deduplicator.workspace_bytes / 2**20:.0f}"}


def main(pool_gib: str = "64") -> None:
    tables, largest = Tables(), (int(pool_gib) << 30) // (80 * 2 * ROW_BYTES)
    for tokens, layers, slots in [(8192, 80, 32768), (81920, 80, 327680), (8192, 800, 32768), (8192, 80, largest)]:
        tables["KV transfer"][f"{tokens:,} of {slots:,} tokens, {layers} layers"] = transfer(tokens, layers, slots)
    for rows in (10**6, 1 << 48):
        for ids, count in [(2_048_000, 100), (20_480_000, 100), (2_048_000, 1000)]:
            tables["Dedup"][f"{ids:,} ids, {count:,} tables of {rows:.0e} rows"] = dedup(ids, count, rows)
    print(tables)


if __name__ == "__main__":
    main(*sys.argv[1:])
