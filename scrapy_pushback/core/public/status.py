"""Say what each scope's pace is, what binds it, and how many requests wait for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.queue.dispatch import Dispatch
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace


@dataclass(frozen=True, slots=True)
class Pace:
    """The pace of a host or another scope at one moment."""

    delay: float
    """Seconds between requests."""
    concurrency: int
    """How many requests may be open at once."""
    in_flight: int
    hold: float
    """Seconds left of a wait that the host asked for or of a spent limit, or 0."""
    bound: str = ""
    """What sets the pace, such as ``robots``, ``learned_limit`` or ``hold``."""
    waiting: int = 0
    """How many requests are queued for it."""


class Bound(NamedTuple):
    name: str
    gap: float
    """The seconds between requests when no hold or pause is running."""
    left: float = 0.0
    """The seconds that remain of the hold or pause."""


class PaceStatus:
    def __init__(self, crawl: Crawl, gate: Gate, dispatch: Dispatch) -> None:
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._gate = gate
        self._dispatch = dispatch
        self._total_concurrency = crawl.config.total_concurrency

    @property
    def queued(self) -> int:
        """The requests in the scheduler, if its queue is ours, and at the gate."""
        return sum(queue.requests for queue in self._dispatch.all_queues)

    def routes(self) -> Iterator[tuple[Route, int]]:
        """Yield each route that has requests waiting, and their number. One may come twice."""
        for queue in self._dispatch.queues:
            for route, requests in queue.counts.items():
                if route.host:
                    yield self._router.complete(route), requests
        yield from self._gate.waiting.counts.items()

    def count_waiting_slots(self) -> int:
        """Count the hosts and download slots that have requests waiting."""
        queues = self._dispatch.all_queues
        return len({route.scope for queue in queues for route in queue.counts if route.host})

    def waiting(self) -> Counter[str]:
        waiting: Counter[str] = Counter()
        for route, requests in self.routes():
            for name in route.names:
                waiting[name] += requests
        return waiting

    def paces(self) -> dict[str, Pace]:
        waiting = self.waiting()
        return {name: self.pace(name, waiting[name]) for name in list(self._scopes.paces)}

    def pace(self, name: str, waiting: int = 0) -> Pace:
        pace, now = self._scopes[name], clock.now()
        bound, budget = self.bound(name, now), self._scopes.budgets.get(name)
        delay = max(pace.gap, pace.gaps()["quota"], budget.gap if budget else 0.0)
        hold = max(pace.held_until, budget.renews_at if budget else 0.0, now) - now
        concurrency = pace.concurrency
        if pace.limits.rate_only:  # Such a scope leaves concurrency to the hosts and the crawl.
            concurrency = self._total_concurrency
        return Pace(delay, concurrency, pace.in_flight, hold, bound.name, waiting)

    def learned_limit(self, name: str) -> float | None:
        """Return the requests a second above which a scope was refused, if that is known."""
        pace = self._scopes.paces.get(name)
        return (pace.learned_rate or None) if pace else None

    def bound(self, name: str, now: float, host: str | None = None) -> Bound:
        """Return what binds one scope. For a slot, `host` is the host that it is used on."""
        if budget := self._scopes.budgets.get(name):
            left = budget.renews_at - now
            return Bound("stated_limit", budget.gap, left if left > 1 else 0.0)
        return bound_of(self._scopes[name], self._scopes[host or name], now)

    def binding(self, route: Route, now: float) -> tuple[str, Bound]:
        """Return the scope that holds a route back the most, and what binds that scope."""
        bounds = {route.scope: self.bound(route.scope, now, route.host)}
        bounds |= {name: self.bound(name, now) for name in route.extras}
        name = max(bounds, key=lambda each: max(bounds[each].left, bounds[each].gap))
        return name, bounds[name]


def bound_of(pace: HostPace, host: HostPace, now: float) -> Bound:
    """Return what binds `pace`. `host` is its hostname's pace, which differs only for a slot."""
    limits = pace.limits
    gaps = pace.gaps()
    gaps["robots"] = host.robots_delay
    gaps["fixed_delay"] *= 1 + limits.jitter / 2
    gaps["latency"] = max(gaps["latency"], pace.last_latency / pace.concurrency)
    name = max(gaps, key=gaps.__getitem__)
    gap = gaps[name]
    held = max(pace.held_until, host.held_until) - now
    paused = pace.paused_until - now
    if held > 0:
        return Bound("hold", gap, max(held, paused))
    if paused > 0:
        return Bound("backoff", gap, paused)
    if pace.probe and now - pace.last_send > gap:
        return Bound("answer", gap)
    if limits.rate_only:
        return Bound(name if gap else "", gap)
    return Bound(_latency_bound(pace, gap) if name == "latency" or not gap else name, gap)


def _latency_bound(pace: HostPace, gap: float) -> str:
    limits, pages = pace.limits, pace.pages
    # Each page halves the start delay's share of the gap. It binds while that share is over half.
    if limits.start_delay * 0.5**pages > gap / 2 and gap > pace.last_latency / pace.concurrency:
        return "start_delay"
    if pace.is_server_queueing:
        return "server_queue"
    if pace.concurrency > limits.target_concurrency:
        return "latency"
    return "concurrency" if pace.concurrency == limits.concurrency else "learned_concurrency"
