"""A pace that is handed from worker to worker.

One worker at a time holds the pace's lease, and only that one sends. Every answer is applied
to the holder's copy exactly once: directly if the holder got it, and otherwise as an event
that the worker who got it publishes. So the fleet is paced by the code that paces one
process, and learns from all of its requests.

A worker without the lease keeps its last copy, to judge its own answers by.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import fields
from typing import Any, NamedTuple

from scrapy_pushback.features.fleet import wire
from scrapy_pushback.features.fleet.floors import Floors
from scrapy_pushback.features.fleet.link import FleetClock
from scrapy_pushback.pacing.budget import Budget
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt, Limits, Reaction, Step
from scrapy_pushback.pacing.stored import restore, snapshot, take_over
from scrapy_pushback.pacing.timing import COLD_AFTER
from scrapy_pushback.protocol.verdict import Answer, Verdict

# Seconds after which a worker that has stopped asking no longer counts as crawling the host.
_IDLE_AFTER = 60.0
_INSTANT = 1e-6


class StateReader(NamedTuple):
    """What it takes to read a state."""

    clock: FleetClock
    workers: Container[str]
    """Those that are running."""
    screen: Callable[[Any], Any]
    """Returns the part of an earlier run's pace that binds under our settings."""


class SharedPace(HostPace):
    """`offset` is always how far the fleet's clock is ahead of ours, give or take `uncertainty`."""

    def __init__(
        self,
        pace: HostPace,
        budget: Callable[[], Budget | None],
        on_hold: Callable[[], None],
        obeys_robots: bool,
    ) -> None:
        for field in fields(pace):
            setattr(self, field.name, getattr(pace, field.name))
        self.budget = budget
        """Returns what is spent of the scope's stated limit, which travels with the pace."""
        self._on_hold = on_hold
        self._may_know_of_more_spent = True
        self.is_leased = False
        self.own_open = pace.in_flight
        self.own_last_send = pace.last_send if pace.in_flight else -math.inf
        self.floors = Floors(pace, obeys_robots=obeys_robots)
        self.last_wanted: dict[str, float] = {}
        """When each worker last asked for the lease."""
        self._worker = ""
        """The ID under which the fleet counts our open requests, if it does."""
        self._open: dict[str, int] = {}
        self._unpublished: list[wire.PaceEvent] = []
        self._published_waits: tuple[float, ...] = self._waits()

    @property
    def has_learned(self) -> bool:
        return self.has_learned_limit

    def has_news(self, now: float) -> bool:
        """Whether a worker that began from nothing could be less polite than this one."""
        budget = self.budget()
        is_recent = self.own_open > 0 or self.due_at_least() > now - _IDLE_AFTER
        return is_recent or self.has_learned or (budget is not None and not budget.is_unused(now))

    def due_at_least(self) -> float:
        """Return the end of the waits that outlast every open request."""
        windows = self.quotas.windows.values() if self.quotas else ()
        waits = (self.held_until, self.paused_until, self.last_send + self.gap)
        return max(*waits, *(window.ends for window in windows))

    def reset(self) -> None:
        """Drop all that was learned, waited for or spent. Only the floor stays."""
        arrival = self.floor.last_arrival
        self.controller.paused_until = 0.0
        take_over(self, snapshot(HostPace(self.limits), running=True), 0.0)
        self.floor.arrived_by(arrival)
        self._unpublished = [each for each in self._unpublished if each[0] == "release"]
        if budget := self.budget():
            budget.load({})

    def set_limits(self, limits: Limits) -> None:
        self.floors.limits = limits
        self._take_lowest_floor()

    def set_robots_delay(self, seconds: float) -> None:
        self.floors.robots_delay = seconds
        self._take_lowest_floor()

    def _take_lowest_floor(self) -> None:
        self.floors.keep_only(self.last_wanted.keys() - {self._worker})
        limits, robots_delay = self.floors.lowest()
        super().set_limits(limits)
        super().set_robots_delay(robots_delay)

    def send(self, attempt: Attempt, now: float, luck: float = 0.0) -> None:
        super().send(attempt, now, luck)
        self.own_open += 1
        self.own_last_send, self.floors.luck = now, luck
        if self.is_leased:
            self._open[self._worker] += 1

    def _needs_probe(self, now: float) -> bool:
        # Connecting delays a request by an unknown time, and each worker has to connect.
        is_cold = now - self.own_last_send > COLD_AFTER and self.least_gap > 0
        return is_cold or super()._needs_probe(now)

    def release(self, attempt: Attempt) -> None:
        self.own_open -= 1
        if self.is_leased:
            self._open[self._worker] -= 1
        self.record("release", self._worker, attempt.copy())
        super().release(attempt)

    def obey(self, attempt: Attempt, answer: Answer, now: float) -> Step | None:
        self.record("obey", attempt.copy(), answer, now)
        return super().obey(attempt, answer, now)

    def hold(self, seconds: float, cause: str, now: float) -> Step | None:
        step = super().hold(seconds, cause, now)
        self._on_hold()
        return step

    def answered(self, attempt: Attempt, answer: Answer, now: float) -> Reaction:
        self.record("answered", attempt.copy(), answer, now)
        is_page = answer.verdict is Verdict.HEALTHY and not attempt.is_robots
        self.floors.own.answered(attempt.sent, now, is_page=is_page)
        return super().answered(attempt, answer, now)

    def acquire(self, worker: str, state: str | None, now: float, reader: StateReader) -> None:
        """Become the holder. If `state` is unreadable, keep our own copy and raise ValueError."""
        self._open = {}
        self._offer_budget(now)
        try:
            if state:
                self._read_state(state, now, reader)
        finally:
            if worker != self._worker or worker not in self._open:
                self._open[worker] = self.own_open
                self._unpublished = [each for each in self._unpublished if each[0] != "release"]
            self._worker, self.is_leased = worker, True
            self.last_wanted[worker] = now
            self.in_flight = sum(self._open.values())
            events, self._unpublished = self._unpublished, []
            self._apply(events, now)

    def state(self, now: float, offset: float, uncertainty: float) -> str:
        """Return the text from which the next holder goes on."""
        self.last_wanted[self._worker] = now
        idle_after = _IDLE_AFTER + 2 * len(self.last_wanted) * self.gap
        self.last_wanted = {w: at for w, at in self.last_wanted.items() if now - at < idle_after}
        floors = self.floors
        floors.confirm_robots_delay(now, now + idle_after)
        self._take_lowest_floor()
        self._published_waits = self._waits()
        robots = floors.fleet_robots_delay, floors.fleet_robots_expiry
        handover = wire.Handover(
            self._open,
            self.last_wanted,
            *robots,
            uncertainty,
            self.budget(),
            floors.of_all(self._worker),
        )
        return wire.write_state(snapshot(self, offset, running=True), handover, now, offset)

    def give_up_lease(self) -> None:
        self.is_leased = False
        self.in_flight = self.own_open

    def leave_fleet(self) -> None:
        """Redis may have lost the pace, so what we know of it counts as unpublished again."""
        self._may_know_of_more_spent = True
        self.give_up_lease()
        self._worker, self._unpublished, self._published_waits = "", [], ()

    def keep_only(self, workers: Container[str]) -> None:
        """Stop counting all other workers and their open requests."""
        self.last_wanted = {w: at for w, at in self.last_wanted.items() if w in workers}
        self._take_lowest_floor()
        if self.is_leased:
            self._open = {w: n for w, n in self._open.items() if w in workers or w == self._worker}
            self.in_flight = sum(self._open.values())

    def events(self, now: float, offset: float) -> str | None:
        """Return what this worker has yet to publish for the holder, if anything."""
        if self.is_leased:
            return None
        self._offer_budget(now)
        if (waits := self._waits()) != self._published_waits:
            self._published_waits = waits
            self._unpublished.append(("waits", *waits))
        events, self._unpublished = self._unpublished, []
        return wire.write_events(events, now, offset) if events else None

    def apply(self, events: str, now: float, offset: float) -> None:
        self._apply(wire.read_events(events, now, offset), now)

    def record(self, *event: Any) -> None:
        """Keep an event for the holder, if that is another worker."""
        if self._worker and not self.is_leased:
            self._unpublished.append(event)

    def _offer_budget(self, now: float) -> None:
        if self._may_know_of_more_spent and (budget := self.budget()) and not budget.is_unused(now):
            self._unpublished.append(("spent", budget.copy()))
        self._may_know_of_more_spent = False

    def _waits(self) -> tuple[float, float, float, float]:
        """The facts behind the floor and the hold. Two copies of them merge in any order."""
        return self.floor.last_arrival, self.floor.pages.quickest, self.held_since, self.held_until

    def _read_state(self, state: str, now: float, reader: StateReader) -> None:
        uncertainty = reader.clock.uncertainty
        saved, handover, offset = wire.read_state(state, now, reader.clock.offset, uncertainty)
        if not any(worker in reader.workers for worker in handover.last_wanted):
            saved = reader.screen(saved)
        own_waits = self._waits()
        brought = snapshot(self) if self.has_learned and not self._worker else None
        take_over(self, saved, offset, now=now)
        if brought and not self.has_learned:  # We have it from a store that the others lack.
            restore(self, brought, now=now)
        if handover.budget and (budget := self.budget()):
            budget.load(handover.budget.dump())
        self.floor.arrived_by(self.floor.last_arrival + uncertainty + handover.uncertainty)
        self._merge_waits(*own_waits)
        self.last_wanted, self._open = handover.last_wanted, handover.open_requests
        floors = self.floors
        floors.others, floors.fleet_robots_expiry = handover.floors, handover.robots_expiry
        floors.fleet_robots_delay = handover.robots_delay if now < handover.robots_expiry else 0.0
        self._take_lowest_floor()

    def _merge_waits(self, arrival: float, quickest: float, since: float, until: float) -> None:
        self.floor.arrived_by(arrival)
        self.floor.pages.quickest = min(self.floor.pages.quickest, quickest)
        # Each clock conversion moves a hold's end a little. One that the last send has
        # already waited out must not count as new for that.
        if until > max(self.held_until, self.last_send + _INSTANT):
            self.held_since, self.held_until = since, until

    def _apply(self, events: list[wire.PaceEvent], now: float) -> None:
        released: dict[float, int] = {}
        for kind, *details in events:
            if kind == "waits":
                self._merge_waits(*details)
            elif kind == "spent" and (budget := self.budget()):
                budget.merge(details[0])
            elif kind == "corrected" and (budget := self.budget()):
                budget.correct(*details)
            elif kind == "release":
                worker, attempt = details
                if self._open.get(worker, 0) > 0:
                    self._open[worker] -= 1
                    super().release(attempt)
                    released[attempt.sent] = attempt.in_flight
            elif kind == "obey":
                super().obey(*details)
            elif kind == "answered":
                attempt, answer, moment = details
                # Requests that we sent while the event was on its way knew nothing of it, so
                # a slowdown that it causes has to begin after them.
                moment = max(moment, self.last_send + _INSTANT)
                attempt.in_flight = released.get(attempt.sent, attempt.in_flight)
                super().answered(attempt, answer, moment)
