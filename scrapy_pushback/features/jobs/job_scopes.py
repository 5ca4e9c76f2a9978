"""The paces, budgets and rules in a job's store.

A budget lies inside its scope's pace, and all rules are one value. All times are on the clock of
the last run. That clock never jumps, so it parts from the wall clock when that is set or the
machine sleeps, and the job stores a `Stamp` of what all clocks said at one moment.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from scrapy import Spider
from scrapy.settings import BaseSettings

from scrapy_pushback.core import clock
from scrapy_pushback.core.request.delays import hold_back
from scrapy_pushback.core.scopes.names import current_rule_key
from scrapy_pushback.core.storage.database import STORE_ERRORS
from scrapy_pushback.core.storage.entries import Stamp, StoredEntry
from scrapy_pushback.core.storage.paths import JOB_FILE
from scrapy_pushback.core.storage.places import FilePlace
from scrapy_pushback.features.jobs.serialization import dump_request, load_request
from scrapy_pushback.features.jobs.store import JobError, Store, explain
from scrapy_pushback.pacing import stored

# Seconds by which two clocks may part before that alone is a reason to write anything.
_TOLERANCE = 1.0


class JobScopes:
    """A `ScopeStore`. It reads times on the last run's clock until `adopt_our_clock`."""

    is_shared = False

    def __init__(self, store: Store, *, after_crash: bool = False) -> None:
        self._store = store
        self._after_crash = after_crash
        self._saved_drift = math.inf
        self._is_on_our_clock = False
        if text := store.value("clock"):
            stamp = Stamp.read(json.loads(text))
        else:  # Format 1 has no such value, but its paces say when a request was last sent.
            arrivals = (self._row(name).get("last_arrival", 0.0) for name in self.names("pace"))
            stamp = Stamp(max(arrivals, default=0.0))
        self._offset = stamp.offset()
        if not stamp.boot:  # An earlier release ran it last, and may have left a key in a name.
            store.use_current_names()
            rules = {current_rule_key(key): value for key, value in self._rules().items()}
            store.set_value("rules", json.dumps(rules))

    def adopt_our_clock(self, spider: Spider | None) -> None:
        """Move the times at which requests may go. The keeper has moved those of the scopes."""
        store = self._store
        for row, route in store.held_back() if abs(self._offset) > _TOLERANCE else ():
            try:
                request = load_request(store.request(row), spider)
            except Exception:
                continue  # The queue will meet the same fault, and report it.
            hold_back(request, until := route.not_before - self._offset)
            store.replace(row, route._replace(not_before=until), dump_request(request, spider))
        self._offset, self._after_crash, self._is_on_our_clock = 0.0, False, True
        self.save_clock(has_new_times=True)

    def save_clock(self, *, has_new_times: bool = False) -> None:
        drift = clock.drift()
        if has_new_times or abs(drift - self._saved_drift) > _TOLERANCE:
            self._saved_drift = drift
            self._store.set_value("clock", json.dumps(Stamp.take()))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        yield
        # Until then a commit would store times of this run's clock as the last run's.
        if self._is_on_our_clock:
            self.save_clock(has_new_times=True)
            self._store.commit()

    def names(self, kind: str) -> list[str]:
        if kind == "rule":
            return list(self._rules())
        names = [name for (name,) in self._store.execute("SELECT name FROM paces")]
        return names if kind == "pace" else [name for name in names if kind in self._row(name)]

    def get(self, kind: str, name: str) -> StoredEntry | None:
        if kind == "rule":
            value = self._rules().get(name)
        else:
            value = self._pace(name) if kind == "pace" else self._row(name).get("budget")
        return None if value is None else StoredEntry(value, self._offset)

    def put(self, kind: str, name: str, value: Any, binds_until: float = 0.0) -> None:
        if kind == "rule":
            self._store.set_value("rules", json.dumps(self._rules() | {name: value}))
        elif kind == "budget":
            self._set_row(name, (self._row(name) or {"version": stored.VERSION}) | {kind: value})
        else:
            budget = self._row(name).get("budget")
            self._set_row(name, value | {"budget": budget} if budget else value)

    def delete(self, kind: str, name: str) -> None:
        if kind == "rule":
            kept = {key: value for key, value in self._rules().items() if key != name}
            self._store.set_value("rules", json.dumps(kept))
        elif kind == "pace":
            self._store.execute("DELETE FROM paces WHERE name = ?", name)
        elif (row := self._row(name)).pop("budget", None):
            self._set_row(name, row)

    def _pace(self, name: str) -> dict[str, Any] | None:
        if not (pace := self._row(name)):
            return None
        if self._after_crash:  # The last request may not be on record.
            pace["last_arrival"] = clock.now() + self._offset
        return pace

    def _row(self, name: str) -> dict[str, Any]:
        row = json.loads(self._store.one("SELECT json FROM paces WHERE name = ?", name) or "{}")
        if not isinstance(row, dict):
            raise ValueError(f"the pace of {name} makes no sense")
        return row

    def _set_row(self, name: str, row: dict[str, Any]) -> None:
        self._store.execute("REPLACE INTO paces VALUES (?, ?)", name, json.dumps(row))

    def _rules(self) -> dict[str, Any]:
        return dict(json.loads(self._store.value("rules") or "{}"))


class JobPlace(FilePlace):
    def __init__(self, settings: BaseSettings) -> None:
        self.path = Path(settings["JOBDIR"], JOB_FILE)
        self.title = f"JOBDIR {self.path.parent}"

    @contextmanager
    def opened(self) -> Iterator[JobScopes]:
        try:
            with closing(Store(self.path.parent)) as store:
                yield JobScopes(store)
                store.sync()
        except STORE_ERRORS as error:
            raise ValueError(explain(self.path.parent, error)) from None
        except JobError as error:
            raise ValueError(error) from None
