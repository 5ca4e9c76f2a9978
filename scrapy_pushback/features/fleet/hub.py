"""What script.py does in Redis, done in SQLite for a fleet on one machine.

The database is in memory, or in a file that processes share. It holds nothing that has to last:
it is emptied when its last worker leaves, and when a worker finds that all others have died.
Its times are on `time.monotonic`, which all processes of a machine have in common.
"""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from scrapy_pushback.core.storage.database import Schema, open_database
from scrapy_pushback.features.fleet.link import MEMBER_TTL
from scrapy_pushback.features.fleet.script import Operation

_FORMAT_1 = [
    "CREATE TABLE crawls (id TEXT PRIMARY KEY, process TEXT, until REAL) WITHOUT ROWID",
    "CREATE TABLE members (id TEXT PRIMARY KEY, until REAL) WITHOUT ROWID",
    "CREATE TABLE paces (name TEXT PRIMARY KEY, holder TEXT, state TEXT, expires REAL)",
    "CREATE TABLE lines (name TEXT, worker TEXT, UNIQUE (name, worker))",
    "CREATE TABLE events (name TEXT, text TEXT)",
    "CREATE INDEX events_by_name ON events (name)",
    "CREATE TABLE rules (key TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE messages (worker TEXT, json TEXT)",
]
_SCHEMA = Schema([_FORMAT_1], application_id=int.from_bytes(b"SPbF", "big"))
# Both in seconds.
_OPENING_TIMEOUT = 0.1
_PRUNE_EVERY = 60.0


def _empty_if_abandoned(path: Path) -> None:
    """Spare a run that follows a kill the wait for workers that only seem to be alive.

    SQLite leaves its log behind only while the file is open, or after a crash. It gives an
    exclusive lock only if nobody has the file open.
    """
    if not path.with_name(f"{path.name}-wal").exists():
        return
    with (
        suppress(sqlite3.OperationalError),
        closing(open_database(path, _SCHEMA, timeout=0, is_exclusive=True)) as db,
        db,
    ):
        for table in ("crawls", "members", "paces", "lines", "events", "rules", "messages"):
            db.execute(f"DELETE FROM {table}")


class Hub:
    """Its methods never wait for a lock, and raise one of `database.STORE_ERRORS` instead."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        if path:
            _empty_if_abandoned(path)
        self._db = open_database(path or Path(":memory:"), _SCHEMA, timeout=_OPENING_TIMEOUT)
        self._db.execute("PRAGMA busy_timeout = 0")
        self._pruned_at = time.monotonic()

    def close(self) -> None:
        self._db.close()

    def attend(self, crawl: str, process: str) -> bool:
        """Note a running crawl, in the fleet or not. Return whether another process has one."""
        with self._transaction() as now:
            self._remove_dead("crawls", now)
            self._run("REPLACE INTO crawls VALUES (?, ?, ?)", crawl, process, now + MEMBER_TTL)
            return bool(self._column("SELECT id FROM crawls WHERE process != ?", process))

    def withdraw(self, crawl: str) -> None:
        with self._transaction():
            self._run("DELETE FROM crawls WHERE id = ?", crawl)

    def exchange(self, me: str, operations: list[Operation]) -> bool:
        """Carry out a worker's operations, and return whether it is still a member."""
        with self._transaction() as now:
            if self._remove_dead("members", now):
                self._members_changed()
            if operations and operations[0].verb == "join":
                self._join(me, operations[0].name, now)
            if not self._run("UPDATE members SET until = ? WHERE id = ?", now + MEMBER_TTL, me):
                return False
            for operation in operations:
                if operation.verb == "leave":
                    self._run("DELETE FROM members WHERE id = ?", me)
                    self._members_changed()
                elif " " in operation.verb:
                    self._change_rule(operation)
                elif operation.verb != "join":
                    self._carry_out(me, operation, now)
            if now - self._pruned_at > _PRUNE_EVERY:
                self._prune(now)
            return True

    def collect(self, workers: Collection[str]) -> list[tuple[str, list[Any]]]:
        """Take out the messages for some workers, in order. Finding none takes no lock."""
        if not any(worker in workers for worker in self._column("SELECT worker FROM messages")):
            return []
        with self._transaction():
            rows = self._db.execute("SELECT worker, json FROM messages ORDER BY rowid").fetchall()
            for worker in workers:
                self._run("DELETE FROM messages WHERE worker = ?", worker)
        return [(worker, json.loads(text)) for worker, text in rows if worker in workers]

    def _join(self, me: str, former_id: str, now: float) -> None:
        self._run("DELETE FROM members WHERE id = ?", former_id)
        self._run("INSERT INTO members VALUES (?, ?)", me, now + MEMBER_TTL)
        self._members_changed()
        if rules := self._db.execute("SELECT key, value FROM rules").fetchall():
            self._send(me, "rules", [part for rule in rules for part in rule])

    def _members_changed(self) -> None:
        for table in ("lines", "messages"):
            self._run(f"DELETE FROM {table} WHERE worker NOT IN (SELECT id FROM members)")
        if members := self._members():
            self._broadcast("members", members)
        else:
            for table in ("paces", "events", "rules"):
                self._run(f"DELETE FROM {table}")

    def _change_rule(self, operation: Operation) -> None:
        verb = "INSERT OR IGNORE" if operation.verb.startswith("offer") else "REPLACE"
        if self._run(f"{verb} INTO rules VALUES (?, ?)", operation.name, operation.text):
            self._broadcast("rules", [operation.name, operation.text])

    def _carry_out(self, me: str, operation: Operation, now: float) -> None:
        verb, name, text, applied, ttl = operation
        self._run("INSERT OR IGNORE INTO paces VALUES (?, NULL, NULL, 0)", name)
        self._run("UPDATE paces SET expires = max(expires, ?) WHERE name = ?", now + ttl, name)
        (holder,) = self._column("SELECT holder FROM paces WHERE name = ?", name)
        if verb == "publish":
            self._run("INSERT INTO events VALUES (?, ?)", name, text)
            if holder in self._members():
                self._send(holder, "events", name, text)
        elif verb == "acquire":
            if holder != me:
                self._queue(me, name, holder)
        elif holder == me:
            self._run("UPDATE paces SET state = ? WHERE name = ?", text, name)
            oldest = "SELECT rowid FROM events WHERE name = ? ORDER BY rowid LIMIT ?"
            self._run(f"DELETE FROM events WHERE rowid IN ({oldest})", name, applied)
            if verb == "release":
                self._grant(name, holder_died=False)
        elif verb == "save":
            self._send(me, "revoked", name)

    def _queue(self, me: str, name: str, holder: str | None) -> None:
        self._run("INSERT OR IGNORE INTO lines VALUES (?, ?)", name, me)
        if holder and holder in self._members():
            self._send(holder, "wanted", name, me)
        else:
            self._grant(name, holder_died=holder is not None)

    def _grant(self, name: str, *, holder_died: bool) -> None:
        line = self._column("SELECT worker FROM lines WHERE name = ? ORDER BY rowid", name)
        worker = line.pop(0) if line else None
        self._run("UPDATE paces SET holder = ? WHERE name = ?", worker, name)
        if worker:
            self._run("DELETE FROM lines WHERE name = ? AND worker = ?", name, worker)
            (state,) = self._column("SELECT state FROM paces WHERE name = ?", name)
            events = self._column("SELECT text FROM events WHERE name = ? ORDER BY rowid", name)
            self._send(worker, "granted", name, state, events, line, holder_died)

    def _prune(self, now: float) -> None:
        self._pruned_at = now
        self._run("DELETE FROM paces WHERE expires < ?", now)
        self._run("DELETE FROM events WHERE name NOT IN (SELECT name FROM paces)")

    def _remove_dead(self, table: str, now: float) -> int:
        """A time too far ahead was written before the machine was restarted."""
        statement = f"DELETE FROM {table} WHERE until <= ? OR until > ?"
        return self._run(statement, now, now + MEMBER_TTL + 1)

    def _members(self) -> list[str]:
        return self._column("SELECT id FROM members")

    def _send(self, worker: str, *message: object) -> None:
        self._run("INSERT INTO messages VALUES (?, ?)", worker, json.dumps(message))

    def _broadcast(self, *message: object) -> None:
        self._run("INSERT INTO messages SELECT id, ? FROM members", json.dumps(message))

    def _run(self, statement: str, *values: object) -> int:
        return self._db.execute(statement, values).rowcount

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]

    @contextmanager
    def _transaction(self) -> Iterator[float]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield time.monotonic()
