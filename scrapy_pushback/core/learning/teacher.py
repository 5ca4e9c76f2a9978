"""Tell a pace how an attempt went, and record what it decides.

Each method takes the scope's name and that scope's own `Attempt`, so that one download can
teach several paces. For its main scope, the download itself is the attempt.
"""

from __future__ import annotations

import logging

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.answers import UNRELATED
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.learning.controls import Controls, ControlState, is_from_a_cache
from scrapy_pushback.core.learning.stand_ins import StandIns
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.request.state import FetchState, has_state
from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.records import Attempt, Reaction
from scrapy_pushback.protocol.verdict import ANSWERS, Answer, Verdict

# scrapy-zyte-api clears the start delay of its slots, which nothing would ever shorten.
_ZYTE_SLOT = "zyte-api@"


class Feedback:
    def __init__(
        self, scopes: Scopes, gate: Gate, decisions: Decisions, controls: Controls
    ) -> None:
        self._scopes = scopes
        self._gate = gate
        self._decisions = decisions
        self.controls = controls
        self._stand_ins = StandIns(scopes, gate, controls.parking)

    def describe(self, download: Download) -> None:
        """Fill in what a pace must know of the request's past, before it reaches the gate."""
        request = download.request
        if has_state(request):
            fetch, retries = FetchState(request), RetryState(request)
            download.hops, download.is_robots = fetch.hops, fetch.is_robots
            if fetch.hops:
                download.redirected_at = dict(fetch.pending_hops).get(download.route.scope)
            download.failed_at, download.repeats = retries.failed_at, retries.repeats
            download.is_control = ControlState(request).is_control
        download.is_timed = request.meta.get("autothrottle_dont_adjust_delay") is not True
        if not download.is_timed and str(request.meta.get("download_slot")).startswith(_ZYTE_SLOT):
            self._scopes[download.route.scope].skip_start_delay()

    def must_wait(self, download: Download) -> bool:
        """Whether the pace wants to test the host with another request before this one."""
        wants_control = self._scopes[download.route.scope].controller.wants_control
        return wants_control and not (download.is_control or download.is_robots)

    async def wait(self, download: Download) -> None:
        route = download.route
        if self.controls.has_page(route.scope):
            self.controls.send_ahead(route.scope)
        elif self._stand_ins.is_wanted(route):
            await self._stand_ins.wait(download)

    def obey(self, scope: str, attempt: Attempt, answer: Answer, download: Download) -> None:
        """Follow the wait or the quotas that an answer declares."""
        if hold := self._scopes[scope].obey(attempt, answer, clock.now()):
            route = download.route
            name = route.host if scope == route.scope else scope
            self._decisions.record(name, hold, download.request)

    def teach(self, scope: str, attempt: Attempt, answer: Answer, download: Download) -> Reaction:
        """Let a pace learn from the final verdict."""
        pace, now = self._scopes[scope], clock.now()
        if answer.verdict is Verdict.HEALTHY and attempt is download:
            self.controls.served(download)
            is_repeat = download.is_control and ControlState(download.request).is_control
            if is_repeat and download.response and is_from_a_cache(download.response):
                answer = UNRELATED
        reaction = pace.answered(attempt, answer, now)
        if reaction.started_pushing_back:
            wait = max(pace.held_until - now, 0.0)
            held = f", after a hold of {wait:.0f} s" if wait >= 0.5 else ""
            message = "%s is pushing back (%s): the delay is now %.2f s%s"
            self._decisions.say(logging.INFO, message, scope, answer.words, pace.gap, held)
        for step in reaction.steps:
            self._decisions.record(scope, step, download.request)
        if answer.verdict in ANSWERS and pace.failure_budget is None:
            self._scopes.stopped.pop(scope, None)
        self._scopes.check_stop(scope, now)
        return reaction

    def follow_chain(self, download: Download, answer: Answer) -> None:
        """Pass a redirect chain's final verdict to the hosts that only redirected."""
        state = FetchState(download.request)
        hops = state.pending_hops
        if answer.verdict is Verdict.HOP:
            state.pending_hops = [*hops, (download.route.scope, download.sent)]
            state.hops += 1
        elif hops:
            del state.pending_hops
            shared = answer._replace(quotas=())
            for scope, sent in dict(hops).items():
                if scope != download.route.scope:
                    attempt = download.copy()
                    attempt.sent, attempt.in_flight, attempt.at_limit = sent, 0, False
                    self.teach(scope, attempt, shared, download)
                    self._gate.review(scope)

    def finished(self, route: Route) -> None:
        """Line up the request that the pace wants next, now that it has seen an answer."""
        wants_control = self._scopes[route.scope].controller.wants_control
        if wants_control or self._stand_ins.has_aside(route):
            has_page = self.controls.has_page(route.scope)
            if wants_control and has_page and self._gate.has_waiters(route):
                self.controls.send_ahead(route.scope)
            self._stand_ins.finished(route, is_needed=not has_page)
