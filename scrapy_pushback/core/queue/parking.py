"""Requests that wait inside the downloader: for the gate, for robots.txt, for a retry.

Such a request is *parked*. It takes none of CONCURRENT_REQUESTS, and doesn't hold up closing.
Every such wait goes through `Parking.wait`, and nobody who waits has anything to clean up: on
closing, `Closing` carries the request out to trip.py.

A wait that is the request's *alone* lets the next request of its route leave the scheduler. Any
other wait keeps that one queued, since it would only wait for the same thing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.asyncio import CallLaterResult, call_later
from scrapy.utils.defer import maybe_deferred_to_future
from scrapy.utils.httpobj import urlparse_cached
from twisted.internet.defer import Deferred

from scrapy_pushback.adapter import engine
from scrapy_pushback.core import clock
from scrapy_pushback.core.hooks import Hooks, StartOver
from scrapy_pushback.core.request.overrides import past_the_dupefilter
from scrapy_pushback.exceptions import HostUnavailable

T = TypeVar("T")

# Seconds for which requests that can't be saved, such as an item's images, may still go.
_GRACE = 1.0
# Seconds. Scrapy has no signal for the start of closing, so it is looked for this often.
_POLL_INTERVAL = 0.2


class Closing(StartOver):
    """The crawl is closing, so a request that waits goes back to the scheduler."""


class Parking:
    def __init__(self, crawler: Crawler, hooks: Hooks) -> None:
        self._crawler = crawler
        self._hooks = hooks
        self._waits: dict[Deferred[Any], Request] = {}
        self._sent_back: WeakSet[Request] = WeakSet()
        self._closing_since: float | None = None
        self._unscheduled = self._scheduled = 0
        self._poll_timer: CallLaterResult | None = None
        self.timers = 0
        """How many of the parked requests wait for a timer of their own."""
        self.most_scheduled = 0
        """How many requests from the scheduler may count as parked.

        The engine takes another request for each one that is parked. A scheduler that knows
        nothing of the pace would be emptied that way, so the number is 0 unless the queue is ours.
        """

    @property
    def parked(self) -> int:
        return self._unscheduled + min(self._scheduled, self.most_scheduled)

    @property
    def waits(self) -> int:
        """How many requests are parked, even beyond those that count as such."""
        return self._unscheduled + self._scheduled

    @contextmanager
    def park(self, request: Request) -> Iterator[None]:
        unscheduled = request.callback is NO_CALLBACK
        self._unscheduled += unscheduled
        self._scheduled += not unscheduled
        engine.wake_engine(self._crawler)
        try:
            yield
        finally:
            self._unscheduled -= unscheduled
            self._scheduled -= not unscheduled

    async def wait(self, request: Request, event: Deferred[T], *, alone: bool = False) -> T:
        """Wait for `event`. On closing it is failed, so its owner must check `called`."""
        if alone:
            self.end_turn(request)
        self._waits[event] = request
        self._poll_soon()
        try:
            with self.park(request):
                return await maybe_deferred_to_future(event)
        finally:
            del self._waits[event]

    async def sleep(self, request: Request, seconds: float, *, alone: bool = False) -> None:
        self.check_open(request)
        alarm: Deferred[None] = Deferred()
        timer = call_later(seconds, lambda: None if alarm.called else alarm.callback(None))
        self.timers += 1
        try:
            await self.wait(request, alarm, alone=alone)
        finally:
            self.timers -= 1
            timer.cancel()

    def end_turn(self, request: Request) -> None:
        for hook in self._hooks.turn_ended:
            hook(request)

    def check_open(self, request: Request) -> None:
        if self._must_leave(request):
            raise Closing

    def close(self) -> None:
        if self._poll_timer:
            self._poll_timer.cancel()

    def _poll_soon(self) -> None:
        if self._waits and self._poll_timer is None:
            self._poll_timer = call_later(_POLL_INTERVAL, self._poll)

    def _poll(self) -> None:
        self._poll_timer = None
        self._poll_soon()
        self._clear_if_closing()
        for hook in self._hooks.polled:
            hook()

    def _clear_if_closing(self) -> None:
        if engine.is_closing(self._crawler):
            for event, request in list(self._waits.items()):
                if not event.called and self._must_leave(request):
                    event.errback(Closing())

    def send_back(self, request: Request) -> Request | HostUnavailable:
        """Return a request for the scheduler to keep, or an error if it never came from there."""
        if self._bypasses_scheduler(request):
            host = urlparse_cached(request).hostname or ""
            return HostUnavailable(host, "closing", "the crawl closed before the request was due")
        copy = past_the_dupefilter(request)
        self._sent_back.add(copy)
        return copy

    def _bypasses_scheduler(self, request: Request) -> bool:
        # `engine.download_async` hands a returned request straight back to us.
        return request.callback is NO_CALLBACK or request in self._sent_back

    def _must_leave(self, request: Request) -> bool:
        if not engine.is_closing(self._crawler):
            return False
        now = clock.now()
        self._closing_since = self._closing_since or now
        return not self._bypasses_scheduler(request) or now - self._closing_since >= _GRACE
