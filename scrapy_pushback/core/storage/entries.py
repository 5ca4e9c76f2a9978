"""What is stored of a scope, wherever that is. Each entry is a JSON value of a kind and a name.

"pace"     by its scope's name, in the form of pacing/stored.py
"budget"   by its scope's name, in the form of `Budget.dump`
"rule"     by its key, as scopes/router.py describes
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

KINDS = ("pace", "budget", "rule")


class StoredEntry(NamedTuple):
    value: Any
    offset: float = 0.0
    """The seconds by which the clock of its times is ahead of ours."""


def clock_offset(written: float, now: float, expected: float = 0.0) -> float:
    """Return how far the clock on which something was `written` is ahead of ours.

    That is what the store expects, unless it would put the writing in our future. Then a clock
    has been set back since, and we take it that no time has passed, which shortens no wait.
    """
    return max(expected, written - now)


class StoreBusy(Exception):
    """Another process is writing. Try again in a moment."""


class ScopeStore(Protocol):
    """Its methods raise one of `database.STORE_ERRORS` if it is damaged or can't be written."""

    is_shared: bool
    """Other crawls use it too, later or at the same time. A job's is one crawl's alone."""

    def names(self, kind: str) -> list[str]: ...

    def get(self, kind: str, name: str) -> StoredEntry | None: ...

    def put(self, kind: str, name: str, value: Any, binds_until: float = 0.0) -> None:
        """Write a value whose times are on our clock. It must be kept for as long as it binds."""

    def delete(self, kind: str, name: str) -> None: ...

    def transaction(self) -> AbstractContextManager[None]:
        """Keep other writers out, and then make the writes last. It may raise `StoreBusy`."""


def entries_of(store: ScopeStore, kind: str) -> Iterator[tuple[str, StoredEntry]]:
    for name in store.names(kind):
        if entry := store.get(kind, name):
            yield name, entry
