"""Count each download against the stated limits of its route, as of when the server gets it."""

from __future__ import annotations

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.registry import utc_words
from scrapy_pushback.pacing.budget import UNCOUNTED
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.pacing.timing import COLD_AFTER

# All of these are in seconds. Until its answer is in, a request that has to open a connection
# is assumed to take this long to arrive.
_CONNECTING = 2.0
# A wait for a spent limit is a decision from this length, and is logged from the next.
_SHORTEST_HOLD = 2.0
_SHORTEST_LOGGED = 60.0


class Spending:
    def __init__(self, crawl: Crawl) -> None:
        self._scopes = crawl.scopes
        self._decisions = crawl.decisions
        self._hooks = crawl.hooks
        self._connections: dict[str, tuple[int, float]] = {}
        """For each host, how many connections are likely open, and when it last answered."""
        self._announced: dict[str, float] = {}
        crawl.hooks.forgotten.append(self._forget)

    def expected_arrival(self, download: Download, now: float) -> float:
        """Return a later time if the download will likely need a new connection, or else 0."""
        route = download.route
        connections, answered = self._connections.get(route.host, (0, 0.0))
        is_warm = self._scopes[route.scope].in_flight < connections and now - answered < COLD_AFTER
        return 0.0 if is_warm else now + _CONNECTING

    def spend(self, download: Download, arrives_by: float) -> None:
        budgets = self._scopes.budgets
        download.budgets = [name for name in download.route.extras if name in budgets]
        download.arrives_by = arrives_by
        for name in download.budgets:
            budgets[name].spend(download.permitted_at, arrives_by)

    def add(self, load: Download) -> None:
        """Count a request that has reached the server without passing the gate."""
        load.budgets = [name for name in load.route.extras if name in self._scopes.budgets]
        load.permitted_at, load.arrives_by = load.sent, UNCOUNTED
        self._correct(load, load.sent)

    def left_at(self, download: Download, moment: float) -> None:
        """Note that a download was still in this process at `moment`."""
        if moment > download.arrives_by:
            self._correct(download, moment)

    def answered(self, download: Download, now: float, *, is_page: bool) -> None:
        if download.arrives_by >= download.permitted_at + _CONNECTING:
            self._correct(
                download, download.pace.floor.latest_arrival(download.began, now, is_page=is_page)
            )
        host = download.route.host
        connections, answered = self._connections.get(host, (0, 0.0))
        known = connections if now - answered < COLD_AFTER else 0
        # A download that failed has lost its connection.
        connections = (
            max(known, download.in_flight)
            if download.answer and download.answer.status
            else max(known - 1, 0)
        )
        self._connections[host] = (connections, now)
        for name in download.budgets:
            self._announce_if_spent(name, download, now)

    def _correct(self, download: Download, arrived_by: float) -> None:
        sent, assumed, download.arrives_by = download.permitted_at, download.arrives_by, arrived_by
        for name in download.budgets:
            budget = self._scopes.budgets.get(name)
            if budget and budget.correct(sent, assumed, arrived_by):
                for hook in self._hooks.corrected:
                    hook(name, sent, assumed, arrived_by)

    def _announce_if_spent(self, name: str, download: Download, now: float) -> None:
        budget = self._scopes.budgets.get(name)
        wait = budget.renews_at - now if budget else 0.0
        if wait < _SHORTEST_HOLD + _CONNECTING or now < self._announced.get(name, 0.0):
            return
        self._announced[name] = now + wait
        reason = f"its limit is spent until {utc_words(now + wait)}"
        step = Step(Action.HOLD, "stated_limit", reason, wait)
        if wait >= _SHORTEST_LOGGED:
            self._decisions.announce(name, step, download.request)
        else:
            self._decisions.record(name, step, download.request)

    def _forget(self, name: str) -> None:
        self._connections.pop(name, None)
        self._announced.pop(name, None)
