"""The three middlewares that a failed response meets, from the inside out."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.http import Response
from scrapy.spidermiddlewares.httperror import HttpError, HttpErrorMiddleware
from scrapy.utils.deprecate import argument_is_required

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.request.state import begin_fetch, has_state
from scrapy_pushback.core.retries.late_refusals import LateRefusals
from scrapy_pushback.core.retries.policy import is_from_the_shell
from scrapy_pushback.core.retries.refusals import clear_refusal_flag, is_refused, why_refused
from scrapy_pushback.core.retries.retrier import Retrier
from scrapy_pushback.core.retries.state import RetryState

T = TypeVar("T")


class CooperativeRetryMiddleware(RetryMiddleware):
    """Scrapy's RetryMiddleware, sharing one count of retries with ours.

    Left alone, it would send a blocked POST again and log "Gave up retrying" as an error
    for pages that go on to be recovered. A subclass of the user's own is never replaced.
    """

    released_path = "scrapy_pushback.recovery.stock_retry.CooperativeRetryMiddleware"

    @cached_property
    def _retrier(self) -> Retrier:
        return Core.of(self.crawler).retrier

    async def process_response(  # type: ignore[override]
        self, request: Request, response: Response
    ) -> Request | Response:
        if response.status not in self.retry_http_codes:
            return response
        if is_from_the_shell(request) and b"Retry-After" in response.headers:
            return response  # Nobody at a prompt would wait for the retry.
        stock = super().process_response
        failure = self._retrier.refusal_to_recover(request, response)
        if self._retrier.policy.is_asked_for(request, response.status):
            return self._retry_as_stock(request, lambda: stock(request, response), 0)
        if failure is None:
            return self._retry_as_stock(request, lambda: stock(request, response))
        # With stock Scrapy, the middlewares further out never see an attempt that is retried
        # here. So a refusal that it would have retried is retried from here too.
        policy = self._retrier.policy
        if policy.stock_would_retry(request, failure) and not policy.objection(request, failure):
            return await self._retrier.recover(request, response, failure) or response
        return response

    def process_exception(  # type: ignore[override]
        self, request: Request, exception: Exception
    ) -> Request | Response | None:
        stock = super().process_exception
        return self._retry_as_stock(request, lambda: stock(request, exception))

    def _retry_as_stock(
        self, request: Request, decide: Callable[[], T], more: int | None = None
    ) -> T:
        """Let the base class decide, with the further retries that the failure's cause earns."""
        usual = self.max_retry_times
        self.max_retry_times += self._retrier.policy.beyond_stock(request) if more is None else more
        try:
            outcome = decide()
        finally:
            self.max_retry_times = usual
        if isinstance(outcome, Request):
            self._retrier.count_retry(request, outcome)
        return outcome


class RecoveryMiddleware:
    """The outermost downloader middleware. It acts on a refusal once all others have seen it."""

    released_path = "scrapy_pushback.recovery.middleware.RecoveryMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        core = Core.of(crawler)
        self._retrier = core.retrier
        self._dispatch = core.dispatch
        self._cache = core.cache
        self._scheduled = core.ledger.entries
        self._late_refusals = LateRefusals(core.scopes, core.parking)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> RecoveryMiddleware:
        return cls(crawler)

    async def process_request(self, request: Request) -> None:
        if not has_state(request):
            return
        undo_overrides(request)
        begin_fetch(request)
        state = RetryState(request)
        if state.last_failure:  # A middleware of the user's has retried it.
            self._retrier.count_retry(request, request)
        self._cache.skip_copy_if_retry(request)
        if state.retries and request not in self._scheduled:
            await self._dispatch.wait_behind_queue(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        if response.status == 200 and not response.flags:
            undo_overrides(request)
            return response
        failure = self._retrier.refusal_to_recover(request, response)
        if failure is None and response.status >= 400 and self._may_retry(request, response):
            failure = await self._late_refusals.find(request, response)
        if failure and (retry := await self._retrier.recover(request, response, failure)):
            return retry
        undo_overrides(request)
        if failure:
            self._retrier.give_up_refused(request)
            # From the scheduler it goes on to `BlockedMiddleware`. Whoever gave it straight to
            # the engine looks at the status, and would take a 2xx for the page.
            if response.status < 300 and request not in self._scheduled:
                raise self._retrier.blocked(
                    response, why_refused(RetryState(request).last_failure or failure)
                )
        else:
            clear_refusal_flag(response)
        return response

    def _may_retry(self, request: Request, response: Response) -> bool:
        policy = self._retrier.policy
        return not (
            policy.is_asked_for(request, response.status) or policy.is_switched_off(request)
        )


class BlockedMiddleware:
    """A spider middleware. It raises `Blocked` where HttpErrorMiddleware, the next, would raise.

    `Blocked` is an `HttpError`, so the project's own middlewares get to handle it as before.
    """

    released_path = "scrapy_pushback.recovery.middleware.BlockedMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        core = Core.of(crawler)
        self._ledger = core.ledger
        self._retrier = core.retrier

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> BlockedMiddleware:
        return cls(crawler)

    def process_spider_input(self, response: Response) -> None:
        if response.flags and is_refused(response):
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
