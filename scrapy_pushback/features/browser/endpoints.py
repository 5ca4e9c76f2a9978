"""Remember how each kind of load has fared, to tell a limiter from an endpoint that always fails.

An analytics call or a login check may be refused on every page, at any pace. After a few tries
such an endpoint counts as *broken*: its refusals are only counted, until it is served again.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from scrapy.utils.datatypes import LocalCache

# How many visits in a row must meet a refusal before it is taken to last. An endpoint that has
# been served may be waiting for a long window to reopen, and a folder holds many endpoints.
_TRIES_IF_NEVER_SERVED = 3
_TRIES = 12
_MOST_KEPT = 256
_ID = re.compile(r"[^/.]*\d[^/.]*")


@dataclass(slots=True)
class _Record:
    was_served: bool = False
    refusals: int = 0
    """The visits in which it was refused, since it was last served."""
    visit: int = 0
    """The latest of those visits."""
    is_cached: bool = False


@dataclass(slots=True)
class Endpoint:
    """The URLs that differ only in their IDs and queries."""

    own: _Record
    folder: _Record
    """It stands in where each page has a name of its own in the URL."""

    @property
    def is_broken(self) -> bool:
        tries = _TRIES if self.own.was_served else _TRIES_IF_NEVER_SERVED
        return self.own.refusals >= tries or self.folder.refusals >= _TRIES

    @property
    def quiet_needed(self) -> float:
        """Seconds of silence before it. They show whether it only comes too soon after its page."""
        return 0.0 if self.own.was_served or self.is_broken else float(self.own.refusals**2)

    def served(self, *, is_cached: bool) -> None:
        for record in (self.own, self.folder):
            record.was_served, record.refusals, record.is_cached = True, 0, is_cached

    def refused(self, visit: int) -> None:
        for record in () if self.is_broken else (self.own, self.folder):
            record.refusals += visit > record.visit
            record.visit, record.is_cached = max(visit, record.visit), False


class Endpoints:
    def __init__(self) -> None:
        self._records: LocalCache[tuple[str, str], _Record] = LocalCache(_MOST_KEPT)

    def get(self, kind: str, path: str) -> Endpoint:
        path = _ID.sub("#", path[:200])
        folder = path.rstrip("/").rpartition("/")[0]
        return Endpoint(self._record(kind, path), self._record(kind, f"{folder}/*"))

    def _record(self, kind: str, path: str) -> _Record:
        # Putting it back makes it the newest, so the records that are in use are kept.
        record = self._records[kind, path] = self._records.pop((kind, path), _Record())
        return record
