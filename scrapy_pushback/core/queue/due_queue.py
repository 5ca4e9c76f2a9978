"""A scheduler's queue with one line for each route, which hands out only requests that are due.

A subclass says where the lines are kept: in memory, or in a job's store.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from scrapy import Request

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.request.delays import held_back_until
from scrapy_pushback.core.scopes.route import UNPACED, Route

Key = TypeVar("Key")

# Misfiled requests that a queue moves at a time, before it lets the event loop run.
_MOST_MOVES = 100
# Requests that are held back until the same fiftieth of a second share a line.
_STEPS_A_SECOND = 50


class DueQueue(ABC, Generic[Key]):
    """`Key` is whatever a subclass needs to find a request again once it has been taken."""

    def __init__(self, core: Core, *, is_stored: bool) -> None:
        self._router = core.router
        self._cache = core.cache
        self._dispatch = core.dispatch
        self._is_stored = is_stored
        self._ready = core.dispatch.new_queue()

    def __len__(self) -> int:
        return self._ready.requests

    def set_withheld(self, is_withheld: bool) -> None:
        """Say whether the scheduler is holding all of these requests back."""
        self._ready.is_withheld = is_withheld

    @abstractmethod
    def _take(self, route: Route, *, is_last: bool) -> tuple[Key, Request | None]:
        """Remove the first request of a line."""

    @abstractmethod
    def _move(self, key: Key, request: Request) -> None:
        """Queue a request that was taken from the wrong line."""

    def _route_for(self, request: Request) -> Route:
        """A page that the HTTP cache will answer does not wait for its host."""
        if self._cache.will_answer(request):
            return UNPACED
        if until := held_back_until(request):
            return Route("", "", not_before=math.ceil(until * _STEPS_A_SECOND) / _STEPS_A_SECOND)
        return self._router.queue_route(request)

    def _pop_due(self) -> tuple[Key, Request] | None:
        for _ in range(_MOST_MOVES):
            route = self._ready.next_route(may_reuse=True)
            if route is None:
                return None
            key, request = self._take(route, is_last=not self._ready.take())
            if request is None:
                continue
            if self._belongs(request, route):
                self._dispatch.begin_turn(request, route)
                return key, request
            self._move(key, request)
        self._dispatch.wake()
        return None

    def _belongs(self, request: Request, route: Route) -> bool:
        """Whether a request that comes out of `route`'s line still has that route.

        It may have been held back, or have got a new scope since. A stored one may have been
        queued under other settings, or by stock Scrapy.
        """
        if not route.host:
            return route == UNPACED
        may_differ = self._is_stored or self._router.revision
        return not may_differ or route == self._router.queue_route(request)
