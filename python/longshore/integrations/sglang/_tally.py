"""The totals of a pool, or of several that share their slots."""

import logging
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, cast

from longshore.integrations._counters import Counters, Totals

_log = logging.getLogger(__package__)


class Tally:
    """With `allocator`, the pool that hands out the slots, each line in the log also says how many are in use."""

    def __init__(self, label: str, allocator: Any = None) -> None:
        log = _log if allocator is None else cast(logging.Logger, _WithSlotsInUse(allocator))
        self.counters = Counters(log, label)
        self._published = {"save": Totals(), "load": Totals()}
        _open.add(self)

    def news(self) -> Iterator[tuple[str, int, int]]:
        """Each direction with its bytes, and its bytes on the link, since the last call."""
        earlier, self._published = self._published, self.counters.totals()
        for direction, now in self._published.items():
            yield direction, now.bytes - earlier[direction].bytes, now.link_bytes - earlier[direction].link_bytes

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self.counters.report()


_open: weakref.WeakSet[Tally] = weakref.WeakSet()


def open_tallies() -> list[Tally]:
    return list(_open)


class _WithSlotsInUse(logging.LoggerAdapter):  # type: ignore[type-arg]  # Python 3.10's takes no argument.
    def __init__(self, allocator: Any) -> None:
        super().__init__(_log)
        self._allocator = weakref.ref(allocator)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        if (pool := self._allocator()) is None:
            return msg, kwargs
        return f"{msg}; {pool.logical_size - pool.available_size()} of {pool.logical_size} slots in use", kwargs
