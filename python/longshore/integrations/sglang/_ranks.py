"""The tensor-parallel ranks on this machine, and a board in shared memory at which they wait for each other."""

import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from longshore import kv

_log = logging.getLogger(__package__)

# A rank's row of the board is one cache line. No rank gets two meetings ahead, so two notes in turn are enough.
_ROW_WORDS, _NOTES, _PRESENT = 8, 2, 2
# A note is one word, and so is never seen half written: a meeting's number above a digest.
_DIGEST_BITS, _NUMBERS = 32, 1 << 31

_SPIN_SECONDS, _NAP_SECONDS, _LATE_SECONDS = 0.002, 0.0002, 10.0


class _Process(NamedTuple):
    pid: int
    namespace: str

    @staticmethod
    def own() -> "_Process":
        return _Process(os.getpid(), os.readlink("/proc/self/ns/pid"))

    def has_ended(self) -> bool:
        """False if it cannot be seen from here."""
        if self.namespace != self.own().namespace:
            return False
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
        except (FileNotFoundError, ProcessLookupError):
            return True


class Ranks:
    """Those of a process group that can share memory with this one. All of the group must make it together."""

    def __init__(self, group: Any, patience_seconds: float) -> None:
        self._group, self._patience_seconds, self._meetings = group, patience_seconds, 0
        self._rank: int = torch.distributed.get_rank(group)
        tokens, self._processes = zip(*self.gather((secrets.token_hex(16), _Process.own())), strict=True)
        self.name = f"sglang-{tokens[0]}"
        """Unique to the group, and to this start of the server."""

        # Whoever shows on the board shares memory with us. Host names could mislead, as in containers.
        with kv.HostPool([np.zeros((1, _ROW_WORDS), np.int64)], len(tokens), name=f"{self.name}-board") as board:
            (self._board,) = board.host_layers
        self._board[self._rank, _PRESENT] = 1
        self.gather(None)
        self.here: list[int] = np.flatnonzero(self._board[:, _PRESENT]).tolist()
        self.fewest: int = min(self.gather(len(self.here)))
        """On any of the group's machines."""

    def gather(self, value: Any) -> list[Any]:
        """From the whole group, on all machines. It is too slow for a transfer."""
        values = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    def share_of(self, count: int) -> range:
        """This rank's part of that many things."""
        place, ranks = self.here.index(self._rank), len(self.here)
        return range(count * place // ranks, count * (place + 1) // ranks)

    def meet(self, digest: int) -> list[int]:
        """Waits until all ranks here have made this call as often. It returns those that gave another digest."""
        self._meetings += 1
        number, notes = self._meetings % _NUMBERS, self._board[:, self._meetings % _NOTES]
        notes[self._rank] = note = number << _DIGEST_BITS | digest
        for rank in self.here:
            self._await(rank, notes, number)
        return [rank for rank in self.here if notes[rank] != note]

    def _await(self, rank: int, notes: Any, number: int) -> None:
        start, has_ended, has_warned = time.monotonic(), False, False
        while notes[rank] >> _DIGEST_BITS != number:
            waited = time.monotonic() - start
            if has_ended:
                raise RuntimeError(f"rank {rank}, with which rank {self._rank} shares its host pools, has ended")
            if waited > self._patience_seconds:
                raise RuntimeError(f"rank {rank} has not come to a transfer of the shared pools in {waited:.0f} s")
            if waited > _LATE_SECONDS and not has_warned:
                has_warned = True
                _log.warning("Longshore is waiting for rank %d to come to a transfer of the shared pools", rank)
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)
                # The loop looks once more, since it may have come just before it ended.
                has_ended = self._processes[rank].has_ended()
