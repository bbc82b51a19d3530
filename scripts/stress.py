"""Works Longshore hard for a while, on the GPU if torch has one and else on the CPU, and checks every result.

    python scripts/stress.py --seconds 300
    PYTHONPATH=tests/rocm_torch scripts/virtual-gpu gfx942 python scripts/stress.py --small

Eight threads work on streams of their own beside a model-like load. They save, load, export and store slots in
shared pools of every layout, code and carrier; they deduplicate, expand and sum; and they mix in bad input, dropped
buffers and caches that change. Meanwhile the disturbances take turns: large transfers go both ways, an exact pool's
reserve fills or cannot grow, GPU memory runs out, a graph is captured, the process forks, and other processes that
share the pools are stopped and then killed or interrupted, or exit with work in flight.

It fails on a wrong bit, a hang or a leak. A lossy pool must give the very bits of an undisturbed one on the CPU.
"""

import argparse
import collections
import faulthandler
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from stress_parts import neighbours, reserve
from stress_parts.cache import Cache, Pool
from stress_parts.child import Child, await_role
from stress_parts.device import FULL, IS_REAL_TORCH, ON_GPU, SMALL, Size, expect, new_stream
from stress_parts.footprint import footprint
from stress_parts.jobs import Worker
from stress_parts.kinds import KINDS
from stress_parts.ranks import Rank, shared_pools

THREADS = 8
PATIENCE_SECONDS = 120 if ON_GPU and IS_REAL_TORCH else 600
MOST_GROWTH = [64, 16, 0]  # of a footprint

Disturbance = Callable[[int], Callable[[], None]]
"""It is told how often it has come before, gets ready, and returns what is to be done beside the threads."""


def disturbances(cache: Cache, pools: list[Pool], size: Size, name: str) -> dict[str, Disturbance]:
    streams, seeds = [new_stream(), new_stream()], itertools.count(THREADS)

    def lose_a_rank(ending: signal.Signals | None) -> Disturbance:
        return lambda turn: partial(Rank(cache, size, name, next(seeds), turn).lose, Child(), pools, ending)

    possible: dict[str, Disturbance] = {
        "calm": lambda _: partial(time.sleep, 2),
        "large-transfers": lambda turn: partial(neighbours.large_transfers, size, streams, turn),
        "full-reserve": lambda turn: partial(reserve.fill_a_reserve, size, turn),
        "killed-rank": lose_a_rank(signal.SIGKILL),
        "interrupted-rank": lose_a_rank(signal.SIGINT),
        "exiting-rank": lose_a_rank(None),
        "no-host-memory": lambda turn: partial(reserve.refuse_growth, Child(), turn),
    }
    if IS_REAL_TORCH:  # The virtual GPU's sanitizer does not survive a fork.
        possible["fork"] = lambda _: neighbours.fork_children
    if ON_GPU and IS_REAL_TORCH:
        possible["graph-capture"] = lambda _: neighbours.capture_graphs
        possible["no-gpu-memory"] = lambda _: neighbours.run_out_of_gpu_memory
    return possible


def be_a_child(cache: Cache, size: Size) -> None:
    role, *details = await_role()
    return Rank(cache, size, *details).work() if role == "rank" else reserve.be_refused(*details)


def in_threads(job: Callable[..., None], workers: list[Worker], arguments: Iterable[object]) -> None:
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(job, workers, arguments))


def work_beside(disturb: Callable[[], None], workers: list[Worker], may_run_out: bool) -> None:
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    stop = threading.Event()
    with ThreadPoolExecutor(THREADS + 1) as threads:
        running = [threads.submit(worker.run, stop, may_run_out) for worker in workers]
        running.append(threads.submit(neighbours.model, stop))
        try:
            disturb()
        finally:
            stop.set()
    for thread in running:
        thread.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="it also takes each disturbance at least once")
    parser.add_argument("--small", action="store_true", help="small batches, for the virtual GPU")
    parser.add_argument("--without", nargs="+", default=[], metavar="DISTURBANCE", help="by the names that it prints")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    size, start = SMALL if arguments.small else FULL, time.monotonic()
    cache = Cache((THREADS + 1) * size.slots, size.width)
    if arguments.child:
        return be_a_child(cache, size)

    name = f"stress {os.getpid()}"
    pools = shared_pools(cache, name, KINDS)
    workers = [Worker(number, cache, pools, size) for number in range(THREADS)]
    chosen = disturbances(cache, pools, size, name)
    for what in arguments.without:
        if not chosen.pop(what, None):
            parser.error(f"--without: {what} is none of {', '.join(chosen)}")
    if ON_GPU:
        in_threads(Worker.take_a_workspace, workers, itertools.repeat(threading.Barrier(THREADS)))
    in_threads(Worker.tour, workers, [pools[number::THREADS] for number in range(THREADS)])

    footprints, end = [], time.monotonic() + arguments.seconds
    for step, (what, prepare) in enumerate(itertools.cycle(chosen.items())):
        work_beside(prepare(step // len(chosen)), workers, what == "no-gpu-memory")
        pool_bytes = sum(pool.host.nbytes for pool in pools)
        footprints.append(footprint(pool_bytes))
        line = "{:4.0f} s  {:<17} {} MiB of pools, {} more on the host, {} on the GPU, {} descriptors"
        print(line.format(time.monotonic() - start, what, pool_bytes >> 20, *footprints[-1]), flush=True)
        if time.monotonic() > end and len(footprints) >= max(len(chosen), 2):
            break
    in_threads(Worker.audit, workers, itertools.repeat(pools))

    print(dict(sum((worker.done + worker.tenant.carriers for worker in workers), collections.Counter())))
    # The first half warms caches up. After it, each figure must come back to where it has been.
    growth = np.min(footprints[-2:], axis=0) - np.max(footprints[: len(footprints) // 2], axis=0)
    expect((growth <= MOST_GROWTH).all(), f"host MiB, GPU MiB and descriptors grew by {growth}")
    print("Every result was right, nothing hung and nothing leaked.")


if __name__ == "__main__":
    main()
