"""Sample what each scope is waiting for, a few times a second.

Sampling adds nothing to the cost of a request, and it shows a long wait before that is over.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from scrapy_pushback.adapter.engine import active_requests
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.public.status import Bound
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.features.report.hints import settings_in_the_way

INTERVAL = 0.25
MAX_SAMPLED = 250
SET_BY_THE_CRAWL = frozenset({"crawl", "total_concurrency"})
_SET_BY_LATENCY = frozenset({"latency", "concurrency"})
# Sampling a scope costs CPU, so each one beyond this many must be paid for by a tick or an answer.
# Where many scopes wait and few answers come, samples are then further apart.
_FREE_SCOPES = 8
# A route that has been due for more seconds than this is held up by more than a late timer.
_OVERDUE = 0.02
# The event loop counts as busy when a tick is this many seconds late, or when the loop used
# this share of a CPU since the last tick.
_LATE_TICK = 0.05
_BUSY_SHARE = 0.9


class PaceReading(NamedTuple):
    """What the decision log says of a scope's pace."""

    gap: float
    floor: float
    limit: float | None
    settings: dict[str, str | None]
    """The user's settings that are in the way, by bound."""


class Sampler:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._scopes, self._status, self._tally = core.scopes, core.status, core.tally
        self._ticked_at, self._cpu_used = clock.now(), time.thread_time()
        self._sampled_at = self._ticked_at
        self._next_sample = 0
        """The number of downloads at which the last sample is paid for. Each tick lowers it."""
        self._is_busy = False
        self._last_gaps: dict[str, float] = {}
        self._hosts_of_slots: dict[str, str] = {}
        """The host of each slot's last request, whose robots.txt also binds the slot."""

    def tick(self) -> None:
        """Note whether the event loop is busy, and take a sample if the last one is paid for."""
        now, cpu_used = clock.now(), time.thread_time()
        elapsed = now - self._ticked_at
        was_blocked = elapsed > INTERVAL + _LATE_TICK
        self._is_busy = was_blocked or cpu_used - self._cpu_used > elapsed * _BUSY_SHARE
        self._ticked_at, self._cpu_used = now, cpu_used
        self._next_sample -= 1
        if self._tally.downloads >= self._next_sample:
            self._sample(now)

    def _sample(self, now: float) -> None:
        """Add the time since the last sample to whatever each scope is waiting for now."""
        waiting, elapsed = self.waiting(), now - self._sampled_at
        self._sampled_at = now
        self._next_sample = self._tally.downloads + len(waiting) - _FREE_SCOPES
        for name, bound in waiting.items():
            self._tally.count_wait(name, bound.name, elapsed)
        self._drop_old_notes()

    def _drop_old_notes(self) -> None:
        """Keep nothing for long on the scopes that the tally has dropped."""
        totals = self._tally.totals
        for notes in (self._last_gaps, self._hosts_of_slots):
            if len(notes) > 2 * len(totals) + MAX_SAMPLED:
                for name in notes.keys() - totals.keys():
                    del notes[name]

    def waiting(self) -> dict[str, Bound]:
        """Return the scopes that hold back the oldest queues, and what binds each."""
        now, paces, stopped = clock.now(), self._scopes.paces, self._scopes.stopped
        downloads = active_requests(self._core.crawler) - self._core.parking.parked
        is_full = 0 < self._core.config.total_concurrency <= downloads
        return dict(
            self._binding(route, now, is_full=is_full)
            for route in islice(self._routes(), MAX_SAMPLED)
            if route.scope in paces and stopped.keys().isdisjoint((route.scope, *route.extras))
        )

    def count_unsampled(self) -> int:
        """Count the hosts and slots that are waiting too, beyond those that `waiting` looks at."""
        sampled = {route.scope for route in islice(self._routes(), MAX_SAMPLED)}
        return self._status.count_waiting_slots() - len(sampled)

    def reading(self, name: str, bounds: Iterable[str]) -> PaceReading:
        # The pace of a scope and that of its hostname differ only for a slot.
        pace, site = self._scopes.paces.get(name), self._scopes.paces.get(self._host_of(name))
        return PaceReading(
            self.gap_of(name),
            max(pace.limits.delay, site.robots_delay) if pace and site else 0.0,
            self._status.learned_limit(name),
            {each: settings_in_the_way(each, name, pace, self._core.config) for each in bounds},
        )

    def gap_of(self, name: str) -> float:
        """Return a scope's gap now, or the last one seen if the scope has been forgotten."""
        if name not in self._scopes.paces:
            return self._last_gaps.get(name, 0.0)
        return self._status.bound(name, clock.now(), self._host_of(name)).gap

    def _host_of(self, name: str) -> str:
        host = self._hosts_of_slots.get(name, name)
        return host if host in self._scopes.paces else name

    def _routes(self) -> Iterator[Route]:
        return (route for route, _ in self._status.routes())

    def _binding(self, route: Route, now: float, *, is_full: bool) -> tuple[str, Bound]:
        name, bound = self._status.binding(route, now)
        self._last_gaps[name], self._hosts_of_slots[route.scope] = bound.gap, route.host
        is_overdue = self._due(route) < now - _OVERDUE
        # While the event loop is busy, answers wait unread, and that looks like a slow host.
        if self._is_busy and (is_overdue or bound.name in _SET_BY_LATENCY):
            return route.scope, bound._replace(name="crawl")
        if is_overdue:
            return route.scope, bound._replace(name="total_concurrency" if is_full else "crawl")
        return name, bound

    def _due(self, route: Route) -> float:
        """The gate's own answer would include a fleet's, and asking that has side effects."""
        scopes = self._scopes
        due = max(scopes[route.scope].due(), scopes[route.host].due_for_anyone())
        for name in route.extras:
            due = max(due, (scopes.budgets.get(name) or scopes[name]).due())
        return due
