"""Tell each scope of a download what its answer means for it, and record what the paces decide.

Each scope sees the download as an `Attempt` of its own. For the main scope, the download itself
is that attempt.
"""

from __future__ import annotations

import logging

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.answers import is_cdn_copy
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.learning.groups import SiblingGroups
from scrapy_pushback.core.learning.owner import may_be_a_limit, owner_of
from scrapy_pushback.core.learning.sections import Sections
from scrapy_pushback.core.request.state import FetchState, has_state
from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.core.scopes.quota_scopes import QuotaScopes
from scrapy_pushback.pacing.records import Attempt, Reaction
from scrapy_pushback.protocol.verdict import ANSWERS, FAILURES, Answer, Verdict

# scrapy-zyte-api clears the start delay of its slots, which nothing would ever shorten.
_ZYTE_SLOT = "zyte-api@"
_INFERRED = {"path", "group"}


class Teacher:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._config = crawl.config
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._decisions = crawl.decisions
        self._gate = gate
        self._groups = SiblingGroups(crawl)
        self._sections = Sections(crawl)
        self._quotas = QuotaScopes(crawl)
        self._has_met_refusal = False

    def describe(self, download: Download) -> None:
        """Fill in what a pace must know of the request's past, before it reaches the gate."""
        request = download.request
        if has_state(request):
            fetch, retries = FetchState(request), RetryState(request)
            download.hops, download.is_robots = fetch.hops, fetch.is_robots
            if fetch.hops:
                download.redirected_at = dict(fetch.pending_hops).get(download.route.scope)
            download.failed_at, download.repeats = retries.failed_at, retries.repeats
            download.failed_with = retries.failed_with
            download.is_control = fetch.is_control
        download.is_timed = request.meta.get("autothrottle_dont_adjust_delay") is not True
        if not download.is_timed and str(request.meta.get("download_slot")).startswith(_ZYTE_SLOT):
            self._scopes[download.route.scope].skip_start_delay()

    def obey(self, download: Download, answer: Answer) -> None:
        """Follow the wait and the quotas that an answer declares."""
        route = download.route
        if not (answer.retry_after or answer.quotas or route.extras or download.pace.quotas):
            return
        account = route.account
        parts, answer = self._quotas.divide(download, answer, account or route.scope)
        for quota, part in parts.items():
            self._obey_in(quota, download, part)
        is_a_wait = answer.retry_after and answer.verdict in FAILURES
        scope = self._owner(download, answer) if is_a_wait else account or route.scope
        if scope != route.scope and kind_of(scope) in _INFERRED:
            # Such a scope is only our own guess, so the wait also holds whom the site knows.
            self._obey_in(scope, download, answer._replace(quotas=()))
            scope = account or route.scope
        self._obey_in(scope, download, answer)
        pace = download.pace
        if download.host is not pace and pace.held_until > (now := clock.now()):
            download.host.hold(pace.held_until - now, "retry_after", now)

    def teach(self, download: Download, answer: Answer) -> Reaction:
        """Let each scope learn from the final verdict. Return the owner's reaction."""
        main = download.route.scope
        has_suspicion = (
            self._has_met_refusal or download.extras or answer.verdict is not Verdict.HEALTHY
        )
        if has_suspicion and not (download.is_robots or download.is_load):
            self._look_for_scopes(download, answer)
        owner = download.owner = self._owner(download, answer)
        download.is_cached = answer.verdict is Verdict.HEALTHY and is_cdn_copy(download.response)
        if owner == main and not download.extras:
            reaction = self._teach_in(main, download, answer, download)
        else:
            reactions, latency_gap = {}, download.pace.latency_gap
            for name in dict.fromkeys((main, *download.extras, owner)):
                attempt = _attempt_in(name, download)
                attempt.is_excused = name != owner and answer.verdict is not Verdict.HOP
                # A group's gap is between the requests of several hosts, so one host's is no guide.
                attempt.outer_gap = 0.0 if name == main or kind_of(name) == "group" else latency_gap
                reactions[name] = self._teach_in(name, attempt, answer, download)
            reaction = reactions[owner]
        if download.hops or answer.verdict is Verdict.HOP:
            self._follow_chain(download, answer)
        return reaction

    def _owner(self, download: Download, answer: Answer) -> str:
        if answer.verdict is Verdict.HEALTHY or download.is_robots or not download.adapts:
            return download.route.scope
        # A scope may have been found while the download was under way, or by its answer.
        route = self._router.refresh(download)
        owner = owner_of(self._scopes, route, answer)
        return download.route.scope if owner == route.scope else owner

    def _look_for_scopes(self, download: Download, answer: Answer) -> None:
        """Look for a limiter that belongs to less than the host, or to more."""
        # A group is made of hosts' own paces, so slots and accounts take no part in one.
        route = download.route
        may_be_grouped = route.scope == route.host
        if answer.verdict is Verdict.HEALTHY:
            if may_be_grouped:
                self._groups.accepted(download)
            self._sections.accepted(download)
            return
        if not (may_be_a_limit(answer) and download.adapts and self._config.limits.backoff):
            return
        is_a_paths = kind_of(owner_of(self._scopes, route, answer)) == "path"
        if not (answer.quota_is_spent or is_a_paths):
            self._has_met_refusal = True
            if may_be_grouped and not route.account:
                self._groups.refused(download, answer, clock.now())
            self._sections.refused(download, answer, clock.now())

    def _obey_in(self, scope: str, download: Download, answer: Answer) -> None:
        if hold := self._scopes[scope].obey(_attempt_in(scope, download), answer, clock.now()):
            route = download.route
            name = route.host if scope == route.scope else scope
            self._decisions.record(name, hold, download.request)

    def _teach_in(
        self, scope: str, attempt: Attempt, answer: Answer, download: Download
    ) -> Reaction:
        pace, now = self._scopes.paces[scope], clock.now()
        if scope != download.route.host and kind_of(scope) in {"host", "account"}:
            floor = max(download.pace.limits.delay, download.host.robots_delay)
            attempt.outer_gap = max(attempt.outer_gap, floor)
        reaction = pace.answered(attempt, answer, now)
        if reaction.started_pushing_back:
            wait = max(pace.held_until - now, 0.0)
            held = f", after a hold of {wait:.0f} s" if wait >= 0.5 else ""
            message = "%s is pushing back (%s): the delay is now %.2f s%s"
            self._decisions.say(logging.INFO, message, scope, answer.words, pace.gap, held)
        for step in reaction.steps:
            self._decisions.record(scope, step, download.request)
        if self._scopes.stopped and answer.verdict in ANSWERS and pace.failure_budget is None:
            self._scopes.stopped.pop(scope, None)
        self._scopes.check_stop(scope, now)
        return reaction

    def _follow_chain(self, download: Download, answer: Answer) -> None:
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
                    attempt.sent, attempt.in_flight, attempt.tests = sent, 0, 0
                    self._teach_in(scope, attempt, shared, download)
                    self._gate.review(scope)


def _attempt_in(scope: str, download: Download) -> Attempt:
    """Return a download as one of its scopes sees it."""
    if scope == download.route.scope:
        return download
    attempt = download.extras.get(scope)
    if attempt is None:  # The scope was found while the download was under way.
        attempt = download.copy()
        attempt.in_flight, attempt.tests = 0, 0
    attempt.latency, attempt.adapts = download.latency, download.adapts
    attempt.is_cached = download.is_cached
    return attempt
