"""Keep a crawl's scopes and a store in step.

A pace is read when its scope is made. It is written at the next `save` after it has changed, and
at once if it is on hold. A budget must never be overspent, so each request is paid for in the
store before it is sent. It is read again in the transaction that changes it, to take in what
other processes have spent.

In a store that is shared, only the changed keys of a pace are written, so a process that has
learned nothing erases nothing.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from scrapy import Request

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.names import is_limit_rule
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.core.storage.database import STORE_ERRORS
from scrapy_pushback.core.storage.entries import ScopeStore, StoreBusy, entries_of
from scrapy_pushback.core.storage.screen import Screen
from scrapy_pushback.decisions import Decision
from scrapy_pushback.pacing.budget import Budget
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.stored import restore, snapshot
from scrapy_pushback.signals import decision_made

# All three in seconds. While the store is busy, a request asks again after at least the first.
# The user is told of a lock that has lasted for the second, and the third ends the crawl.
_RETRY_WHEN_BUSY = 0.005
_LOCK_IS_REPORTED = 2.0
_LONGEST_LOCK = 60.0
_HOLDS_NAMED = 20
# Writing more paces than this in one go would stall the event loop.
_SAVED_AT_ONCE = 500
# These keys of a pace change with every request, and are no reason to tell other crawls of a host.
_ROUTINE = {"version", "last_send", "last_arrival", "pages"}
# Other crawls measure and read these for themselves.
_NOT_SHARED = {"robots_delay", "latency_delay"}

_Form = dict[str, Any]


class Keeper:
    """Its owner calls `open`, then `save` from time to time, and `save_all` at the end.

    A crawl that went on without its store would let the next one overspend. So after a fault in
    mid-crawl the keeper lets no request through, and calls `fail`, which is to stop the crawl.
    """

    def __init__(self, core: Core, store: ScopeStore, fail: Callable[[Exception], None]) -> None:
        self._core = core
        self._scopes = core.scopes
        self._store = store
        self._fail = fail
        self._screen = Screen(core)
        self.is_open = True
        self._in_store: dict[str, _Form] = {}
        """For a shared store, each pace as it was when it was last read or written."""
        self._changed: set[str] = set()
        self._just_judged: set[str] = set()
        self._changed_rules: dict[str, Any] = {}
        self._corrections: list[tuple[str, float, float, float]] = []
        self._holds_named = 0
        self._locked_since = math.inf
        self._last_busy = -math.inf
        self._has_reported_lock = False

    def open(self) -> None:
        """Apply the stored rules, and begin to follow the crawl. A fault is raised here."""
        for key, entry in entries_of(self._store, "rule"):
            if self._screen.passes_rule(key):
                self._core.router.apply_rule(key, entry.value)
        if not self._store.is_shared:
            self._move_to_our_clock()
        hooks = self._core.hooks
        hooks.created.append(self._created)
        hooks.claim.append(self._pay)
        hooks.corrected.append(self._corrected)
        hooks.judged.append(self._judged)
        hooks.finished.append(self._finished)
        hooks.rule_changed.append(self._rule_changed)
        hooks.forgotten.append(self._forgotten)
        self._core.crawler.signals.connect(self._decided, decision_made)

    def save(self) -> None:
        self._save(islice(self._changed, _SAVED_AT_ONCE))

    def save_all(self) -> bool:
        """Return False if the store is busy, so that some changes are still to be written."""
        self._save(self._changed)
        return not (self.is_open and (self._changed or self._changed_rules or self._corrections))

    # Reading

    def _move_to_our_clock(self) -> None:
        """One crawl's own store has one clock for all entries, so each is read and written anew."""
        names = self._store.names("pace")
        for name in names:
            self._recall(name, self._scopes[name])
        with self._store.transaction():
            for name in names:
                # A budget is kept even if its limit is gone, since that may be stated again.
                budget = self._store.get("budget", name)
                self._write_pace(name, snapshot(self._scopes[name]))
                if budget:
                    self._store.put("budget", name, budget.on_our_clock("budget"))

    def _created(self, name: str, pace: HostPace) -> None:
        if self.is_open:
            with self._stopping_on_faults():
                self._recall(name, pace)

    def _recall(self, name: str, pace: HostPace) -> None:
        now, known_hold = clock.now(), pace.held_until
        if entry := self._store.get("pace", name):
            restore(pace, self._screen.pace(name, entry.value), entry.offset, now=now)
        if (budget := self._scopes.budgets.get(name)) and (stored := self._stored_budget(name)):
            budget.merge(stored)
        if self._store.is_shared:
            self._in_store[name] = snapshot(pace)
        if pace.held_until > max(now, known_hold) and self._holds_named < _HOLDS_NAMED:
            self._holds_named += 1
            message = "%s is on hold for %.0f s more, from an earlier run"
            self._core.decisions.say(logging.INFO, message, name, pace.held_until - now)

    # Budgets

    def _pay(self, route: Route, now: float, arrives_by: float) -> float:
        """Pay for one request in each of the route's budgets, or return when to ask again."""
        known = self._scopes.budgets
        budgets = {name: known[name] for name in route.extras if name in known}
        if budgets and self.is_open:
            try:
                with self._stopping_on_faults(), self._transaction():
                    for name, budget in budgets.items():
                        if stored := self._stored_budget(name):
                            budget.merge(stored)
                    if (due := max(budget.due() for budget in budgets.values())) > now:
                        return due
                    for name, budget in budgets.items():
                        # The gate spends from the budget itself, once we have returned.
                        copy = budget.copy()
                        copy.spend(now, arrives_by)
                        self._write_budget(name, copy)
            except StoreBusy as error:
                if now - self._locked_since < _LONGEST_LOCK:
                    return now + max(_RETRY_WHEN_BUSY, (now - self._locked_since) / 20)
                self._stop(error)
        return 0.0 if self.is_open else math.inf

    def _corrected(self, name: str, sent: float, assumed: float, arrived_by: float) -> None:
        self._corrections.append((name, sent, assumed, arrived_by))
        self._save(())

    def _write_corrections(self) -> None:
        for name, *times in self._corrections:
            if stored := self._stored_budget(name):
                stored.correct(*times)
                self._write_budget(name, stored)

    def _stored_budget(self, name: str) -> Budget | None:
        entry = self._store.get("budget", name)
        return Budget.from_saved(entry.value, -entry.offset) if entry else None

    def _write_budget(self, name: str, budget: Budget) -> None:
        self._store.put("budget", name, budget.dump(), clock.now() + budget.longest_window)

    # What has changed

    def _judged(self, download: Download) -> None:
        self._just_judged.update(download.route.names)

    def _finished(self, request: Request, error: BaseException | None) -> None:
        """The paces have learned from the answers by now.

        No decision announces a hold that grew a little, or that a slot passed on to its host.
        """
        names, self._just_judged = self._just_judged, set()
        self._changed |= names
        now, paces = clock.now(), self._scopes.paces
        if held := [name for name in names if name in paces and paces[name].held_until > now]:
            self._save(held)

    def _decided(self, decision: Decision) -> None:
        if decision.action in {"hold", "backoff"}:
            self._changed.add(decision.host)
        if decision.action == "hold":
            self._save([decision.host])

    def _rule_changed(self, key: str, value: object) -> None:
        # A limit that was set while crawling is the operator's word for this run only.
        if not is_limit_rule(key):
            self._changed_rules[key] = value

    def _forgotten(self, name: str) -> None:
        self._in_store.pop(name, None)
        self._changed.add(name)

    # Writing

    def _save(self, names: Iterable[str]) -> None:
        """If the store is busy, all stays marked as changed for the next time."""
        if not self.is_open:
            return
        names, paces, is_shared = list(names), self._scopes.paces, self._store.is_shared
        forms = {name: snapshot(paces[name]) for name in names if name in paces}
        if is_shared:
            forms = {name: form for name, form in forms.items() if self._news_in(name, form)}
        forgotten = [] if is_shared else [name for name in names if name not in paces]
        with suppress(StoreBusy), self._stopping_on_faults():
            if forms or forgotten or self._changed_rules or self._corrections:
                with self._transaction():
                    self._write(forms, forgotten)
            if is_shared:
                self._in_store.update(forms)
            self._changed.difference_update(names)
            self._changed_rules.clear()
            self._corrections.clear()

    def _write(self, forms: dict[str, _Form], forgotten: list[str]) -> None:
        self._write_corrections()
        for name, form in forms.items():
            self._write_pace(name, self._merged(name, form) if self._store.is_shared else form)
        for name in forgotten:
            self._store.delete("pace", name)
        for key, value in self._changed_rules.items():
            if value is None:
                self._store.delete("rule", key)
            else:
                self._store.put("rule", key, value)

    def _write_pace(self, name: str, form: _Form) -> None:
        self._store.put("pace", name, form, form.get("held_until", 0.0))

    def _news_in(self, name: str, form: _Form) -> set[str]:
        old = self._in_store.get(name, {})
        return {key for key in form.keys() - _ROUTINE - _NOT_SHARED if form[key] != old.get(key)}

    def _merged(self, name: str, form: _Form) -> _Form:
        """Put what we have learned on top of what other processes have. The longer hold stays."""
        entry = self._store.get("pace", name)
        theirs = entry.on_our_clock("pace") if entry else {}
        merged = {key: value for key, value in form.items() if key not in _NOT_SHARED} | theirs
        merged |= {key: form[key] for key in (self._news_in(name, form) | _ROUTINE) & form.keys()}
        if theirs.get("held_until", 0.0) > merged.get("held_until", 0.0):
            merged.update(held_since=theirs.get("held_since", 0.0), held_until=theirs["held_until"])
        return merged

    # Faults

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._store.transaction():
                self._locked_since, self._has_reported_lock = math.inf, False
                yield
        except StoreBusy as error:
            now = clock.now()
            # A store that was busy once, long ago, has not been locked ever since.
            if now - self._last_busy > _LOCK_IS_REPORTED + _LONGEST_LOCK / 20:
                self._locked_since = now
            self._locked_since, self._last_busy = min(self._locked_since, now), now
            if now - self._locked_since >= _LOCK_IS_REPORTED and not self._has_reported_lock:
                self._has_reported_lock = True
                message = "%s. Requests under a stated limit wait for it, for up to %.0f s."
                self._core.decisions.say(logging.WARNING, message, error, _LONGEST_LOCK)
            raise

    @contextmanager
    def _stopping_on_faults(self) -> Iterator[None]:
        try:
            yield
        except STORE_ERRORS as error:
            self._stop(error)

    def _stop(self, error: Exception) -> None:
        if self.is_open:
            self.is_open = False
            self._fail(error)
