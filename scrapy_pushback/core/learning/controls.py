"""Send control requests: repeats of a healthy request, which tell bad pages from a ban.

The pace says when it wants one (pacing/episode.py). It is sent only while another request
waits for the same pace, and takes that request's turn, so it adds nothing to the host's rate
and never keeps a finished crawl open.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from scrapy import Request
from scrapy.http import Headers
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.learning.owner import suspect_of
from scrapy_pushback.core.learning.stand_ins import StandIns
from scrapy_pushback.core.request.state import FetchState, is_our_own
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.paths import section_of
from scrapy_pushback.protocol.verdict import FAILURES, Verdict

# Meta keys that describe an earlier download, and not what to ask for.
_SPENT_META = ("_pushback", "pushback_latency", "redirect_", "retry_times", "cached_response")
# With one of these, a request must not be repeated, or is more than a GET.
_NOT_PLAIN_META = ("dont_retry", "playwright", "splash", "zyte_api", "zyte_api_automap")
_LARGEST_PAGE = 5 * 2**20
# A limit over more than so many seconds must have room for so many requests.
_BRIEF_WINDOW, _LEAST_ROOM = 60.0, 20
# Seconds for which one control page serves. A recent one is less likely to have gone.
_KEPT_FOR = 5.0
_MOST_SECTIONS = 8
# Seconds that other requests are kept back, for a control request to reach the gate first.
_HEAD_START = 0.05


class _ControlPage(NamedTuple):
    url: str
    headers: Headers
    meta: dict[str, Any]
    served_at: float
    budgets: Sequence[str]


class Controls:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._crawler = crawl.crawler
        self._scopes = crawl.scopes
        self._decisions = crawl.decisions
        self._is_enabled = crawl.config.controls
        self._gate = gate
        self._stand_ins = StandIns(crawl, gate)
        self._pages: dict[str, _ControlPage] = {}
        self._by_section: dict[str, dict[str, _ControlPage]] = {}
        """For each scope that has had a failure, pages of the latest sections that were served."""
        self._on_the_way: dict[str, Request] = {}
        """Each scope's control request that has yet to pass the gate."""
        crawl.hooks.forgotten.append(lambda name: self._pages.pop(name, None))
        crawl.hooks.forgotten.append(lambda name: self._by_section.pop(name, None))

    def must_wait(self, download: Download) -> bool:
        """Whether a pace wants to test the host with another request before this one."""
        scope = suspect_of(self._scopes, download.route)
        wants_control = self._scopes.paces[scope].wants_control
        return wants_control and not (download.is_control or download.is_robots)

    async def wait(self, download: Download) -> None:
        route = download.route
        if self._has_page(scope := suspect_of(self._scopes, route)):
            self._send_ahead(scope)
        elif self._stand_ins.is_wanted(route):
            await self._stand_ins.wait(download)

    def answered(self, download: Download) -> None:
        """Line up the request that the paces want next, now that they have seen an answer."""
        route = download.route
        if self._is_enabled and download.answer and download.answer.verdict is Verdict.HEALTHY:
            for name in (route.scope, *download.extras):
                known = self._pages.get(name)
                if download.is_cached:
                    self._drop_page(name, download.request.url)
                elif known is None or self._is_wanted(name, download, known):
                    self._keep_page(name, download)
        elif download.answer and download.answer.verdict in FAILURES and not download.is_control:
            self._choose_page_like(download)
        scope = suspect_of(self._scopes, route)
        wants_control = self._scopes.paces[scope].wants_control
        if wants_control or route in self._stand_ins.aside:
            has_page = self._has_page(scope)
            if wants_control and has_page and self._gate.has_waiters_in(scope):
                self._send_ahead(scope)
            self._stand_ins.finished(route, is_needed=not has_page)

    def _is_wanted(self, scope: str, download: Download, known: _ControlPage) -> bool:
        sections = self._by_section.get(scope)
        is_new = sections is not None and _section_of(download) not in sections
        return is_new or download.sent - known.served_at >= _KEPT_FOR

    def _choose_page_like(self, failed: Download) -> None:
        """A limiter may guard one section alone, and a page from elsewhere would not show it."""
        sections = self._by_section.setdefault(failed.owner, {})
        if page := sections.get(_section_of(failed)):
            self._pages[failed.owner] = page

    def _has_page(self, scope: str) -> bool:
        """A stated limit that is nearly spent is kept for the spider's own requests."""
        page = self._pages.get(scope)
        return page is not None and not self._is_scarce(page.budgets)

    def _is_scarce(self, names: Sequence[str]) -> bool:
        budgets = (self._scopes.budgets[name] for name in names if name in self._scopes.budgets)
        return any(
            seconds > _BRIEF_WINDOW and most - used < _LEAST_ROOM
            for budget in budgets
            for used, most, seconds in budget.usage(clock.now())
        )

    def _drop_page(self, scope: str, url: str) -> None:
        """A page that a CDN answers can't test the server behind it."""
        if scope in self._pages and self._pages[scope].url == url:
            self._forget_page(scope)

    def _forget_page(self, scope: str) -> None:
        self._pages.pop(scope, None)
        self._by_section.get(scope, {}).clear()

    def _keep_page(self, scope: str, download: Download) -> None:
        """Keep a healthy request as a scope's control page, if it may be repeated."""
        request, response, meta = download.request, download.response, download.request.meta
        is_plain = request.method == "GET" and not any(map(meta.get, _NOT_PLAIN_META))
        if not is_plain or request.body or is_our_own(request) or self._is_scarce(download.budgets):
            return
        if download.hops and "?" in request.url:  # It may be a signed link, which will expire.
            return
        if response and len(response.body) <= _LARGEST_PAGE:
            kept = {key: meta[key] for key in meta if not str(key).startswith(_SPENT_META)}
            if kept.get("download_slot") == FetchState(request).auto_slot:
                kept.pop("download_slot", None)
            self._pages[scope] = _ControlPage(
                request.url, request.headers.copy(), kept, download.sent, download.budgets
            )
            if (sections := self._by_section.get(scope)) is not None:
                sections[_section_of(download)] = self._pages[scope]
                if len(sections) > _MOST_SECTIONS:
                    del sections[next(iter(sections))]

    def _send_ahead(self, scope: str) -> None:
        """Send a control request to the front of the line, for a request that waits there."""
        pace, page = self._scopes[scope], self._pages[scope]
        pace.control_is_coming()
        if scope in self._on_the_way:
            return
        pace.pause(clock.now() + _HEAD_START)
        meta = {**page.meta, "dont_retry": True, "dont_cache": True, "dont_redirect": True}
        request = Request(page.url, NO_CALLBACK, headers=page.headers, meta=meta)
        FetchState(request).is_control = True
        self._on_the_way[scope] = request
        deferred_from_coro(self._download(scope, request))

    def sent(self, download: Download) -> None:
        if FetchState(download.request).is_control:  # A stand-in would have been sent anyway.
            route = download.route
            scope = next(
                (n for n in route.names if self._on_the_way.get(n) is download.request), route.scope
            )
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
                self._forget_page(scope)


def _section_of(download: Download) -> str:
    return section_of(urlparse_cached(download.request).path)
