"""Send control requests: repeats of a healthy request, which tell bad pages from a ban.

The pace says when it wants one (pacing/episode.py). It is sent only while another request
waits for the same pace, and takes that request's turn, so it adds nothing to the host's rate
and never keeps a finished crawl open.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Headers, Response
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.defer import deferred_from_coro

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.queue.parking import Parking
from scrapy_pushback.core.request.state import FetchState, Field, RequestState
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.pacing.records import Action, Step

# Meta keys that describe an earlier download, and not what to ask for.
_SPENT_META = ("_pushback", "pushback_latency", "redirect_", "retry_times", "cached_response")
# With one of these, a request must not be repeated, or is more than a GET.
_NOT_PLAIN_META = ("dont_retry", "playwright", "splash", "zyte_api", "zyte_api_automap")
_LARGEST_PAGE = 5 * 2**20
# Seconds for which one control page serves. A recent one is less likely to have gone.
_KEPT_FOR = 5.0
# Seconds that other requests are kept back, for a control request to reach the gate first.
_HEAD_START = 0.05


class ControlState(RequestState):
    __slots__ = ()

    is_control = Field("is_control", False)


class _ControlPage(NamedTuple):
    url: str
    headers: Headers
    meta: dict[str, Any]
    served_at: float


class Controls:
    def __init__(
        self,
        crawler: Crawler,
        scopes: Scopes,
        parking: Parking,
        decisions: Decisions,
        hooks: Hooks,
        *,
        enabled: bool,
    ) -> None:
        self._crawler = crawler
        self._scopes = scopes
        self.parking = parking
        self._decisions = decisions
        self._is_enabled = enabled
        self._pages: dict[str, _ControlPage] = {}
        self._on_the_way: dict[str, Request] = {}
        """Each scope's control request that has yet to pass the gate."""
        hooks.forgotten.append(lambda name: self._pages.pop(name, None))

    def served(self, download: Download) -> None:
        """Keep a healthy request as its scope's control page, if it may be repeated."""
        request, response, scope = download.request, download.response, download.route.scope
        known = self._pages.get(scope)
        if not self._is_enabled or (known and download.sent - known.served_at < _KEPT_FOR):
            return
        meta = request.meta
        is_plain = request.method == "GET" and not any(map(meta.get, _NOT_PLAIN_META))
        if not is_plain or request.body or download.is_robots or ControlState(request).is_control:
            return
        if response and len(response.body) <= _LARGEST_PAGE:
            kept = {key: meta[key] for key in meta if not str(key).startswith(_SPENT_META)}
            if kept.get("download_slot") == FetchState(request).auto_slot:
                kept.pop("download_slot", None)
            self._pages[scope] = _ControlPage(
                request.url, request.headers.copy(), kept, download.sent
            )

    def has_page(self, scope: str) -> bool:
        return scope in self._pages

    def send_ahead(self, scope: str) -> None:
        """Send a control request to the front of the line, for a request that waits there."""
        pace, page = self._scopes[scope], self._pages[scope]
        pace.controller.wants_control = False
        if scope in self._on_the_way:
            return
        pace.pause(clock.now() + _HEAD_START)
        meta = {**page.meta, "dont_retry": True, "dont_cache": True, "dont_redirect": True}
        request = Request(page.url, NO_CALLBACK, headers=page.headers, meta=meta)
        ControlState(request).is_control = True
        self._on_the_way[scope] = request
        deferred_from_coro(self._download(scope, request))

    def sent(self, download: Download) -> None:
        if ControlState(download.request).is_control:  # A stand-in would have been sent anyway.
            scope = download.route.scope
            self._on_the_way.pop(scope, None)
            reason = "a page that was healthy is asked for again, to tell bad pages from a ban"
            self._decisions.record(
                scope, Step(Action.CONTROL, "failures", reason), download.request
            )

    async def _download(self, scope: str, request: Request) -> None:
        assert self._crawler.engine
        try:
            # The pace has seen the result at the gate, and nobody else is to.
            with suppress(Exception):
                await self._crawler.engine.download_async(request)
        finally:
            if self._on_the_way.get(scope) is request:
                # A middleware has dropped or answered it, as it would the next time.
                del self._on_the_way[scope]
                self._pages.pop(scope, None)


def is_from_a_cache(response: Response) -> bool:
    """A CDN's copy of the control page says nothing about the server behind it."""
    headers = response.headers
    statuses = [*headers.getlist(b"X-Cache"), *headers.getlist(b"CF-Cache-Status")]
    return headers.get(b"Age") not in {None, b"0"} or any(b"HIT" in s.upper() for s in statuses)
