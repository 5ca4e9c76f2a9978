"""Decide whether a redirect that the duplicate filter refuses is a true duplicate.

A site that pushes back sends many pages to one captcha or login page. The filter lets the first
redirect through and drops the others, and with them the pages that were asked for.

So a refused redirect is a duplicate only once its target is known to be an ordinary page. Until
then it is queued as a *check*. If its turn comes and the target is still unknown, it is
downloaded: a block page leads to a retry of the original, and any other page is dropped unseen.
Checks wait in the scheduler, so a job saves them and their number has no limit. The worst that
forgetting a target can cost is one download.
"""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import urlsplit

from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from twisted.internet.defer import Deferred

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.overrides import past_the_dupefilter
from scrapy_pushback.core.request.redirects import RedirectState, chain_of, first_of_chain

# At least this many of the latest delivered URLs are remembered, and at most twice as many.
_REMEMBERED = 20_000


class DuplicateTarget(IgnoreRequest):
    """The page that a redirect leads to has been delivered already."""


class BlockedTarget(IgnoreRequest):
    """The page that a redirect leads to has proved to be a block page meanwhile."""

    def __init__(self, original: Request) -> None:
        super().__init__()
        self.original = original


class SharedTargets:
    def __init__(self, crawl: Crawl, is_block_page: Callable[[str], bool]) -> None:
        self._is_block_page = is_block_page
        self._parking = crawl.parking
        self._recent: set[int] = set()
        self._older: set[int] = set()
        self._checks: set[Request] = set()
        self._downloading: dict[str, tuple[Request, list[Deferred[None]]]] = {}
        """For each URL in the downloader, its first request and the checks that wait for that."""
        self._before_gate = crawl.hooks.before_gate

    def is_loop(self, redirect: Request) -> bool:
        """A site may set a cookie and redirect to the same page, so one return is allowed."""
        return chain_of(redirect).count(redirect.url) > 1

    def past_the_filter(self, redirect: Request) -> Request | None:
        """Return what to queue in place of a redirect that the filter refused, if anything."""
        chain, state = chain_of(redirect), RedirectState(redirect)
        if self._was_delivered(redirect.url):
            return None
        if redirect.url in chain or redirect.url in state.revisit:
            # It is in the filter because of this same request, which has not had its page yet.
            return past_the_dupefilter(redirect)
        if self._was_checked(redirect.url):
            return None
        if _same_page(redirect.url, chain[-1]) and not state.checks:
            return None
        check = past_the_dupefilter(redirect)
        RedirectState(check).checks = check.url
        if not self._is_block_page(check.url):
            # It goes behind the request that put the target in the filter, which may settle it.
            check.priority = state.origin.get("priority", 0) - 1
            RedirectState(check).is_deferred = True
        return check

    def dequeued(self, request: Request) -> None:
        self._downloading.setdefault(request.url, (request, []))
        if "redirect_urls" in request.meta and RedirectState(request).checks == request.url:
            self._checks.add(request)
            # Most crawls never have a check, and so need not await this for every request.
            if self._spare_download not in self._before_gate:
                self._before_gate.insert(0, self._spare_download)

    def fetched(self, request: Request, *, is_delivered: bool) -> bool:
        """Note a request's result. Return whether it is a check that found an ordinary page."""
        is_check = request in self._checks
        self._checks.discard(request)
        if is_delivered:
            self._remember(_key(request.url, is_check=is_check))
        first, waiters = self._downloading.get(request.url, (None, ()))
        if first is request:
            del self._downloading[request.url]
            for waiter in waiters:
                if not waiter.called:
                    waiter.callback(None)
        return is_check and is_delivered

    async def _spare_download(self, download: Download) -> None:
        """End a check without a download, if another request's result settles it."""
        request = download.request
        if request not in self._checks:
            return
        first, waiters = self._downloading.get(request.url, (request, []))
        if first is not request:
            waiters.append(Deferred())
            await self._parking.wait(request, waiters[-1], alone=True)
        if self._was_delivered(request.url) or self._was_checked(request.url):
            raise DuplicateTarget
        # The host refused it long ago. A download now would look like a new refusal to the pace.
        if RedirectState(request).is_deferred and self._is_block_page(request.url):
            raise BlockedTarget(first_of_chain(request))

    def _remember(self, key: int) -> None:
        if len(self._recent) >= _REMEMBERED:
            self._older, self._recent = self._recent, set()
        self._recent.add(key)

    def _was_delivered(self, url: str) -> bool:
        return self._recall(_key(url, is_check=False))

    def _was_checked(self, url: str) -> bool:
        """A check shows that a page is ordinary, but no callback gets it from a check."""
        return self._recall(_key(url, is_check=True))

    def _recall(self, key: int) -> bool:
        if key in self._older:
            self._remember(key)
        return key in self._recent


def _key(url: str, *, is_check: bool) -> int:
    return hash((url.partition("#")[0], is_check))


def _same_page(url: str, other: str) -> bool:
    """Whether a redirect only tidies a URL's scheme, "www.", case or last slash."""

    def essence(url: str) -> tuple[str, str, str]:
        parts = urlsplit(url.lower())
        return parts.netloc.removeprefix("www."), parts.path.rstrip("/"), parts.query

    return essence(url) == essence(other)
