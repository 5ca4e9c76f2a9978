"""Count the requests that a download causes and that never pass the gate, such as a page's images.

A *load* counts against the stated limits, declared quotas and learned limits of its own URL. It
takes no connection and keeps no delay, since those are about pages. It is counted once its answer
is in, because only that shows whether it reached the server.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scrapy import Request

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.loads import correct_departure, learned_due, log_load, quota_due
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.protocol.verdict import Answer

_INHERITED_META = ("download_slot", "pushback_account")


class Demand(NamedTuple):
    """What some loads ask of the limits."""

    route: Route
    loads: int
    is_limited: bool
    """Whether learned limits bind them. Many limiters leave a site's static files alone."""


class Loads:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._scopes = core.scopes
        self._last_sent: dict[str, float] = {}
        """When each scope's latest load, or the download that caused it, went on the wire."""
        core.hooks.forgotten.append(lambda name: self._last_sent.pop(name, None))

    def describe(self, cause: Download, url: str) -> Download:
        """Return the record of a load. The caller fills in `sent`."""
        router, meta = self._core.router, cause.request.meta
        inherited = {key: meta[key] for key in _INHERITED_META if key in meta}
        if cause.route.scope == cause.route.host:
            inherited.pop("download_slot", None)  # Scrapy wrote it, and not the spider.
        request = Request(url, meta=inherited)
        route = router.route(request)
        load = Download(request, route, router.revision, in_flight=1, is_load=True, is_timed=False)
        # A scope that is new gets its budget along with its pace.
        paces = {name: self._scopes[name] for name in route.names}
        load.pace, load.host = paces[route.scope], paces[route.host]
        return load

    def due(self, demands: Iterable[Demand], unanswered: Collection[Download]) -> float:
        """Return when the limits would allow the last of these loads. Holds are left out."""
        counts, limited = Counter[str](), Counter[str]()
        for route, count, is_limited in demands:
            for name in (route.scope, *route.extras):
                counts[name] += count
                limited[name] += count * is_limited
        due = 0.0
        for name, count in (+counts).items():
            ahead = [each for each in unanswered if name in each.route.names]
            last = self._latest(name, ahead)
            if budget := self._scopes.budgets.get(name):
                due = max(due, budget.due_for(count, len(ahead), last))
                continue
            pace = self._scopes[name]
            due = max(due, quota_due(pace, count, len(ahead), last))
            if limited[name]:
                due = max(due, learned_due(pace, limited[name], len(ahead), last))
        return due

    def held_until(self, route: Route) -> float:
        return max(self._scopes[name].held_until for name in route.names)

    def book_turn(self, download: Download, unanswered: Collection[Download]) -> float:
        """Return when a download that has its permit may leave, evenly spaced among loads."""
        route, budgets, moment = download.route, self._scopes.budgets, clock.now()
        for name in route.extras:
            if name in budgets:
                last = self._latest(name, unanswered)
                moment = max(moment, last + budgets[name].spacing)
        self._note_sent(route, moment)
        return moment

    def departed(self, download: Download, moment: float) -> None:
        """Note when a download that causes loads went on the wire, long after its permit."""
        self._note_sent(download.route, moment)
        self._core.gate.left_at(download, moment)
        if not self._core.traits.shares_paces:  # Other crawls know it by its first time.
            correct_departure(download.pace, download, moment)
            for name, attempt in download.extras.items():
                correct_departure(self._scopes[name], attempt, moment)

    def count(self, load: Download, answer: Answer) -> None:
        """Count a load that has reached the server, and follow what its answer declares."""
        route = load.route
        load.answer = answer
        load.extras = {name: load.copy() for name in route.extras if kind_of(name) != "limit"}
        self._note_sent(route, load.sent)
        self._core.gate.spending.add(load)
        self._core.tracker.teacher.obey(load, answer)
        self._core.tally.count((route.scope, *route.extras), answer.verdict, is_page=False)
        self._core.decisions.count("loads/sent")

    def log(self, load: Download, refusal: Answer | None = None) -> None:
        """Add a counted load to what limits are learned from."""
        for name, attempt in {load.route.scope: load, **load.extras}.items():
            log_load(self._scopes[name], attempt, refusal)

    def log_earlier(self, route: Route, sent: float) -> None:
        """Do the same for a load that was accepted some time ago."""
        for name in (route.scope, *route.extras):
            if kind_of(name) != "limit":
                log_load(self._scopes[name], Attempt(sent=sent, in_flight=1), None)

    def teach(self, load: Download, answer: Answer) -> None:
        """Let the paces react to a logged load's answer, as they would to a page's."""
        self._core.tracker.teacher.teach(load, answer)

    def _latest(self, name: str, unanswered: Collection[Download]) -> float:
        return max([self._last_sent.get(name, 0.0), *(each.sent for each in unanswered)])

    def _note_sent(self, route: Route, moment: float) -> None:
        for name in route.names:
            self._last_sent[name] = max(self._last_sent.get(name, 0.0), moment)
