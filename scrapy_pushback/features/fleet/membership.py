"""Stay in the fleet: join it, send heartbeats, notice an outage and join again."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from typing import Any, Protocol

from scrapy.crawler import Crawler
from scrapy.utils.asyncio import CallLaterResult, call_later

from scrapy_pushback.adapter.runtime import thread_bridge
from scrapy_pushback.core import clock
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.features.fleet.fallback import Fallback
from scrapy_pushback.features.fleet.link import MEMBER_TTL, Link, Venue
from scrapy_pushback.features.fleet.script import Operation
from scrapy_pushback.features.fleet.server import TIMEOUT

# All in seconds.
_HEARTBEAT = MEMBER_TTL / 4
_RETRY = 0.5
# After an outage the fallback quota binds this much longer, until all have found Redis again.
_FALLBACK_OVERLAP = TIMEOUT + 2 * _RETRY


class MembershipListener(Protocol):
    def receive(self, kind: str, *details: Any) -> None:
        """Take in one of the script's messages about a pace or about rules."""

    def joined(self) -> None:
        """This worker has joined, for the first time or again."""

    def workers_left(self) -> None:
        """Others have left or died, so their leases and open requests no longer count."""

    def drop_leases(self) -> None:
        """The connection has ended, and every lease with it."""

    def review_all(self) -> None:
        """What may be sent has changed for every host."""


class Membership:
    def __init__(
        self, crawler: Crawler, decisions: Decisions, venue: Venue, listener: MembershipListener
    ) -> None:
        self._crawler = crawler
        self._decisions = decisions
        self._venue = venue
        self._listener = listener
        self._connection: Link | None = None
        self._operations: list[Operation] = []
        self._flush_timer: CallLaterResult | None = None
        self._retry_timer: CallLaterResult | None = None
        self._sent_at = 0.0
        self._dropped_at = -math.inf
        self._counted_trips = 0
        self._is_excluded = False
        self.id = ""
        self.workers: frozenset[str] = frozenset()
        self.is_joined = False
        self.rejoined_at = -math.inf
        self.fallback = Fallback("", (), -math.inf, venue.clock)
        """That of the latest outage."""
        self.fallback.until = -math.inf

    @property
    def is_cut_off(self) -> bool:
        return self.fallback.until == math.inf

    def is_confirmed(self, now: float) -> bool:
        """Whether Redis has heard from us so lately that it can't have given our leases away."""
        return self._connection is not None and now < self._connection.valid_until

    def join_after(self, seconds: float) -> None:
        self._retry_timer = call_later(seconds, self.join)

    def join(self) -> None:
        call_from_thread = thread_bridge()

        def deliver(connection: Link, message: list[Any]) -> None:
            with suppress(RuntimeError):  # the event loop has been closed
                call_from_thread(self._receive, connection, message)

        self._retry_timer, self._counted_trips = None, 0
        self._connection = self._venue.connect(deliver)
        self._connection.start(self.id)

    async def leave(self) -> None:
        connection = self._connection
        self.submit(Operation("leave"))
        self.flush()
        if self._retry_timer:
            self._retry_timer.cancel()
        if connection:
            connection.end()
            self._connection, was_joined, self.is_joined = None, self.is_joined, False
            if was_joined:
                await connection.wait()
            self._count_round_trips(connection)

    def submit(self, operation: Operation) -> None:
        """Queue an operation, to go with any others of this pass of the event loop."""
        if self.is_joined:
            self._operations.append(operation)
            self._flush_timer = self._flush_timer or call_later(0, self._flush_due)

    def flush(self) -> None:
        """Send the operations now, before a callback can hold up the event loop."""
        if self._flush_timer:
            self._flush_timer.cancel()
        self._flush_due()

    def keep_alive(self, now: float) -> None:
        if self._connection and self.is_joined:
            self._count_round_trips(self._connection)
            if now - self._sent_at >= _HEARTBEAT and not self._operations:
                self._sent_at = now
                self._connection.send([])

    def _flush_due(self) -> None:
        operations, self._operations, self._flush_timer = self._operations, [], None
        if operations and self._connection:
            self._sent_at = clock.now()
            self._connection.send(operations)

    def _receive(self, connection: Link, message: list[Any]) -> None:
        if connection is not self._connection:
            return
        kind, *details = message
        if kind == "members" and connection.id in details[0]:
            self._count_workers(frozenset(details[0]))
        elif kind == "expired" or (kind == "members" and self.is_joined):
            # Our event loop stalled, Redis was emptied or its clock jumped. It is reachable.
            self._reconnect(connection)
        elif kind == "joined":
            self._joined(connection)
        elif kind == "renewed":
            self._listener.review_all()
        elif kind == "failed":
            self._failed(connection, *details)
        elif kind == "excluded":
            self._excluded(connection, *details)
        elif kind != "members":
            self._listener.receive(kind, *details)
        self.flush()

    def _count_workers(self, workers: frozenset[str]) -> None:
        gone, self.workers = self.workers - workers, workers
        assert self._crawler.stats
        self._crawler.stats.max_value("pushback/fleet/max_workers", len(workers))
        if gone and self.is_joined:
            self._listener.workers_left()

    def _joined(self, connection: Link) -> None:
        title, now = self._venue.title, clock.now()
        if self.is_cut_off or self._is_excluded:
            self._decisions.say(logging.INFO, "Rejoined the fleet in %s", title)
        elif not self.id:
            message = "Sharing each host's pace through %s, as one of %d workers"
            self._decisions.say(logging.INFO, message, title, len(self.workers))
        if self.is_cut_off:
            self.fallback.until = now + _FALLBACK_OVERLAP
        if self.id:
            self.rejoined_at = now
        self.id, self.is_joined, self._is_excluded = connection.id, True, False
        self._listener.joined()
        self._listener.review_all()

    def _failed(self, connection: Link, reason: str) -> None:
        now = clock.now()
        self._reconnect(connection)
        if self.is_cut_off:
            return
        if now >= self.fallback.until:
            self.fallback = Fallback(self.id, self.workers, now, self._venue.clock)
            self._decisions.count("fleet/outages")
            self._decisions.say(
                logging.WARNING,
                "Lost %s (%s). Going on at a fallback quota of each host's pace until it is back.",
                self._venue.title,
                reason,
            )
        self.fallback.until = math.inf
        self._listener.review_all()

    def _excluded(self, connection: Link, release: str) -> None:
        """They know nothing of us, so even a fallback quota would come on top of their pace."""
        self._reconnect(connection)
        self.fallback.until = -math.inf
        if not self._is_excluded:
            self._is_excluded = True
            self._decisions.say(
                logging.ERROR,
                "Workers of %s have taken over the fleet in %s, and can't share a pace with this "
                "one. It sends nothing until they have stopped.",
                release,
                self._venue.title,
            )

    def _reconnect(self, connection: Link) -> None:
        connection.end()
        self._count_round_trips(connection)
        self._connection, self._operations, self.is_joined = None, [], False
        self._listener.drop_leases()
        # The first attempt is immediate, but a fault that lasts must not make us spin.
        now = clock.now()
        self.join_after(_RETRY if now - self._dropped_at < 2 * _RETRY else 0)
        self._dropped_at = now

    def _count_round_trips(self, connection: Link) -> None:
        assert self._crawler.stats
        new = connection.round_trips - self._counted_trips
        self._counted_trips += new
        self._crawler.stats.inc_value("pushback/fleet/round_trips", new)
