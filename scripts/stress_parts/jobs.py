"""What each thread does, over and over."""

import collections
import threading
import time
from collections.abc import Callable

import numpy as np
import torch

import longshore
from longshore import jagged, kv

from .cache import Cache, Pool, Tenant
from .device import (
    IS_REAL_TORCH,
    OUT_OF_MEMORY,
    SMALL,
    Size,
    bfloat16_bits,
    expect,
    expect_refusal,
    get,
    new_stream,
    on,
    put,
)
from .kinds import CARRIERS, Kind

STALL_CYCLES = 10**9  # about half a second
BUSY_SECONDS = 0.1
# Scratch memory follows the most that was ever in use at once, so larger sums would look like a leak.
MOST_SUMMED_ROWS = 4096


class Worker:
    def __init__(self, number: int, cache: Cache, pools: list[Pool], size: Size) -> None:
        self.rng, self.pools, self.size = np.random.default_rng(number), pools, size
        self.tenant = Tenant(cache, self.rng, range(number * size.slots, (number + 1) * size.slots))
        self.stream, self.side_streams = new_stream(), [new_stream(), new_stream()]
        self.done: collections.Counter[str] = collections.Counter()

    def run(self, stop: threading.Event, may_run_out: bool) -> None:
        on_a_pool = [self.round_trip] * 4 + [self.both_ways] * 3 + [self.old_slots] * 2 + [self.export] * 2
        on_a_pool += [self.own_pool, self.stored_pages]
        others = [self.deduplicate] * 3 + [self.expand_and_sum] * 2
        others += [self.bad_index, self.bad_id, self.changed_cache, self.own_memory]
        jobs = on_a_pool + others
        with on(self.stream):
            while not stop.is_set():
                job = jobs[self.rng.integers(len(jobs))]
                try:
                    job(self.choose_pool()) if job in on_a_pool else job()
                    self.done[job.__name__] += 1
                except OUT_OF_MEMORY:
                    if not may_run_out:
                        raise
                    self.done["out_of_memory"] += 1

    def choose_pool(self) -> Pool:
        """Mostly the one that the other threads are choosing now."""
        turn = time.monotonic() // BUSY_SECONDS if self.rng.random() < 0.75 else self.rng.integers(len(self.pools))
        return self.pools[int(turn) % len(self.pools)]

    def tour(self, pools: list[Pool]) -> None:
        """So that no kind of pool, and no job's kernel, is left to chance."""
        with on(self.stream):
            for pool in pools:
                for job in (self.round_trip, self.both_ways, self.export, self.stored_pages):
                    job(pool)
            for dtype in ("float32", "float16", "bfloat16"):
                self.expand_and_sum(dtype)
            self.own_memory()

    def audit(self, pools: list[Pool]) -> None:
        with on(self.stream):
            for pool in pools:
                self.tenant.audit(pool, "slots at the end")

    # ---- Pools

    def round_trip(self, pool: Pool) -> None:
        self.tenant.round_trip(pool)

    def both_ways(self, pool: Pool) -> None:
        self.tenant.both_ways(pool, self.side_streams)

    def old_slots(self, pool: Pool) -> None:
        self.tenant.check(pool, self.tenant.two_sets()[0], "slots that were saved earlier")

    def export(self, pool: Pool) -> None:
        """Old slots and some whose save is still queued, into any pool of the same code."""
        tenant, takers = self.tenant, [other for other in self.pools if other.kind.code == pool.kind.code]
        taker, host = takers[self.rng.integers(len(takers))], tenant.two_sets()[0]
        tenant.save(pool, host[::2])
        data, rows = pool.host.export_slots(tenant.anywhere(host)), pool.held[:, host]

        imported, spared = tenant.two_sets(len(host))
        damaged = bytearray(data)
        damaged[self.rng.integers(len(data))] ^= 1 << int(self.rng.integers(8))
        expect_refusal(lambda: taker.host.import_slots(spared, damaged))
        taker.host.import_slots(tenant.anywhere(imported), data)
        taker.held[:, imported] = rows
        tenant.check(taker, imported, "imported slots")
        tenant.check(taker, spared, "slots whose import was refused")

    def own_pool(self, like: Pool) -> None:
        cache = Cache(SMALL.slots, SMALL.width)
        Tenant(cache, self.rng).round_trip(cache.pool(like.kind))

    def own_memory(self) -> None:
        cache = Cache(SMALL.slots, SMALL.width)
        kind = Kind(carrier=CARRIERS[self.rng.integers(len(CARRIERS))])
        memory = longshore.pinned_zeros((cache.slots, len(cache.bits), SMALL.width), cache.sample.rows)
        host = kv.HostPool.over(cache.bits, list(memory.swapaxes(0, 1)), carrier=kind.carrier)
        pool = cache.adopt(kind, host)
        Tenant(cache, self.rng).round_trip(pool)
        expect(np.array_equal(memory, cache.sample.rows[pool.held.T]), "the memory under a pool")

    def stored_pages(self, like: Pool) -> None:
        """Sealed pages go to a store, and come back in another order into another pool."""
        if not like.kind.has_pages:
            return
        kind, cache = like.kind, self.tenant.cache
        form = kv.PageFormat(cache.layers, page_slots=kind.page_slots, codec=kind.codec, fields=kind.fields)
        count = len(self.tenant.slots) // 2 // kind.page_slots
        host, order = np.arange(count * kind.page_slots), self.rng.permutation(count)

        def open_pool() -> tuple[Pool, np.ndarray]:
            pages = longshore.pinned_zeros((count, form.nbytes), np.zeros(0, np.uint8))
            return cache.pool(kind, len(host), pages=pages), pages

        (first, pages), keys = open_pool(), [b"page %d" % page for page in range(count)]
        self.tenant.save(first, host).synchronize()
        form.seal(pages, keys)
        store = pages.copy()

        (second, pages), keys = open_pool(), [keys[page] for page in order]
        pages[:], byte = store[order], self.rng.integers(form.nbytes)
        pages[0, byte] ^= 1
        expect(form.verify(pages, keys) == [False] + [True] * (count - 1), f"the seals of pages, in {kind}")
        pages[0, byte] ^= 1
        expect(all(form.verify(pages, keys)), f"the seals of mended pages, in {kind}")
        second.held[:, host] = first.held[:, host.reshape(count, -1)[order].ravel()]
        self.tenant.check(second, host, "stored pages")

    def changed_cache(self) -> None:
        rows = put(np.zeros((128, 64), np.int16))
        rows = rows.clone() if IS_REAL_TORCH else rows  # numpy's memory cannot be resized.
        pool = kv.HostPool([rows], 1)
        (rows.untyped_storage() if IS_REAL_TORCH and self.rng.random() < 0.5 else rows).resize_(32)
        expect_refusal(lambda: pool.load([127], [0]))

    def bad_index(self) -> None:
        rows, own = self.tenant.cache.bits[0], self.tenant.slots[:1]
        expect_refusal(lambda: kv.copy_rows(rows, put(np.array([-1])), rows, own).synchronize())

    # ---- Dedup

    def take_a_workspace(self, everyone: threading.Barrier) -> None:
        """Dedup keeps a workspace for each call that ever overlapped, as large as its largest batch. Left to
        chance, the last of them could come at any time, and look like a leak."""

        def stall() -> None:
            everyone.wait()
            torch.cuda._sleep(STALL_CYCLES)

        with on(self.stream):
            self.deduplicate(self.size.most_ids, stall)

    def deduplicate(self, count: int | None = None, before: Callable[[], None] = lambda: None) -> None:
        size = int(self.rng.choice([50, 10**6, 1 << 60]))
        ids = self.rng.integers(0, size, (2, count or int(self.rng.integers(1, self.size.most_ids))))
        tables = np.array([0, size, 2 * size]), np.arange(3), np.arange(3) * ids.shape[1]
        arrays = [put(array) for array in (*tables, ids.ravel())]
        before()
        _, _, unique, reverse = jagged.unique_indices(*arrays)
        keys, expected = np.unique((ids + tables[0][:2, None]).ravel(), return_inverse=True)
        expect(np.array_equal(get(unique), keys % size) and np.array_equal(get(reverse), expected), "unique ids")

    def expand_and_sum(self, dtype: str | None = None) -> None:
        """Small whole numbers, whose sums are exact in any order until they are rounded."""
        dtype = dtype or str(self.rng.choice(["float32", "float16", "bfloat16"]))
        dtype = dtype if IS_REAL_TORCH else "float32"
        count, unique = self.rng.integers(1, min(self.size.most_ids, MOST_SUMMED_ROWS), 2).tolist()
        # From evenly spread to nearly all the same.
        reverse = (self.rng.random(count) ** self.rng.choice([1, 4, 64]) * unique).astype(np.int64)
        width = int(self.rng.choice([1, 6, 8, 64] if IS_REAL_TORCH else [8, 64]))
        rows, values = (self.rng.integers(-8, 9, (length, width)) for length in (unique, count))
        sums = np.zeros_like(rows)
        np.add.at(sums, reverse, values)

        def bits(numbers: np.ndarray) -> np.ndarray:
            return bfloat16_bits(numbers) if dtype == "bfloat16" else numbers.astype(dtype)

        def typed(numbers: np.ndarray) -> object:
            return put(bits(numbers)).view(getattr(torch, dtype))

        expanded, summed = (
            jagged.expand(typed(rows), put(reverse)),
            jagged.sum_rows(typed(values), put(reverse), unique),
        )
        for what, found, expected in ("expanded", expanded, rows[reverse]), ("summed", summed, sums):
            found = get(found.view(torch.int16) if dtype == "bfloat16" else found)
            expect(np.array_equal(found, bits(expected)), f"{count} {what} rows of {width} {dtype}")

    def bad_id(self) -> None:
        expect_refusal(lambda: jagged.unique_indices(*(put(np.array(a)) for a in ([0, 9], [0, 1], [0, 2], [3, -4]))))
