"""The order of transfers among ranks that share their host pools.

SGLang's ranks agree that a transfer has ended only under write-through, so we rely on none of that. Before a
submission, each rank waits for those of its own transfers that stand in the way, and then for the other ranks.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np

from longshore.integrations.sglang._ranks import Ranks
from longshore.kv import Transfer


class _Submitted(NamedTuple):
    is_save: bool
    pages: dict[str, list[Any]]
    """The first host index of each, by the pool's name."""
    started: list[Transfer]

    def must_precede(self, later: "_Submitted") -> bool:
        return (self.is_save or later.is_save) and any(
            np.isin(np.concatenate(pages), np.concatenate(later.pages[pool])).any()
            for pool, pages in self.pages.items()
            if pool in later.pages
        )


class Lockstep:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._running: list[_Submitted] = []

    def admit(self, is_save: bool, pages: dict[str, list[Any]], started: list[Transfer]) -> None:
        """Returns once no rank is still saving these pages or, before a save, loading them.

        The caller then puts the submission's transfers into `started`.
        """
        submitted, direction = _Submitted(is_save, pages, started), "save" if is_save else "load"
        # A failed save raises here, so no rank gets to load what it left unwritten.
        self._running = [own for own in self._running if not all(transfer.done() for transfer in own.started)]
        for earlier in self._running:
            if earlier.must_precede(submitted):
                for transfer in earlier.started:
                    transfer.synchronize()
        if others := self.ranks.meet(_digest(direction, pages)):
            raise RuntimeError(
                f"the ranks' host indices disagree: this rank's {direction} is not the transfer that rank "
                f"{', '.join(map(str, others))} has come to. Their shared host pools would give wrong tokens."
            )
        self._running.append(submitted)


def _digest(direction: str, pages: dict[str, list[Any]]) -> int:
    digest = zlib.crc32(direction.encode())
    # The tree's Rust core may list a transfer's pools in another order on each rank.
    for pool, lists in sorted(pages.items()):
        for indices in lists:
            digest = zlib.crc32(np.ascontiguousarray(indices), zlib.crc32(f"{pool} {len(indices)}".encode(), digest))
    return digest
