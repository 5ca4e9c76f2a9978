"""Watch one download in the browser, for what scrapy-playwright does not report.

Chromium turns a 407, or an error status with an empty body, into an exception, and a page method
that waits for the real page times out on a refusal. A Retry-After header would be lost with
either. And when a page navigates again, as a challenge does once it is passed, scrapy-playwright
pairs the last page's body with the first one's status and headers.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Coroutine
from typing import Any, TypeVar

from scrapy.http import HtmlResponse, Response

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import SLOW_DOWN_RETRIES
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.learning.owner import may_be_a_limit
from scrapy_pushback.core.request.state import Field, RequestState
from scrapy_pushback.core.retries.policy import is_repeatable
from scrapy_pushback.features.browser.load_queue import LoadQueue
from scrapy_pushback.features.browser.page_loads import PageLoads
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

T = TypeVar("T")

_HIDES_A_RESPONSE = re.compile("net::ERR_(HTTP_RESPONSE_CODE_FAILURE|INVALID_AUTH_CREDENTIALS)")
# Loads may wait for this share of the time-out of whatever the page is doing.
_PATIENCE = 2 / 3
# If a step fails after its loads have waited for this share of it, and these seconds, that may
# be why. The spider may have set a time-out that we can't see.
_SUSPECT_SHARE, _SUSPECT_SECONDS = 0.1, 0.5
# Seconds. If an open page has to wait for longer, it is closed and its request is sent back.
_LONGEST_WAIT_TO_DEPART = 2.0


class VisitState(RequestState):
    __slots__ = ()

    revisits = Field("revisits", 0)
    """How often the page was loaded again for a reason other than its own answer."""
    is_hurried = Field("is_hurried", False)
    """Waits may have made its last visit fail, so the next one's loads do not wait."""


class Visit:
    def __init__(self, core: Core, download: Download, queue: LoadQueue) -> None:
        self._core = core
        self.loop = asyncio.get_running_loop()
        self._queue = queue
        self._is_hurried = VisitState(download.request).is_hurried
        self._latest: Response | None = None
        """The latest response to a navigation, which the page may not show yet."""
        self._shown: Response | None = None
        """The response that the page showed when its content was read."""
        self._step_began = self._waited_before_step = 0.0
        self._is_over = self._has_posted = False
        self._has_spiders_page = download.request.meta.get("playwright_page") is not None
        self.download = download
        self.changed = asyncio.Event()
        """It is set by each navigation, and by each refusal of an XHR."""
        self.loads = PageLoads(core, download, queue, self.changed.set, self._make_way)
        self.refusal: Answer | None = None
        """The latest navigation's answer, if it is a refusal that the spider did not ask for."""
        self.was_cut_short = False
        """Page methods were skipped, so the page must not be delivered as if it were whole."""
        self.is_called_off = False
        """The browser sends nothing more for it, and the request goes back to the scheduler."""

    def in_crawl_loop(self, call: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))

    def patience(self, timeout: float) -> float:
        """Return the seconds that loads may wait in a step that has this time-out."""
        return 0.0 if self._is_hurried else timeout * _PATIENCE

    def begin(self) -> None:
        self._queue.page_began(self.loads)

    async def wait_to_depart(self) -> None:
        """Keep to a hold or a limit that has begun while the page was opening."""
        download = self.download
        while not (self._is_over or self._has_spiders_page):
            held_until = max(
                self._queue.loads.held_until(download.route), download.pace.paused_until
            )
            wait = max(held_until, self._queue.departure_due(self.loads)) - clock.now()
            if wait > _LONGEST_WAIT_TO_DEPART:
                self._call_off("the host needs a wait that began while the page was opening")
            if wait <= 0 or self.is_called_off:
                return
            await asyncio.sleep(wait)

    async def wait_to_navigate(self, method: str) -> None:
        if self._latest is not None:
            self._has_posted |= method == "POST"
        elif not self._is_hurried:
            await self._queue.wait_to_navigate(self.download)

    def begin_step(self, timeout: float) -> None:
        """Begin the navigation or a page method."""
        self._step_began, self._waited_before_step = clock.now(), self.loads.waited
        self.loads.allow_waits(self.patience(timeout))

    @property
    def may_be_retried(self) -> bool:
        request = self.download.request
        policy = self._core.retrier.policy
        is_allowed = (
            not policy.is_switched_off(request) and request.meta.get("max_retry_times") != 0
        )
        return is_allowed and VisitState(request).revisits < SLOW_DOWN_RETRIES

    @property
    def _may_be_repeated(self) -> bool:
        """A form that a page method has sent is as unsafe to repeat as any other POST."""
        method = "POST" if self._has_posted else None
        return self.may_be_retried and is_repeatable(self.download.request, method)

    @property
    def refused_data(self) -> Answer | None:
        """Return the refusal of an XHR, if the page is to be loaded again for its sake."""
        is_page = self._latest is not None and self._latest.status < 400 and not self.refusal
        if not (is_page and self._may_be_repeated):
            return None
        revisits = VisitState(self.download.request).revisits
        refusals = self.loads.refused.values()
        return next((a for a in refusals if revisits < self._most_revisits(a)), None)

    def show_last_navigation(self, response: Response) -> None:
        """Give the response its last navigation's status and headers, if a refusal is at stake.

        It is changed in place, since the signal that calls this can't replace it.
        """
        last = self._shown
        if last is not None and self._is_refusal(last) != self._is_refusal(response):
            # Playwright leaves the cookies out of the headers that it gives without waiting.
            if cookies := response.headers.getlist(b"Set-Cookie"):
                last.headers.setlist(b"Set-Cookie", cookies)
            response.status, response.headers = last.status, last.headers

    def with_content(self, url: str, content: str) -> Response:
        """Return what the page shows now, as the spider would get it."""
        request = self.download.request
        shown = self._shown or HtmlResponse(url, flags=["playwright"], request=request)
        return shown.replace(url=url, body=content, encoding="utf-8")

    def response_behind(self, error: Exception) -> Response | None:
        is_hidden = self.refusal or _HIDES_A_RESPONSE.search(str(error))
        return self._latest if is_hidden else None

    def end(self) -> None:
        """Stop the waits, and take them out of the download's time."""
        if not self._is_over:
            self._is_over = True
            self.download.began = min(self.download.began + self.loads.waited, clock.now())
            self.loads.allow_waits(0.0)
            is_whole = self._latest is not None and not (
                self.loads.is_on_a_refusal or self.is_called_off
            )
            self._queue.page_ended(self.loads, is_whole=is_whole)

    def retry(self, answer: Answer) -> Step | None:
        """Return why the page must be loaded again, although its own answer is no refusal."""
        download, state = self.download, VisitState(self.download.request)
        del state.is_hurried
        if answer.verdict in REFUSALS or not (download.response or download.error):
            return None
        suspect = max(_SUSPECT_SECONDS, _SUSPECT_SHARE * (clock.now() - self._step_began))
        has_timed_out = download.error and self.loads.waited - self._waited_before_step > suspect
        has_given_up = self.loads.has_given_up and self.loads.waited > _SUSPECT_SECONDS
        may_repeat = self._may_be_repeated
        if refusal := self.refused_data:
            cause, why = refusal.cause, f"the page's own XHR got {refusal.words}"
        elif self.was_cut_short and may_repeat and answer.verdict is Verdict.HEALTHY:
            cause, why = "cut_short", "a refusal passed just as the page's methods were skipped"
        elif (has_timed_out or has_given_up) and may_repeat:
            state.is_hurried = True
            cause, why = "loads_waited", "the page gave up on loads that had to wait"
        else:
            if self.loads.refused:
                self._core.decisions.count("loads/incomplete_pages")
            return None
        state.revisits += 1
        return Step(Action.RETRY, cause, f"retry {state.revisits}, since {why}")

    def _make_way(self) -> bool:
        if self._may_be_repeated and not (self._is_over or self._has_spiders_page):
            VisitState(self.download.request).revisits += 1
            self._call_off("too many pages were open for the limit that their loads have met")
        return self.is_called_off

    def _call_off(self, why: str) -> None:
        self.is_called_off = True
        self.download.retry = Step(Action.RETRY, "called_off", f"the visit is put off, since {why}")
        self.changed.set()

    def _most_revisits(self, refusal: Answer) -> int:
        config, in_meta = self._core.config.retry, self.download.request.meta.get("max_retry_times")
        if in_meta is not None:
            return int(in_meta)
        if refusal.verdict is Verdict.BLOCKED:
            # A retry opens a new page, and would cost the spider what it has done in its own.
            return 0 if self._has_spiders_page else config.blocked_times
        is_usual = "RETRY_TIMES" in config.chosen or not may_be_a_limit(refusal)
        return config.stock_times if is_usual else SLOW_DOWN_RETRIES

    def navigation_answered(self, sent: Any, response: Response, left_at: float | None) -> None:
        if self.is_called_off:
            return
        download = self.download
        is_first, self._latest = self._latest is None, response
        if not is_first:
            self.loads.navigated_again(sent, left_at)
        elif left_at and not self._is_over:
            self._queue.loads.departed(download, min(max(left_at, download.began), clock.now()))
        answer = self._core.tracker.judge(download.request, response)
        is_refusal = answer.verdict in REFUSALS or bool(download.pace.refuses_with(answer.cause))
        self.loads.navigated(response.url, is_refusal=is_refusal)
        is_asked_for = self._core.retrier.policy.is_asked_for(download.request, response.status)
        self.refusal = answer if is_refusal and not is_asked_for else None
        if is_refusal and not self._is_over:
            self._core.tracker.obey_at_once(download, answer)
        self.changed.set()

    def shows_latest(self) -> None:
        self._shown = self._latest

    def _is_refusal(self, response: Response) -> bool:
        return self._core.tracker.judge(self.download.request, response).verdict in REFUSALS
