"""Let a queued request from elsewhere on the host stand in for a control request.

There is no page to repeat if control requests are off, or if the host has served none yet.
Bad pages tend to be neighbours in the queue, so a request from further down tells as much.
To reach one, the requests before it are set aside, twice as many after each failure. They
come back one by one as the pace wants to test them, and all at once when the episode ends.
"""

from __future__ import annotations

import math
from collections import deque

from scrapy.utils.asyncio import CallLaterResult, call_later
from twisted.internet.defer import Deferred

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.learning.owner import suspect_of
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace

_FIRST_DISTANCE = 16
# For all hosts together. It leaves room among the requests that may be parked at no cost.
_MOST_ASIDE = 512
# Seconds for which a due pace must get no request before the queue is taken to be empty.
_IDLE = 0.05
# Seconds between looks at a pace that waits, in case its requests were stopped meanwhile.
_LONGEST_LOOK = 1.0


class StandIns:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._scopes = crawl.scopes
        self._gate = gate
        self._parking = crawl.parking
        self.aside: dict[Route, deque[Deferred[None]]] = {}
        self._timers: dict[Route, CallLaterResult] = {}
        self._count = 0

    def is_wanted(self, route: Route) -> bool:
        pace = self._pace(route)
        return bool(pace.wants_control and pace.episode)

    async def wait(self, download: Download) -> None:
        """Set a request aside, or make it the stand-in if enough others have been."""
        route = download.route
        episode = self._pace(route).episode
        if episode is None:
            return
        distance = _FIRST_DISTANCE << min(episode.failed_tries, _MOST_ASIDE.bit_length())
        # A page that has failed before can't show whether the host is at fault.
        is_retry = download.failed_at is not None
        is_too_near = len(self.aside.get(route, ())) < distance
        if (is_retry or is_too_near) and self._count < _MOST_ASIDE:
            called_back: Deferred[None] = Deferred()
            aside = self.aside.setdefault(route, deque())
            aside.insert(0 if is_retry else len(aside), called_back)  # The last is the stand-in.
            self._look_later(route)
            self._count += 1
            try:
                await self._parking.wait(download.request, called_back, alone=True)
            finally:
                self._count -= 1
        download.is_control = download.is_stand_in = self.is_wanted(route) and not is_retry

    def finished(self, route: Route, *, is_needed: bool) -> None:
        """Choose the next request, now that the pace has seen an answer."""
        is_at_gate = is_needed and self._gate.has_waiters(route) and self.is_wanted(route)
        if is_at_gate and self.aside.get(route):
            # Those that were set aside came after the gate's waiters, so they are further down.
            self._call_back(route, [self.aside[route].pop()])
        elif is_at_gate:
            download = self._gate.promote_from_afar(route)
            download.is_control = download.is_stand_in = download.failed_at is None
        elif route in self.aside:
            self._look(route, is_idle=False)

    def _pace(self, route: Route) -> HostPace:
        return self._scopes[suspect_of(self._scopes, route)]

    def _look(self, route: Route, *, is_idle: bool) -> None:
        pace, aside, now = self._pace(route), self.aside[route], clock.now()
        called = []
        if pace.episode is None or self._scopes.unavailable(route, now):
            called = list(aside)
            aside.clear()
        elif not (pace.in_flight or self._gate.has_waiters(route)):
            if not self.is_wanted(route):
                called.append(aside.popleft())
                pace.pause(now + _IDLE)  # It must reach the gate before the scheduler's next.
            elif is_idle and pace.due() + _IDLE <= now:
                called.append(aside.pop())
        self._call_back(route, called)

    def _call_back(self, route: Route, called: list[Deferred[None]]) -> None:
        if self.aside[route]:
            self._look_later(route)
        else:
            del self.aside[route]
            self._stop_looking(route)
        for waiting in called:
            if not waiting.called:
                waiting.callback(None)

    def _look_later(self, route: Route) -> None:
        self._stop_looking(route)
        due = self._pace(route).due()
        wait = min(max(due - clock.now(), 0.0), _LONGEST_LOOK) if due < math.inf else _LONGEST_LOOK
        self._timers[route] = call_later(wait + _IDLE, self._timer_fired, route)

    def _timer_fired(self, route: Route) -> None:
        del self._timers[route]
        self.aside[route] = deque(each for each in self.aside[route] if not each.called)
        if self.aside[route]:
            self._look(route, is_idle=True)
        else:  # The crawl is closing, and has sent them back.
            del self.aside[route]

    def _stop_looking(self, route: Route) -> None:
        if timer := self._timers.pop(route, None):
            timer.cancel()
