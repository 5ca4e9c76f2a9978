"""Make this crawl's paces those of the fleet.

A request is due only while this worker holds the lease on each of its scopes. A lease comes
with the scope's state, and after the send both go on to the next worker in line. A worker
that has a scope to itself keeps the lease.

Workers queue for a request's main scope in advance, so the lease usually arrives well before
the request is due, and Redis's latency is not added to the gap. The other scopes, such as an
account or a stated limit, also bind requests that are not ours to hold up. So we ask for those
only when the request is due, and if one of them turns out to need a wait, we hold no
lease during it. All workers take leases in the same order, which rules out a deadlock.
"""

from __future__ import annotations

import math
from typing import Any

from scrapy.utils.asyncio import create_looping_call

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.features.fleet.lease_table import LeaseTable
from scrapy_pushback.features.fleet.link import Venue
from scrapy_pushback.features.fleet.membership import Membership
from scrapy_pushback.features.fleet.pace_lease import PaceLease
from scrapy_pushback.features.fleet.shared_rules import SharedRules

# Both in seconds.
_TICK = 0.5
# If Redis has lost its keys, the other workers need this long to publish their holds again.
_QUIET_AFTER_REJOINING = 0.25


class Worker:
    """With `brings_paces`, the crawl may be under way, and tells the fleet all that it knows."""

    def __init__(self, core: Core, venue: Venue, *, brings_paces: bool = False) -> None:
        core.traits.shares_paces = True
        self._brings_paces = brings_paces
        self._fleet = Membership(core.crawler, core.decisions, venue, self)
        self._leases = LeaseTable(core, self._fleet, venue.clock)
        self._rules = SharedRules(core, self._fleet.submit)
        self._asked: dict[str, PaceLease] = {}
        """For a main scope, the lease of another that one of its requests is waiting for."""
        self._ticker = create_looping_call(self._tick)
        core.hooks.wrap_pace.append(self._leases.add)
        core.hooks.due.append(self._due)
        core.hooks.permitted.append(self._permitted)
        core.hooks.reviewed.append(self._leases.reviewed)
        core.hooks.corrected.append(self._corrected)
        core.hooks.forgotten.append(self._leases.remove)

    def start(self, delay: float = 0.0) -> None:
        self._fleet.join_after(delay)
        self._ticker.start(_TICK, now=False)

    async def stop(self) -> None:
        if self._ticker.running:
            self._ticker.stop()
        self._leases.close()
        await self._fleet.leave()

    # The core's hooks

    def _due(self, route: Route, due: float) -> float:
        now, fleet = clock.now(), self._fleet
        scope, host = self._leases[route.scope], self._leases[route.host]
        extras = [self._leases[name] for name in sorted(route.extras)]
        for lease in (scope, host, *extras):
            lease.waiting_scopes.add(route.scope)
        own = max(scope.pace.floors.delay_due(scope.pace), host.pace.floors.robots_due(host.pace))
        if own > now:
            return max(due, own)  # The others need not wait for this, so we ask for no lease.
        if now < fleet.fallback.until:
            due = fleet.fallback.due(scope, host, extras, due, now)
            if fleet.is_cut_off:
                return due
        due = max(due, fleet.rejoined_at + _QUIET_AFTER_REJOINING)
        if self._asked and self._would_overtake(route.scope, extras):
            return math.inf
        if not extras:
            return self._due_with_main_leases(scope, host, due, now)
        # Our copies may be out of date, but the truth can only be later.
        ask_at = max(lease.due() for lease in extras)
        ask_at += 0.0 if scope.pace.is_leased else scope.ask_delay
        if ask_at > now:
            return max(due, ask_at)
        due = self._due_with_main_leases(scope, host, due, now)
        if due > now:
            return due
        held = [scope, host]
        for lease in extras:
            if not self._leases.obtain(lease, now):
                for earlier in held:
                    earlier.awaits_other = True
                self._asked[route.scope] = lease
                return math.inf
            held.append(lease)
        for lease in held:
            lease.stop_awaiting()
        return due

    def _would_overtake(self, scope: str, extras: list[PaceLease]) -> bool:
        """A lone worker gets any lease in one round trip, so its requests keep their order."""
        lease = self._asked.get(scope)
        if lease and (lease.requested_at is None or len(self._fleet.workers) > 1):
            del self._asked[scope]
            return False
        return lease is not None and lease not in extras

    def _permitted(self, download: Download) -> None:
        for name in download.route.names:
            lease = self._leases[name]
            self._leases.use(lease, download)
            if self._fleet.is_cut_off:
                self._fleet.fallback.spend_for_others(lease, download.sent)

    def _corrected(self, name: str, *times: float) -> None:
        self._leases[name].pace.record("corrected", *times)
        self._leases.sync(name)

    def _due_with_main_leases(
        self, scope: PaceLease, host: PaceLease, due: float, now: float
    ) -> float:
        if not self._leases.obtain(scope, now):
            return math.inf
        if host is scope:
            return due
        if (own := scope.due()) > now:
            return own
        scope.awaits_other = True
        return due if self._leases.obtain(host, now) else math.inf

    # The membership's listener

    def receive(self, kind: str, *details: Any) -> None:
        if kind == "rules":
            self._rules.receive(*details)
        else:
            self._leases.receive(kind, *details)

    def joined(self) -> None:
        self._rules.joined()
        if self._brings_paces:
            self._leases.request_all_with_news()

    def workers_left(self) -> None:
        self._leases.workers_left()

    def drop_leases(self) -> None:
        self._leases.drop_all()

    def review_all(self) -> None:
        self._leases.review_all()

    def _tick(self) -> None:
        self._leases.tick(clock.now())
        self._fleet.keep_alive(clock.now())
