"""What a pool has carried, for the people who run an engine."""

import logging
import time
from collections import deque
from dataclasses import dataclass, replace

from longshore.kv import Transfer

REPORT_SECONDS = 60


@dataclass
class Totals:
    """The transfers of one direction that have ended well, their bytes, and their time on the GPU.

    `link_bytes` is what crossed the link for those bytes, which only a packed pool makes differ.
    """

    transfers: int = 0
    bytes: int = 0
    link_bytes: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        rate = self.bytes / self.seconds / 1e9 if self.seconds else 0
        ratio = "" if self.link_bytes == self.bytes else f", packed {self.bytes / self.link_bytes:.2f} to 1"
        return f"{self.transfers} transfers, {self.bytes / 1e9:.3f} GB in {self.seconds:.3f} s ({rate:.1f} GB/s{ratio})"


class Counters:
    """Adds up transfers once they have ended, and logs the totals at most once a minute."""

    def __init__(self, log: logging.Logger, label: str) -> None:
        self._log, self._label = log, label
        self._totals = {"save": Totals(), "load": Totals()}
        self._running: dict[str, deque[Transfer]] = {"save": deque(), "load": deque()}
        self._next_report = 0.0

    def add(self, direction: str, transfer: Transfer) -> None:
        """Call it once `transfer` is queued, so that the GPU works while the earlier ones are counted."""
        self._count_ended()
        self._running[direction].append(transfer)

    def totals(self) -> dict[str, Totals]:
        self._count_ended()
        return {direction: replace(totals) for direction, totals in self._totals.items()}

    def report(self) -> None:
        self._next_report = time.monotonic() + REPORT_SECONDS
        totals = self.totals()
        self._log.info("Longshore, %s: saved %s; loaded %s", self._label, totals["save"], totals["load"])

    def _count_ended(self) -> None:
        counted = False
        for direction, running in self._running.items():
            while running and (seconds := running[0].seconds) is not None:
                transfer, totals, counted = running.popleft(), self._totals[direction], True
                transfer.done()  # It raises if the transfer failed.
                totals.transfers += 1
                totals.bytes += transfer.bytes
                totals.link_bytes += transfer.link_bytes or 0
                totals.seconds += seconds
        if counted and time.monotonic() >= self._next_report:
            self.report()
