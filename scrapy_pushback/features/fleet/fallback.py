"""The part of each pace that one worker may use while Redis is out of reach.

If N workers each wait N gaps between requests, the average rate is right, but two of them
could still send at the same instant. So under a floor, time is also cut into slots that go
to the workers in rotation. They agree on the slots without talking, because each remembers
the same clock and the same list of workers.

A stated limit is kept by counting each of our requests N times, once for every worker.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from scrapy_pushback.features.fleet.link import FleetClock
from scrapy_pushback.features.fleet.pace_lease import PaceLease
from scrapy_pushback.features.fleet.shared_pace import SharedPace
from scrapy_pushback.pacing.budget import Budget

# A slot consists of a window in which to send, as much again for the request to arrive, and
# the floor. The window is this fraction of the floor, but at least so many seconds.
_WINDOW_FRACTION = 0.1
_LEAST_WINDOW = 0.03


@dataclass(frozen=True, slots=True)
class FallbackQuota:
    rank: int
    """This worker's place in the rotation."""
    workers: int
    learned_gap: float
    """What the fleet had learned. A gap that is learned later is for this worker alone."""
    since: float

    def due(self, pace: SharedPace, now: float) -> float:
        if self.workers == 1:
            return 0.0
        if pace.own_open >= max(1, pace.concurrency // self.workers):
            return math.inf
        gaps = pace.gaps()
        gap = max(pace.least_gap, gaps["latency"], gaps["quota"], self.learned_gap)
        due = max(pace.own_last_send + self.workers * gap, self.since + (self.rank + 1) * gap)
        if pace.quotas:
            # Each of the others may have spent a request since the balance was read.
            spent = pace.quotas.due(pace.last_send, pace.own_open + self.workers - 1)
            due = max(due, spent) if spent < math.inf or pace.own_open else due
        if budget := pace.budget():
            trial = budget.copy()
            self.spend_for_others(trial, now)
            due = max(due, trial.renews_at)
        return due

    def spend_for_others(self, budget: Budget, now: float) -> None:
        for _ in range(self.workers - 1):
            budget.spend(now)

    def next_slot(self, earliest: float, floor: float, offset: float) -> float:
        """Return our first chance to send. Redis's clock was `offset` ahead of ours."""
        if self.workers == 1 or not floor or earliest == math.inf:
            return earliest
        earliest = max(earliest, self.since + floor)
        window = max(floor * _WINDOW_FRACTION, _LEAST_WINDOW)
        slot = floor + 2 * window
        late = (earliest + offset - self.rank * slot) % (self.workers * slot)
        return earliest if late <= window else earliest - late + self.workers * slot


class Fallback:
    """One outage, with the workers as they were when it began."""

    def __init__(
        self, worker: str, fleet: Collection[str], since: float, fleet_clock: FleetClock
    ) -> None:
        self._worker, self._fleet, self._since, self._clock = worker, fleet, since, fleet_clock
        self._quotas: WeakKeyDictionary[PaceLease, FallbackQuota] = WeakKeyDictionary()
        self.until = math.inf
        """When it stops binding. That is unknown until Redis is back."""

    def due(
        self, scope: PaceLease, host: PaceLease, extras: Iterable[PaceLease], due: float, now: float
    ) -> float:
        """Return when a request may go that the paces alone would send at `due`."""
        spaced = max(
            due, now, *(self._quota(each).due(each.pace, now) for each in (scope, *extras))
        )
        floor = max(scope.pace.limits.delay, host.pace.robots_delay)
        quota = self._quota(host if floor == host.pace.robots_delay else scope)
        slot = quota.next_slot(spaced, floor, self._clock.offset)
        return due if slot <= now else min(slot, max(due, self.until))

    def spend_for_others(self, lease: PaceLease, now: float) -> None:
        if budget := lease.pace.budget():
            self._quota(lease).spend_for_others(budget, now)

    def _quota(self, lease: PaceLease) -> FallbackQuota:
        if lease not in self._quotas:
            pace, worker = lease.pace, self._worker
            # In a scope that this worker has not been in, it must assume that all others are.
            ids = sorted(
                {worker, *(pace.last_wanted if worker in pace.last_wanted else self._fleet)}
            )
            learned = pace.gaps()["learned_limit"]
            self._quotas[lease] = FallbackQuota(ids.index(worker), len(ids), learned, self._since)
        return self._quotas[lease]
