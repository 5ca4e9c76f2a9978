"""Follow a host's redirects to a slower host before collecting more of them.

A redirect often leads to a link that is signed for a minute or two. In stock Scrapy the slow
host's requests fill CONCURRENT_REQUESTS, which stops the quick one. Here they wait at no cost, so
their links would pile up and expire.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.queue.dispatch import Dispatch
from scrapy_pushback.core.request.redirects import redirect_target
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.route import Route, host_in
from scrapy_pushback.protocol.verdict import Verdict

# A scope waits once so many of its redirects do, or once one has waited for so many seconds.
_MOST_WAITING, _PATIENCE = 16, 5.0
# Seconds after which a redirect is no longer waited for, since its host may be held for hours.
_LONGEST_WAIT = 60.0
_LOOK_EVERY = 0.25


class _Redirect(NamedTuple):
    answered: float
    target: str


class RedirectBacklog:
    def __init__(self, crawl: Crawl, dispatch: Dispatch) -> None:
        self._hooks = crawl.hooks
        self._decisions = crawl.decisions
        self._dispatch = dispatch
        self._unfollowed: dict[str, dict[float, _Redirect]] = {}
        """Each scope's redirects to other hosts, by when their requests were sent."""
        self._has_said = False
        crawl.hooks.judged.append(self._judged)
        crawl.hooks.forgotten.append(lambda name: self._unfollowed.pop(name, None))

    def _judged(self, download: Download) -> None:
        answer, response = download.answer, download.response
        if not (answer and response and answer.verdict is Verdict.HOP) or download.is_robots:
            return
        target = host_in(redirect_target(download.request, response, 0) or "")
        if target in {"", download.route.host}:
            return
        if self._due not in self._hooks.due:  # Most crawls never need to pay for these calls.
            self._hooks.due.append(self._due)
            self._hooks.permitted.append(self._permitted)
        redirects = self._unfollowed.setdefault(download.route.scope, {})
        redirects[download.sent] = _Redirect(clock.now(), target)

    def _permitted(self, download: Download) -> None:
        for scope, sent in FetchState(download.request).pending_hops if download.hops else ():
            if scope in self._unfollowed:
                self._unfollowed[scope].pop(sent, None)

    def _due(self, route: Route, due: float) -> float:
        redirects = self._unfollowed.get(route.scope)
        if not redirects:
            return due
        now = clock.now()
        is_late = next(iter(redirects.values())).answered < now - _PATIENCE
        if not (is_late or len(redirects) >= _MOST_WAITING):
            return due
        # A redirect that nothing waits for was dropped, as a duplicate or for being offsite.
        wanted = {each.host for queue in self._dispatch.all_queues for each in queue.counts}
        for sent, (answered, target) in list(redirects.items()):
            if target not in wanted or answered < now - _LONGEST_WAIT:
                del redirects[sent]
        if not redirects or self._is_a_target(route.host):
            return due
        if not self._has_said:
            self._has_said = True
            message = "%s redirects to a slower host, so it waits until those are followed"
            self._decisions.say(logging.INFO, message, route.host)
        return now + _LOOK_EVERY

    def _is_a_target(self, host: str) -> bool:
        """Two hosts that redirect to each other must not wait for each other."""
        waiting = (each for redirects in self._unfollowed.values() for each in redirects.values())
        return any(each.target == host for each in waiting)
