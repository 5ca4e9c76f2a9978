"""What is stored of a scope, wherever that is. Each entry is a JSON value of a kind and a name.

"pace"     by its scope's name, in the form of pacing/stored.py
"budget"   by its scope's name, in the form of `Budget.dump`
"rule"     by its key, as scopes/router.py describes
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from scrapy_pushback.core import clock
from scrapy_pushback.pacing.budget import Budget
from scrapy_pushback.pacing.codec import load_fields
from scrapy_pushback.pacing.stored import LASTING

KINDS = ("pace", "budget", "rule")
# Seconds. Two clocks are never read at the same instant, so a smaller offset is noise.
_LEAST_OFFSET = 0.002


class StoredEntry(NamedTuple):
    value: Any
    offset: float = 0.0
    """The seconds by which the clock of its times is ahead of ours."""

    def on_our_clock(self, kind: str) -> Any:
        """Return the value with its times moved. One that is damaged raises ValueError."""
        if not self.offset or kind == "rule":
            return self.value
        if kind == "budget":
            return Budget.from_saved(self.value, -self.offset).dump()
        values = load_fields(LASTING, self.value, self.offset)
        return self.value | {key: LASTING[key][1].dump(each, 0.0) for key, each in values.items()}


class Stamp(NamedTuple):
    """What each clock said when something was written. This is a stored format."""

    now: float
    drift: float = 0.0
    boot: str = ""
    """The name of the clock of `uptime`. Release 0.2 stored neither."""
    uptime: float = 0.0

    @staticmethod
    def take() -> Stamp:
        return Stamp(clock.now(), clock.drift(), *clock.uptime())

    @staticmethod
    def read(saved: Any) -> Stamp:
        kinds: tuple[Any, ...] = ((int, float), (int, float), str, (int, float))
        if not (isinstance(saved, list) and saved and all(map(isinstance, saved, kinds))):
            raise ValueError("the time of an entry makes no sense")
        return Stamp(*saved[: len(kinds)])

    def offset(self) -> float:
        """Return how far the writer's clock is ahead of ours.

        The wall clock may have been set since, so it is asked only if no better clock can be.
        """
        here = Stamp.take()
        if self.boot == here.boot:
            expected = self.now + (here.uptime - self.uptime) - here.now
        else:
            expected = here.drift - self.drift
        offset = clock_offset(self.now, here.now, expected)
        return offset if abs(offset) > _LEAST_OFFSET else 0.0


def clock_offset(written: float, now: float, expected: float = 0.0) -> float:
    """Return how far the clock on which something was `written` is ahead of ours.

    That is what the store expects, unless it would put the writing in our future. Then a clock
    has been set back since, and we take it that no time has passed, which shortens no wait.
    """
    return max(expected, written - now)


class StoreBusy(Exception):
    """Another process is writing, so try again in a moment. The message is for the user."""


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
