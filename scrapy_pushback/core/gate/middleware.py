"""The middleware next to the network: requests wait here, and answers are judged here.

It never retries a response or raises for one, since that would hide the response from
every other middleware. It flags a refusal, and `RecoveryMiddleware` acts on the flag at
the far end of the chain. Only a download that a feature finds incomplete goes back from here.
"""

from __future__ import annotations

from functools import partial

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.http import Response

from scrapy_pushback.adapter import patches
from scrapy_pushback.adapter.engine import slot_key
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.answers import UNRELATED, answer_for, is_robots_file
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.public.spider_hooks import IsBlocked
from scrapy_pushback.core.request.delays import held_back_until
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.retries.cache import drop_validators
from scrapy_pushback.core.retries.refusals import note_exception, note_response
from scrapy_pushback.core.scopes.addresses import look_up_address
from scrapy_pushback.core.scopes.route import UNPACED, route_of
from scrapy_pushback.pacing.records import Reaction, Step
from scrapy_pushback.protocol.verdict import Answer, Verdict


class PushbackMiddleware:
    released_path = "scrapy_pushback.middlewares.pushback.PushbackMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        core = Core.of(crawler)
        self._crawler = crawler
        self._router = core.router
        self._tracker = core.tracker
        self._parking = core.parking
        self._is_blocked = IsBlocked(crawler, core.decisions)
        self._block_redirects = core.ledger.block_redirects
        self._outages = core.outages
        self._retrier = core.retrier
        self._cache = core.cache
        if core.config.slots_are_addresses:
            core.hooks.before_gate.append(partial(look_up_address, core.router))
        patches.silence_autothrottle(crawler)
        crawler.signals.connect(self._downloaded, signals.response_downloaded)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> PushbackMiddleware:
        return cls(crawler)

    async def process_request(self, request: Request) -> None:
        # The cache is behind us, and may store what it did not look up.
        undo_overrides(request)
        # Our own queue has kept it until now, but the request may not have come from there.
        if until := held_back_until(request):
            await self._parking.sleep(request, until - clock.now(), alone=True)
        route = self._router.route(request)
        if route == UNPACED:
            return
        download = Download(request, route, self._router.revision)
        await self._tracker.admit(download)
        download.slot = request.meta.get("download_slot")
        if download.slot is None:
            download.slot = FetchState(request).auto_slot = slot_key(self._crawler, request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        download = self._tracker.get(request)
        if download is None:
            await self._check_undownloaded(request, response)
            return response
        download.response = response
        if download.retry:  # It was called off, so there is no page to judge.
            self._tracker.undo_preparation(download)
            self._tracker.settle(download, UNRELATED)
            return self._send_back(request, download.retry)
        answer = download.answer
        # A middleware beyond this one may have made a response, or turned it into another.
        if answer is None or answer.status != response.status:
            answer = self._tracker.judge(request, response)
            self._tracker.stop(download, answer, response)
        self._tracker.undo_preparation(download)
        if self._is_blocked.find():
            answer = await self._ask_spider(request, response, answer)
        reaction = self._tracker.settle(download, answer)
        if download.retry:
            return self._send_back(request, download.retry)
        self._cache.answered(request, response, answer, is_refusal=reaction.is_refusal)
        if answer.verdict is not Verdict.HEALTHY:
            note_response(request, response, answer, reaction, download)
        return response

    async def process_exception(
        self, request: Request, exception: Exception
    ) -> Request | Response | None:
        drop_validators(request)
        response = self._settle_failure(request, exception)
        return response or await self._outages.wait_out(request, exception)

    def _settle_failure(self, request: Request, exception: Exception) -> Request | Response | None:
        """Return the response that the exception hid or a retry, if a feature has one."""
        download = self._tracker.get(request)
        if download is None:
            return None
        answer = answer_for(request, exception)
        download.response, download.error = None, exception
        self._tracker.undo_preparation(download)
        if download.response is not None:
            download.error = None
            return download.response
        reaction = self._tracker.settle(download, answer)
        if download.retry:
            return self._send_back(request, download.retry)
        note_exception(request, download.answer or answer, reaction, download)
        return None

    def _send_back(self, request: Request, why: Step) -> Request:
        return self._retrier.fail_over(request, why.cause, why.reason)

    async def _check_undownloaded(self, request: Request, response: Response) -> None:
        request.meta["pushback_latency"] = FetchState(request).latency
        # A cache that was filled without this package may hold block pages.
        if "cached" in response.flags and route_of(request) != UNPACED:
            answer = await self._ask_spider(
                request, response, self._tracker.judge(request, response)
            )
            note_response(request, response, answer, Reaction())

    async def _ask_spider(self, request: Request, response: Response, answer: Answer) -> Answer:
        # A 304 has no page in it to judge, and a proxy's answer is not the site's.
        has_no_page = response.status == 304 or answer.verdict is Verdict.PROXY_FAULT
        if has_no_page or is_robots_file(request):
            return answer
        return await self._is_blocked(request, response, answer, self._block_redirects.judge)

    def _downloaded(self, request: Request, response: Response) -> None:
        if download := self._tracker.get(request):
            self._tracker.stop(download, self._tracker.judge(request, response), response)
