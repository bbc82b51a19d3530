"""KV transfer on the CPU, beside numpy's `dst[i] = src[j]` on the same arrays. Needs about 3 GiB."""

import statistics
import time

import numpy as np
from kv_cases import CASES, Case

from longshore import kv

SLOTS = 8192
TOKENS = 2048


def run(case: Case, layout: str) -> str:
    shape = (case.layers, case.buffers_per_layer, SLOTS, case.row_bytes)
    cache = np.frombuffer(np.random.default_rng(0).bytes(case.token_bytes * SLOTS), np.uint8).reshape(shape).copy()
    device, host = case.random_pages(TOKENS, 1, SLOTS), case.random_pages(TOKENS, 2, SLOTS)
    layers = [tuple(layer) for layer in cache]
    with kv.HostPool(layers, SLOTS, case.page_tokens, layout) as pool:
        pairs = [pair for both in zip(layers, pool.host_layers, strict=True) for pair in zip(*both, strict=True)]

        def numpy_save() -> None:
            for on_device, on_host in pairs:
                on_host[host] = on_device[device]

        def numpy_load() -> None:
            for on_device, on_host in pairs:
                on_device[device] = on_host[host]

        pool.save(device, host)
        if not all(np.array_equal(on_host[host], on_device[device]) for on_device, on_host in pairs):
            raise SystemExit(f"{case.name}: wrong bytes")
        rivals = [lambda: pool.save(device, host), numpy_save, lambda: pool.load(device, host), numpy_load]
        times: list[list[float]] = [[] for _ in rivals]
        for _ in range(5):
            for seconds, rival in zip(times, rivals, strict=True):
                start = time.perf_counter()
                rival()
                seconds.append(time.perf_counter() - start)
    return " | ".join(f"{TOKENS * case.token_bytes / statistics.median(seconds) / 1e9:.1f}" for seconds in times)


def main() -> None:
    print("| case | layout | save GB/s | numpy | load GB/s | numpy |\n|---|---|---|---|---|---|")
    for layout in ("page_first", "layer_first"):
        for case in CASES:
            print(f"| {case.name} | {layout} | {run(case, layout)} |", flush=True)


if __name__ == "__main__":
    main()
