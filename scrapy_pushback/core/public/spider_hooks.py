"""Call the spider's optional hooks. A hook that raises never costs a request."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider, NotSupported
from scrapy.http import Response, TextResponse
from scrapy.utils.defer import ensure_awaitable
from scrapy.utils.misc import arg_to_iter

from scrapy_pushback.adapter import patches
from scrapy_pushback.adapter.engine import close_spider_soon
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.protocol.verdict import Answer, Verdict
from scrapy_pushback.protocol.waits import FOREVER

logger = logging.getLogger("scrapy_pushback.hooks")

AskSpider = Callable[[Response], Awaitable[Answer | None]]
RedirectJudge = Callable[[Request, Response, AskSpider], Awaitable[Answer | None]]
"""Returns a refusal if the response redirects to a block page."""


@dataclass(frozen=True)
class SlowDown:
    """For `is_blocked` to return. It acts like a 429 with a Retry-After of `seconds`."""

    seconds: float | None = None


def _wait_in(slow_down: SlowDown) -> float | None:
    """The seconds often come straight from the site's JSON, so nonsense means no wait."""
    try:
        seconds = float(slow_down.seconds or 0)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    return min(seconds, FOREVER) if seconds > 0 else None


class SpiderHook:
    failure_level = logging.ERROR

    def __init__(self, crawler: Crawler, decisions: Decisions, *spellings: str) -> None:
        self._crawler = crawler
        self._decisions = decisions
        self._spellings = spellings
        self._has_failed = False

    def find(self) -> Callable[..., Any] | None:
        for name in self._spellings:
            method: Callable[..., Any] | None = getattr(self._crawler.spider, name, None)
            if callable(method):
                return method
        return None

    def report_failure(self) -> None:
        """Call while handling the hook's exception."""
        name = self._spellings[0]
        self._decisions.count(f"hook_error/{name}")
        if not self._has_failed:
            self._has_failed = True
            logger.log(
                self.failure_level,
                "The spider's %s() failed, and the request goes on as if it had none. "
                "Further failures are only counted, in the pushback/hook_error/%s stat.",
                name,
                name,
                exc_info=True,
                extra={"spider": self._crawler.spider},
            )


class IsBlocked(SpiderHook):
    def __init__(self, crawler: Crawler, decisions: Decisions) -> None:
        super().__init__(crawler, decisions, "is_blocked", "isblocked")
        self._decompressor = patches.uncounted_decompressor(crawler)

    async def __call__(
        self, request: Request, response: Response, answer: Answer, judge_redirect: RedirectJudge
    ) -> Answer:
        """Return the answer as the spider sees it."""
        hook = self.find()
        readable = self._readable(request, response) if hook else None
        if hook is None or readable is None:
            return answer
        ask = partial(self._ask, hook, answer)
        return await ask(readable) or await judge_redirect(request, readable, ask) or answer

    async def _ask(
        self, hook: Callable[..., Any], answer: Answer, readable: Response
    ) -> Answer | None:
        """Return the refusal that the spider sees in a response, if it sees one."""
        try:
            result = await ensure_awaitable(hook(readable))
        except CloseSpider as close:
            close_spider_soon(self._crawler, close.reason)
            result = True
        except Exception as error:
            wanted_text = isinstance(error, (AttributeError, NotSupported))
            # A hook that is written for pages need not cope with a block that is known already.
            is_excused = answer.verdict is Verdict.BLOCKED
            if not is_excused and (isinstance(readable, TextResponse) or not wanted_text):
                self.report_failure()
            return None
        if isinstance(result, SlowDown):
            wait = max(_wait_in(result) or 0.0, answer.retry_after or 0.0) or None
            return answer._replace(verdict=Verdict.SLOW_DOWN, cause="slow_down", retry_after=wait)
        if answer.verdict is Verdict.BLOCKED:
            return answer
        return answer.blocked("is_blocked") if result else None

    def _readable(self, request: Request, response: Response) -> Response | None:
        if response.request is None:
            response.request = request
        if b"Content-Encoding" not in response.headers:
            return response
        try:
            # Decompressing edits the headers, so it is done on a copy.
            readable = self._decompressor.process_response(request, response.replace())
        except Exception:
            return None  # Scrapy's own middleware will meet the same fault, and report it.
        return readable if isinstance(readable, Response) else None


class RetryBlockedRequest(SpiderHook):
    def __init__(self, crawler: Crawler, decisions: Decisions) -> None:
        super().__init__(crawler, decisions, "retry_blocked_request")

    async def __call__(self, retry: Request, response: Response) -> Request | None:
        hook = self.find()
        if hook is None:
            return retry
        try:
            return _request_or_none(await ensure_awaitable(hook(retry, response)))
        except CloseSpider as close:
            close_spider_soon(self._crawler, close.reason)
        except Exception:
            self.report_failure()
        return retry


class SessionRenewed(SpiderHook):
    """Runs the hook as a dialogue: it yields a request, and is sent the response."""

    def __init__(self, crawler: Crawler, decisions: Decisions) -> None:
        super().__init__(crawler, decisions, "session_renewed")

    async def __call__(
        self, block: Response, download: Callable[[Request], Awaitable[Response]]
    ) -> None:
        hook = self.find()
        if hook is None:
            return
        try:
            steps = hook(block)
            if not (inspect.isgenerator(steps) or inspect.isasyncgen(steps)):
                steps = (step for step in arg_to_iter(await ensure_awaitable(steps)))
            response = None
            while request := await _next_step(steps, response):
                response = await download(request)
                if request.callback:
                    raise TypeError("no callback is called here: write `response = yield request`")
        except HostUnavailable:
            raise
        except CloseSpider as close:
            close_spider_soon(self._crawler, close.reason)
        except Exception:
            self.report_failure()


async def _next_step(
    steps: Generator[Any, Any, Any] | AsyncGenerator[Any, Any], response: Response | None
) -> Request | None:
    with suppress(StopIteration, StopAsyncIteration):
        if isinstance(steps, Generator):
            return _request_or_none(steps.send(response))
        return _request_or_none(await steps.asend(response))
    return None


def _request_or_none(result: object) -> Request | None:
    if result is None or isinstance(result, Request):
        return result
    raise TypeError(f"expected a Request or None, got {type(result).__name__}")
