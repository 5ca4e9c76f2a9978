"""Whether a failed request is the spider's to handle, and how often it may be retried."""

from __future__ import annotations

import math

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http.request import NO_CALLBACK
from twisted.internet.defer import Deferred

from scrapy_pushback.core.config import SLOW_DOWN_RETRIES, Config
from scrapy_pushback.core.request.redirects import RedirectState
from scrapy_pushback.core.retries.state import LastFailure, RetryState
from scrapy_pushback.pacing.records import AtFault
from scrapy_pushback.protocol.verdict import SLOW_DOWN_CODES, Verdict

_REPEATABLE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
# After a gateway error, a POST may well have been carried out.
_NOT_CARRIED_OUT = frozenset({420, 429, 503})
# Even a site that fails six requests in ten at random is most unlikely to take this many.
_MOST_RETRIES_FOR_CHANCE = 30


def is_from_the_shell(request: Request) -> bool:
    """`scrapy shell` shows whatever page it gets. It puts a Deferred in the callback's place."""
    return isinstance(getattr(request.callback, "__self__", None), Deferred)


def is_repeatable(request: Request, method: str | None = None) -> bool:
    """Whether it does no harm if the server carries a request out twice."""
    return (method or request.method) in _REPEATABLE_METHODS or bool(
        request.meta.get("pushback_resend")
    )


class RetryPolicy:
    """How often a request is retried depends on whose fault its failures were.

    ==============  ===========================================================
    the host's      for as long as the host is waited for; these retries are free
    unclear         a "slow down" ten times, and those count against no other limit
    chance, a page  as often as it takes to outlast the host's random failures
    ==============  ===========================================================

    Blocks have a limit of their own. Limits count the retries of the whole fetch, whoever
    made them, and one that the user has set is kept.
    """

    def __init__(self, crawler: Crawler, config: Config) -> None:
        self._crawler = crawler
        self._config = config.retry
        self._limits = config.limits

    def is_asked_for(self, request: Request, status: int) -> bool:
        """Whether the spider handles this status itself, by the rules of HttpErrorMiddleware.

        What reaches every callback anyway was not asked for: a 2xx, and whatever
        HTTPERROR_ALLOW_ALL lets through.
        """
        meta = request.meta
        if is_from_the_shell(request):
            return True
        if 200 <= status < 300:
            return False
        listed = meta.get("handle_httpstatus_list")
        if request.callback is NO_CALLBACK:
            # Media pipelines ask for everything, only so as to report the failure themselves.
            return isinstance(listed, (list, tuple, set)) and status in listed
        if meta.get("handle_httpstatus_all"):
            return True
        if listed is not None:
            return status in listed
        allowed = self._crawler.settings.getlist("HTTPERROR_ALLOWED_CODES")
        allowed = getattr(self._crawler.spider, "handle_httpstatus_list", allowed)
        return status in allowed or str(status) in allowed

    def is_loss(self, request: Request, status: int) -> bool:
        """Whether a request that ends with this status might have got a better answer."""
        has_failed = status >= 500 or status in {408, 429} or status in self._config.stock_codes
        return status >= 300 and has_failed and not self.is_asked_for(request, status)

    def is_switched_off(self, request: Request) -> bool:
        return not self._config.enabled or bool(request.meta.get("dont_retry"))

    def stock_would_retry(self, request: Request, failure: LastFailure) -> bool:
        """Whether RetryMiddleware would retry this status, had only its own retries been made."""
        made = request.meta.get("retry_times", 0) - RetryState(request).extra_retries
        return failure["status"] in self._config.stock_codes and made < self._stock_limit(request)

    def is_free(self, request: Request, failure: LastFailure) -> bool:
        """`max_retry_times` bounds every kind of retry."""
        is_unbounded = request.meta.get("max_retry_times") is None
        # A retry that is hurried to test a suspected host would fail if the suspicion is right.
        is_a_test = failure.get("fault") == AtFault.UNCLEAR and failure["retry_early"]
        is_hosts = failure.get("fault") == AtFault.HOST or is_a_test
        return is_hosts and is_unbounded and self.may_repeat(request, failure)

    def is_uncounted(self, request: Request, failure: LastFailure) -> bool:
        """A retry that tests a host is always made, but it counts against the user's own limit."""
        is_hosts = failure.get("fault") == AtFault.HOST
        return self.is_free(request, failure) and (is_hosts or not self._user_set_a_limit(request))

    def may_repeat(self, request: Request, failure: LastFailure) -> bool:
        """Whether a request may be sent again more often than stock Scrapy would."""
        status = failure["status"]
        if failure["verdict"] == Verdict.BLOCKED:
            # The retry of a block is for the first request of its redirects.
            method = RedirectState(request).origin.get("method")
            is_listed = (
                "RETRY_HTTP_CODES" in self._config.chosen and status in self._config.stock_codes
            )
            return is_listed or is_repeatable(request, method)
        # With a "slow down" in the place of a page, the site says that it did nothing.
        return (
            is_repeatable(request) or status in _NOT_CARRIED_OUT or failure["cause"] == "slow_down"
        )

    def beyond_stock(self, request: Request) -> int:
        """Return the retries that Scrapy's RetryMiddleware may make beyond RETRY_TIMES."""
        failure, excused = RetryState(request).last_failure, self._excused(request)
        if failure and "objection" in failure:
            return -self._stock_limit(request)
        if failure is None or not is_repeatable(request):
            return excused
        if self.is_free(request, failure) and self._config.stock_times:
            return RetryState(request).retries + 1
        return excused + self._page_limit(request, failure) - self._stock_limit(request)

    def objection(self, request: Request, failure: LastFailure) -> str | None:
        """Return why a refused request is not retried, or None if it is."""
        if self.is_switched_off(request):
            return "retries are switched off"
        is_block, state = failure["verdict"] == Verdict.BLOCKED, RetryState(request)
        if is_block and not self.may_repeat(request, failure):
            method = RedirectState(request).origin.get("method", request.method)
            return f"a blocked {method} is sent again only with the pushback_resend meta key"
        if failure.get("named_wait", 0.0) > self._longest_wait(failure):
            return f"it names a wait of {failure['named_wait']:.0f} s"
        if state.retries < self._limit(request, failure):
            return None
        # The spider may have begun again with a new request, which Scrapy would retry in full.
        has_own_limit = is_block and "PUSHBACK_MAX_BLOCKED_RETRIES" in self._config.chosen
        if self.stock_would_retry(request, failure) and not has_own_limit:
            return None
        return f"no retry is left after {state.retries + 1} attempts"

    def _limit(self, request: Request, failure: LastFailure) -> float:
        """Return how many retries the fetch may have had in all, with this failure as its last."""
        config, excused = self._config, self._excused(request)
        is_listed = failure["status"] in config.stock_codes
        stock_limit = self._stock_limit(request) if is_listed else 0
        is_left_out = "RETRY_HTTP_CODES" in config.chosen and not is_listed
        if failure["verdict"] == Verdict.BLOCKED:
            limit = self._blocked_limit(request, failure)
        elif is_left_out and failure["cause"] != "slow_down":
            limit = 0
        elif not self.may_repeat(request, failure):
            limit = stock_limit
        elif failure.get("fault") in {AtFault.PAGE, AtFault.CHANCE}:
            limit = self._page_limit(request, failure)
        elif self._user_set_a_limit(request):
            limit = self._stock_limit(request)
        else:
            limit, excused = SLOW_DOWN_RETRIES, RetryState(request).free_retries
        if "named_wait" in failure and failure.get("fault") == AtFault.PAGE:
            limit = min(limit, stock_limit)  # Each further try would cost that wait.
        if limit and self.is_free(request, failure):
            return math.inf
        return limit and limit + excused

    def _longest_wait(self, failure: LastFailure) -> float:
        """Return the longest wait of its own that a request's retry is worth."""
        status = failure["status"]
        if failure.get("fault") not in {AtFault.PAGE, AtFault.CHANCE}:
            return math.inf  # The wait is the host's, which is stopped if that is too long.
        may_pass = status in self._config.stock_codes or status in SLOW_DOWN_CODES or status == 403
        return self._limits.max_wait if may_pass else self._limits.max_delay

    def _stock_limit(self, request: Request) -> int:
        limit = request.meta.get("max_retry_times")
        return self._config.stock_times if limit is None else int(limit)

    def _excused(self, request: Request) -> int:
        """Return the retries that were not the page's fault."""
        state = RetryState(request)
        return state.free_retries + (0 if self._user_set_a_limit(request) else state.slow_downs)

    def _user_set_a_limit(self, request: Request) -> bool:
        in_meta = request.meta.get("max_retry_times") is not None
        return in_meta or "RETRY_TIMES" in self._config.chosen

    def _page_limit(self, request: Request, failure: LastFailure) -> int:
        may_pass = failure.get("may_pass") and not self._user_set_a_limit(request)
        return max(self._stock_limit(request), _MOST_RETRIES_FOR_CHANCE if may_pass else 0)

    def _blocked_limit(self, request: Request, failure: LastFailure) -> int:
        config = self._config
        if request.meta.get("max_retry_times") is not None:
            return self._stock_limit(request)
        if "PUSHBACK_MAX_BLOCKED_RETRIES" in config.chosen:
            return config.blocked_times
        if failure.get("may_pass"):
            return _MOST_RETRIES_FOR_CHANCE
        is_listed = failure["status"] in config.stock_codes
        return max(config.blocked_times, config.stock_times if is_listed else 0)
