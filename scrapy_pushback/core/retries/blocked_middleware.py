"""The spider middleware that gives errbacks `Blocked` for a refusal that is not retried."""

from __future__ import annotations

from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.spidermiddlewares.httperror import HttpError, HttpErrorMiddleware
from scrapy.utils.deprecate import argument_is_required

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.retries.refusals import clear_refusal_flag, is_refused


class BlockedMiddleware:
    """Goes just before HttpErrorMiddleware, and raises `Blocked` where that would raise.

    `Blocked` is an `HttpError`, so the project's own middlewares get to handle it as before.
    """

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        core = Core.of(crawler)
        self._ledger = core.accounting.ledger
        self._retrier = core.retrier

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> BlockedMiddleware:
        return cls(crawler)

    def process_spider_input(self, response: Response) -> None:
        if is_refused(response):
            clear_refusal_flag(response)
            if response.status < 300 or self._is_filtered(response):
                raise self._retrier.blocked(response, self._ledger.reason_for(response))

    def _is_filtered(self, response: Response) -> bool:
        middleware = self._crawler.get_spider_middleware(HttpErrorMiddleware)
        if middleware is None:
            return False
        check = middleware.process_spider_input
        spider = [self._crawler.spider] if argument_is_required(check, "spider") else []
        try:
            check(response, *spider)
        except HttpError:
            return True
        return False
