"""Pages on disk, in one SQLite database. `docs/transformers.md` describes it."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_FILE = "prefixes.sqlite"
_APPLICATION, _VERSION = int.from_bytes(b"LSPC", "big"), 1
_BLOCK = 4096
_LOG_BYTES = 256 << 10
"""The write-ahead log is emptied once it has so many."""
_SLACK = 32 * _BLOCK
"""For the tables' own blocks that a transaction touches, and the log's index."""

# A use rewrites a row of `uses`, so the bulk lies apart from it.
_SCHEMA = (
    "CREATE TABLE uses (key BLOB PRIMARY KEY, time INTEGER NOT NULL, depth INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX by_age ON uses (time, depth DESC)",
    "CREATE TABLE pages (key BLOB PRIMARY KEY, seal BLOB, tokens BLOB, held BLOB, data BLOB)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_VERSION}",
)


class Record(NamedTuple):
    tokens: bytes
    held: bytes
    data: bytes

    def seal(self, key: bytes) -> bytes:
        """Exported slots end in their own checksum. This ties it to the key and the rest."""
        return hashlib.sha256(key + hashlib.sha256(self.tokens).digest() + self.held + self.data[-16:]).digest()


class Folder:
    def __init__(self, folder: Path, nbytes: int, page_bytes: int) -> None:
        # The log holds up to one page beyond its limit.
        log_bytes = _LOG_BYTES + _on_disk(page_bytes)
        self._room, self.file = nbytes - log_bytes, folder / _FILE
        if nbytes < (least := log_bytes + _on_disk(page_bytes) + _SLACK):
            raise ValueError(f"folder_bytes: {nbytes} is too few for one page; this model needs {least}")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with contextlib.ExitStack() as on_failure:
                self._db = sqlite3.connect(self.file.absolute(), 30, isolation_level=None, check_same_thread=False)
                on_failure.callback(self._db.close)
                self._prepare()
                on_failure.pop_all()
        except sqlite3.Error as error:
            raise OSError(f"folder: {self.file} cannot be used: {error}") from error

    def read(self, key: bytes) -> Record | None:
        """Raises ValueError if the page is damaged, though it leaves `data` for the pool to check."""
        row = self._db.execute("SELECT seal, tokens, held, data FROM pages WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        record = Record(*row[1:])
        if not all(isinstance(field, bytes) for field in row) or record.seal(key) != row[0]:
            raise ValueError("its seal does not match")
        return record

    def note_use(self, keys: Sequence[bytes]) -> tuple[int, set[bytes]]:
        """Marks a prompt's pages as the most recently used. Returns the time of that use, and the keys it lacks."""
        with self._transaction():
            time, update = self._value("SELECT ifnull(max(time), 0) + 1 FROM uses"), self._db.execute
            return time, {
                key
                for depth, key in enumerate(keys)
                if not update("UPDATE uses SET time = ?, depth = ? WHERE key = ?", (time, depth, key)).rowcount
            }

    def write(self, key: bytes, record: Record, time: int, depth: int) -> bool:
        """Whether there was room, at the cost of pages that were used before `time`."""
        with self._transaction():
            self._delete(key)
            if not self._evict(self._room - _on_disk(sum(map(len, record))), time):
                self._db.rollback()
                return False
            self._db.execute("INSERT INTO uses VALUES (?, ?, ?)", (key, time, depth))
            self._db.execute("INSERT INTO pages VALUES (?, ?, ?, ?, ?)", (key, record.seal(key), *record))
            return True

    def forget(self, key: bytes) -> None:
        with self._transaction():
            self._delete(key)

    def size(self) -> int:
        """Of the database and its log."""
        files = (self.file.with_name(_FILE + ending) for ending in ("", "-wal", "-shm"))
        return sum(file.stat().st_size for file in files if file.exists())

    def close(self) -> None:
        self._db.close()

    def _prepare(self) -> None:
        self._db.execute(f"PRAGMA page_size = {_BLOCK}")
        with self._transaction():
            if not self._value("SELECT count(*) FROM sqlite_master"):
                for statement in _SCHEMA:
                    self._db.execute(statement)
            if self._value("PRAGMA application_id") != _APPLICATION:
                raise ValueError(f"folder: {self.file} is another program's database")
            if (version := self._value("PRAGMA user_version")) != _VERSION:
                raise ValueError(f"folder: {self.file} has version {version} of the format, and this is {_VERSION}")
        self._db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA secure_delete = OFF;
            PRAGMA wal_autocheckpoint = {_LOG_BYTES // _BLOCK};
            PRAGMA journal_size_limit = {_LOG_BYTES};
        """)
        if self._value("PRAGMA page_count") * _BLOCK > self._room:  # It was last opened with more room.
            with self._transaction():
                self._evict(self._room - _SLACK, 1 << 62)
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def _evict(self, nbytes: int, before: int) -> bool:
        oldest = "SELECT key FROM uses WHERE time < ? ORDER BY time, depth DESC LIMIT 1"
        while (self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")) * _BLOCK > nbytes:
            if not (row := self._db.execute(oldest, (before,)).fetchone()):
                return False
            if not self._delete(row[0]):
                raise sqlite3.DatabaseError("its index is damaged; delete the file")
        return True

    def _delete(self, key: bytes) -> bool:
        self._db.execute("DELETE FROM pages WHERE key = ?", (key,))
        return self._db.execute("DELETE FROM uses WHERE key = ?", (key,)).rowcount > 0

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield


def _on_disk(nbytes: int) -> int:
    """At most, in the database or in its log: each block has a few bytes of SQLite's."""
    return nbytes + nbytes // 64 + _SLACK
