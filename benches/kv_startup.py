"""What KV transfer costs before the first byte moves: pinning, compiling, and GPU memory. NVIDIA only."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from longshore import kv

GIB = 1 << 30


def cache() -> list[tuple[torch.Tensor, ...]]:
    """Llama-3.1-8B's layers: 128 KiB a token."""
    return [tuple(layer) for layer in torch.zeros(32, 2, 4096, 2048, dtype=torch.uint8, device="cuda")]


def first_transfer() -> None:
    """Run in a fresh process: the seconds from making a pool to its first save and load, and the GPU memory taken."""
    layers, on_host = cache(), torch.arange(64)
    on_gpu = on_host.cuda()
    torch.cuda.synchronize()
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    pool = kv.HostPool(layers, slots=64, page_slots=64)
    pool.save(on_gpu, on_host)
    pool.load(on_gpu, on_gpu).synchronize()
    seconds = time.perf_counter() - start

    pool, slots = kv.HostPool(layers, slots=4096, page_slots=64), torch.arange(4096)
    at_first = free - torch.cuda.mem_get_info()[0]
    for _ in range(20):
        pool.save(slots, slots)
        pool.load(slots, slots)
    torch.cuda.synchronize()
    taken = free - torch.cuda.mem_get_info()[0]
    print(f"{seconds * 1e3:.0f} ms; {at_first >> 20} MiB of GPU memory, and {taken >> 20} after 40 queued transfers")


def pinning() -> None:
    layers, driver = cache(), ctypes.CDLL("libcuda.so.1")
    ours, theirs = [], []
    for _ in range(3):
        start = time.perf_counter()
        with kv.HostPool(layers, slots=8 * GIB // (128 << 10)):
            ours.append(time.perf_counter() - start)
        address, start = ctypes.c_void_p(), time.perf_counter()
        if driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(8 * GIB), 3):
            raise SystemExit("cuMemHostAlloc failed")
        theirs.append(time.perf_counter() - start)
        driver.cuMemFreeHost(address)
    print(f"8 GiB pool: {statistics.median(ours):.2f} s; cuMemHostAlloc: {statistics.median(theirs):.2f} s")


def main() -> None:
    if sys.argv[1:] == ["--first-transfer"]:
        return first_transfer()
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "warm"):
            print(f"first transfer, {state} cache: ", end="", flush=True)
            environment = os.environ | {"LONGSHORE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, "--first-transfer"], env=environment, check=True)
    pinning()


if __name__ == "__main__":
    main()
