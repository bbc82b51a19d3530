"""Ten times the usual size, one dimension at a time. Time and memory should grow no faster.

Each pool is plain, exact and lossy4 in turn. After the timing it is filled, and every slot is loaded and checked.
It is meant for a GPU, and runs on the CPU if there is none.
"""

import argparse
import statistics
import time
import timeit

import torch
from kv_timing import Work, in_turns, stream_seconds, wall_seconds
from report import Tables

from longshore import jagged, kv

ROW_VALUES, PAGE = 128, 16  # llama70b-tp8-p16
DISTINCT_ROWS = 4096
NOISY_BATCHES = 20  # One in so many has random bits, which make an exact pool's reserve grow.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def medians(rivals: dict[str, Work], rounds: int, on_the_wall: bool = False) -> dict[str, float]:
    if DEVICE == "cuda":
        return in_turns(rivals, rounds, wall_seconds if on_the_wall else stream_seconds)
    return {name: statistics.median(timeit.repeat(work, number=1, repeat=rounds)) for name, work in rivals.items()}


def shuffled_pages(slots: int) -> torch.Tensor:
    return (torch.randperm(slots // PAGE)[:, None] * PAGE + torch.arange(PAGE)).flatten()


def sample(codec: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The bits of rows like a model's and of random ones, before and after a trip through such a pool."""
    values = torch.randn(DISTINCT_ROWS, ROW_VALUES).bfloat16()
    noise = torch.randint(-(1 << 15), 1 << 15, values.shape, dtype=torch.int16)
    before = torch.stack([values.view(torch.int16), noise])
    after = before.clone()
    if codec == "lossy4":  # Every device gives the CPU's bits.
        rows, slots = after.flatten(0, 1).view(torch.bfloat16), range(2 * DISTINCT_ROWS)
        with kv.HostPool([rows], len(slots), codec=codec) as pool:
            pool.save(slots, slots).synchronize()
            pool.load(slots, slots).synchronize()
        if not 0.08 < (rows[:DISTINCT_ROWS].float() - values).norm() / values.float().norm() < 0.105:
            raise SystemExit("the CPU's lossy4 has another error than 9%")
    return before.to(DEVICE), after.to(DEVICE)


def transfer(codec: str | None, tokens: int, layers: int, slots: int | None, nbytes: int) -> dict[str, str]:
    """Without `slots`, the pool has as many as fit in `nbytes`."""
    (before, after), picks = sample(codec), torch.randint(DISTINCT_ROWS, (layers, 2, tokens), device=DEVICE)
    bits, options = before[0][picks], {"page_slots": PAGE, "layout": "page_major", "codec": codec}
    cache = [tuple(layer) for layer in bits.view(torch.bfloat16)]
    slots, start = slots or kv.HostPool.slots_for(cache, nbytes, **options), time.perf_counter()
    with kv.HostPool(cache, slots, **options) as pool:
        made, first_bytes = time.perf_counter() - start, pool.nbytes
        device, hosts = shuffled_pages(tokens).to(DEVICE), shuffled_pages(slots).split(tokens)
        pool.save(device, hosts[0])
        seconds = medians({"load": lambda: pool.load(device, hosts[0]), "save": lambda: pool.save(device, hosts[0])}, 3)

        # Each batch has the tokens in another order, so a slot that lands on another batch's shows.
        batches = [(device.roll(n)[: len(host)], host, int(n % NOISY_BATCHES == 1)) for n, host in enumerate(hosts)]
        for own, host, is_noisy in batches:
            bits.copy_(before[is_noisy][picks])
            pool.save(own, host)
        for n, (own, host, is_noisy) in enumerate(batches):
            bits.zero_()
            pool.load(own, host).synchronize()
            if not torch.equal(bits[:, :, own], after[is_noisy][picks[:, :, own]]):
                raise SystemExit(f"wrong bytes in batch {n} of {len(batches)}, with {slots} slots and codec {codec}")
        last_bytes = pool.nbytes
    cells = {"slots": f"{slots:,}", "pool GiB": f"{first_bytes / 2**30:.1f}", "made in s": f"{made:.2f}"}
    return cells | {f"{k} ms": f"{v * 1e3:.1f}" for k, v in seconds.items()} | {"full GiB": f"{last_bytes / 2**30:.1f}"}


def dedup(ids: int, tables: int, rows: int) -> dict[str, str]:
    """Uniform ids, 8 to a sample."""
    bases, groups = torch.arange(tables + 1, device=DEVICE) * rows, torch.arange(tables + 1, device=DEVICE)
    offsets, indices = torch.arange(0, ids + 1, 8, device=DEVICE), torch.randint(rows, (ids,), device=DEVICE)
    deduplicator = jagged.Deduplicator(bases, groups, ids)
    _, _, unique, reverse = deduplicator.unique_indices(offsets, indices)
    keys = indices + bases[:-1].repeat_interleave(ids // tables)
    if not torch.equal(unique[reverse], indices) or len(unique) != len(keys.unique()):
        raise SystemExit("wrong ids")
    seconds = medians({"call": lambda: deduplicator.unique_indices(offsets, indices)}, 5, on_the_wall=True)["call"]
    return {"microseconds": f"{seconds * 1e6:.0f}", "workspace MiB": f"{deduplicator.workspace_bytes / 2**20:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool_gib", nargs="?", type=int, default=64, help="the largest pool; 64 by default")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[1 << n for n in range(9)], help="divides tokens, pools and ids"
    )
    arguments = parser.parse_args()
    tables, shrink = Tables(), arguments.shrink
    usual, nbytes = 8192 // shrink, (arguments.pool_gib << 30) // shrink
    cases = [(usual, 80, 4 * usual), (10 * usual, 80, 40 * usual), (usual, 800, 4 * usual), (usual, 80, None)]
    try:
        for codec in (None, "exact", "lossy4"):
            for tokens, layers, slots in cases:
                cells = transfer(codec, tokens, layers, slots, nbytes)
                case = f"{tokens:,} of {cells.pop('slots')} tokens, {layers} layers"
                tables[f"KV transfer, {codec or 'plain'}"][case] = cells
        for rows in (10**6, 1 << 48):
            for ids, count in [(2_048_000 // shrink, 100), (20_480_000 // shrink, 100), (2_048_000 // shrink, 1000)]:
                tables["Dedup"][f"{ids:,} ids, {count:,} tables of {rows:.0e} rows"] = dedup(ids, count, rows)
    finally:
        print(tables)


if __name__ == "__main__":
    main()
