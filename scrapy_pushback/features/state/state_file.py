"""The SQLite file behind PUSHBACK_STATE. This is a stored format: see `_SCHEMA`.

Its one table holds the entries of core/storage/entries.py, each with the time of its writing.
A pace or a budget also has the key ``stamp``, which says more exactly when that was.
Any number of processes may use the file at once, since every write is a short transaction.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from scrapy.settings import BaseSettings

from scrapy_pushback.core import clock
from scrapy_pushback.core.scopes.names import current_name, current_rule_key
from scrapy_pushback.core.storage.database import (
    STORE_ERRORS,
    NewerFormat,
    Schema,
    is_damaged,
    is_locked,
    open_database,
)
from scrapy_pushback.core.storage.entries import Stamp, StoreBusy, StoredEntry
from scrapy_pushback.core.storage.paths import state_path
from scrapy_pushback.core.storage.places import FilePlace

MAX_ENTRIES = 100_000
_KEEP = 90 * 86_400
"""Seconds for which an entry outlasts its last change, or the wait that it holds."""
# Seconds to wait for a lock. A crawl needs one to open the file only if that is new, and others
# may be running on its event loop.
_OPENING_TIMEOUT = 2.0
_COMMAND_TIMEOUT = 10.0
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


def explain(path: Path, error: Exception) -> str:
    if isinstance(error, NewerFormat):
        return f"PUSHBACK_STATE {path} {error}. Upgrade it, or name another file."
    if isinstance(error, StoreBusy) or is_locked(error):
        return (
            f"{_locked(path)}. Close whatever has it open for writing, such as a database "
            "browser or a crawl that is suspended, and run this again."
        )
    if is_damaged(error):
        return (
            f"PUSHBACK_STATE {path} is damaged or is not a state file ({error}), and has "
            "been left as it is. Restore it from a backup, or move it away to start afresh."
        )
    return (
        f"PUSHBACK_STATE {path} can't be used ({error}). It needs a file of its own, "
        "in a folder that can be written to, on a local disk with free space."
    )


def _locked(path: Path) -> str:
    return f"PUSHBACK_STATE {path} is locked by another program"


class StateFile:
    """A `ScopeStore`. Opening it may block, and raises ValueError. No later call waits."""

    is_shared = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writes = 0
        self._offsets: dict[tuple[str, str], tuple[Stamp, float]] = {}
        try:
            self._db = open_database(path, _SCHEMA, timeout=_OPENING_TIMEOUT)
        except (*STORE_ERRORS, NewerFormat) as error:
            raise ValueError(explain(path, error)) from None
        try:
            self._hide_old_names()
        except STORE_ERRORS as error:
            self.close()
            raise ValueError(explain(path, error)) from None
        self._db.execute("PRAGMA busy_timeout = 0")

    def wait_for_others(self) -> None:
        """From now on, block while another process writes instead of raising `StoreBusy`."""
        self._db.execute(f"PRAGMA busy_timeout = {int(_COMMAND_TIMEOUT * 1000)}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if is_locked(error):
                raise StoreBusy(_locked(self.path)) from None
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
        if row is None:
            return None
        value = json.loads(row[0])
        has_stamp = isinstance(value, dict) and "stamp" in value
        stamp = Stamp.read(value.pop("stamp")) if has_stamp else Stamp(row[1])
        # An entry from the future counts as written when it is first read, not at every reading.
        known = self._offsets.get((kind, name))
        offset = known[1] if known and known[0] == stamp else stamp.offset()
        if offset:
            self._offsets[kind, name] = stamp, offset
        return StoredEntry(value, offset)

    def put(self, kind: str, name: str, value: Any, binds_until: float = 0.0) -> None:
        stamp = Stamp.take()
        value = value if kind == "rule" else value | {"stamp": stamp}
        now, text = stamp.now, json.dumps(value, separators=(",", ":"))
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

    def _hide_old_names(self) -> None:
        """Release 0.2, which wrote no stamps, may have left a key in a name."""
        self._db.execute("PRAGMA secure_delete = ON")
        query = """SELECT kind, name FROM entries WHERE json NOT LIKE '%"stamp":%'"""
        with self._db:
            for kind, old in self._db.execute(query).fetchall():
                if (new := current_rule_key(old) if kind == "rule" else current_name(old)) != old:
                    statement = "UPDATE OR IGNORE entries SET name = ? WHERE kind = ? AND name = ?"
                    self._db.execute(statement, (new, kind, old))
                    self.delete(kind, old)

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
            except (*STORE_ERRORS, StoreBusy) as error:
                raise ValueError(explain(self.path, error)) from None
