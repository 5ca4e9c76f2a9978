"""The last wait before a download. Whatever the scheduler does, every scope's pace holds here.

Requests that wait for the same scope pass in the order in which they came, whatever their routes.
A waiter is checked against its scopes at the moment it is released, so a hold that begins
meanwhile is never missed.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from typing import NamedTuple

from scrapy.utils.asyncio import call_later
from twisted.internet.defer import Deferred

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.queue.ready_queue import Blocker, ReadyQueue
from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.core.scopes.spending import Spending

DEPARTURE_CHECK = 0.003
"""Seconds. If a timer this short fires late, the event loop was too busy to write the request."""

# The part of a host's pace that binds even a request with a slot of its own.
FLOOR = "floor"


class _Waiter(NamedTuple):
    download: Download
    admitted: Deferred[None]
    ticket: int


class Gate:
    def __init__(self, crawl: Crawl) -> None:
        self._scopes = crawl.scopes
        self._paces = crawl.scopes.paces
        self._router = crawl.router
        self.spending = Spending(crawl)
        self._parking = crawl.parking
        self._hooks = crawl.hooks
        self._most_open = crawl.config.total_concurrency or math.inf
        self._lines: dict[Route, deque[_Waiter]] = {}
        self._unclaimed_until: dict[Route, float] = {}
        """The routes that were due, and that a `claim` hook told to ask again later."""
        self._departing: dict[str, Download] = {}
        self._cleared: list[str] = []
        self._is_serving = False
        self._tickets = itertools.count(1)
        self.waiting = ReadyQueue(
            self._check,
            self._serve,
            self._cleared.append,
            ticket=lambda r: self._lines[r][0].ticket,
        )
        self.open_downloads: set[Download] = set()
        self.permits_given = 0
        crawl.hooks.routes_changed.append(self.waiting.review_all)

    def has_waiters(self, route: Route) -> bool:
        return route in self._lines

    def has_waiters_in(self, scope: str) -> bool:
        return any(scope == route.scope or scope in route.extras for route in self._lines)

    def waiters_ahead_of(self, route: Route) -> Blocker | None:
        """Return a scope of the route that requests already wait for here, if there is one."""
        if not self._lines:
            return None
        floor = [(route.host, FLOOR)] if route.host != route.scope else []
        for blocker in ((route.scope, None), *floor, *((name, None) for name in route.extras)):
            if self.waiting.is_blocked_by(blocker):
                return blocker
        return (route.scope, route) if route in self._lines else None

    def is_departing(self, name: str) -> bool:
        """Whether a floor has yet to start counting, because its request may not have left."""
        return name in self._departing

    def due(self, route: Route, now: float) -> tuple[float, Blocker]:
        """Return when the route's next request can be sent or failed, and what it waits for."""
        blocker: Blocker = (route.scope, None)
        due = self._due_in(route.scope, now)
        if route.host != route.scope:
            floor = self._paces[route.host].due_for_anyone()
            if route.host in self._departing:
                floor = max(floor, now + DEPARTURE_CHECK)
            if floor > due:
                due, blocker = floor, (route.host, FLOOR)
        for name in route.extras:
            if (other := self._due_in(name, now)) > due:
                due, blocker = other, (name, None)
        for hook in self._hooks.due:
            if (later := hook(route, due)) > due:
                due, blocker = later, (route.scope, route)
        return due, blocker

    async def acquire(self, download: Download) -> None:
        """Wait until the route is due, and take a permit. Raises `HostUnavailable` or `Closing`."""
        self._parking.check_open(download.request)
        if download.revision != self._router.revision:
            download.route = self._router.refresh(download)
            download.revision = self._router.revision
        route, now = download.route, clock.now()
        if error := self._scopes.unavailable(route, now):
            raise error
        is_next = len(self.open_downloads) < self._most_open and not self.waiters_ahead_of(route)
        if is_next and self._check(route, now)[0] <= now and self._permit(download, now):
            self._parking.end_turn(download.request)
            return
        ticket = next(self._tickets)
        waiter = _Waiter(download, Deferred(), -ticket if download.is_control else ticket)
        self._queue(waiter)
        self._parking.end_turn(download.request)
        self._serve()
        await self._parking.wait(download.request, waiter.admitted)

    def promote_from_afar(self, route: Route) -> Download:
        """Move a waiter from the far half of a line to the front, and return it.

        It is chosen at random, since the very last may be neighbours too. It is no retry,
        unless all are.
        """
        line = self._lines[route]
        untried = [each for each in line if each.download.failed_at is None]
        chosen = random.choice(untried[len(untried) // 2 :]) if untried else line[0]
        line.remove(chosen)
        line.appendleft(chosen)
        return chosen.download

    def release(self, download: Download) -> None:
        """Give a permit back, if it is still held. Follow it with `review_route`."""
        if download.is_open:
            download.is_open = False
            self.open_downloads.remove(download)
            download.pace.release(download)
            for name, attempt in download.extras.items():
                self._paces[name].release(attempt)

    def left_at(self, download: Download, moment: float) -> None:
        """Note that a download had not left before `moment`, so its gaps count from then."""
        download.arrived_by(moment)
        if download.budgets:
            self.spending.left_at(download, moment)

    def review_route(self, route: Route) -> None:
        self.review(route.scope)
        if route.host != route.scope:
            self.review(route.host)
        for name in route.extras:
            self.review(name)

    def review(self, scope: str) -> None:
        """Look again at everything that waits for this scope, or for a free download."""
        if self._lines:
            self.waiting.review(scope)
            self._serve()
        self._announce(scope)

    def _due_in(self, name: str, now: float) -> float:
        pace = self._paces[name]
        due = pace.due()
        if budget := self._scopes.budgets.get(name):
            due = max(due, budget.due())
        if name in self._departing:
            due = max(due, now + DEPARTURE_CHECK)
        if pace.failure_budget and pace.gives_up_at > now:
            return min(due, pace.gives_up_at)
        return due

    def _check(self, route: Route, now: float) -> tuple[float, Blocker]:
        if route in self._lines and self._must_leave_line(route, now):
            return now, (route.scope, None)
        if route in self._unclaimed_until:
            if self._unclaimed_until[route] > now:
                return self._unclaimed_until[route], (route.scope, route)
            del self._unclaimed_until[route]
        return self.due(route, now)

    def _must_leave_line(self, route: Route, now: float) -> bool:
        """Whether the first waiter was cancelled or sent away, must fail, or has a new route."""
        download, admitted, _ = self._lines[route][0]
        if admitted.called or self._router.refresh(download) != route:
            return True
        return self._scopes.unavailable(route, now) is not None

    def _queue(self, waiter: _Waiter) -> None:
        route = waiter.download.route
        line = self._lines.setdefault(route, deque())
        # A control request takes the next request's place.
        line.insert(0 if waiter.download.is_control else len(line), waiter)
        self.waiting.add(route)

    def _serve(self) -> None:
        """Let through every waiter that is due.

        A hook or a signal's handler may call back into the gate meanwhile. It then leaves the
        serving to the loop that is already running. Under a plain Twisted reactor, a waiter
        that is woken runs at once, so none is woken until the lines are in order.
        """
        if self._is_serving:
            return
        self._is_serving = True
        try:
            outcomes = self._take_due_waiters()
        finally:
            self._is_serving = False
        while self._cleared:
            self._announce(self._cleared.pop())
        for waiter, failure in outcomes:
            if waiter.admitted.called:  # A waiter that was woken before it has cancelled it.
                continue
            if failure:
                waiter.admitted.errback(failure)
            else:
                waiter.admitted.callback(None)

    def _take_due_waiters(self) -> list[tuple[_Waiter, Exception | None]]:
        outcomes: list[tuple[_Waiter, Exception | None]] = []
        while len(self.open_downloads) < self._most_open and (route := self.waiting.next_route()):
            waiter, now = self._lines[route][0], clock.now()
            download = waiter.download
            if waiter.admitted.called:
                self._dequeue(route)
            elif (new_route := self._router.refresh(download)) != route:
                self._dequeue(route)
                download.route = new_route
                self._queue(waiter)
            elif (error := self._scopes.unavailable(route, now)) or self._permit(download, now):
                self._dequeue(route)
                outcomes.append((waiter, error))
        return outcomes

    def _dequeue(self, route: Route) -> None:
        self._lines[route].popleft()
        if not self.waiting.take():
            del self._lines[route]
            self._unclaimed_until.pop(route, None)
            self._cleared.append(route.scope)

    def _permit(self, download: Download, now: float) -> bool:
        """Let a download through, unless a `claim` hook puts it off."""
        route = download.route
        arrives_by = self.spending.expected_arrival(download, now) if route.extras else 0.0
        for claim in self._hooks.claim:
            if (later := claim(route, now, arrives_by)) > now:
                self._unclaimed_until[route] = later
                return False
        pace, host = self._paces[route.scope], self._paces[route.host]
        download.pace, download.host, download.rest = pace, host, now - pace.last_send
        pace.send(download, now, random.random())
        download.began, download.permitted_at, download.is_open = now, now, True
        if host is not pace:
            host.floor.arrived_by(now)
        self.open_downloads.add(download)
        self.permits_given += 1
        if route.extras:
            download.extras = {n: download.copy() for n in route.extras if kind_of(n) != "limit"}
            for name, attempt in download.extras.items():
                self._paces[name].send(attempt, now)
            self.spending.spend(download, arrives_by)
        if pace.limits.delay or host.robots_delay:
            self._departing[route.scope] = download
            if host.robots_delay:
                self._departing[route.host] = download
        if pace.limits.delay or host.robots_delay or download.budgets:
            call_later(DEPARTURE_CHECK, self._check_departure, download, now)
        for hook in self._hooks.permitted:
            hook(download)
        return True

    def _check_departure(self, download: Download, armed: float) -> None:
        """Count a floor from when the event loop has had time to write the request."""
        now = clock.now()
        is_late = now - armed > 3 * DEPARTURE_CHECK
        if download.is_open and is_late:
            self.left_at(download, now)
            # A loop that is always busy must not hold the host back for ever.
            longest = max(download.pace.gap, download.host.robots_delay, 0.25)
            if now - download.sent < longest:
                call_later(DEPARTURE_CHECK, self._check_departure, download, now)
                return
        for name in (download.route.scope, download.route.host):
            if self._departing.get(name) is download:
                del self._departing[name]

    def _announce(self, scope: str) -> None:
        for hook in self._hooks.reviewed:
            hook(scope)
