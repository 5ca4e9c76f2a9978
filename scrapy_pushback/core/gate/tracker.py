"""Follow each download from the gate to its verdict, and tell its pace what happened.

A download is *admitted* by the gate, *stopped* the moment that its answer is in, and
*settled* once the spider's `is_blocked` has had its say.
"""

from __future__ import annotations

import logging

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.answers import UNRELATED, answer_in, is_cdn_copy
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.learning.controls import Controls
from scrapy_pushback.core.learning.teacher import Teacher
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.retries.refusals import is_refused, note_response
from scrapy_pushback.pacing.records import Reaction
from scrapy_pushback.protocol.verdict import ANSWERS, REFUSALS, Answer, Verdict

_STATS = {verdict: f"answers/{verdict.value}" for verdict in Verdict}


class Tracker:
    def __init__(self, crawl: Crawl, gate: Gate, tally: Tally) -> None:
        self._is_debugging = crawl.config.debug
        self.teacher = Teacher(crawl, gate)
        self._controls = Controls(crawl, gate)
        self._gate = gate
        self._spending = gate.spending
        self._block_codes = crawl.config.block_codes
        self._decisions = crawl.decisions
        self._hooks = crawl.hooks
        self._tally = tally
        self._admitted: dict[Request, Download] = {}
        """Each is kept until its request leaves the middlewares."""
        self._lag = clock.LagMonitor()

    def get(self, request: Request) -> Download | None:
        """Return a request's download, unless it has none or that is settled."""
        download = self._admitted.get(request)
        return download if download and not download.is_settled else None

    async def admit(self, download: Download) -> None:
        """Wait until it may be sent. Raises `HostUnavailable`, `Closing` or `StartOver`."""
        self.teacher.describe(download)
        if self._controls.must_wait(download):
            await self._controls.wait(download)
        while True:
            for wait in self._hooks.before_gate:
                await wait(download)
            try:
                await self._gate.acquire(download)
                if not self._hooks.before_send or await self._prepare(download):
                    break
            except BaseException:
                self._call_off(download)
                raise
            self._call_off(download)
        self._admitted[download.request] = download
        self._lag.watch()
        if download.is_control:
            self._controls.sent(download)

    async def _prepare(self, download: Download) -> bool:
        for prepare in self._hooks.before_send:
            if not await prepare(download):
                return False
        return True

    def _call_off(self, download: Download) -> None:
        if download.is_open:
            self.undo_preparation(download)
            self._gate.release(download)
            self._gate.review_route(download.route)

    def refusal_of(self, request: Request) -> Response | None:
        """Return the response to a request that is still in the middlewares, if it is a refusal."""
        download = self._admitted.get(request)
        response = download.response if download else None
        return response if response is not None and is_refused(response) else None

    def was_admitted(self, request: Request) -> bool:
        return request in self._admitted

    def free_idle_permits(self) -> None:
        """Take back the permits of requests that a middleware beyond the gate is holding up.

        That middleware may itself be waiting for a download, such as a token's, which would
        wait for the permit in turn. `Recheck` gets such a request a new permit.
        """
        if self._gate.waiting.requests:
            idle = [d for d in self._gate.open_downloads if not d.is_on_wire]
            for download in idle:
                if self.get(download.request) is download and not download.is_on_wire:
                    self._gate.release(download)
                    self._gate.review_route(download.route)

    def undo_preparation(self, download: Download) -> None:
        if self._hooks.after_send:
            for undo in self._hooks.after_send:
                undo(download)
            undo_overrides(download.request)

    def stop(self, download: Download, answer: Answer, response: Response | None = None) -> Answer:
        """Stop the clock and obey any hold, before anything else can be sent."""
        if download.answer is not None:
            return download.answer
        download.answer = answer
        self._gate.release(download)
        request, pace, now = download.request, download.pace, clock.now()
        state = FetchState(request)
        is_page = answer.verdict is Verdict.HEALTHY and not download.is_robots
        lag = self._lag.unwatch(download.began, now)
        latency = state.latency + pace.own_time(now - download.began, lag, is_page=is_page)
        request.meta["pushback_latency"] = state.latency = download.latency = latency

        is_cached = is_cdn_copy(response)
        if download.budgets:
            self._spending.answered(download, now, is_page=is_page and not is_cached)
        # Through a proxy, it may be the way in that is often slow.
        is_strict = not pace.limits.delay or download.may_be_proxied
        pace.floor.answered(
            download.began, now, is_page=is_page, is_cached=is_cached, is_strict=is_strict
        )
        if download.host is not pace:
            download.host.floor.answered(download.began, now, is_page=is_page, is_cached=is_cached)
        if not (download.obeyed and download.obeyed.status == answer.status):
            self.teacher.obey(download, answer)
        return answer

    def obey_at_once(self, download: Download, refusal: Answer) -> None:
        """Start a refusal's hold, although its download goes on, as it does in a browser."""
        download.obeyed = refusal
        self.teacher.obey(download, refusal)
        self._gate.review_route(download.route)

    def settle(self, download: Download, answer: Answer) -> Reaction:
        """Adapt the pace to the final verdict, and let the next request go.

        A hook may correct the verdict, so `download.answer` is the one that stands.
        """
        old_gap = download.pace.gap if self._is_debugging else 0.0
        if download.is_settled:
            return Reaction()
        download.is_settled = True
        first = download.answer or self.stop(download, answer)
        download.answer = answer
        for hook in self._hooks.judged:
            hook(download)
        answer = download.answer
        # Only now, by the spider's hook, may a 200 turn out to be a refusal that names a wait.
        was_obeyed = (
            first.verdict is not Verdict.HEALTHY and first.retry_after == answer.retry_after
        )
        if answer.retry_after and answer is not first and not was_obeyed:
            self.teacher.obey(download, answer)
        download.adapts &= not download.spares_host
        self._decisions.count(_STATS[answer.verdict])
        reaction = self.teacher.teach(download, answer)
        self._tally.count_download(download, reaction)
        self._controls.answered(download)
        if self._is_debugging:
            self._log_debug_line(download, old_gap)
        self._gate.review_route(download.route)
        return reaction

    def reconsider(self, request: Request, response: Response) -> None:
        """Count the refusal that a middleware has made out of an answer that was settled."""
        download = self._admitted.get(request)
        first = download.answer if download and download.is_settled else None
        if not (download and first) or first.status == response.status:
            return
        answer = self.judge(request, response)
        if first.verdict in ANSWERS and answer.verdict in REFUSALS:
            self._decisions.count(_STATS[first.verdict], -1)
            download.overruled, download.response, download.is_settled = first, response, False
            note_response(request, response, answer, self.settle(download, answer), download)

    def judge(self, request: Request, response: Response) -> Answer:
        return answer_in(request, response, self._block_codes)

    def finish(self, request: Request) -> None:
        """Drop a download, and settle it if its result never reached us."""
        download = self._admitted.pop(request, None)
        if download and not download.is_settled:
            self.undo_preparation(download)
            download.response = download.error = None
            self.settle(download, download.answer or UNRELATED)

    def close(self) -> None:
        self._lag.stop()

    def _log_debug_line(self, download: Download, old_gap: float) -> None:
        pace = download.pace
        self._decisions.say(
            logging.INFO,
            "slot: %s | conc:%2d | delay:%5d ms (%+d) | latency:%5d ms | size:%6d bytes",
            download.route.scope,
            pace.in_flight + 1,
            pace.gap * 1000,
            (pace.gap - old_gap) * 1000,
            download.request.meta["pushback_latency"] * 1000,
            len(download.response.body) if download.response else 0,
        )
