"""The periodic line and the closing table in Scrapy's own log."""

from __future__ import annotations

import heapq
import logging
import math
from collections import defaultdict
from collections.abc import Iterable

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.public.status import Bound, PaceStatus
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.features.report.hints import setting_behind, settings_in_the_way
from scrapy_pushback.features.report.sampler import SET_BY_THE_CRAWL, Sampler
from scrapy_pushback.features.report.table import HostRow, closing_table
from scrapy_pushback.features.report.words import bound_words, counted, duration, pace_words
from scrapy_pushback.pacing.stops import would_give_up_at

_SCOPES_NAMED = 3
# In a broad crawl, only the longest queues are worth the time that it takes to look at a pace.
_LONGEST_QUEUES = 250


class Status:
    def __init__(self, core: Core, sampler: Sampler) -> None:
        self._core = core
        self._scopes, self._paces, self._tally = core.scopes, core.status, core.tally
        self._say = core.decisions.say
        self._sampler = sampler
        self._logged_at, self._tracker = clock.now(), 0

    def log_line(self) -> None:
        now, waiting = clock.now(), self._sampler.waiting()
        if waiting:
            slowest = heapq.nlargest(
                _SCOPES_NAMED, waiting, key=lambda name: max(waiting[name].left, waiting[name].gap)
            )
            parts = [self._describe(name, waiting[name]) for name in slowest]
            if more := len(waiting) - len(slowest) + self._sampler.count_unsampled():
                parts.append(f"and {more:,} more")
            self._say(logging.INFO, "Waiting for %s%s", "; ".join(parts), self._queue(waiting, now))
        elif parked := self._core.parking.parked + self._paces.queued:
            message = "Waiting with %s, for robots.txt, a retry's turn or a pushback_delay"
            self._say(logging.INFO, message, counted(parked, "request"))
        self._logged_at, self._tracker = now, self._tally.downloads

    def log_table(self) -> None:
        if rows := [self._row(name) for name in self._tally.busiest()]:
            self._say(logging.INFO, "%s", closing_table(self._tally, rows, self._scopes.stopped))

    def _queue(self, waiting: dict[str, Bound], now: float) -> str:
        if not self._core.dispatch.queues:
            return ""  # The requests are in a scheduler that is not ours.
        queued = self._paces.queued
        seconds = _seconds_needed(self._paces, self._scopes, waiting, now)
        # Where the crawl itself holds most scopes back, their paces promise more than it can do.
        by_the_crawl = sum(bound.name in SET_BY_THE_CRAWL for bound in waiting.values())
        downloads = self._tally.downloads - self._tracker
        if downloads and by_the_crawl * 2 >= len(waiting):
            seconds = max(seconds, queued * (now - self._logged_at) / downloads)
        # A host that only fails has no pace to go by.
        is_failing = any(self._scopes[name].failure_budget for name in waiting)
        estimate = f", about {duration(seconds)} at this pace" if seconds and not is_failing else ""
        return f". {counted(queued, 'request')} queued{estimate}."

    def _describe(self, name: str, bound: Bound) -> str:
        setting = setting_behind(bound.name, name, self._scopes[name].limits, self._core.config)
        detail = f"{duration(bound.left)} left" if bound.left else pace_words(bound.gap)
        left = would_give_up_at(self._scopes[name]) - clock.now()
        end = f"given up in {duration(left)} unless it answers" if 0 < left < math.inf else None
        parts = (bound_words(bound.name), setting, detail, end)
        return f"{name} ({', '.join(part for part in parts if part and part != '-')})"

    def _row(self, name: str) -> HostRow:
        counts, pace = self._tally.totals[name], self._scopes.paces.get(name)
        return HostRow(
            name,
            counts.pages,
            max(counts.refused - counts.bad_pages, 0),
            counts.lost,
            self._sampler.gap_of(name),
            counts.bound,
            settings_in_the_way(counts.bound, name, pace, self._core.config),
            self._scopes.stopped.get(name),
        )


def _seconds_needed(
    status: PaceStatus, scopes: Scopes, slowest: Iterable[str], now: float
) -> float:
    """Estimate how long the queued requests will take, if every scope keeps its present pace.

    Scopes are crawled side by side, so the crawl takes as long as its slowest scope. `slowest`
    names scopes that must be considered, however short their queues are.
    """
    by_scope: dict[str, int] = defaultdict(int)
    by_host: dict[str, int] = defaultdict(int)
    seconds = [0.0]
    for route, requests in status.routes():
        by_host[route.host] += requests
        by_scope[route.scope] += requests
        for name in route.extras:
            by_scope[name] += requests
    for name in {*slowest, *_longest(by_scope)}:
        if name in scopes.paces and name not in scopes.stopped:
            bound = status.bound(name, now)
            seconds.append(bound.left + by_scope[name] * bound.gap)
            if budget := scopes.budgets.get(name):
                seconds += (_renewals(by_scope[name], *window) for window in budget.usage(now))
    # A host's robots.txt delay and its holds bind all of its slots together.
    for name in _longest(by_host):
        if (host := scopes.paces.get(name)) and name not in scopes.stopped:
            seconds.append(max(host.held_until - now, 0) + by_host[name] * host.robots_delay)
    return max(seconds)


def _longest(queues: dict[str, int]) -> list[str]:
    return heapq.nlargest(_LONGEST_QUEUES, queues, key=queues.__getitem__)


def _renewals(requests: int, used: int, most: int, length: float) -> float:
    """Return the wait for a stated limit's window that the queue will fill, but has not yet."""
    return max(math.ceil((requests + used - most) / most), 0) * length if used < most else 0.0
