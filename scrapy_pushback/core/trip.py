"""See each request into the downloader's middlewares and out again, however it leaves.

No middleware can do this, since any other may cut the chain short with a request or an error.
"""

from __future__ import annotations

import asyncio
from functools import partial

from scrapy import Request
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.http.request import NO_CALLBACK

from scrapy_pushback.adapter.components import MIDDLEWARES, position
from scrapy_pushback.adapter.observers import Middlewares, Send
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.answers import is_robots_file
from scrapy_pushback.core.gate.middleware import PushbackMiddleware
from scrapy_pushback.core.gate.recheck import Recheck
from scrapy_pushback.core.gate.slots import ScrapySlots
from scrapy_pushback.core.hooks import StartOver
from scrapy_pushback.core.queue.parking import Closing
from scrapy_pushback.core.request.overrides import past_the_dupefilter
from scrapy_pushback.core.request.redirects import is_redirect_of
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.route import route_of


class Trips:
    def __init__(self, core: Core) -> None:
        self._core = core
        settings = core.crawler.settings
        gate = position(settings, MIDDLEWARES, PushbackMiddleware)
        places = settings.getdict(MIDDLEWARES).values()
        has_later = any(place is not None and place > gate for place in places)
        self._recheck = Recheck(core) if has_later else None
        self._slots = ScrapySlots(core, core.gate)

    async def run(
        self, middlewares: Middlewares, send: Send, request: Request
    ) -> Response | Request:
        core, ledger = self._core, self._core.ledger
        if request.callback is NO_CALLBACK and request.meta.get("dont_obey_robotstxt"):
            FetchState(request).is_robots = is_robots_file(request)  # It may be Scrapy's own.
        ledger.fetching(request)
        result: Response | Request | BaseException
        try:
            result = await middlewares(partial(self._send, send), request)
        except StartOver as signal:
            core.tracker.finish(request)  # The copy must carry nothing of this download.
            send_back = (
                core.parking.send_back if isinstance(signal, Closing) else past_the_dupefilter
            )
            result = send_back(request)
            if isinstance(result, BaseException):
                core.retrier.give_up(request, result)
        except (Exception, asyncio.CancelledError) as error:
            result = await self._after_error(request, error)
        if isinstance(result, Request) and not core.tracker.was_admitted(request):
            _note_renderer(request, result)
        try:
            result = ledger.fetched(result, request)
        finally:
            core.tracker.finish(request)
            core.dispatch.end_turn(request)
            for hook in core.hooks.finished:
                hook(request, result if isinstance(result, BaseException) else None)
        if isinstance(result, BaseException):
            raise result
        return result

    async def _send(self, send: Send, request: Request) -> Response | Request:
        """Pass a request from the last middleware to Scrapy's downloader."""
        download = self._core.tracker.get(request)
        try:
            if download:
                download.is_on_wire = True
                if self._recheck:
                    await self._recheck.wait(download)
                # A middleware beyond the gate may have taken its time.
                download.began = clock.now()
                self._core.gate.left_at(download, download.began)
            self._slots.open(request, download)
            return await send(request)
        except Exception:
            if download:  # The middlewares beyond the gate have it again, and may hold it up.
                download.is_on_wire = False
            raise

    async def _after_error(self, request: Request, error: BaseException) -> Request | BaseException:
        """Return the retry of a refusal that a middleware has choked on, or else the error."""
        retrier = self._core.retrier
        refusal = self._core.tracker.refusal_of(request)
        is_accident = isinstance(error, Exception) and not isinstance(
            error, (IgnoreRequest, CloseSpider)
        )
        if refusal is not None and is_accident:
            failure = retrier.refusal_to_recover(request, refusal)
            if failure and (retry := await retrier.recover(request, refusal, failure)):
                return retry
        retrier.give_up(request, error)
        return error


def _note_renderer(request: Request, successor: Request) -> None:
    """Remember the page, if a middleware has swapped its request for one to another host."""
    if route_of(successor).host != route_of(request).host and not is_redirect_of(
        successor, request
    ):
        FetchState(successor).page_url = FetchState(request).page_url or request.url
