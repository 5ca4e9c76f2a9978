"""The SQLite file that holds a job. This is a stored format: see `_SCHEMA`.

Writes join one open transaction, and last only from the next `commit`. The connection
holds the file's lock for as long as it is open, and the system frees it after a crash.
"""

from __future__ import annotations

import gc
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from scrapy_pushback.core.scopes.names import current_name
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.core.storage.database import (
    NewerFormat,
    Schema,
    is_damaged,
    is_locked,
    open_database,
)
from scrapy_pushback.core.storage.paths import JOB_FILE

# This file tells a store that has been emptied from one whose creation was cut short.
_MARKER_NAME = "pushback.created"
_LARGEST_INTEGER = 2**63 - 1

_FORMAT_1 = [
    """CREATE TABLE requests (
        id INTEGER PRIMARY KEY,
        scope TEXT NOT NULL,
        host TEXT NOT NULL,
        priority INTEGER NOT NULL,
        is_start INTEGER NOT NULL,
        place INTEGER NOT NULL,
        taken INTEGER NOT NULL DEFAULT 0,
        pickle BLOB NOT NULL
    )""",
    """CREATE INDEX waiting ON requests (scope, host, priority DESC, is_start, place)
        WHERE NOT taken""",
    "CREATE TABLE seen (fingerprint BLOB PRIMARY KEY) WITHOUT ROWID",
    "CREATE TABLE starts (key BLOB PRIMARY KEY, run INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE paces (name TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE items (id INTEGER PRIMARY KEY, pickle BLOB NOT NULL)",
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value)",
]
_FORMAT_2 = [
    """CREATE TABLE lost (
        id INTEGER PRIMARY KEY, scope TEXT NOT NULL, cause TEXT NOT NULL, is_due INTEGER NOT NULL
    )""",
    "CREATE INDEX lost_by_scope ON lost (scope)",
    "CREATE TABLE suspects (id INTEGER NOT NULL UNIQUE, crashes INTEGER NOT NULL)",
    """CREATE TRIGGER request_deleted AFTER DELETE ON requests BEGIN
        DELETE FROM lost WHERE id = old.id;
        DELETE FROM suspects WHERE id = old.id;
    END""",
    "CREATE TABLE answered (host TEXT PRIMARY KEY) WITHOUT ROWID",
    "INSERT INTO answered SELECT name FROM paces",
]
_SCHEMA = Schema([_FORMAT_1, _FORMAT_2])


class JobError(Exception):
    """The job in JOBDIR can't be used. The message says why, and what to do."""


WRITE_ERRORS = (sqlite3.Error, OSError)


def explain(directory: Path, error: Exception) -> JobError:
    if is_locked(error):
        return JobError(
            f"JOBDIR {directory} is in use by another crawl. Wait for that one to end, or give "
            "this one a JOBDIR of its own."
        )
    if isinstance(error, ValueError):
        return JobError(
            f"The job in JOBDIR {directory} has a pace, a budget or a rule that can't be read "
            f"({error}). Resume it with the release that saved it, or use an empty JOBDIR."
        )
    if is_damaged(error):
        return JobError(
            f"The job in JOBDIR {directory} is damaged ({error}), and has been left as it is. "
            "Restore the directory from a backup, or start again with an empty JOBDIR."
        )
    return JobError(
        f"The job in JOBDIR {directory} can't be saved ({error}). What was saved before is "
        "intact. Free some disk space or allow writing, then run the same command to resume."
    )


class Store:
    def __init__(self, directory: Path) -> None:
        try:
            self._db = _connect(directory)
        except sqlite3.OperationalError as error:
            if not is_locked(error):
                raise
            gc.collect()  # The lock's holder may be a crawl of this process that failed to start.
            self._db = _connect(directory)
        self.last_row: int = self.one("SELECT max(id) FROM requests") or 0

    def commit(self) -> None:
        self._db.commit()

    def sync(self) -> None:
        """Commit, and wait until that would outlast a power cut."""
        self._db.commit()
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        """Discard what has not been committed, and free the lock."""
        with suppress(sqlite3.Error):
            self._db.close()

    def value(self, name: str) -> Any:
        """Return one of the job's named values, such as its run number, or None."""
        return self.one("SELECT value FROM facts WHERE name = ?", name)

    def set_value(self, name: str, value: str | int | bytes) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    def push(
        self, route: Route, priority: int, pickle: bytes, *, is_start: bool, is_fifo: bool
    ) -> int:
        row = self.last_row = self.last_row + 1
        priority = max(-_LARGEST_INTEGER, min(priority, _LARGEST_INTEGER))
        self._db.execute(
            "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, 0, ?)",
            (row, *_columns(route), priority, is_start, row if is_fifo else -row, pickle),
        )
        return row

    def take(self, route: Route) -> tuple[int, bytes]:
        """Return a route's next request. It stays stored until it is deleted."""
        row, pickle = self._db.execute(
            "SELECT id, pickle FROM requests WHERE scope = ? AND host = ? AND NOT taken "
            "ORDER BY priority DESC, is_start, place LIMIT 1",
            _columns(route),
        ).fetchone()
        self.lease(row)
        return row, pickle

    def delete(self, rows: Iterable[int]) -> None:
        self._db.executemany("DELETE FROM requests WHERE id = ?", ((row,) for row in rows))

    def lease(self, row: int) -> None:
        self._db.execute("UPDATE requests SET taken = 1 WHERE id = ?", (row,))

    def request(self, row: int) -> bytes:
        pickle: bytes = self.one("SELECT pickle FROM requests WHERE id = ?", row)
        return pickle

    def held_back(self) -> list[tuple[int, Route]]:
        rows = self.execute("SELECT id, scope FROM requests WHERE host = '' AND scope != ''")
        return [(row, _route(scope, "")) for row, scope in rows]

    def replace(self, row: int, route: Route, pickle: bytes) -> None:
        query = "UPDATE requests SET scope = ?, host = ?, pickle = ? WHERE id = ?"
        self.execute(query, *_columns(route), pickle, row)

    def use_current_names(self) -> None:
        """Give each scope that an earlier release stored the name that it has today."""
        self._db.create_function("current_name", 1, current_name)
        self._db.create_function("current_route", 2, _current_route)
        hosts = "SELECT host FROM requests"
        for statement in (
            "UPDATE requests SET scope = current_route(scope, host) "
            "WHERE scope != host AND scope != current_route(scope, host)",
            "UPDATE lost SET scope = current_name(scope) "
            f"WHERE scope != current_name(scope) AND scope NOT IN ({hosts})",
            "UPDATE OR REPLACE paces SET name = current_name(name) "
            f"WHERE name != current_name(name) AND name NOT IN ({hosts})",
            f"DELETE FROM answered WHERE host != current_name(host) AND host NOT IN ({hosts})",
        ):
            self.execute(statement)

    def waiting(self, *, is_start: bool, in_reverse: bool) -> Iterable[tuple[int, bytes]]:
        """Return the rows and requests, in the order in which those of one priority leave."""
        query = "SELECT id, pickle FROM requests WHERE is_start = ? AND NOT taken ORDER BY place"
        return self.execute(f"{query} DESC" if in_reverse else query, is_start)

    def count_requests(self) -> int:
        return int(self.one("SELECT count(*) FROM requests"))

    def count_waiting(self) -> dict[Route, int]:
        query = "SELECT scope, host, count(*) FROM requests WHERE NOT taken GROUP BY scope, host"
        return {_route(scope, host): count for scope, host, count in self._db.execute(query)}

    def see(self, fingerprint: bytes) -> bool:
        """Remember a fingerprint. Return whether it is new."""
        return (
            self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (fingerprint,)).rowcount > 0
        )

    def fingerprints(self) -> Iterator[bytes]:
        return (fingerprint for (fingerprint,) in self.execute("SELECT fingerprint FROM seen"))

    def unsee(self, fingerprint: bytes) -> None:
        self._db.execute("DELETE FROM seen WHERE fingerprint = ?", (fingerprint,))

    def record_start(self, key: bytes, run: int) -> int | None:
        """Remember a start request. Return the run that last yielded it, if any did."""
        last_run = self.last_start(key)
        self._db.execute("REPLACE INTO starts VALUES (?, ?)", (key, run))
        return last_run

    def last_start(self, key: bytes) -> int | None:
        run: int | None = self.one("SELECT run FROM starts WHERE key = ?", key)
        return run

    def forget_start(self, key: bytes) -> None:
        self._db.execute("DELETE FROM starts WHERE key = ?", (key,))

    def forget_starts(self) -> None:
        self._db.execute("DELETE FROM starts")

    def add_item(self, pickle: bytes) -> None:
        self._db.execute("INSERT INTO items (pickle) VALUES (?)", (pickle,))

    def items(self) -> list[tuple[int, bytes]]:
        return self._db.execute("SELECT id, pickle FROM items ORDER BY id").fetchall()

    def delete_item(self, row: int) -> None:
        self._db.execute("DELETE FROM items WHERE id = ?", (row,))

    def answered_hosts(self, most: int) -> list[str]:
        return [host for (host,) in self.execute("SELECT host FROM answered LIMIT ?", most)]

    def add_answered_host(self, host: str) -> None:
        self.execute("INSERT OR IGNORE INTO answered VALUES (?)", host)

    def execute(self, query: str, *arguments: object) -> sqlite3.Cursor:
        return self._db.execute(query, arguments)

    def one(self, query: str, *arguments: object) -> Any:
        """Return the first value of a query's first row, or None."""
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None


def _columns(route: Route) -> tuple[str, str]:
    """A route with other scopes, or with a time, is kept whole in the column `scope`."""
    return (route.encode() if route.extras or route.not_before else route.scope), route.host


def _route(scope: str, host: str) -> Route:
    route = Route.decode(scope)
    return route if route.extras or route.not_before else Route(scope, host)


def _current_route(scope: str, host: str) -> str:
    return _columns(_route(scope, host).current())[0]


def _connect(directory: Path) -> sqlite3.Connection:
    path, marker = directory / JOB_FILE, directory / _MARKER_NAME
    if marker.exists() and not (path.exists() and path.stat().st_size):
        raise sqlite3.DatabaseError(f"{JOB_FILE} is missing or empty")
    try:
        # The timeout is long enough for one of two crawls that start at the same instant to win.
        db = open_database(path, _SCHEMA, timeout=0.2, is_exclusive=True)
    except NewerFormat as error:
        message = f"The job in JOBDIR {directory} {error}. Upgrade it to resume the job."
        raise JobError(message) from None
    try:
        db.execute("PRAGMA cache_size = -8000")  # A negative size is in KiB.
        db.execute("PRAGMA wal_autocheckpoint = 4000")  # The unit is database pages.
        marker.touch()
    except BaseException:
        db.close()
        raise
    return db
