"""The prefix cache itself: what a load and a store do, and in which order."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import pathlib
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from longshore.integrations.transformers._dock import Dock
from longshore.integrations.transformers._folder import Folder, Record
from longshore.integrations.transformers._layers import Layers, Rows, check_kinds
from longshore.integrations.transformers._model import Model
from longshore.integrations.transformers._pages import PAGE_TOKENS, TOKEN, Page, Pages, Path

_log = logging.getLogger("longshore")


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a `PrefixCache` has done since it was made, and what it holds.

    Attributes:
        hits, misses: The loads that gave some tokens, and those that gave none.
        hit_tokens, missed_tokens: The prompts' tokens that loads gave, and those that they left to the model.
        tokens, bytes: The tokens in host memory, and the size of their pages.
        folder_bytes: The size of the folder's files.
    """

    hits: int
    misses: int
    hit_tokens: int
    missed_tokens: int
    tokens: int
    bytes: int
    folder_bytes: int


class PrefixCache:
    """Keeps a model's KV under its token ids, so that a later prompt computes only what is new. Threads may share it.

    Args:
        model: A causal language model on one device, in eval mode. It is run once, on one token.
        nbytes: The host memory to take. When that is full, the least recently used tokens go.
        codec: As a `HostPool`'s. A lossy one holds more tokens, AND CHANGES THE LOGITS.
        folder: Also keeps the tokens there, for later processes. All the model's weights are then hashed.
        folder_bytes: The most that the folder's files take; by default four times `nbytes`.
    """

    def __init__(
        self,
        model: Any,
        nbytes: int,
        *,
        codec: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        folder_bytes: int | None = None,
    ) -> None:
        if folder is None and folder_bytes is not None:
            raise ValueError("folder_bytes: there is no folder")
        if not isinstance(folder, str | os.PathLike | None):
            raise TypeError(f"folder: expected a path or None, found {type(folder)}")
        nbytes = _integer("nbytes", nbytes)
        folder_bytes = 4 * nbytes if folder_bytes is None else _integer("folder_bytes", folder_bytes)
        self._model = Model(model)
        check_kinds("model", self._new_cache())  # Before it is run.
        self._layers = Layers(self._model.sample_cache())
        self._dock = Dock(self._layers.kept, nbytes, codec)
        self._pool = self._dock.pool
        self._pages = Pages(self._pool.slots // PAGE_TOKENS)

        # Sliding layers drop rows, so a slot may lack theirs. Layers of one reach have and lack the same ones.
        reaches = sorted({layer.reach for layer in self._layers.kept})
        self._groups = {r: [n for n, layer in enumerate(self._layers.kept) if layer.reach == r] for r in reaches}
        self._held: Any = np.zeros((len(reaches), self._pool.slots), bool)

        self._lock, self._is_closed = threading.Lock(), False
        self._hits = self._misses = self._hit_tokens = self._missed_tokens = 0
        self._root, self._folder = b"", None
        if folder is not None:
            page_bytes = len(self._pool.export_slots(range(PAGE_TOKENS)))
            self._folder = Folder(pathlib.Path(folder), folder_bytes, page_bytes)
            self._root = self._model.fingerprint() + f"{codec}\n".encode()

    def load(self, tokens: Any, cache: Any = None) -> Any:
        """A cache for `generate`, with the longest prefix of `tokens` that is held. Its `get_seq_length()` tells.

        The last token is always left for the model, which needs one to give logits. It fills `cache`, an empty
        `DynamicCache` or `StaticCache`, or else a new `DynamicCache`.
        """
        ids, cache = _ids(tokens), self._new_cache() if cache is None else cache
        self._layers.check_fillable(cache, len(ids))
        with self._walk(ids[:-1]) as path:
            slots = path.slots()
            length = self._longest_whole(slots)
            rows = self._dock.load(slots[:length]) if length else []
            if self._folder and path.pages:
                with self._despite_the_folder():
                    self._folder.note_use([page.key for page in path.pages])
            self._hits += length > 0
            self._misses += length == 0
            self._hit_tokens += length
            self._missed_tokens += len(ids) - length
        if rows:
            self._layers.fill(cache, rows)
        return cache

    def store(self, tokens: Any, cache: Any) -> int:
        """Keeps a copy of `cache`, which the model has computed from the start of `tokens`, with no padding.

        `tokens` may go on beyond it, as what `generate` returns does. Returns how many of them are now held, which
        is fewer than the cache has if they do not fit in `nbytes`.
        """
        ids, (length, rows) = _ids(tokens), self._layers.read(cache)
        if length > len(ids):
            raise ValueError(f"tokens: there are {len(ids)}, but the cache has seen {length}; give all of them")
        with self._walk(ids[:length]) as path:
            if not length:
                return 0
            changed = np.concatenate([self._mend(path, rows), self._extend(path, rows)])
            if self._folder:
                with self._despite_the_folder():
                    self._write(self._folder, path, set((changed // PAGE_TOKENS).tolist()))
            return path.length

    @property
    def stats(self) -> Stats:
        """Its hits, misses and bytes at this moment."""
        with self._lock:
            return Stats(
                hits=self._hits,
                misses=self._misses,
                hit_tokens=self._hit_tokens,
                missed_tokens=self._missed_tokens,
                tokens=self._pages.tokens,
                bytes=len(self._pages) * self._pool.nbytes // self._pages.count,
                folder_bytes=self._folder.size() if self._folder else 0,
            )

    def close(self) -> None:
        """Frees the memory. The folder does not depend on this call, since each store writes to it."""
        with self._lock:
            self._is_closed = True
            if self._folder:
                self._folder.close()
            self._dock.close()

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_cache(self) -> Any:
        return transformers.DynamicCache(config=self._model.config)

    @contextlib.contextmanager
    def _walk(self, ids: Any) -> Iterator[Path]:
        """Holds the lock, and gives the pages of the longest prefix, all in memory."""
        self._model.check_unchanged()
        with self._lock, torch.no_grad():
            if self._is_closed:
                raise ValueError("the PrefixCache is closed")
            path = Path(self._root, ids)
            try:
                while path.length < len(ids):
                    key = path.next_key()
                    if not (page := self._pages.find(key) or self._read(key, path)):
                        break
                    path.follow(page)
                yield path
            finally:
                self._pages.note_use(path.pages)

    def _longest_whole(self, slots: Any) -> int:
        """The longest prefix after which every layer has all the rows in its reach."""
        ends = np.arange(len(slots) + 1)
        is_whole: Any = np.ones(len(ends), bool)
        for reach, held in zip(self._groups, self._held, strict=True):
            gaps_before = np.concatenate([[0], np.cumsum(~held[slots])])
            is_whole &= gaps_before == gaps_before[np.maximum(ends - reach, 0)]
        return int(ends[is_whole][-1])

    def _mend(self, path: Path, rows: list[Rows]) -> Any:
        """Saves sliding layers' rows that the path's slots lack. Returns those slots."""
        slots, mended = path.slots(), []
        for layers, held in zip(self._groups.values(), self._held, strict=True):
            first = max(rows[n].first for n in layers)
            lacking: Any = first + np.flatnonzero(~held[slots[first:]])
            for run in np.split(lacking, np.flatnonzero(np.diff(lacking) > 1) + 1) if len(lacking) else ():
                self._dock.save(rows, layers, int(run[0]), slots[run])
                held[slots[run]] = True
            mended.append(slots[lacking])
        return np.concatenate(mended)

    def _extend(self, path: Path, rows: list[Rows]) -> Any:
        """Saves as many of the tokens beyond the path as fit. Returns their slots."""
        start, count = path.length, len(path.tokens) - path.length
        spare = path.spare_slots()[:count]
        numbers = self._pages.vacate(-(-(count - len(spare)) // PAGE_TOKENS), path)
        fresh = np.array(numbers, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
        slots = np.concatenate([np.array(spare, np.int64), fresh.ravel()])[:count]
        self._dock.save(rows, range(len(rows)), start, slots)

        # Only now can they be found, so a save that fails or is interrupted leaves no wrong page.
        for layers, held in zip(self._groups.values(), self._held, strict=True):
            held[slots] = start + np.arange(len(slots)) >= max(rows[n].first for n in layers)
        if spare:
            self._pages.grow(path, len(spare))
        for number in numbers:
            path.follow(self._pages.add(Page(path.next_key(), number, path.next_tokens(PAGE_TOKENS))))
        return slots

    def _read(self, key: bytes, path: Path) -> Page | None:
        """Brings a page from the folder into memory."""
        if not self._folder:
            return None
        with self._despite_the_folder():
            try:
                if (record := self._folder.read(key)) and (numbers := self._pages.vacate(1, path)):
                    page = Page(key, numbers[0], record.tokens)
                    self._pool.import_slots(page.slots, record.data)
                    self._held[:, page.slots] = np.frombuffer(record.held, bool).reshape(len(self._held), len(page))
                    return self._pages.add(page)
            except ValueError as error:
                _log.warning("dropping a damaged page of %s: %s", self._folder.file, error)
                self._folder.forget(key)
        return None

    def _write(self, folder: Folder, path: Path, changed: set[int]) -> None:
        """First pages first, so whatever has been written when the process dies is a prefix."""
        time, lacking = folder.note_use([page.key for page in path.pages])
        for depth, page in enumerate(path.pages):
            if page.key in lacking or page.number in changed:
                record = Record(page.tokens, self._held[:, page.slots].tobytes(), self._pool.export_slots(page.slots))
                if not folder.write(page.key, record, time, depth):
                    break

    @contextlib.contextmanager
    def _despite_the_folder(self) -> Iterator[None]:
        """A full or failing disk costs hits, and must not cost the answer."""
        try:
            yield
        except sqlite3.Error as error:
            _log.warning("going on without %s: %s", self._folder and self._folder.file, error)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an int, found {type(value)}") from None


def _ids(tokens: Any) -> Any:
    """A copy, which the caller cannot change."""
    ids = np.asarray(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"tokens: expected token ids, found a {type(tokens).__name__} of {ids.dtype}")
    if ids.shape not in ((ids.size,), (1, ids.size)):
        raise ValueError(f"tokens: expected one sequence, of shape (n,) or (1, n), found {ids.shape}")
    return ids.astype(TOKEN).ravel()
