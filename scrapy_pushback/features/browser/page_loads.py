"""Follow what one page loads from its own host: queue each load, and judge its answer."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.answers import UNRELATED, is_cdn_copy
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.learning.owner import may_be_a_limit
from scrapy_pushback.core.scopes.route import host_in
from scrapy_pushback.features.browser.load_queue import Load, LoadKind, LoadQueue, Need
from scrapy_pushback.features.transport import transport_of
from scrapy_pushback.protocol.masking import mask_url
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

_DATA = {"xhr", "fetch"}
_URGENT = _DATA | {"document", "script", "stylesheet"}
# Seconds for a script to put an answer on the page.
_RENDERING = 0.1
# Seconds after which an XHR that has left is no longer waited for. It may be a long poll.
_LONGEST_ANSWER = 2.0
_visits = itertools.count(1)


class PageLoads:
    """Loads are known by Playwright's request objects. All of this runs in the crawl's loop."""

    def __init__(
        self,
        core: Core,
        download: Download,
        queue: LoadQueue,
        changed: Callable[[], None],
        call_off: Callable[[], bool],
    ) -> None:
        self._core = core
        self._download = download
        self._queue = queue
        self._changed = changed
        self.call_off = call_off
        self.number = next(_visits)
        self.turns_lost = 0
        self._loads: dict[Any, Load] = {}
        """Those that have no answer yet."""
        self._late_data: set[Any] = set()
        """The XHRs that we have held up, and that have yet to end."""
        self._caught_up = asyncio.Event()
        self._waiting = 0
        self._waiting_since = self._waited = 0.0
        self.deadline = 0.0
        self.cost = Counter[Need]()
        self.hosts = {download.route.host}
        """The page's own host, and any that it was redirected to."""
        self.is_on_a_refusal = False
        """The browser shows a refusal, whose own loads say nothing of the limit."""
        self.refused: dict[str, Answer] = {}
        """The refusal of each XHR that another visit may get an answer to, by its URL."""
        self.has_given_up = False
        """The page's script has cancelled an XHR that we held up."""

    @property
    def waited(self) -> float:
        """The seconds in which a load was waiting. They are not the site's latency."""
        return self._waited + (clock.now() - self._waiting_since if self._waiting else 0.0)

    def allow_waits(self, seconds: float) -> None:
        self.deadline = clock.now() + seconds
        self._queue.serve()

    async def wait(self, sent: Any) -> None:
        """Return when a request of the browser's may go."""
        load = self._describe(sent)
        if load is None:
            return
        self._loads[sent] = load
        if load.endpoint.own.is_cached or self.is_on_a_refusal:
            load.download.sent = clock.now()
            return
        self._queue.add(load)
        if load.turn is not None:
            if load.kind is LoadKind.DATA:
                self._late_data.add(sent)
            self._count_waiting(1)
            try:
                await load.turn
            finally:
                self._count_waiting(-1)
        if load.is_early:
            self._queue.went_early(self._core.decisions, load)

    async def catch_up(self) -> None:
        """Wait for the XHRs that we have held up, so that the page is read with their data."""
        while self._late_data and (left := self.deadline - clock.now()) > 0:
            self._caught_up.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._caught_up.wait(), min(left, _LONGEST_ANSWER))
            if not self._waiting:
                self._late_data.clear()
            await asyncio.sleep(_RENDERING)

    def answered(self, sent: Any, response: Response, left_at: float | None) -> None:
        """`left_at` is when the request went on the wire, or None if the browser names no time."""
        # The browser follows a redirect without asking, and so does a route of the spider's.
        load = self._loads.pop(sent, None) or (self._describe(sent) if left_at else None)
        if load is None:
            return
        self._queue.remove(load)
        download = load.download
        download.sent = min(max(download.sent, left_at or 0.0), clock.now())
        download.response = response
        answer = self._core.tracker.judge(download.request, response)
        self.refused.pop(sent.url, None)  # The page's script may have asked again.
        if answer.verdict not in REFUSALS and is_cdn_copy(response):
            self._core.decisions.count("loads/cached")
            self.cost[load.need] -= 1
            self._queue.accepted += 1
            load.endpoint.served(is_cached=True)
        elif answer.verdict in REFUSALS or download.pace.refuses_with(answer.cause):
            self._was_refused(load, answer, sent.url)
        else:
            self._was_accepted(load, answer)
        self._review(must_tell_gate=answer.verdict is not Verdict.HEALTHY or bool(answer.quotas))

    def ended(self, sent: Any) -> None:
        """A load has been read to its end, has failed, or was cancelled."""
        if load := self._loads.pop(sent, None):
            is_waiting = not load.download.sent
            self.has_given_up |= is_waiting and load.kind is LoadKind.DATA
            self._queue.remove(load)
            if not is_waiting:
                self._count(load, UNRELATED)
            self._review()
        self._late_data.discard(sent)
        if not self._late_data:
            self._caught_up.set()

    def navigated_again(self, sent: Any, left_at: float | None) -> None:
        """Count a redirect or a script's navigation. Its answer is judged as the page's."""
        if left_at and (load := self._describe(sent)):
            load.download.sent = min(left_at, clock.now())
            self._count(load, UNRELATED)

    def navigated(self, url: str, *, is_refusal: bool) -> None:
        self.hosts |= {host_in(url)} - {""}
        self.is_on_a_refusal = is_refusal
        self.refused.clear()
        self.has_given_up = False

    def close(self) -> None:
        """Forget the loads of a page that has closed. Those that had left still count."""
        loads, self._loads = self._loads, {}
        for load in loads.values():
            self._queue.remove(load)
            if load.download.sent:
                self._count(load, UNRELATED)
            else:
                self.cost[load.need] -= 1
        self._review()

    def _describe(self, sent: Any) -> Load | None:
        if host_in(sent.url) not in self.hosts:
            return None
        download = self._queue.loads.describe(self._download, sent.url)
        kind = LoadKind.DATA if sent.resource_type in _DATA else LoadKind.ASSET
        endpoint = self._queue.endpoints.get(kind, urlparse_cached(download.request).path)
        load = Load(download, self, kind, endpoint, sent.resource_type in _URGENT)
        self.cost[load.need] += 1
        return load

    def _was_accepted(self, load: Load, answer: Answer) -> None:
        self._queue.accepted += 1
        if answer.verdict is not Verdict.ERROR:
            load.endpoint.served(is_cached=False)
        self._count(load, _within(answer, load.download.pace.limits.max_wait))
        is_evidence = answer.verdict is Verdict.HEALTHY and load.is_evidence
        if is_evidence and load.kind in self._queue.limited and not self.is_on_a_refusal:
            self._queue.loads.teach(load.download, answer._replace(quotas=()))

    def _was_refused(self, load: Load, answer: Answer, url: str) -> None:
        download, endpoint, queue = load.download, load.endpoint, self._queue
        limits = download.pace.limits
        self._core.decisions.count("loads/refused")
        if not (load.is_early or endpoint.is_broken):
            endpoint.refused(self.number)
            if endpoint.is_broken:
                self._was_found_broken(load, answer)
        if endpoint.is_broken:
            self._count(load, UNRELATED)
            return
        is_worth_a_wait = (answer.retry_after or 0.0) <= limits.max_wait
        if load.kind is LoadKind.DATA and is_worth_a_wait:
            self.refused[url] = answer
            self._changed()
        # The wait may be this endpoint's alone. If it is not, the next page will be told so.
        is_trusted = endpoint.own.was_served and is_worth_a_wait
        answer = _within(answer, limits.max_wait if is_trusted else limits.max_delay)
        if not self._may_be_the_limiter(load, answer):
            self._count(load, answer._replace(retry_after=None))
            return
        queue.found_limited(load)
        queue.loads.count(download, answer)
        queue.loads.log(download, answer)
        if load.is_evidence:
            queue.loads.teach(download, answer)

    def _may_be_the_limiter(self, load: Load, answer: Answer) -> bool:
        """A plain 403 is far more often about who asks, or about one file, than about the pace."""
        if self.is_on_a_refusal:
            return False
        is_limiters = bool(load.download.pace.refuses_with(answer.cause))
        if answer.verdict is not Verdict.BLOCKED:
            return may_be_a_limit(answer) or is_limiters
        binding = transport_of(self._download).binding
        if binding and binding.pool_proxy:
            return False
        has_changed = load.kind is LoadKind.DATA and load.endpoint.own.was_served
        return has_changed or is_limiters or answer.cause == "challenge"

    def _was_found_broken(self, load: Load, answer: Answer) -> None:
        self._queue.found_broken(load)
        message = "%s keeps getting %s, so pages are delivered without it"
        url = mask_url(load.download.request.url.partition("?")[0])
        self._core.decisions.say(logging.INFO, message, url, answer.words)

    def _count(self, load: Load, answer: Answer) -> None:
        """Count a load that the host's limiter has let through, as far as we can tell."""
        self._queue.loads.count(load.download, answer)
        self._queue.log_accepted(load)

    def _count_waiting(self, change: int) -> None:
        self._waited = self.waited
        self._waiting += change
        self._waiting_since = clock.now()

    def _review(self, *, must_tell_gate: bool = False) -> None:
        self._queue.serve()
        if must_tell_gate or self._queue.keeps_pages_until > clock.now():
            self._core.gate.review_route(self._download.route)


def _within(answer: Answer, longest: float) -> Answer:
    """Keep a load's answer from holding its host for longer than this."""
    return answer._replace(
        retry_after=answer.retry_after and min(answer.retry_after, longest),
        quotas=tuple(quota for quota in answer.quotas if quota.seconds < longest),
    )
