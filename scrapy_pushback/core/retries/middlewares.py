"""The outermost middleware: it acts on a refusal once all others have seen it."""

from __future__ import annotations

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.queue.parking import Closing
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.request.state import begin_fetch, has_state
from scrapy_pushback.core.retries.late_refusals import LateRefusals
from scrapy_pushback.core.retries.refusals import clear_refusal_flag, why_refused
from scrapy_pushback.core.retries.state import RetryState


class RecoveryMiddleware:
    released_path = "scrapy_pushback.recovery.middleware.RecoveryMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        core = Core.of(crawler)
        self._retrier = core.retrier
        self._dispatch = core.dispatch
        self._parking = core.parking
        self._cache = core.cache
        self._scheduled = core.accounting.ledger.entries
        self._late_refusals = LateRefusals(core.scopes, core.parking)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> RecoveryMiddleware:
        return cls(crawler)

    async def process_request(self, request: Request) -> Request | None:
        if not has_state(request):
            return None
        undo_overrides(request)
        begin_fetch(request)
        state = RetryState(request)
        if state.last_failure:  # A middleware of the user's has retried it.
            self._retrier.count_retry(request, request)
        self._cache.skip_copy_if_retry(request)
        try:
            if state.not_before and (wait := state.not_before - clock.now()) > 0:
                self._dispatch.unclaim(request)
                await self._parking.sleep(request, min(wait, state.wait))
            if state.retries and request not in self._scheduled:
                await self._dispatch.wait_behind_queue(request)
        except Closing:
            return self._parking.send_back(request)
        return None

    async def process_response(self, request: Request, response: Response) -> Request | Response:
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
