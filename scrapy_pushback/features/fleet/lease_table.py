"""This worker's leases: ask Redis for them, take in what comes with them, and release them."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from scrapy.utils.asyncio import call_later

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import DEPARTURE_CHECK
from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.core.storage.screen import Screen
from scrapy_pushback.features.fleet.link import FleetClock
from scrapy_pushback.features.fleet.membership import Membership
from scrapy_pushback.features.fleet.pace_lease import PaceLease
from scrapy_pushback.features.fleet.script import KNOWLEDGE_TTL, PACE_TTL, Operation
from scrapy_pushback.features.fleet.shared_pace import SharedPace, StateReader
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Action, Step

# Both in seconds.
_SAVE_EVERY = 5.0
_ASK_AGAIN_AFTER = 15.0


class LeaseTable:
    def __init__(self, core: Core, fleet: Membership, fleet_clock: FleetClock) -> None:
        self._scopes, self._gate, self._decisions = core.scopes, core.gate, core.decisions
        self._fleet, self._clock = fleet, fleet_clock
        self._leases: dict[str, PaceLease] = {}
        self._active: set[PaceLease] = set()
        """The leases that this worker holds or is queued for."""
        self._has_misread = False
        self._screen = Screen(core)
        paces = self._scopes.paces
        shared = {pace: self.add(name, pace) for name, pace in paces.items()}
        paces.update({name: shared[pace] for name, pace in paces.items()})
        for download in core.gate.open_downloads:
            download.pace, download.host = shared[download.pace], shared[download.host]

    def __getitem__(self, name: str) -> PaceLease:
        self._scopes[name]  # builds the pace, if it is new or was forgotten meanwhile
        return self._leases[name]

    def add(self, name: str, pace: HostPace) -> SharedPace:
        budget = partial(self._scopes.budgets.get, name)
        shared = SharedPace(pace, budget, partial(self.sync, name), self._screen.obeys_robots)
        self._leases[name] = PaceLease(name, shared, is_extra=kind_of(name) != "host")
        return shared

    def remove(self, name: str) -> None:
        self._close(self._leases.pop(name))

    def close(self) -> None:
        for lease in list(self._active):
            self._close(lease)

    def request_all_with_news(self) -> None:
        """Get each pace that the others should know of into the fleet, by way of its lease."""
        now = clock.now()
        for lease in self._leases.values():
            if lease.requested_at is None and not lease.pace.is_leased and lease.pace.has_news(now):
                self._request(lease)

    def obtain(self, lease: PaceLease, now: float) -> bool:
        """Return whether a request may be sent under a lease, and get in line for it if not."""
        lease.is_needed = True
        if lease.pace.is_leased:
            lease.is_needed_again = not lease.allows_send(now)
            return not lease.is_needed_again and self._fleet.is_confirmed(now)
        if lease.requested_at is None and self._fleet.is_joined:
            self._request(lease)
        return False

    def use(self, lease: PaceLease, download: Download) -> None:
        lease.use(download)
        lease.pace.floors.own.arrived_by(download.sent)
        if lease.pace.is_leased and lease.pace.budget():
            self._save("save", lease)  # so that the request counts even if we are killed
        if lease.pace.is_leased and lease.is_contested:
            self._check_later(lease, DEPARTURE_CHECK)

    def reviewed(self, name: str) -> None:
        if lease := self._leases.get(name):
            self._release_if_done(lease)
            self.sync(name)

    def sync(self, name: str) -> None:
        """Send Redis whatever the other workers must know of a pace now."""
        lease, now = self._leases[name], clock.now()
        if not lease.pace.is_leased:
            if self._fleet.is_joined and (events := lease.pace.events(now, self._clock.offset)):
                self._submit("publish", lease, events)
        elif lease.waits != lease.saved_waits and (
            not lease.is_contested or lease.pace.held_until > now
        ):
            self._save("save", lease)
        self._fleet.flush()

    def tick(self, now: float) -> None:
        for lease in list(self._active):
            if lease.requested_at is not None:
                if now - lease.requested_at > _ASK_AGAIN_AFTER:  # Redis may have evicted the line
                    self._request(lease)
            elif lease.pace.is_leased and now - lease.saved_at > _SAVE_EVERY:
                is_idle = max(lease.used_at, lease.pace.due()) < now - _SAVE_EVERY
                if is_idle and not lease.pace.own_open:
                    self._release(lease)
                else:
                    self._save("save", lease)
                    self._release_if_done(lease)

    # What Redis says

    def receive(self, kind: str, name: str, *details: Any) -> None:
        if kind == "forgotten" and name not in self._leases:
            return
        lease = self[name]
        if kind == "granted":
            self._granted(lease, *details)
        elif kind == "forgotten":
            lease.pace.reset()
            lease.applied = 0
            self._scopes.stopped.pop(name, None)
            self._decisions.say(logging.INFO, "Forgot %s, as `scrapy pushback forget` asked", name)
        elif not lease.pace.is_leased:
            return  # Redis gives the next holder all that it needs.
        elif kind == "events":
            with self._announcing_holds(lease):
                self._apply(lease, details[0])
        elif kind == "wanted":
            lease.is_contested = True
            lease.pace.last_wanted[details[0]] = clock.now()
        elif kind == "revoked":
            self._drop(lease)
        self._review(lease)

    def workers_left(self) -> None:
        for lease in self._leases.values():
            lease.pace.keep_only(self._fleet.workers)
        for lease in list(self._active):
            if lease.requested_at is not None:
                self._request(lease)  # Its holder may be among them.
            self._review(lease)

    def drop_all(self) -> None:
        for lease in self._leases.values():
            self._drop(lease)
            lease.pace.leave_fleet()

    def review_all(self) -> None:
        now = clock.now()
        for lease in list(self._leases.values()):
            if lease.waiting_scopes or lease.pace.held_until > now or lease.pace.budget():
                self._review(lease)

    def _granted(
        self, lease: PaceLease, state: str, events: list[str], queued: list[str], holder_died: bool
    ) -> None:
        pace, now = lease.pace, clock.now()
        lease.begin(now, is_contested=bool(queued))
        self._active.add(lease)
        with self._announcing_holds(lease):
            with self._reading(lease):
                screen = partial(self._screen.pace, lease.name)
                reader = StateReader(self._clock, self._fleet.workers, screen)
                pace.acquire(self._fleet.id, state, now, reader)
            lease.saved_waits = lease.waits if state else (0.0, 0.0)
            for batch in events:
                self._apply(lease, batch)
        pace.last_wanted.update(dict.fromkeys(queued, now))
        pace.keep_only(self._fleet.workers)
        # A request may be missing from the state if its sender died or Redis lost the keys.
        pace.floor.arrived_by(now if holder_died else self._fleet.rejoined_at)
        if holder_died and (budget := pace.budget()) and budget.renews_at <= now:
            budget.spend(now)

    def _apply(self, lease: PaceLease, batch: str) -> None:
        lease.applied += 1
        with self._reading(lease):
            lease.pace.apply(batch, clock.now(), self._clock.offset)

    @contextmanager
    def _reading(self, lease: PaceLease) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not self._has_misread:
                self._has_misread = True
                message = "Ignoring what the fleet holds on %s (%s), and going on with our own copy"
                self._decisions.say(logging.WARNING, message, lease.name, error)

    @contextmanager
    def _announcing_holds(self, lease: PaceLease) -> Iterator[None]:
        """Record a decision if what another worker wrote puts the pace on hold."""
        known = max(lease.pace.held_until + 1, clock.now())
        yield
        if lease.pace.held_until > known:
            seconds = lease.pace.held_until - clock.now()
            reason = f"another worker's hold on the host lasts {seconds:.1f} s more"
            self._decisions.record(lease.name, Step(Action.HOLD, "fleet", reason, seconds))

    def _review(self, lease: PaceLease) -> None:
        """Have the gate look at the requests that need a lease. It then calls `reviewed`."""
        scopes, lease.waiting_scopes = lease.waiting_scopes, set()
        for scope in sorted(scopes - {lease.name}):
            # If its requests now have to wait, they have no use for their own lease meanwhile.
            if lease.is_extra and (main := self._leases.get(scope)):
                main.is_needed = False
                main.stop_awaiting()
            self._gate.review(scope)
        self._gate.review(lease.name)

    # What we tell Redis

    def _request(self, lease: PaceLease) -> None:
        lease.requested_at = clock.now()
        self._active.add(lease)
        self._submit("acquire", lease)

    def _release_if_done(self, lease: PaceLease) -> None:
        lease.stop_timer()
        if not (lease.pace.is_leased and lease.is_contested):
            return
        now, due = clock.now(), lease.due()
        if now < self._fleet.fallback.until and not lease.is_extra:
            due = self._fleet.fallback.due(lease, lease, (), due, now)
        ends = lease.ends_at(due, now)
        if self._gate.is_departing(lease.name):
            ends = max(ends, now + DEPARTURE_CHECK)
        if ends <= now:
            self._release(lease)
        elif ends < math.inf:
            self._check_later(lease, ends - now)

    def _check_later(self, lease: PaceLease, seconds: float) -> None:
        def check() -> None:
            lease.timer = None
            self._release_if_done(lease)

        lease.stop_timer()
        lease.timer = call_later(seconds, check)

    def _release(self, lease: PaceLease) -> None:
        self._close(lease)
        # The scheduler may not ask again until its next turn, which would cost another round trip.
        if lease.is_needed_again and not lease.is_extra:
            self._request(lease)
        self._review(lease)

    def _close(self, lease: PaceLease) -> None:
        if lease.pace.is_leased:
            self._save("release", lease)
        self._drop(lease)

    def _drop(self, lease: PaceLease) -> None:
        lease.stop_timer()
        lease.requested_at = None
        lease.pace.give_up_lease()
        self._active.discard(lease)

    def _save(self, verb: str, lease: PaceLease) -> None:
        lease.saved_at, lease.saved_waits = clock.now(), lease.waits
        state = lease.pace.state(lease.saved_at, self._clock.offset, self._clock.uncertainty)
        self._submit(verb, lease, state, lease.applied)
        lease.applied = 0

    def _submit(self, verb: str, lease: PaceLease, text: str = "", applied: int = 0) -> None:
        pace, budget = lease.pace, lease.pace.budget()
        wait = KNOWLEDGE_TTL if pace.has_learned else max(pace.due_at_least() - clock.now(), 0)
        ttl = PACE_TTL + max(min(wait, KNOWLEDGE_TTL), budget.longest_window if budget else 0)
        self._fleet.submit(Operation(verb, lease.name, text, applied, int(ttl)))
