"""SGLang's `L2TransferEngine` on a GPU, with Longshore and without, in turns, in one run.

    PYTHONPATH=$(scripts/engines) python benches/engines_sglang.py [LAYOUT]

SGLang compiles its own kernels with nvcc when they are first used.
"""

import argparse
import contextlib
import os
import statistics
import time
from typing import Any
from unittest import mock

import torch
from engines_common import SMALL_TOKENS, SMALLER_QUOTA, Bench
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Work

import sglang_rig as rig  # isort: skip


def build_pools(bench: Bench, case: Case, cache: torch.Tensor, layout: str) -> dict[str, Any]:
    info = (rig.mha_info if case.buffers_per_layer == 2 else rig.mla_info)(*cache, case.page_tokens)
    settings = {"Longshore": contextlib.nullcontext(), "SGLang": rig.without_longshore()}
    settings[f"quota {SMALLER_QUOTA}"] = mock.patch.dict(os.environ, SGLANG_HICACHE_LOAD_BLOCK_QUOTA=str(SMALLER_QUOTA))
    pools = {}
    for name, setting in settings.items():
        start = time.perf_counter()
        with setting:
            pools[name] = rig.host_pool(info, layout, POOL_TOKENS)
        bench.note("Seconds to build the pool", case.name, {name: f"{time.perf_counter() - start:.2f}"})
    return pools


def run(bench: Bench, case: Case, layout: str) -> tuple[float, float]:
    """How many times as fast a bulk load is with Longshore, and a small one."""
    shape = (case.buffers_per_layer, case.layers, POOL_TOKENS, 1, -1)
    cache = bench.memory[: case.token_bytes * POOL_TOKENS].view(shape).view(torch.bfloat16)
    pools, engine = build_pools(bench, case, cache, layout), rig.engine_for(layout)
    layer_events = [torch.cuda.Event() for _ in range(case.layers)]

    def slots(tokens: int, seed: int) -> torch.Tensor:
        return torch.from_numpy(case.random_pages(tokens, seed))

    def saver(pool: Any) -> Work:
        transfers = [rig.transfer(pool, slots(BULK_TOKENS, 2), slots(BULK_TOKENS, 3), is_save=True)]
        return lambda: engine.submit_device_to_host(transfers).finish_event.wait()

    def loader(pool: Any, tokens: int) -> Work:
        transfers = [rig.transfer(pool, slots(tokens, 2), slots(tokens, 1))]
        return lambda: engine.submit_host_to_device(
            transfers, transfer_layer_id_max=case.layers, on_layer_done=lambda layer: layer_events[layer].record()
        ).finish_event.wait()

    def rows(seed: int) -> torch.Tensor:
        return cache.view(torch.int16)[:, :, slots(BULK_TOKENS, seed).cuda()]

    saves = {name: saver(pools[name]) for name in ("Longshore", "SGLang")}
    loads = {name: loader(pool, BULK_TOKENS) for name, pool in pools.items()}
    small_loads = {name: loader(pools[name], SMALL_TOKENS) for name in saves}
    for name, pool in pools.items():
        bench.check(case, name, rows, saver(pool), loads[name])

    bulk = bench.rates("Bulk load", case.name, True, BULK_TOKENS * case.token_bytes, loads)
    bench.rates("Bulk save", case.name, False, BULK_TOKENS * case.token_bytes, saves)
    small = bench.small_loads(case, small_loads)
    bench.slowdowns(case, loads, saves)
    torch.cuda.synchronize()
    for pool in pools.values():
        pool.destroy()
    return bulk["SGLang"] / bulk["Longshore"], small["SGLang"] / small["Longshore"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "layout", nargs="?", default="page_first", choices=["page_first", "layer_first", "page_unified"]
    )
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="run only this case")
    arguments = parser.parse_args()

    bench = Bench()
    gains = [run(bench, case, arguments.layout) for case in CASES if not arguments.case or case.name in arguments.case]
    bench.print()
    for what, ratios in zip(("Bulk", "Small"), zip(*gains, strict=True), strict=True):
        print(f"\n{what} loads: {statistics.geometric_mean(ratios):.2f} times as fast, and {min(ratios):.2f} at least.")


if __name__ == "__main__":
    main()
