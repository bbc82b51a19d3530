"""Works Longshore hard for a while, on the GPU if torch has one and else on the CPU, and checks every result.

    python scripts/stress.py --seconds 300
    PYTHONPATH=tests/rocm_torch scripts/virtual-gpu gfx942 python scripts/stress.py --small

Eight threads save, load and deduplicate on streams of their own beside a model-like load, and mix in bad
input, dropped buffers and caches that change. Meanwhile, in turn, GPU memory runs out, a graph is captured, the
process forks, and other processes that share a pool are killed, stopped, interrupted, or exit with work in
flight. It fails on a wrong result, a hang or a leak.
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longshore import jagged, kv

THREADS, LAYERS, SLOTS = 8, 3, 128  # slots for each thread
PATIENCE_SECONDS = 600
STALL_CYCLES = 10**9  # about half a second
POOLS: list[dict[str, Any]] = [
    {},
    {"packed": True},
    {"packed": True, "carrier": "copy_engine"},
    {"layout": "page_major", "page_slots": 4, "carrier": "copy_engine"},
]
ON_GPU = torch.cuda.is_available()
IS_REAL_TORCH = hasattr(torch, "randn")  # The virtual GPU's stand-in has no kernels.


def put(array: np.ndarray) -> Any:
    return torch.from_numpy(array).to("cuda" if ON_GPU else "cpu")


def get(tensor: Any) -> np.ndarray:
    return tensor.cpu().numpy()


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong result: {what}")


class Cache:
    """Some layers of bf16 with pools of several kinds, of which each user takes a range of slots."""

    def __init__(self, slots: int, width: int, name: str | None = None) -> None:
        self.width = width
        self.bits = [put(np.zeros((slots, width), np.int16)) for _ in range(LAYERS)]
        views = [layer.view(torch.bfloat16) for layer in self.bits]
        layers = [*views[:-1], (views[-1], views[0])]  # two share a buffer
        self.pools = [
            kv.HostPool(layers, slots, name=name and f"{name} {n}", **options) for n, options in enumerate(POOLS)
        ]

    def round_trip(self, rng: np.random.Generator, first: int) -> None:
        """Every array given to Longshore is dropped at once, while the work on it is still queued."""
        count = int(rng.integers(1, SLOTS // 2))
        source, target = first + rng.permutation(SLOTS)[: 2 * count].reshape(2, count)
        host = first + (np.arange(count) if rng.random() < 0.5 else rng.permutation(SLOTS)[:count])
        spread = rng.choice([8 << 7, 1 << 15])  # exponents that pack, or any
        rows, order = rng.integers(0, spread, (LAYERS, count, self.width), dtype=np.int16), np.arange(count)
        pool = self.pools[rng.integers(len(POOLS))]

        def anywhere(slots: np.ndarray) -> Any:
            return (put, np.copy, np.ndarray.tolist)[rng.integers(3)](slots)

        kv.copy_rows(self.bits, anywhere(source), [put(layer) for layer in rows], order)
        pool.save(anywhere(source), anywhere(host))
        pool.load(anywhere(target), anywhere(host)).wait_layer(LAYERS - 1)
        back = [put(np.zeros_like(layer)) for layer in rows]
        kv.copy_rows(back, order, self.bits, anywhere(target)).synchronize()
        expect(np.array_equal([get(layer) for layer in back], rows), "rows that were saved and loaded")


class Worker:
    def __init__(self, number: int, cache: Cache, most_ids: int) -> None:
        self.first, self.cache, self.most_ids = number * SLOTS, cache, most_ids
        self.rng, self.stream = np.random.default_rng(number), torch.cuda.Stream() if ON_GPU else None
        self.done: collections.Counter[str] = collections.Counter()

    def run(self, stop: threading.Event, may_run_out: bool) -> None:
        jobs = [self.round_trip] * 8 + [self.deduplicate] * 4
        jobs += [self.bad_index, self.bad_id, self.own_pool, self.changed_cache]
        with torch.cuda.stream(self.stream) if ON_GPU else contextlib.nullcontext():
            while not stop.is_set():
                job = jobs[self.rng.integers(len(jobs))]
                try:
                    job()
                    self.done[job.__name__] += 1
                except (MemoryError, torch.OutOfMemoryError):
                    if not may_run_out:
                        raise
                    self.done["out_of_memory"] += 1

    def round_trip(self) -> None:
        self.cache.round_trip(self.rng, self.first)

    def own_pool(self) -> None:
        Cache(SLOTS, 64).round_trip(self.rng, 0)

    def changed_cache(self) -> None:
        rows = put(np.zeros((SLOTS, 64), np.int16))
        rows = rows.clone() if IS_REAL_TORCH else rows  # numpy's memory cannot be resized.
        pool = kv.HostPool([rows], 1)
        (rows.untyped_storage() if IS_REAL_TORCH and self.rng.random() < 0.5 else rows).resize_(SLOTS // 4)
        self.refused(lambda: pool.load([SLOTS - 1], [0]))

    def take_a_workspace(self, everyone: threading.Barrier) -> None:
        """Dedup keeps a workspace for each call that ever overlapped, as large as its largest batch. Left to
        chance, the last of them could come at any time, and look like a leak."""

        def stall() -> None:
            everyone.wait()
            torch.cuda._sleep(STALL_CYCLES)

        with torch.cuda.stream(self.stream):
            self.deduplicate(self.most_ids, stall)

    def deduplicate(self, count: int | None = None, before: Callable[[], None] = lambda: None) -> None:
        size = int(self.rng.choice([50, 10**6, 1 << 60]))
        ids = self.rng.integers(0, size, (2, count or int(self.rng.integers(1, self.most_ids))))
        tables = np.array([0, size, 2 * size]), np.arange(3), np.arange(3) * ids.shape[1]
        arrays = [put(array) for array in (*tables, ids.ravel())]
        before()
        _, _, unique, reverse = jagged.unique_indices(*arrays)
        keys, expected = np.unique((ids + tables[0][:2, None]).ravel(), return_inverse=True)
        expect(np.array_equal(get(unique), keys % size) and np.array_equal(get(reverse), expected), "unique ids")

    def bad_index(self) -> None:
        rows = self.cache.bits[0]
        self.refused(lambda: kv.copy_rows(rows, put(np.array([-1])), rows, np.array([self.first])).synchronize())

    def bad_id(self) -> None:
        self.refused(lambda: jagged.unique_indices(*(put(np.array(a)) for a in ([0, 9], [0, 1], [0, 2], [3, -4]))))

    @staticmethod
    def refused(call: Callable[[], object]) -> None:
        with contextlib.suppress(IndexError, ValueError):
            call()
            expect(False, "bad input was accepted")


def model(stop: threading.Event) -> None:
    if not IS_REAL_TORCH:
        return
    weights = torch.randn(2048, 2048, device="cuda") if ON_GPU else torch.randn(256, 256)
    while not stop.wait(0.001):
        with contextlib.suppress(torch.OutOfMemoryError):
            (weights @ weights).sum().item()


def run_out_of_gpu_memory() -> None:
    hoard, size = [], torch.cuda.mem_get_info()[0]
    time.sleep(0.5)  # The model sets itself up first.
    while size >= 1 << 16:
        try:
            hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    time.sleep(1)


def capture_graphs() -> None:
    time.sleep(0.5)  # The model draws its random numbers first.
    count = torch.zeros(1, device="cuda")
    for _ in range(10):
        graph = torch.cuda.CUDAGraph()
        # The stricter mode would forbid what torch itself does on the other threads.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            count += 1
            time.sleep(0.1)
        graph.replay()
    expect(count.item() == 10, "the replays of graphs")


def fork_children() -> None:
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    for _ in range(10):
        if (child := os.fork()) == 0:
            status = 1
            try:
                be_a_child()
                status = 0
            finally:
                os._exit(status)
        expect(os.waitpid(child, 0)[1] == 0, "a forked child")


def be_a_child() -> None:
    """It has no GPU, and soon no more memory."""
    ids = np.arange(1 << 22) << 30
    batch = np.array([0, 1]), np.array([0, 1]), np.array([0, len(ids)]), ids
    expect(np.array_equal(jagged.unique_indices(*batch)[2], ids), "unique ids")
    size = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + 2 * ids.nbytes + (4 << 20),) * 2)
    with contextlib.suppress(MemoryError):
        jagged.unique_indices(*batch)


def lose_a_rank(name: str, ending: signal.Signals | None) -> None:
    """Another process works in the last slots of our pools, and ends abruptly. A signal finds it stopped."""
    command = [sys.executable, *sys.argv, "--rank", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as rank:
        if rank.stdout.readline() == b"working\n" and ending:
            time.sleep(0.2)
            rank.send_signal(signal.SIGSTOP)
            Cache(SLOTS, 64, f"{name} too")
            rank.send_signal(ending)
            rank.send_signal(signal.SIGCONT)
            rank.wait()
        _, errors = rank.communicate()
    expect(rank.returncode == -(ending or 0), f"a rank ended with {rank.returncode}:\n{errors.decode()}")


def be_a_rank(cache: Cache, name: str) -> None:
    rng, told_to_go = np.random.default_rng(), threading.Thread(target=os.read, args=(0, 1), daemon=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    swallowed: list[BaseException] = []  # Python drops what a finaliser raises, even Ctrl-C.
    sys.unraisablehook = lambda unraisable: swallowed.append(unraisable.exc_value)
    told_to_go.start()
    cache.round_trip(rng, THREADS * SLOTS)
    print("working", flush=True)
    while told_to_go.is_alive():
        cache.round_trip(rng, THREADS * SLOTS)
        Cache(SLOTS, 64, f"{name} too")
        if swallowed:
            raise swallowed[0]
    slots = THREADS * SLOTS + np.arange(SLOTS)
    for pool in cache.pools * 10:
        pool.save(put(slots), slots)


def footprint() -> np.ndarray:
    """Host MiB, GPU MiB and file descriptors, once the allocators have given back what they can."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    on_gpu = 0
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        on_gpu = total - free
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([resident >> 20, on_gpu >> 20, len(os.listdir("/proc/self/fd"))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="it also takes each disturbance at least once")
    parser.add_argument("--small", action="store_true", help="small batches, for the virtual GPU")
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    name = arguments.rank or f"stress {os.getpid()}"
    cache = Cache((THREADS + 1) * SLOTS, 64 if arguments.small else 8192, name)
    if arguments.rank:
        return be_a_rank(cache, name)

    workers = [Worker(number, cache, 300 if arguments.small else 100_000) for number in range(THREADS)]
    disturbances = {
        "calm": lambda: time.sleep(2),
        "a rank is killed": lambda: lose_a_rank(name, signal.SIGKILL),
        "Ctrl-C in a rank": lambda: lose_a_rank(name, signal.SIGINT),
        "a rank exits with work in flight": lambda: lose_a_rank(name, None),
    }
    if IS_REAL_TORCH:  # The virtual GPU's sanitizer does not survive a fork.
        disturbances["the process forks"] = fork_children
    if ON_GPU and IS_REAL_TORCH:
        disturbances |= {"a graph is captured": capture_graphs, "GPU memory runs out": run_out_of_gpu_memory}
    if ON_GPU:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(Worker.take_a_workspace, workers, itertools.repeat(threading.Barrier(THREADS))))
    footprints, end = [], time.monotonic() + arguments.seconds
    for what, disturb in itertools.cycle(disturbances.items()):
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        stop = threading.Event()
        with ThreadPoolExecutor(THREADS + 1) as threads:
            running = [threads.submit(worker.run, stop, disturb is run_out_of_gpu_memory) for worker in workers]
            running.append(threads.submit(model, stop))
            try:
                disturb()
            finally:
                stop.set()
        for thread in running:
            thread.result()
        footprints.append(footprint())
        print("{:<34} {} MiB on the host, {} MiB on the GPU, {} descriptors".format(what, *footprints[-1]), flush=True)
        if time.monotonic() > end and len(footprints) >= len(disturbances):
            break

    print(dict(sum((worker.done for worker in workers), collections.Counter())))
    # The first half warms caches up. After it, each figure must come back to where it has been.
    half = len(footprints) // 2
    growth = np.min(footprints[-2:], axis=0) - np.max(footprints[:half], axis=0)
    expect((growth <= [64, 16, 0]).all(), f"host MiB, GPU MiB and descriptors grew by {growth}")
    print("Every result was right, nothing hung and nothing leaked.")


if __name__ == "__main__":
    main()
