"""What a pool has carried, for the people who run an engine."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace

from longshore.kv import Transfer

TICK_SECONDS = 1.0
BUSY_TICKS = 10

# Reentrant, since a signal's handler may report. A fork waits for it, so that no child finds it held.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass
class Totals:
    """The transfers of one direction that have ended, their bytes, and their time on the GPU.

    `link_bytes` is what crossed the link for those bytes, which only packing or a codec makes differ.
    """

    transfers: int = 0
    bytes: int = 0
    link_bytes: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        rate = self.bytes / self.seconds / 1e9 if self.seconds else 0
        ratio = "" if self.link_bytes in (0, self.bytes) else f", {self.bytes / self.link_bytes:.2f} to 1 on the link"
        return f"{self.transfers} transfers, {self.bytes / 1e9:.3f} GB in {self.seconds:.3f} s ({rate:.1f} GB/s{ratio})"


class Counters:
    """Adds up transfers once they have ended. It never raises, and leaves a failure for the pool's user to hear.

    It logs the first transfer at once, and then the totals: within two ticks of a pause in the work, and every
    `BUSY_TICKS` while there is none. A thread keeps the time, since an idle engine makes no call, and may be killed.
    """

    def __init__(self, log: logging.Logger, label: str) -> None:
        self._log, self._label = log, label
        self._totals = {"save": Totals(), "load": Totals()}
        self._running: dict[str, deque[Transfer]] = {"save": deque(), "load": deque()}
        self._counted = self._counted_at_tick = self._counted_at_report = self._unreported_ticks = 0
        threading.Thread(
            target=self._keep_time, args=(weakref.ref(self),), name="longshore totals", daemon=True
        ).start()

    def add(self, direction: str, transfer: Transfer) -> None:
        """Call it once `transfer` is queued, so that the GPU works while the earlier ones are counted."""
        with _lock:
            self._running[direction].append(transfer)
            self._count_ended()
            if self._counted and not self._counted_at_report:
                self.report()

    def totals(self) -> dict[str, Totals]:
        with _lock:
            self._count_ended()
            return {direction: replace(totals) for direction, totals in self._totals.items()}

    def report(self) -> None:
        with _lock:
            totals = self.totals()
            self._counted_at_report, self._unreported_ticks = self._counted, 0
            self._log.info("Longshore, %s: saved %s; loaded %s", self._label, totals["save"], totals["load"])

    @staticmethod
    def _keep_time(reference: "weakref.ref[Counters]") -> None:
        while True:
            time.sleep(TICK_SECONDS)
            if (counters := reference()) is None:
                return
            Counters._tick(counters)
            del counters

    def _tick(self) -> None:
        with _lock:
            self._count_ended()
            is_quiet, self._counted_at_tick = self._counted == self._counted_at_tick, self._counted
            self._unreported_ticks += 1
            if self._counted == self._counted_at_report:
                self._unreported_ticks = 0
            elif is_quiet or self._unreported_ticks >= BUSY_TICKS:
                self.report()

    def _count_ended(self) -> None:
        """It avoids `done()`, which would mark a failure as heard, so that the pool would never raise it."""
        for direction, running in self._running.items():
            while running:
                # The driver's own failure meets the engine at its next call.
                with suppress(Exception):
                    if (seconds := running[0].seconds) is None:
                        break
                    self._count(self._totals[direction], running[0].bytes, running[0].link_bytes or 0, seconds)
                running.popleft()

    def _count(self, totals: Totals, size: int, link_size: int, seconds: float) -> None:
        self._counted += 1
        totals.transfers += 1
        totals.bytes += size
        totals.link_bytes += link_size
        totals.seconds += seconds
