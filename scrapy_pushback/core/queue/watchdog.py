"""The last defence against a hang: notice a crawl that can never move again, and move it.

It should never act. Every permit and turn is given back where its request leaves the
middlewares. But a hang would cost a whole night, so a fault there, ours or another
component's, is logged as an error and then repaired.
"""

from __future__ import annotations

import logging
from itertools import islice

from scrapy_pushback.adapter import engine
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.queue.dispatch import Dispatch

WATCH_INTERVAL = 10.0
_SCOPES_NAMED = 5


class Watchdog:
    def __init__(self, crawl: Crawl, gate: Gate, dispatch: Dispatch) -> None:
        self._crawler = crawl.crawler
        self._scopes = crawl.scopes
        self._gate = gate
        self._dispatch = dispatch
        self._parking = crawl.parking
        self._decisions = crawl.decisions
        self._traits = crawl.traits
        self._stuck_at: int | None = None
        """How many permits had been given at the last look, if the crawl was stuck then."""

    def check(self) -> None:
        """Act if the crawl was stuck at the last look too, and nothing was sent in between."""
        stuck_at = self._gate.permits_given if self._is_stuck() else None
        if stuck_at is not None and stuck_at == self._stuck_at:
            self._recover()
            stuck_at = None
        self._stuck_at = stuck_at

    def _is_stuck(self) -> bool:
        queues = self._dispatch.all_queues
        # A scheduler may keep back a request that is due, as a resumed job does for a login.
        if not self._gate.waiting.requests and any(q.next_route() for q in self._dispatch.queues):
            return False
        return (
            any(queue.requests for queue in queues)
            and not any(queue.has_alarm for queue in queues)
            and engine.active_requests(self._crawler) == self._parking.waits
            and not self._parking.timers
            and engine.would_take_requests(self._crawler)
            # In a fleet everything may be waiting for another worker's download, so only a
            # permit or a turn that is still out here shows a fault.
            and (not self._traits.shares_paces or self._holds_anything())
        )

    def _holds_anything(self) -> bool:
        return bool(self._gate.open_downloads) or self._dispatch.has_turns

    def _recover(self) -> None:
        paces = {name: self._scopes[name] for name in sorted(self._dispatch.wanted_scopes())}
        state = "; ".join(
            f"{name}: {pace.in_flight} in flight, due at {pace.due():.0f}"
            for name, pace in islice(paces.items(), _SCOPES_NAMED)
        )
        self._decisions.count("watchdog")
        self._decisions.say(
            logging.ERROR,
            "Requests are waiting, but nothing is in flight and nothing is due (%d permits are "
            "out; %s). This is a bug, so please report it. Freeing the permits and going on.",
            len(self._gate.open_downloads),
            state,
        )
        leaked = list(self._gate.open_downloads)
        for download in leaked:
            self._gate.release(download)
        if not self._traits.shares_paces:  # A shared pace also counts other workers' requests.
            for pace in self._scopes.paces.values():
                pace.in_flight, pace.probe = 0, None
        self._dispatch.drop_turns()
        for download in leaked:
            self._gate.review_route(download.route)
        self._scopes.announce_change()
        self._dispatch.wake()
