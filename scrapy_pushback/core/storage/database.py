"""Open an SQLite file that has a format version, and tell its errors apart.

Nothing is written to a file before it is known to be ours, sound and no newer than this release.
A write-ahead log then keeps each commit through a SIGKILL.
"""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

STORE_ERRORS = (sqlite3.Error, OSError, ValueError)
"""What reading or writing a store may raise. An entry that makes no sense is a ValueError."""


@dataclass(frozen=True)
class Schema:
    migrations: Sequence[Sequence[str]]
    """For each format from 1, the statements that make it out of the one before."""
    application_id: int = 0

    @property
    def version(self) -> int:
        return len(self.migrations)


class NewerFormat(Exception):
    """A later release wrote the file. The message follows the file's name in a sentence."""


def open_database(
    path: Path, schema: Schema, *, timeout: float, is_exclusive: bool = False
) -> sqlite3.Connection:
    """Create or upgrade the file, waiting up to `timeout` seconds for each of its locks.

    An exclusive connection holds the lock until it is closed. The system frees it after a crash.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A crawl may be built in one thread and run in another, but only one uses it at a time.
    db = sqlite3.connect(path, timeout=timeout, check_same_thread=False)
    try:
        if is_exclusive:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE" if is_exclusive else "BEGIN")
        version = _read_version(db, schema)
        (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            raise sqlite3.DatabaseError(finding.splitlines()[-1])
        db.rollback()
        _use_write_ahead_log(db, timeout)
        if version < schema.version:
            _migrate(db, schema)
    except BaseException:
        db.close()
        raise
    return db


def is_locked(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def is_damaged(error: Exception) -> bool:
    """Whether the fault is in what the file holds, as opposed to our access to it."""
    if isinstance(error, sqlite3.OperationalError):
        return "no such" in str(error)
    return type(error) is sqlite3.DatabaseError or isinstance(error, ValueError)


def _read_version(db: sqlite3.Connection, schema: Schema) -> int:
    """Return the file's format, or 0 if it is new."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    (application_id,) = db.execute("PRAGMA application_id").fetchone()
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if application_id != schema.application_id or version < 1:
        raise sqlite3.DatabaseError("it holds another kind of database")
    if version > schema.version:
        raise NewerFormat(
            f"has format {version}, and this scrapy-pushback reads formats up to {schema.version}"
        )
    return version


def _use_write_ahead_log(db: sqlite3.Connection, timeout: float) -> None:
    # SQLite's own timeout doesn't cover this statement when two processes make it at once.
    deadline = time.monotonic() + timeout
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if not is_locked(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    db.execute("PRAGMA synchronous = NORMAL")


def _migrate(db: sqlite3.Connection, schema: Schema) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        # Another process may have done it since we last looked.
        if migrations := schema.migrations[_read_version(db, schema) :]:
            for statements in migrations:
                for statement in statements:
                    db.execute(statement)
            db.execute(f"PRAGMA application_id = {schema.application_id}")
            db.execute(f"PRAGMA user_version = {schema.version}")
