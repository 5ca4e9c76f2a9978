"""Choose the next route that is due, at a cost that does not grow with the number of routes.

Each route waits in the list of the one thing that blocks it, and a heap orders those lists
by when they were last thought to be due. So 10,000 slots under one Crawl-delay are one entry
of the heap, and a send looks at the first of them alone.

An entry may be too early, since holds begin without notice, so it is checked when it comes
up. It is never too late: whatever makes a scope due sooner calls `review`.

A route that has just sent takes a new ticket, and each list is ordered by ticket. So a route
keeps its place when it moves from one list to another, and a busier one can't starve it.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from scrapy.utils.asyncio import CallLaterResult, call_later

from scrapy_pushback.core import clock
from scrapy_pushback.core.scopes.route import Route

Blocker = tuple[str, Hashable]
"""A scope's name, and which part of the scope blocks a route. None means all of it."""

Check = Callable[[Route, float], tuple[float, Blocker]]
"""Given a route and the time, returns when the route is due, and what it waits for."""

# Seconds for which a route that was found to be due is not checked again.
_FRESH = 0.001


@dataclass(slots=True, eq=False)
class _WaitList:
    blocker: Blocker
    routes: list[tuple[int, Route]] = field(default_factory=list)
    """A heap of routes, each with its ticket."""
    due: float = math.inf


class ReadyQueue:
    def __init__(
        self,
        check: Check,
        wake: Callable[[], None],
        cleared: Callable[[str], None] | None = None,
        *,
        alarm: Callable[[], None] | None = None,
        ticket: Callable[[Route], int] | None = None,
    ) -> None:
        """`wake` is called when `next_route` may have one to return, or `alarm` if a timer says so.

        `cleared` is given each scope that has stopped blocking anything here. With `ticket`,
        routes go in the order of the numbers that it gives them, and do not take turns.
        """
        self._cleared = cleared
        self._check = check
        self._wake = wake
        self._on_alarm = alarm or wake
        self._heap: list[tuple[float, int, _WaitList]] = []
        self._order = itertools.count()
        self._ticket = ticket or (lambda _: next(self._order))
        self._lists: dict[str, dict[Hashable, _WaitList]] = {}
        self._found: _WaitList | None = None
        self._found_at = -math.inf
        self._alarm: CallLaterResult | None = None
        self._alarm_at = math.inf
        self.counts: dict[Route, int] = {}
        """How many requests wait on each route."""
        self.requests = 0
        self.held_back = 0
        """How many of the requests wait for a time of their own."""
        self.is_withheld = False
        """Its scheduler takes nothing from it for now, so nobody may wait for that."""

    @property
    def has_alarm(self) -> bool:
        return self._alarm is not None

    def is_blocked_by(self, blocker: Blocker) -> bool:
        return blocker[1] in self._lists.get(blocker[0], ())

    def add(self, route: Route, requests: int = 1) -> None:
        waiting = self.counts.get(route, 0)
        self.counts[route] = waiting + requests
        self.requests += requests
        if route.not_before:
            self.held_back += requests
        if not waiting:
            self._append(self._ticket(route), route, (route.scope, None), clock.now())

    def next_route(self, *, may_reuse: bool = False) -> Route | None:
        """Return a route that is due, or see to it that `wake` is called for the next one.

        The engine asks whether there is a route just before it takes it. `may_reuse` spares
        the second search.
        """
        now = clock.now()
        if not (may_reuse and self._found and now - self._found_at < _FRESH):
            self._found, self._found_at = self._find(now), now
        return self._found.routes[0][1] if self._found else None

    def take(self) -> bool:
        """Count a request out of the route that was just found. Return whether it has more."""
        waiting, self._found = self._found, None
        assert waiting
        (_, route), now = self._pop(waiting), clock.now()
        if waiting.routes:
            self._place(waiting, now)
        self.requests -= 1
        if route.not_before:
            self.held_back -= 1
        if left := self.counts[route] - 1:
            self.counts[route] = left
            self._append(self._ticket(route), route, (route.scope, None), now)
        else:
            del self.counts[route]
        return bool(left)

    def review(self, name: str) -> None:
        """Look again at the routes that wait for a scope, which may have become due sooner."""
        lists = self._lists.get(name)
        if lists is None:
            return
        now, earliest = clock.now(), math.inf
        # A check can announce a stop, and whoever hears of that may change these lists.
        for waiting in list(lists.values()):
            if waiting.routes and waiting.due > now:
                due, blocker = self._check(waiting.routes[0][1], now)
                due = max(due, now) if blocker == waiting.blocker else now
                if due < waiting.due:
                    self._place(waiting, due)
                    earliest = min(earliest, due)
        if earliest < math.inf:
            self._wake_at(earliest, now)

    def review_all(self) -> None:
        """Look again at every route, once the code that is running now has ended."""
        now = clock.now()
        for lists in self._lists.values():
            for waiting in lists.values():
                self._place(waiting, now)
        if self._lists:
            self._wake_at(math.nextafter(now, math.inf), now)

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf

    def _find(self, now: float) -> _WaitList | None:
        while self._heap:
            place, _, waiting = self._heap[0]
            if waiting.due != place:
                heapq.heappop(self._heap)
                continue
            if place > now:
                if place < self._alarm_at:
                    self._wake_at(place, now)
                break
            due, blocker = self._check(waiting.routes[0][1], now)
            if due <= now:
                return waiting
            if blocker == waiting.blocker:
                self._place(waiting, due)
            else:
                self._append(*self._pop(waiting), blocker, due)
        return None

    def _append(self, ticket: int, route: Route, blocker: Blocker, due: float) -> None:
        name, part = blocker
        lists = self._lists.setdefault(name, {})
        waiting = lists.get(part)
        if waiting is None:
            waiting = lists[part] = _WaitList(blocker)
        heapq.heappush(waiting.routes, (ticket, route))
        if due < waiting.due:
            self._place(waiting, due)

    def _pop(self, waiting: _WaitList) -> tuple[int, Route]:
        entry = heapq.heappop(waiting.routes)
        if not waiting.routes:
            waiting.due = math.inf
            name, part = waiting.blocker
            del self._lists[name][part]
            if not self._lists[name]:
                del self._lists[name]
            if self._cleared:
                self._cleared(name)
        return entry

    def _place(self, waiting: _WaitList, due: float) -> None:
        waiting.due = due
        if due < math.inf:
            heapq.heappush(self._heap, (due, next(self._order), waiting))

    def _wake_at(self, moment: float, now: float) -> None:
        if moment <= now:
            self._wake()
        elif moment < self._alarm_at:
            self.close()
            self._alarm, self._alarm_at = call_later(moment - now, self._ring), moment

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        self._on_alarm()
