"""Which tokens the pool's pages hold.

A page holds a run of tokens that may start at any position. Its key is a hash of the whole prompt up to its first
token, that one included. So a prompt that leaves a page halfway goes on in the page that is keyed there: prefixes
are shared to the token, no page is ever split, and a lookup never searches.
"""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

PAGE_TOKENS = 32
TOKEN = np.dtype("<i8")


@dataclass
class Page:
    key: bytes
    number: int
    tokens: bytes

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN.itemsize

    @property
    def slots(self) -> range:
        return range(self.number * PAGE_TOKENS, self.number * PAGE_TOKENS + len(self))


class Path:
    """A prompt, and the pages that hold its first `length` tokens."""

    def __init__(self, root: bytes, tokens: Any) -> None:
        self.tokens, self.length = tokens, 0
        self.pages: list[Page] = []
        self.counts: list[int] = []
        self._hash, self._hashed = hashlib.sha256(root), 0

    def next_key(self) -> bytes:
        self._hash.update(self.tokens[self._hashed : self.length + 1])
        self._hashed = self.length + 1
        return self._hash.digest()

    def next_tokens(self, count: int) -> bytes:
        return bytes(self.tokens[self.length : self.length + count])

    def follow(self, page: Page) -> None:
        """Goes along `page` for as long as it agrees with the prompt."""
        ours, count = self.next_tokens(len(page)), len(page)
        if ours != page.tokens:
            agrees = np.frombuffer(ours, TOKEN) == np.frombuffer(page.tokens[: len(ours)], TOKEN)
            count = len(agrees) if agrees.all() else int(agrees.argmin())
        self.pages.append(page)
        self.counts.append(count)
        self.length += count

    def slots(self) -> Any:
        """The slot of each token."""
        starts = np.cumsum([0, *self.counts])[:-1]
        firsts = np.array([page.slots.start for page in self.pages], np.int64)
        return np.arange(self.length) + np.repeat(firsts - starts, self.counts)

    def spare_slots(self) -> range:
        """Those that are left in the last page, if the prompt went to its end."""
        if not self.pages or self.counts[-1] < len(self.pages[-1]):
            return range(0)
        slots = self.pages[-1].slots
        return range(slots.stop, slots.start + PAGE_TOKENS)


class Pages:
    """The pool's pages, from the least to the most recently used."""

    def __init__(self, count: int) -> None:
        self.count, self.tokens = count, 0
        self._used: OrderedDict[bytes, Page] = OrderedDict()
        self._vacant = OrderedDict.fromkeys(range(count))

    def __len__(self) -> int:
        return len(self._used)

    def find(self, key: bytes) -> Page | None:
        if key in self._used:
            self._used.move_to_end(key)
        return self._used.get(key)

    def vacate(self, wanted: int, path: Path) -> list[int]:
        """Up to so many vacant pages, at the cost of any but the path's. They stay vacant until they are added."""
        wanted = min(wanted, self.count - len(path.pages))
        while len(self._vacant) < wanted:
            _, page = self._used.popitem(last=False)
            self.tokens -= len(page)
            self._vacant[page.number] = None
        return sorted(itertools.islice(self._vacant, wanted))

    def add(self, page: Page) -> Page:
        del self._vacant[page.number]
        self._used[page.key] = page
        self.tokens += len(page)
        return page

    def grow(self, path: Path, count: int) -> None:
        """Adds the prompt's next tokens to the path's last page."""
        path.pages[-1].tokens += path.next_tokens(count)
        path.counts[-1] += count
        path.length += count
        self.tokens += count

    def note_use(self, pages: Sequence[Page]) -> None:
        """A page is of no use without those before it, so it must go before them."""
        for page in reversed(pages):
            self._used.move_to_end(page.key)
