"""Choose the queue that a request waits in."""

from __future__ import annotations

import math

from scrapy import Request

from scrapy_pushback.core.request.delays import held_back_until
from scrapy_pushback.core.retries.cache import HttpCache
from scrapy_pushback.core.scopes.route import UNPACED, Route
from scrapy_pushback.core.scopes.router import Router

MOST_MOVES = 100
"""Misfiled requests that a queue moves at a time, before it lets the event loop run."""

# Requests that are held back until the same fiftieth of a second share a queue.
_STEPS_A_SECOND = 50


class Routing:
    def __init__(self, router: Router, cache: HttpCache) -> None:
        self._router = router
        self._cache = cache

    def queue_for(self, request: Request) -> Route:
        """A page that the HTTP cache will answer does not wait for its host."""
        if self._cache.will_answer(request):
            return UNPACED
        if until := held_back_until(request):
            return Route("", "", not_before=math.ceil(until * _STEPS_A_SECOND) / _STEPS_A_SECOND)
        return self._router.queue_route(request)

    def belongs(self, request: Request, route: Route, *, is_stored: bool) -> bool:
        """Whether a request that comes out of `route`'s queue still has that route.

        It may have been held back, or have got a new scope since. A stored one may have been
        queued under other settings, or by stock Scrapy.
        """
        if not route.host:
            return route == UNPACED
        may_differ = is_stored or self._router.revision
        return not may_differ or route == self._router.queue_route(request)
