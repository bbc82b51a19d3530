"""vLLM's offloading worker on a GPU, and Longshore's, in turns, in one run.

    PYTHONPATH=$(scripts/engines) python benches/engines_vllm.py

A case's page is a block of one layer, K and V together. "vLLM" is its own choice of path, and
"other path" the one that it did not choose: batched DMA under 28 KiB, and its Triton kernel above.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from engines_common import SMALL_TOKENS, SMALLER_QUOTA, Bench
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Work

import vllm_rig as rig  # isort: skip
from vllm import _custom_ops  # isort: skip
from vllm.v1.kv_offload.cpu import swap_blocks_triton  # isort: skip


def blocks(case: Case, tokens: int, seed: int) -> list[int]:
    return (case.random_pages(tokens, seed)[:: case.page_tokens] // case.page_tokens).tolist()


def repeatable(submit: Callable[..., int], worker: Any, job: tuple[Any, Any], **options: bool) -> Work:
    """Submits the job, and waits for the time before, so that repeating it leaves no pause."""
    before: set[int] = set()

    def work() -> None:
        nonlocal before
        job_id = submit(worker, *job, **options)
        worker.wait(before)
        worker.get_finished()
        before = {job_id}

    return work


def run(bench: Bench, case: Case) -> None:
    cache = bench.memory[: case.token_bytes * POOL_TOKENS].view(torch.int8)
    cache = cache.view(case.layers, POOL_TOKENS // case.page_tokens, -1)
    _, chunks, page = cache.shape
    caches, size = rig.caches(cache.unbind()), BULK_TOKENS * case.token_bytes
    workers = {"Longshore": rig.worker(caches, chunks), "vLLM": rig.worker(caches, chunks, {})}
    gentler = f"quota {SMALLER_QUOTA}"
    workers[gentler] = rig.worker(caches, chunks, {**rig.LONGSHORE, "block_quota": SMALLER_QUOTA})

    def works(submit: Callable[..., int], tokens: int, seed: int) -> dict[str, Work]:
        job = rig.job(blocks(case, tokens, seed), blocks(case, tokens, 2))
        return {name: repeatable(submit, worker, job) for name, worker in workers.items()}

    stores, loads = works(rig.store, BULK_TOKENS, 3), works(rig.load, BULK_TOKENS, 1)
    for name in workers:
        bench.check(case, name, lambda seed: cache[:, blocks(case, BULK_TOKENS, seed)], stores[name], loads[name])

    small_loads = works(rig.load, SMALL_TOKENS, 1)
    del stores[gentler], small_loads[gentler]

    other = {}
    if case.page_tokens > 1:  # DMA takes seconds over one-token pages.
        triton = functools.partial(swap_blocks_triton.swap_blocks_batch, bytes_per_chunk=8192)
        path = _custom_ops.swap_blocks_batch if page < swap_blocks_triton.THRESHOLD_BYTES else triton
        workers["vLLM"]._expedited_load_handler._swap_blocks_batch = path
        job = rig.job(blocks(case, BULK_TOKENS, 1), blocks(case, BULK_TOKENS, 2))
        other["other path"] = repeatable(rig.load, workers["vLLM"], job, expedited=True)

    bench.note("Bulk load", case.name, {"page KiB": f"{page / 1024:g}"})
    bench.rates("Bulk load", case.name, True, size, loads | other)
    bench.rates("Bulk store", case.name, False, size, stores)
    bench.small_loads(case, small_loads)
    bench.slowdowns(case, loads, stores)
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="run only this case")
    arguments = parser.parse_args()

    bench = Bench()
    for case in CASES:
        if not arguments.case or case.name in arguments.case:
            run(bench, case)
    if not arguments.case:
        sweep_page_sizes(bench)
    bench.print()


if __name__ == "__main__":
    main()
