"""Decide what the engine may take from the scheduler, and wake it when that changes.

From the scheduler to the gate a request has its route's *turn*, which keeps the next one queued.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from scrapy import Request
from twisted.internet.defer import Deferred

from scrapy_pushback.adapter import engine
from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.gate import FLOOR, Gate
from scrapy_pushback.core.queue.ready_queue import Blocker, ReadyQueue
from scrapy_pushback.core.scopes.route import Route

# At most this many requests from the scheduler wait inside the downloader at no cost.
_MOST_PARKED = 1000
# A lazy `start()` may run this many times CONCURRENT_REQUESTS ahead, in search of a due host.
_LOOKAHEAD = 4


@dataclass(slots=True)
class _Turns:
    """Requests that have left the scheduler and not yet reached the gate."""

    count: int = 0
    latest: float = 0.0


class Dispatch:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._crawler = crawl.crawler
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._gate = gate
        self._traits = crawl.traits
        self._parking = crawl.parking
        self._lookahead = _LOOKAHEAD * (crawl.config.total_concurrency or 16)
        self._turns: dict[Blocker, _Turns] = {}
        self._turn_of: dict[Request, list[Blocker]] = {}
        self._behind_queue: dict[str, list[tuple[Route, Deferred[None]]]] = {}
        self.queues: list[ReadyQueue] = []
        crawl.hooks.polled.append(self._end_vain_waits)
        crawl.hooks.turn_ended.append(self.end_turn)
        crawl.hooks.reviewed.append(self._review)
        crawl.hooks.routes_changed.append(self.review_all)

    def new_queue(self) -> ReadyQueue:
        """Return the ready queue for one of the scheduler's queues."""
        alarm = partial(engine.run_engine, self._crawler)
        self.queues.append(ReadyQueue(self._check, self.wake, alarm=alarm))
        self._parking.most_scheduled = _MOST_PARKED
        return self.queues[-1]

    def wake(self) -> None:
        engine.wake_engine(self._crawler)

    def begin_turn(self, request: Request, route: Route) -> None:
        """Reserve the route's next send while the request passes the other middlewares."""
        if not route.host or request in self._turn_of:
            return
        blockers: list[Blocker] = [(route.scope, None)]
        # Slots share their host's robots.txt delay, so only one of them can send next.
        if route.host != route.scope and self._scopes.paces[route.host].robots_delay:
            blockers.append((route.host, FLOOR))
        self._turn_of[request] = blockers
        for blocker in blockers:
            turns = self._turns.setdefault(blocker, _Turns())
            turns.count += 1
            turns.latest = clock.now()

    def end_turn(self, request: Request) -> None:
        blockers = self._turn_of.pop(request, ())
        for blocker in blockers:
            self._turns[blocker].count -= 1
            if not self._turns[blocker].count:
                del self._turns[blocker]
        for name, _ in blockers:
            self._review(name)
            if name in self._behind_queue:
                self._end_waits(name)

    async def wait_behind_queue(self, request: Request) -> None:
        """Let one queued request go ahead of a retry that does not pass the scheduler.

        Otherwise a file that always fails would be first at the gate for every turn.
        """
        route = self._router.queue_route(request)
        if self._has_queued(route):
            turn: Deferred[None] = Deferred()
            self._behind_queue.setdefault(route.scope, []).append((route, turn))
            await self._parking.wait(request, turn)

    def _has_queued(self, route: Route) -> bool:
        is_queued = any(route in queue.counts for queue in self.queues if not queue.is_withheld)
        return is_queued and engine.would_take_requests(self._crawler)

    def _end_vain_waits(self) -> None:
        for name, waits in list(self._behind_queue.items()):
            if not all(self._has_queued(route) for route, _ in waits):
                self._end_waits(name)

    def _end_waits(self, name: str) -> None:
        for _, turn in self._behind_queue.pop(name, ()):
            if not turn.called:
                turn.callback(None)

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    def drop_turns(self) -> None:
        self._turns.clear()
        self._turn_of.clear()

    def needs_backout(self) -> bool:
        active, most = self._load()
        if 0 < most <= active and most <= active - self._parking.parked:
            return True
        if (spare := self._traits.spare_requests) is not None:
            waiting = active - len(self._gate.open_downloads)
            return waiting - len(self._gate.waiting.counts) >= spare
        # When the scheduler has nothing to hand out, the engine asks a lazy `start()` for more.
        # That may find a host that is due, but it must not read `start()` to its end.
        queued = 0
        for queue in self.queues:
            if queue.next_route(may_reuse=True):
                return False
            queued += queue.requests - queue.held_back
        return queued >= self._lookahead

    @cached_property
    def _load(self) -> Callable[[], tuple[int, int]]:
        return engine.downloader_load(self._crawler)

    @property
    def all_queues(self) -> tuple[ReadyQueue, ...]:
        """The scheduler's queues and the gate's."""
        return (*self.queues, self._gate.waiting)

    def wanted_scopes(self) -> set[str]:
        routes = (route for queue in self.all_queues for route in queue.counts)
        return {name for route in routes for name in self._router.complete(route).names}

    def review_all(self) -> None:
        for queue in self.queues:
            queue.review_all()

    def close(self) -> None:
        for queue in self.queues:
            queue.close()

    def _check(self, route: Route, now: float) -> tuple[float, Blocker]:
        """Return when a queued request would find the gate open, and what it waits for."""
        if not route.host:
            return route.not_before, ("", route.not_before)
        # Just after a request has been handed out, this is all that has to be looked at.
        if turns := self._turns.get((route.scope, None)):
            behind = self._scopes.paces[route.scope].due_behind(turns.count, turns.latest)
            if behind > now:
                return behind, (route.scope, None)
        route = self._router.complete(route)
        if self._scopes.unavailable(route, now):
            return now, (route.scope, None)
        if blocker := self._gate.waiters_ahead_of(route):
            return math.inf, blocker
        due, blocker = self._gate.due(route, now)
        if turns := self._turns.get((route.host, FLOOR)):
            behind = turns.latest + self._scopes.paces[route.host].robots_delay
            if behind > due:
                return behind, (route.host, FLOOR)
        return due, blocker

    def _review(self, scope: str) -> None:
        for queue in self.queues:
            queue.review(scope)
        if self._traits.spare_requests is not None:
            self.wake()
