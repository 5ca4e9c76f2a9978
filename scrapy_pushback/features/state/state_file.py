"""The SQLite file behind PUSHBACK_STATE. This is a stored format: see `_SCHEMA`.

Its one table holds the entries of core/storage/entries.py, each with the time of its writing.
Any number of processes may use the file at once, since every write is a short transaction.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from scrapy.settings import BaseSettings

from scrapy_pushback.core import clock
from scrapy_pushback.core.config import bad_setting
from scrapy_pushback.core.storage.database import (
    STORE_ERRORS,
    NewerFormat,
    Schema,
    is_damaged,
    is_locked,
    open_database,
)
from scrapy_pushback.core.storage.entries import StoreBusy, StoredEntry, clock_offset
from scrapy_pushback.core.storage.places import FilePlace

MAX_ENTRIES = 100_000
_KEEP = 90 * 86_400
"""Seconds for which an entry outlasts its last change, or the wait that it holds."""
_LOCK_TIMEOUT = 10.0
_PRUNE_EVERY = 500
_FORMAT_1 = [
    """CREATE TABLE entries (
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        json TEXT NOT NULL,
        saved REAL NOT NULL,
        expires REAL NOT NULL,
        PRIMARY KEY (kind, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX by_expiry ON entries (expires)",
]
_SCHEMA = Schema([_FORMAT_1], application_id=int.from_bytes(b"SPbS", "big"))


def state_path(settings: BaseSettings) -> Path:
    value = settings["PUSHBACK_STATE"]
    if not isinstance(value, (str, os.PathLike)) or str(value).lower() in {"true", "1"}:
        raise bad_setting("PUSHBACK_STATE", value, 'the path of a file, such as "pushback.sqlite3"')
    return Path(value).expanduser().absolute()


def explain(path: Path, error: Exception) -> str:
    if isinstance(error, NewerFormat):
        return f"PUSHBACK_STATE {path} {error}. Upgrade it, or name another file."
    if is_damaged(error):
        return (
            f"PUSHBACK_STATE {path} is damaged or is not a state file ({error}), and has "
            "been left as it is. Restore it from a backup, or move it away to start afresh."
        )
    return (
        f"PUSHBACK_STATE {path} can't be used ({error}). It needs a file of its own, "
        "in a folder that can be written to, on a local disk with free space."
    )


class StateFile:
    """A `ScopeStore`. Opening it may block, and raises ValueError. No later call waits."""

    is_shared = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writes = 0
        try:
            self._db = open_database(path, _SCHEMA, timeout=_LOCK_TIMEOUT)
        except (*STORE_ERRORS, NewerFormat) as error:
            raise ValueError(explain(path, error)) from None
        self._db.execute("PRAGMA busy_timeout = 0")

    def wait_for_others(self) -> None:
        """From now on, block while another process writes instead of raising `StoreBusy`."""
        self._db.execute(f"PRAGMA busy_timeout = {int(_LOCK_TIMEOUT * 1000)}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if is_locked(error):
                raise StoreBusy(str(error)) from None
            raise
        with self._db:
            yield

    def names(self, kind: str) -> list[str]:
        rows = self._db.execute("SELECT name FROM entries WHERE kind = ?", (kind,))
        return [name for (name,) in rows]

    def get(self, kind: str, name: str) -> StoredEntry | None:
        now = clock.now()
        query = "SELECT json, saved FROM entries WHERE kind = ? AND name = ? AND expires > ?"
        row = self._db.execute(query, (kind, name, now)).fetchone()
        return StoredEntry(json.loads(row[0]), clock_offset(row[1], now)) if row else None

    def put(self, kind: str, name: str, value: Any, binds_until: float = 0.0) -> None:
        now, text = clock.now(), json.dumps(value, separators=(",", ":"))
        row = (kind, name, text, now, max(now, binds_until) + _KEEP)
        self._db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", row)
        if self._writes % _PRUNE_EVERY == 0:
            self._prune(now)
        self._writes += 1

    def delete(self, kind: str, name: str) -> None:
        self._db.execute("DELETE FROM entries WHERE kind = ? AND name = ?", (kind, name))

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._db.close()

    def _prune(self, now: float) -> None:
        self._db.execute("DELETE FROM entries WHERE expires <= ?", (now,))
        (count,) = self._db.execute("SELECT count(*) FROM entries").fetchone()
        self._db.execute(
            "DELETE FROM entries WHERE (kind, name) IN "
            "(SELECT kind, name FROM entries ORDER BY expires LIMIT ?)",
            (max(0, count + _PRUNE_EVERY - MAX_ENTRIES),),
        )


class StatePlace(FilePlace):
    def __init__(self, settings: BaseSettings) -> None:
        self.path = state_path(settings)
        self.title = f"PUSHBACK_STATE {self.path}"

    @contextmanager
    def opened(self) -> Iterator[StateFile]:
        with closing(StateFile(self.path)) as file:
            file.wait_for_others()
            try:
                yield file
            except STORE_ERRORS as error:
                raise ValueError(explain(self.path, error)) from None
            except StoreBusy:
                raise ValueError(f"{self.title} is locked by another program.") from None
