"""What a resumed run sends before the rest of its stored queue.

First comes the log-in, because cookies don't outlast a run. That is each request at the
beginning of `start()` that says it is no start request, with the steps that follow from it.
Then come the pages that are suspected of crashing the last run, one at a time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sized
from itertools import takewhile
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler

from scrapy_pushback.adapter.engine import wake_engine
from scrapy_pushback.core import clock
from scrapy_pushback.core.config import read_flag

# A spider may make every request with `dont_filter`, and then only so many count as its log-in.
_MOST_STEPS = 20
# Seconds that the queue waits for `start()` to yield, and for one suspect, whose host may be held.
_LONGEST_WAIT = 30.0
_NEXT_LOGIN_WAIT = 1.0


class LoginWatcher:
    """A spider middleware that tells when `start()` has no more log-ins to yield."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        self._only_logs_in = read_flag(crawler.settings, "PUSHBACK_RETRY_LOST")
        self.wait_ends = 0.0
        """Until when the stored queue waits for `start()`."""

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> LoginWatcher:
        return cls(crawler)

    async def process_start(self, start: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            async for output in start:
                if not self._admit(output):
                    return
                yield output
                self._wait_for_next_login()
        finally:
            self._stop_waiting()

    def process_start_requests(self, start: Iterable[Any], spider: Spider) -> Iterator[Any]:
        """Scrapy 2.14 calls this instead, if a middleware of the user's has only this method."""
        try:
            for output in takewhile(self._admit, start):
                yield output
                self._wait_for_next_login()
        finally:
            self._stop_waiting()

    def _admit(self, output: object) -> bool:
        if isinstance(output, Request) and output.meta.get("is_start_request") is False:
            return True
        self._stop_waiting()
        return not self._only_logs_in

    def _wait_for_next_login(self) -> None:
        # Another log-in would follow at once, but `start()` may also go idle here.
        if self.wait_ends:
            self.wait_ends = clock.now() + _NEXT_LOGIN_WAIT

    def _stop_waiting(self) -> None:
        if self.wait_ends:
            self.wait_ends = 0.0
            wake_engine(self._crawler)


class Opening:
    def __init__(
        self, crawler: Crawler, in_progress: Sized, suspects: list[tuple[int, Request]]
    ) -> None:
        logins = crawler.get_spider_middleware(LoginWatcher)
        assert logins
        logins.wait_ends = clock.now() + _LONGEST_WAIT
        self._logins = logins
        self._in_progress = in_progress
        self._suspects = deque(suspects)
        self._steps: deque[tuple[int, Request]] = deque()
        self._steps_left = _MOST_STEPS
        self._suspect_wait_ends: float | None = None
        self.is_over = False

    def __len__(self) -> int:
        return len(self._steps) + len(self._suspects)

    def is_login_step(self, request: Request) -> bool:
        """Only a request that can pass the duplicate filter in every run can be one."""
        if self._suspect_wait_ends or not self._steps_left or request.meta.get("is_start_request"):
            return False
        return request.dont_filter or request.method != "GET" or "redirect_urls" in request.meta

    def add_login_step(self, row: int, request: Request) -> None:
        self._steps_left -= 1
        self._steps.append((row, request))

    def pop(self) -> tuple[int, Request] | None:
        """Return a request that may go now."""
        if self._steps:
            return self._steps.popleft()
        now, suspect_wait_ends = clock.now(), self._suspect_wait_ends
        is_overdue = suspect_wait_ends is not None and now >= suspect_wait_ends
        if now < self._logins.wait_ends or (self._in_progress and not is_overdue):
            return None
        if self._suspects:
            self._suspect_wait_ends = now + _LONGEST_WAIT
            return self._suspects.popleft()
        self.is_over = True
        return None
