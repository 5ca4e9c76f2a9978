"""Recover a page that is redirected to a block page which the crawl never downloads.

Usually a redirect is followed, and the spider's `is_blocked` sees the block page. But robots.txt
or `allowed_domains` may forbid that page, and then its URL is all that there is to judge. So the
hook is also shown each redirect under the URL that it leads to.

The first time that such a redirect can't be followed, its original is sent again at no cost.
From then on a redirect to a block page on that host is itself the block, so the pace learns
from it and the usual limits on retries apply.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.public.spider_hooks import AskSpider
from scrapy_pushback.core.request.redirects import (
    RedirectState,
    first_of_chain,
    first_url,
    is_file_that_cannot_redirect,
    redirect_target,
)
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.core.retries.retrier import Retrier
from scrapy_pushback.protocol.verdict import Answer, Verdict

_MOST_REMEMBERED = 1000


class BlockRedirects:
    def __init__(self, crawl: Crawl, retrier: Retrier) -> None:
        self._retrier = retrier
        self._longest_refresh = crawl.crawler.settings.getint("METAREFRESH_MAXDELAY")
        self._unfollowable: dict[str, None] = {}
        """The hosts whose block pages can't be downloaded."""
        self._block_pages: dict[str, str] = {}
        """The redirect targets that were last seen to be block pages, each with the cause."""
        crawl.hooks.judged.append(self._judged)

    def is_block_page(self, url: str) -> bool:
        return _page(url) in self._block_pages

    async def judge(self, request: Request, response: Response, ask: AskSpider) -> Answer | None:
        """Return a refusal if a response redirects to a block page known to be out of reach."""
        target = redirect_target(request, response, self._longest_refresh)
        if target is None:
            return None
        state = RedirectState(request)
        refusal = await ask(response.replace(url=target))
        if refusal is None:
            del state.block_page
        elif state.was_turned_back or self._is_out_of_reach(request, target):
            return refusal
        else:
            state.block_page = target
        return None

    def original(self, redirect: Request) -> Request | None:
        """Return the first request of the chain, if `redirect` is for a block page."""
        if "redirect_urls" in redirect.meta and RedirectState(redirect).block_page:
            return first_of_chain(redirect)
        return None

    def retry(self, original: Request) -> Request:
        """Return the retry of a request whose redirect to a block page was not followed."""
        state = RedirectState(original)
        self._unfollowable[urlsplit(state.block_page).netloc] = None
        _bound(self._unfollowable)
        del state.block_page
        state.was_turned_back = True
        reason = "it was redirected to a block page that the crawl may not download"
        return self._retrier.fail_over(original, "is_blocked", reason)

    def retry_unchecked(self, original: Request, url: str) -> Request:
        """Return the retry of a request whose redirect's target has proved to be a block page."""
        cause = self._block_pages.get(_page(url), "is_blocked")
        return self._retrier.fail_over(original, cause, "it was redirected to a block page")

    def _is_out_of_reach(self, request: Request, block_page: str) -> bool:
        follows_none = is_our_own(request) or is_file_that_cannot_redirect(request)
        return follows_none or urlsplit(block_page).netloc in self._unfollowable

    def _judged(self, download: Download) -> None:
        request, response, answer = download.request, download.response, download.answer
        if answer is None or response is None:
            return
        if answer.verdict is Verdict.BLOCKED:
            if first_url(request) != request.url:
                self._block_pages[_page(request.url)] = answer.cause
                _bound(self._block_pages)
        elif self._block_pages:
            # A control request follows no redirect, so it is judged by where that leads.
            target = download.is_control and redirect_target(
                request, response, self._longest_refresh
            )
            if target and (cause := self._block_pages.get(_page(target))):
                download.answer = answer.blocked(cause)
            elif answer.verdict is Verdict.HEALTHY:
                self._block_pages.pop(_page(request.url), None)


def _page(url: str) -> str:
    """A block page's query usually names the page that was asked for."""
    return url.partition("?")[0]


def _bound(remembered: dict[str, Any]) -> None:
    if len(remembered) > _MOST_REMEMBERED:
        del remembered[next(iter(remembered))]
