"""Another process that shares the pools, and ends abruptly."""

import os
import signal
import sys
import threading
import time

import numpy as np

from .cache import UNKNOWN, Cache, Pool, Tenant
from .child import Child
from .device import SMALL, Size, put
from .kinds import RANDOM_BITS, Kind, each_format
from .reserve import expect_bounded


def shared_pools(cache: Cache, name: str, kinds: list[Kind]) -> list[Pool]:
    return [cache.pool(kind, name=f"{name} {kind}") for kind in kinds]


class Rank:
    """It has the cache's last slots. Both processes follow the same plan for it, from a seed.

    It saves to half of them in every pool, says so, and then saves to the other half until its end.
    """

    def __init__(self, cache: Cache, size: Size, name: str, seed: int, turn: int) -> None:
        self.name, self.role = name, ("rank", name, seed, turn)
        self.tenant = Tenant(cache, np.random.default_rng(seed), range(cache.slots - size.slots, cache.slots))
        self.finished, self.unfinished = self.tenant.two_sets(size.slots // 2)
        self.rows = self.tenant.choose_rows(len(self.finished), RANDOM_BITS)
        self.kinds, self.turn = each_format(turn), turn

    def open_another_pool(self) -> None:
        shared_pools(Cache(SMALL.slots, SMALL.width), f"{self.name} too", [Kind(), Kind(codec="exact")])

    def work(self) -> None:
        tenant, pools = self.tenant, shared_pools(self.tenant.cache, self.name, self.kinds)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        swallowed: list[BaseException] = []  # Python drops what a finaliser raises, even Ctrl-C.
        sys.unraisablehook = lambda unraisable: swallowed.append(unraisable.exc_value)
        told_to_go = threading.Thread(target=os.read, args=(0, 1), daemon=True)
        told_to_go.start()
        tenant.fill(self.finished, self.rows)
        for pool in pools:
            pool.host.save(self.finished, self.finished).synchronize()
        print("working", flush=True)

        # Nothing comes between the saves, so that a signal finds one under way, and mostly one that needs the reserve.
        pools += [pool for pool in pools if pool.kind.codec == "exact"] * 4
        while told_to_go.is_alive():
            for pool in tenant.rng.permutation(pools):
                count = tenant.rng.integers(1, len(self.finished) + 1)
                transfer = pool.host.save(self.finished[:count], self.unfinished[:count])
                if swallowed:
                    raise swallowed[0]
            transfer.synchronize()
            self.open_another_pool()
        for pool in pools:
            pool.host.save(put(self.finished), self.unfinished)

    def lose(self, child: Child, pools: list[Pool], ending: signal.Signals | None) -> None:
        """A signal finds it stopped."""
        tenant, pools = self.tenant, [pool for pool in pools if pool.kind in self.kinds]
        for pool in pools:
            pool.held[:, self.finished], pool.held[:, self.unfinished] = self.rows, UNKNOWN

        child.give_role(*self.role)
        child.await_word("working")
        if ending:
            time.sleep(tenant.rng.uniform(0.1, 0.5))
            child.send_signal(signal.SIGSTOP)
            try:
                self.open_another_pool()
                for pool in pools:
                    tenant.check(pool, self.finished, "what a stopped rank has saved")
                    # It must get its blocks without the stopped rank's help.
                    tenant.save(pool, self.finished[::2], RANDOM_BITS).synchronize()
            finally:
                child.send_signal(ending)
                child.send_signal(signal.SIGCONT)
            child.wait()
        child.expect_end(-(ending or 0))

        for pool in pools:
            tenant.check(pool, self.unfinished, "slots that may hold anything, but must load")
            tenant.save(pool, self.unfinished)
            tenant.audit(pool, "the slots of a rank that has gone")
            if pool.kind.codec == "exact":
                # This process and a rank save at once. A rank that is killed, as one is in each turn, keeps the
                # blocks of its last save until the pool is freed. Any other must give them back.
                expect_bounded(pool, tenant.cache, len(self.unfinished) * (2 + self.turn + 1))
