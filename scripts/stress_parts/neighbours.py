"""What else goes on in the process while the threads work."""

import contextlib
import os
import resource
import threading
import time
import warnings
from typing import Any

import numpy as np
import torch

from longshore import jagged

from .cache import Cache, Tenant
from .device import IS_REAL_TORCH, ON_GPU, Size, expect
from .footprint import address_space_bytes
from .kinds import each_format


def large_transfers(size: Size, streams: list[Any], turn: int) -> None:
    """Both ways at once, in a pool of each format."""
    cache, half = Cache(size.large_slots, size.width, size.large_layers), size.large_slots // 2
    tenant = Tenant(cache, np.random.default_rng(turn))
    for kind in each_format(turn):
        pool = cache.pool(kind)
        for host in np.split(tenant.slots, 2):
            tenant.save(pool, host)
        tenant.both_ways(pool, streams, half)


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
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes() + 2 * ids.nbytes + (4 << 20),) * 2)
    with contextlib.suppress(MemoryError):
        jagged.unique_indices(*batch)
