"""Download a robots.txt by RFC 9309: follow its redirects, cap it, retry its failures."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from urllib.parse import urljoin

from scrapy import Request, signals
from scrapy.exceptions import IgnoreRequest, NotSupported, StopDownload
from scrapy.http import Response
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.answers import answer_for, answer_in
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.route import WEB_SCHEMES, route_of
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.robots_text import MAX_BYTES
from scrapy_pushback.protocol.verdict import Verdict

RETRY_FOR = 60.0
"""Seconds for which a failing robots.txt is tried again."""
_FIRST_BACKOFF = 1.0
_MAX_REDIRECTS = 10
_MAX_DECOMPRESSED = 64 * MAX_BYTES


class _Failed(Exception):
    """One attempt to download the file failed, in a way that is worth a retry."""


class RobotsFetcher:
    def __init__(self, crawl: Crawl) -> None:
        self._config = crawl.config
        self._crawler = crawl.crawler
        self._parking = crawl.parking
        self._decisions = crawl.decisions
        self._received: Counter[Request] = Counter()
        self._timeout = min(crawl.crawler.settings.getfloat("DOWNLOAD_TIMEOUT"), RETRY_FOR)

    async def fetch(self, page: Request, on_failure: Callable[[], None]) -> bytes | None:
        """Return the robots.txt that governs `page`, which is empty if the site has none.

        If it can't be read, raise `HostUnavailable`, or return None where it is not required.
        """
        host, retry = route_of(page).host, self._config.retry
        # RFC 9309 makes a failing file forbid everything, but it speaks of HTTP's statuses.
        is_required = self._config.requires_robots and urlparse_cached(page).scheme in WEB_SCHEMES
        deadline, retries = clock.now() + RETRY_FOR, 0
        while True:
            request = self._request(_robots_url(page), page)
            try:
                return await self._attempt(request, page, is_retry=retries > 0)
            except _Failed as failure:
                why, wait = str(failure), min(_FIRST_BACKOFF * 2**retries, deadline - clock.now())
            if is_required and wait <= 0:
                reason = (
                    f"robots.txt could not be read for {RETRY_FOR:g} s ({why}). To crawl without "
                    "it, set PUSHBACK_REQUIRE_ROBOTS = False"
                )
                raise HostUnavailable(host, "robots_unavailable", reason)
            if not is_required and (wait <= 0 or not retry.enabled or retries >= retry.stock_times):
                message = "The robots.txt of %s could not be read (%s), so no rules apply for now"
                self._decisions.say(logging.WARNING, message, host, why)
                return None
            reason = f"nothing is fetched until robots.txt is read ({why})"
            step = Step(Action.RETRY, "robots_unavailable", reason, wait)
            self._decisions.record(host, step, request)
            on_failure()
            await self._parking.sleep(page, wait)
            retries += 1

    async def refresh(self, page: Request, next_try: float) -> bytes | None:
        """Ask once for a file that we have an old copy of. Return None if that fails."""
        request = self._request(_robots_url(page), page)
        try:
            return await self._attempt(request, page, is_retry=True)
        except HostUnavailable:
            raise
        except Exception as error:
            why = error if isinstance(error, _Failed) else type(error).__name__
            reason = f"robots.txt could not be read again ({why}), so its last copy stays in force"
            step = Step(Action.RETRY, "robots_unavailable", reason, next_try)
            self._decisions.record(route_of(page).host, step, request)
            return None

    async def _attempt(self, request: Request, page: Request, *, is_retry: bool) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._download(request, page)
            if (
                is_retry
                and response
                and "cached" in response.flags
                and _is_failure(request, response)
            ):
                request.meta["dont_cache"] = True
                response = await self._download(request, page)
            if response is None:
                break
            if _is_failure(request, response):
                raise _Failed(f"HTTP {response.status}")
            if 200 <= response.status < 300:
                return response.body
            target = self._redirected(response, page)
            if target is None:
                break
            request = target
        return b""

    async def _download(self, request: Request, page: Request) -> Response | None:
        """Return None if a middleware refused the request, or its scheme has no handler."""
        assert self._crawler.engine
        self._count("request_count")
        self._watch(request)
        try:
            with self._parking.park(page):
                response = await self._crawler.engine.download_async(request)
        except HostUnavailable:
            raise
        except Exception as error:
            # Scrapy also raises IgnoreRequest for a body that is too large to decompress, but
            # then it has a cause.
            is_ignored = isinstance(error, IgnoreRequest) and error.__cause__ is None
            if is_ignored or isinstance(error, NotSupported):
                return None
            self._count(f"exception_count/{type(error)}")
            if answer_for(request, error).verdict is Verdict.UNRESOLVED:
                raise  # The name does not resolve, so the page itself would fail at once too.
            raise _Failed(type(error).__name__) from error
        finally:
            self._unwatch(request)
        self._count("response_count")
        self._count(f"response_status_count/{response.status}")
        return response

    def _request(self, url: str, page: Request) -> Request:
        meta = {
            "dont_obey_robotstxt": True,
            "dont_retry": True,
            "dont_redirect": True,
            "allow_offsite": True,
            "download_timeout": self._timeout,
            "download_maxsize": 0,
        }
        request = Request(url, callback=NO_CALLBACK, priority=1000, meta=meta)
        # A spider that sends its pages through a proxy does not want to be seen without it.
        if "proxy" in page.meta:
            request.meta["proxy"] = page.meta["proxy"]
            if credentials := page.headers.get(b"Proxy-Authorization"):
                request.headers[b"Proxy-Authorization"] = credentials
        FetchState(request).is_robots = True
        return request

    def _redirected(self, response: Response, page: Request) -> Request | None:
        location = response.headers.get(b"Location")
        if not location or not 300 <= response.status < 400:
            return None
        try:
            target = self._request(urljoin(response.url, location.decode("latin-1")), page)
            return (
                target
                if urlparse_cached(target).scheme in WEB_SCHEMES and route_of(target).host
                else None
            )
        except ValueError:
            return None

    def _watch(self, request: Request) -> None:
        # The signal is sent for every chunk of every page, so we listen only while needed.
        if not self._received:
            self._crawler.signals.connect(self._bytes_received, signals.bytes_received)
        self._received[request] = 0

    def _unwatch(self, request: Request) -> None:
        del self._received[request]
        if not self._received:
            self._crawler.signals.disconnect(self._bytes_received, signals.bytes_received)

    def _bytes_received(self, data: bytes, request: Request) -> None:
        if request in self._received:
            # This limit is for decompression. Had it been set before the download, Scrapy
            # would refuse a long file, where RFC 9309 wants its beginning read.
            request.meta["download_maxsize"] = _MAX_DECOMPRESSED
            self._received[request] += len(data)
            if self._received[request] > MAX_BYTES:
                raise StopDownload(fail=False)

    def _count(self, key: str) -> None:
        assert self._crawler.stats
        self._crawler.stats.inc_value(f"robotstxt/{key}")


def _robots_url(page: Request) -> str:
    url = urlparse_cached(page)
    return f"{url.scheme}://{url.netloc}/robots.txt"


def _is_failure(request: Request, response: Response) -> bool:
    # A 407 is the proxy's answer, and says nothing about the site's rules.
    has_failed = response.status in {407, 429} or response.status >= 500
    return has_failed and answer_in(request, response, frozenset()).cause != "challenge"
