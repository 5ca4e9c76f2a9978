"""Scrapy's RetryMiddleware, sharing one count of retries with ours.

Left alone, it would send a blocked POST again and log "Gave up retrying" as an error
for pages that go on to be recovered. A subclass of the user's own is never replaced.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from scrapy import Request
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.http import Response

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.retries.policy import is_from_the_shell
from scrapy_pushback.core.retries.retrier import Retrier

T = TypeVar("T")


class CooperativeRetryMiddleware(RetryMiddleware):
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
