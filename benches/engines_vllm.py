"""vLLM's offloading worker on a GPU, and Longshore's, in turns, in one run.

    PYTHONPATH=$(scripts/engines) python benches/engines_vllm.py

A case's page is a block of one layer, K and V together.
"""

from collections.abc import Callable
from typing import Any

import torch
from engines_common import SMALL_TOKENS, Bench, arguments, turn_tokens
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Work

import vllm_rig as rig  # isort: skip


def blocks(case: Case, tokens: int, seed: int) -> list[int]:
    return (case.as_in_a_server(tokens, seed)[:: case.page_tokens] // case.page_tokens).tolist()


def repeatable(submit: Callable[..., int], worker: Any, job: tuple[Any, Any]) -> Work:
    """Submits the job, and waits for the time before, so that repeating it leaves no pause."""
    before: set[int] = set()

    def work() -> None:
        nonlocal before
        job_id = submit(worker, *job)
        worker.wait(before)
        worker.get_finished()
        before = {job_id}

    return work


def timed(submit: Callable[..., int], worker: Any, job: tuple[Any, Any]) -> Callable[[], float]:
    """By the time that vLLM's metrics use."""

    def run() -> float:
        worker.wait({submit(worker, *job)})
        return worker.get_finished()[-1].transfer_time

    return run


def run(bench: Bench, case: Case, is_quick: bool) -> None:
    cache = bench.memory[: case.token_bytes * POOL_TOKENS].view(torch.int8)
    cache = cache.view(case.layers, POOL_TOKENS // case.page_tokens, -1)
    _, chunks, page = cache.shape
    caches, size = rig.caches(cache.unbind()), BULK_TOKENS * case.token_bytes
    workers = {"Longshore": rig.worker(caches, chunks), "vLLM": rig.worker(caches, chunks, {})}

    def works(make: Callable[..., Any], submit: Callable[..., int], tokens: int) -> dict[str, Any]:
        job = rig.job(blocks(case, tokens, 3 if submit is rig.store else 1), blocks(case, tokens, 2))
        return {name: make(submit, worker, job) for name, worker in workers.items()}

    stores, loads = (works(repeatable, submit, BULK_TOKENS) for submit in (rig.store, rig.load))
    for name in workers:
        bench.check(case, name, lambda seed: cache[:, blocks(case, BULK_TOKENS, seed)], stores[name], loads[name])

    bench.note("Bulk load", case.name, {"page KiB": f"{page / 1024:g}"})
    bench.rates("Bulk load", case.name, True, size, loads)
    bench.rates("Bulk store", case.name, False, size, stores)
    bench.small_loads(case, works(repeatable, rig.load, SMALL_TOKENS))
    for what, submit, bulk in (("load", rig.load, loads), ("store", rig.store, stores)):
        bench.turns(case, what, turn_tokens(case) * case.token_bytes, works(timed, submit, turn_tokens(case)))
        if not is_quick:
            bench.slowdowns(case, what, bulk)
    for worker in workers.values():
        worker.shutdown()


def sweep_page_sizes(bench: Bench) -> None:
    """A quarter of a 2 GiB pool of 32 layers."""
    for page in (4096 << shift for shift in range(10)):
        cache = bench.memory[: 2 << 30].view(torch.int8).view(32, -1, page)
        count = cache.shape[1]
        worker = rig.worker(rig.caches(cache.unbind()), count)
        job = rig.job(*(torch.randperm(count)[: count // 4].tolist() for _ in range(2)))
        load = {"Longshore": repeatable(rig.load, worker, job)}
        bench.rates("Bulk load by page size", f"{page >> 10} KiB", True, cache.numel() // 4, load)
        worker.shutdown()


def main() -> None:
    options, bench = arguments(__doc__).parse_args(), Bench()
    for case in CASES:
        if not options.case or case.name in options.case:
            run(bench, case, options.quick)
    if not (options.case or options.quick):
        sweep_page_sizes(bench)
    bench.print()


if __name__ == "__main__":
    main()
