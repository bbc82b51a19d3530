"""A cache, its pools, and a record of what each of their slots must hold."""

import collections
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longshore import kv

from .device import expect, get, put
from .kinds import ANY_ROWS, LIKE_A_MODELS, RANDOM_BITS, Kind, sample_of

UNKNOWN = -1


@dataclass(eq=False)
class Pool:
    kind: Kind
    host: kv.HostPool
    # The number of the sample's row, or UNKNOWN, for each buffer and slot.
    held: np.ndarray


class Cache:
    """Layers of bf16, of which the first and the last share a buffer."""

    def __init__(self, slots: int, width: int, layers: int = 3) -> None:
        self.slots, self.sample = slots, sample_of(width)
        self.bits = [put(np.zeros((slots, width), np.int16)) for _ in range(layers)]
        views = [layer.view(torch.bfloat16) for layer in self.bits]
        self.layers = [*views[:-1], (views[-1], views[0])]

    def pool(self, kind: Kind, slots: int | None = None, **options: Any) -> Pool:
        return self.adopt(kind, kv.HostPool(self.layers, slots or self.slots, **vars(kind), **options))

    def adopt(self, kind: Kind, host: kv.HostPool) -> Pool:
        return Pool(kind, host, np.zeros((len(self.bits), self.slots), np.int64))


class Tenant:
    """The only user of a range of slots, in a cache and in each of its pools.

    Every array that it gives to Longshore is dropped at once, while the work on it is still queued.
    """

    def __init__(self, cache: Cache, rng: np.random.Generator, slots: range | None = None) -> None:
        self.cache, self.rng, self.slots = cache, rng, np.array(slots or range(cache.slots))
        self.carriers: collections.Counter[str] = collections.Counter()

    def two_sets(self, count: int | None = None) -> np.ndarray:
        """Of slots, with none in both: runs, or scattered."""
        count = count or int(self.rng.integers(1, len(self.slots) // 2 + 1))
        in_order = np.roll(self.slots, self.rng.integers(len(self.slots)))
        return (in_order if self.rng.random() < 0.5 else self.rng.permutation(in_order))[: 2 * count].reshape(2, count)

    def anywhere(self, slots: np.ndarray) -> Any:
        # A tensor on the CPU would share the array's memory.
        return (put, np.copy, np.ndarray.tolist)[self.rng.integers(3)](slots.copy())

    def choose_rows(self, count: int, among: range | None = None) -> np.ndarray:
        among = among or (LIKE_A_MODELS, RANDOM_BITS, ANY_ROWS)[self.rng.integers(3)]
        return self.rng.integers(among.start, among.stop, (len(self.cache.bits), count))

    def fill(self, slots: np.ndarray, rows: np.ndarray) -> kv.Transfer:
        layers = [put(self.cache.sample.rows[numbers]) for numbers in rows]
        return kv.copy_rows(self.cache.bits, self.anywhere(slots), layers, np.arange(len(slots)))

    def expect_in_cache(self, slots: np.ndarray, rows: np.ndarray, kind: Kind, what: str) -> None:
        expected = self.cache.sample.after(kind)
        back = [put(np.full((len(slots), expected.shape[1]), -1, np.int16)) for _ in rows]
        kv.copy_rows(back, np.arange(len(slots)), self.cache.bits, self.anywhere(slots)).synchronize()
        for buffer, (found, numbers) in enumerate(zip(back, rows, strict=True)):
            wrong = np.flatnonzero((get(found) != expected[numbers]).any(axis=1) & (numbers != UNKNOWN))
            place = f"{len(wrong)} of {len(slots)} rows in buffer {buffer}, such as the sample's {numbers[wrong[:4]]}"
            expect(not len(wrong), f"{what}, in {kind}: {place}")

    def save(self, pool: Pool, host: np.ndarray, among: range | None = None) -> kv.Transfer:
        """New rows, in one call or in two that share the layers. It does not wait."""
        source, rows = self.two_sets(len(host))[0], self.choose_rows(len(host), among)
        self.fill(source, rows)
        pool.held[:, host] = UNKNOWN
        halves = np.array_split(self.rng.permutation(len(rows)), 2)
        for layers in [None] if self.rng.random() < 0.75 else [sorted(half.tolist()) for half in halves]:
            transfer = pool.host.save(self.anywhere(source), self.anywhere(host), layers)
            self.carriers[f"saves by {transfer.carrier}"] += 1
        pool.held[:, host] = rows
        return transfer

    def check(self, pool: Pool, host: np.ndarray, what: str) -> None:
        target = self.two_sets(len(host))[0]
        transfer = pool.host.load(self.anywhere(target), self.anywhere(host))
        self.carriers[f"loads by {transfer.carrier}"] += 1
        self.expect_in_cache(target, pool.held[:, host], pool.kind, what)

    def audit(self, pool: Pool, what: str) -> None:
        for half in self.two_sets(len(self.slots) // 2):
            self.check(pool, half, what)

    def round_trip(self, pool: Pool) -> None:
        host = self.two_sets()[0]
        self.save(pool, host)
        self.check(pool, host, "rows that were saved and loaded")

    def both_ways(self, pool: Pool, streams: list[Any], count: int | None = None) -> None:
        """A save and a load, in flight at once on two streams other than the current one."""
        saved, loaded = self.two_sets(count)
        (source, target), rows = self.two_sets(len(saved)), self.choose_rows(len(saved))
        # The lists are made first, since putting one on the GPU waits.
        lists = [self.anywhere(slots) for slots in (target, loaded, source, saved)]
        self.fill(source, rows).synchronize()
        pool.held[:, saved], transfers = UNKNOWN, []
        try:
            transfers.append(pool.host.load(*lists[:2], stream=streams[0]))
            transfers.append(pool.host.save(*lists[2:], stream=streams[1]))
            del lists
            for layer in range(len(rows)):
                transfers[0].wait_layer(layer)
            self.expect_in_cache(target, pool.held[:, loaded], pool.kind, "rows that were loaded beside a save")
        finally:
            for direction, transfer in zip(("loads", "saves"), transfers, strict=False):
                transfer.synchronize()
                self.carriers[f"{direction} by {transfer.carrier}"] += 1
        pool.held[:, saved] = rows
        self.check(pool, saved, "rows that were saved beside a load")
