"""SGLang's `L2TransferEngine` on a GPU, with Longshore and without, in turns, in one run.

    PYTHONPATH=$(scripts/engines) python benches/engines_sglang.py [LAYOUT]

"page_major" is Longshore with that layout in place of SGLang's. SGLang compiles its own kernels with nvcc
when they are first used.
"""

import contextlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from engines_common import SMALL_TOKENS, Bench, arguments, turn_tokens
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Work

import sglang_rig as rig  # isort: skip

Submit = Callable[[], Any]


def joined(submit: Submit) -> Work:
    return lambda: submit().finish_event.wait()


def timed(submit: Submit) -> Callable[[], float]:
    """By the events that SGLang's metrics use."""

    def run() -> float:
        completion = submit()
        completion.finish_event.synchronize()
        return completion.start_event.elapsed_time(completion.finish_event) / 1e3

    return run


def build_pools(bench: Bench, case: Case, cache: torch.Tensor, layout: str) -> dict[str, Any]:
    info = (rig.mha_info if case.buffers_per_layer == 2 else rig.mla_info)(*cache, case.page_tokens)
    settings = {"Longshore": contextlib.nullcontext(), "SGLang": rig.without_longshore()}
    settings["page_major"] = mock.patch.dict(os.environ, LONGSHORE_SGLANG_LAYOUT="page_major")
    pools = {}
    for name, setting in settings.items():
        start = time.perf_counter()
        with setting:
            pools[name] = rig.host_pool(info, layout, POOL_TOKENS)
        bench.note("Seconds to build the pool", case.name, {name: f"{time.perf_counter() - start:.2f}"})
    return pools


def run(bench: Bench, case: Case, layout: str, is_quick: bool) -> tuple[float, float]:
    """How many times as fast a bulk load is with Longshore, and a small one."""
    shape = (case.buffers_per_layer, case.layers, POOL_TOKENS, 1, -1)
    cache = bench.memory[: case.token_bytes * POOL_TOKENS].view(shape).view(torch.bfloat16)
    pools, engine = build_pools(bench, case, cache, layout), rig.engine_for(layout)
    layer_events = [torch.cuda.Event() for _ in range(case.layers)]

    def slots(tokens: int, seed: int) -> torch.Tensor:
        return torch.from_numpy(case.as_in_a_server(tokens, seed))

    def saver(pool: Any, tokens: int) -> Submit:
        transfers = [rig.transfer(pool, slots(tokens, 2), slots(tokens, 3), is_save=True)]
        return lambda: engine.submit_device_to_host(transfers)

    def loader(pool: Any, tokens: int) -> Submit:
        transfers = [rig.transfer(pool, slots(tokens, 2), slots(tokens, 1))]
        return lambda: engine.submit_host_to_device(
            transfers, transfer_layer_id_max=case.layers, on_layer_done=lambda layer: layer_events[layer].record()
        )

    def rows(seed: int) -> torch.Tensor:
        return cache.view(torch.int16)[:, :, slots(BULK_TOKENS, seed).cuda()]

    saves, loads, small_loads = (
        {name: joined(make(pool, tokens)) for name, pool in pools.items()}
        for make, tokens in ((saver, BULK_TOKENS), (loader, BULK_TOKENS), (loader, SMALL_TOKENS))
    )
    for name in pools:
        bench.check(case, name, rows, saves[name], loads[name])

    bulk = bench.rates("Bulk load", case.name, True, BULK_TOKENS * case.token_bytes, loads)
    bench.rates("Bulk save", case.name, False, BULK_TOKENS * case.token_bytes, saves)
    small, turn = bench.small_loads(case, small_loads), turn_tokens(case)
    for what, make, works in (("load", loader, loads), ("save", saver, saves)):
        bench.turns(
            case, what, turn * case.token_bytes, {name: timed(make(pool, turn)) for name, pool in pools.items()}
        )
        if not is_quick:
            bench.slowdowns(case, what, works)
    torch.cuda.synchronize()
    for pool in pools.values():
        pool.destroy()
    return bulk["SGLang"] / bulk["Longshore"], small["SGLang"] / small["Longshore"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "layout", nargs="?", default="page_first", choices=["page_first", "layer_first", "page_unified"]
    )
    options, bench = parser.parse_args(), Bench()
    cases = [case for case in CASES if not options.case or case.name in options.case]
    gains = [run(bench, case, options.layout, options.quick) for case in cases]
    bench.print()
    for what, ratios in zip(("Bulk", "Small"), zip(*gains, strict=True), strict=True):
        print(f"\n{what} loads: {statistics.geometric_mean(ratios):.2f} times as fast, and {min(ratios):.2f} at least.")


if __name__ == "__main__":
    main()
