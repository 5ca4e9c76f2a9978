"""The one path by which a failed request is sent again or given up.

A retry may be asked for by a refusal, by Scrapy's RetryMiddleware or one of the user's, or
by a feature that has another way to send the request. Each of them ends in `_resend`.
"""

from __future__ import annotations

import logging

from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.http import Response
from scrapy.utils.response import response_status_message

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.tracker import Tracker
from scrapy_pushback.core.public.spider_hooks import RetryBlockedRequest
from scrapy_pushback.core.request.delays import hold_back
from scrapy_pushback.core.request.overrides import past_the_dupefilter, undo_overrides
from scrapy_pushback.core.request.redirects import first_of_chain
from scrapy_pushback.core.request.state import FetchState, copy_state, is_our_own
from scrapy_pushback.core.retries.policy import RetryPolicy
from scrapy_pushback.core.retries.refusals import (
    refusal_in,
    why_refused,
)
from scrapy_pushback.core.retries.state import LastFailure, RetryState
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.exceptions import Blocked, HostUnavailable
from scrapy_pushback.pacing.records import Action, AtFault, Step
from scrapy_pushback.protocol.verdict import Verdict

# Scrapy's own line about a retry would repeat ours, with the URL unmasked.
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # noqa: LOG001
# Seconds before a page is asked for again, even if its host is not slowed. The last retries of a
# crawl wait like this with nothing else to do, so it is not long. A block is less likely than an
# error to be over in a moment.
_WAITS_AFTER_BLOCKS = (0.25, 0.5, 1.0)
_WAITS_AFTER_ERRORS = (0.0, 0.25, 0.5)


class Retrier:
    def __init__(self, crawl: Crawl, tracker: Tracker) -> None:
        self._crawler = crawl.crawler
        self._config = crawl.config
        self._scopes = crawl.scopes
        self._tracker = tracker
        self._router = crawl.router
        self._decisions = crawl.decisions
        self._hooks = crawl.hooks
        self._retry_hook = RetryBlockedRequest(crawl.crawler, crawl.decisions)
        self.policy = RetryPolicy(crawl.crawler, crawl.config)

    def refusal_to_recover(self, request: Request, response: Response) -> LastFailure | None:
        """Return how a response was refused, unless the spider asked for such responses."""
        self._tracker.reconsider(request, response)
        failure = refusal_in(request, response)
        if failure and self.policy.is_asked_for(request, response.status):
            return None
        return failure

    async def recover(
        self, request: Request, response: Response, failure: LastFailure
    ) -> Request | None:
        """Return the retry of a refused request, or note in its failure why it gets none."""
        if "objection" in failure:
            return None
        response.request = response.request or request
        stop = self._scopes.unavailable(self._router.route(request), clock.now())
        objection = stop.reason if stop else self.policy.objection(request, failure)
        if objection is None:
            undo_overrides(request)
            retry: Request | None = self._retry_of(request, response, failure)
            if retry and failure["verdict"] == Verdict.BLOCKED:
                retry = await self._ask_spider(retry, response)
            if retry:
                return self.count_retry(request, past_the_dupefilter(retry))
            objection = "retry_blocked_request() returned None"
        elif self._has_run_out(request, failure):
            self._stock_retry(request, failure, max_retry_times=0)  # It counts retry/max_reached.
        RetryState(request).last_failure = {**failure, "objection": objection}
        return None

    def give_up_refused(self, request: Request) -> None:
        """Hand a refusal over to the project's own code."""
        state = RetryState(request)
        assert state.last_failure
        reason = why_refused(state.last_failure)
        stop = self._scopes.unavailable(self._router.route(request), clock.now())
        cause = stop.cause if stop else state.last_failure["cause"]
        self._record_drop(first_of_chain(request), cause, reason)
        # The spider's own retries count on `retry_times`, and ours must not have used them up.
        if state.extra_retries:
            request.meta["retry_times"] = max(
                0, request.meta.get("retry_times", 0) - state.extra_retries
            )
            del state.extra_retries

    def blocked(self, response: Response, reason: str) -> Blocked:
        """Return the error for a refusal that no callback is to get."""
        assert response.request
        self._discard(response.request, is_retry=False)
        return Blocked(response, reason)

    def count_retry(self, request: Request, retry: Request) -> Request:
        """Count a retry against its request's limits, whoever made it."""
        state = RetryState(request)
        failure = state.last_failure
        RetryState(retry).is_retry = True
        if failure is None:
            self._discard(retry, is_retry=True)
            return retry
        retries, new = state.retries + 1, RetryState(retry)
        own_failures = state.retries - state.free_retries - state.slow_downs
        wait = min(failure.get("named_wait", 0.0), self._config.limits.max_wait)
        if self.policy.is_uncounted(request, failure):
            new.free_retries = state.free_retries + 1
        else:
            wait = max(wait, self._wait_before_retry(request, failure, max(0, own_failures)))
        if wait:
            hold_back(retry, clock.now() + wait)
        new.retries = retries
        reason = f"retry {retries} after {failure['words']}"
        return self._resend(request, retry, failure["cause"], reason)

    def fail_over(self, request: Request, cause: str, reason: str) -> Request:
        """Return a retry that uses up none of the page's own, since the route was at fault."""
        undo_overrides(request)
        request.meta.pop("cached_response", None)
        # The robots.txt fetcher knows its request by identity, and it skips the scheduler.
        retry = request if FetchState(request).is_robots else past_the_dupefilter(request)
        return self._resend(request, retry, cause, reason)

    def give_up(self, request: Request, exception: BaseException) -> None:
        """End a fetch whose exception goes to the errback."""
        undo_overrides(request)
        if is_our_own(request) or isinstance(exception, Blocked):
            return
        state = RetryState(request)
        if isinstance(exception, HostUnavailable):
            self._record_drop(request, exception.cause, exception.reason)
        elif failure := state.last_failure:
            reason = f"{failure['words']} on attempt {state.retries + 1}"
            self._record_drop(request, failure["cause"], reason)
        if request.errback is None:
            self._discard(request, is_retry=False)

    def _resend(self, request: Request, retry: Request, cause: str, reason: str) -> Request:
        del RetryState(retry).last_failure
        self._discard(request, is_retry=True)
        if retry is not request:
            self._discard(retry, is_retry=True)
        self._decisions.record(route_of(request).scope, Step(Action.RETRY, cause, reason), retry)
        return retry

    def _wait_before_retry(self, request: Request, failure: LastFailure, retries: int) -> float:
        """A page that failed on its own waits on its own, and holds up no other."""
        if failure["verdict"] == Verdict.BLOCKED:
            # Another page should be served in between, since that shows which is at fault.
            least = min(2 * self._scopes[route_of(request).scope].gap, _WAITS_AFTER_BLOCKS[-1])
            waits = tuple(max(least, each) for each in _WAITS_AFTER_BLOCKS)
        elif failure.get("fault") in {AtFault.PAGE, AtFault.CHANCE}:
            waits = _WAITS_AFTER_ERRORS
        else:
            return 0.0
        return min(waits[min(retries, len(waits) - 1)], self._config.limits.max_delay)

    def _has_run_out(self, request: Request, failure: LastFailure) -> bool:
        is_retried = (
            RetryState(request).retries or failure["status"] in self._config.retry.stock_codes
        )
        return bool(is_retried) and not self.policy.is_switched_off(request)

    def _retry_of(self, request: Request, response: Response, failure: LastFailure) -> Request:
        is_block = failure["verdict"] == Verdict.BLOCKED
        adjust = request.meta.get("priority_adjust")
        is_chosen = adjust is not None or "RETRY_PRIORITY_ADJUST" in self._config.retry.chosen
        retry = self._stock_retry(
            first_of_chain(request) if is_block else request,
            failure,
            max_retry_times=request.meta.get("retry_times", 0) + 1,  # The policy has allowed it.
            priority_adjust=1 if failure["retry_early"] and not is_chosen else adjust,
        )
        assert retry
        retry.dont_filter = request.dont_filter
        is_unclear = failure.get("fault", AtFault.UNCLEAR) == AtFault.UNCLEAR
        if is_unclear and not is_block and self.policy.may_repeat(request, failure):
            RetryState(retry).slow_downs += 1
        if not self.policy.stock_would_retry(request, failure):
            RetryState(retry).extra_retries += 1
        is_cached = "cached" in response.flags
        if is_cached:  # The host has not been asked, so there is nothing to wait for.
            RetryState(request).last_failure = {**failure, "verdict": Verdict.ERROR.value}
        return retry

    def _stock_retry(
        self,
        request: Request,
        failure: LastFailure,
        max_retry_times: int,
        priority_adjust: int | None = None,
    ) -> Request | None:
        """Let Scrapy make the retry, so that the retry/* stats are as monitors expect them."""
        assert self._crawler.spider
        status = failure["status"] or 0
        return get_retry_request(
            request,
            spider=self._crawler.spider,
            reason=response_status_message(status) if status >= 400 else failure["cause"],
            max_retry_times=max_retry_times,
            priority_adjust=priority_adjust,
            logger=_SILENT,
        )

    async def _ask_spider(self, retry: Request, response: Response) -> Request | None:
        original = retry.copy()
        chosen = await self._retry_hook(retry, response)
        if chosen is not None:
            # A request built from scratch must not start the count again, or lose its callbacks.
            copy_state(original, chosen)
            chosen.meta.setdefault("retry_times", retry.meta.get("retry_times", 0))
            if chosen.callback is None:
                chosen.callback = retry.callback
                chosen.cb_kwargs.update(retry.cb_kwargs | chosen.cb_kwargs)
            chosen.errback = chosen.errback or retry.errback
        return chosen

    def _discard(self, request: Request, *, is_retry: bool) -> None:
        for hook in self._hooks.discarded:
            hook(request, is_retry)

    def _record_drop(self, request: Request, cause: str, reason: str) -> None:
        self._decisions.record(route_of(request).scope, Step(Action.DROP, cause, reason), request)
