"""The floors of the workers that share one pace, where their settings differ.

The pace has the lowest of them, which so holds between any two requests. A worker with a higher
one keeps that between its own requests, and holds no lease meanwhile.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from copy import deepcopy
from dataclasses import replace

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits


class Floors:
    def __init__(self, pace: HostPace, *, obeys_robots: bool) -> None:
        self.limits = pace.limits
        """What this worker's settings say."""
        self.robots_delay = pace.robots_delay
        """What this worker has read."""
        self.fleet_robots_delay = 0.0
        self.fleet_robots_expiry = 0.0
        """When that stops binding, unless a worker that has read it confirms it."""
        self.others: Mapping[str, tuple[float, bool]] = {}
        """Each other worker's fixed delay, and whether it obeys robots.txt."""
        self.own = deepcopy(pace.floor)
        """It counts from this worker's requests alone."""
        self.luck = 0.0
        self._obeys_robots = obeys_robots

    def keep_only(self, workers: Container[str]) -> None:
        self.others = {worker: each for worker, each in self.others.items() if worker in workers}

    def of_all(self, worker: str) -> dict[str, tuple[float, bool]]:
        return {**self.others, worker: (self.limits.delay, self._obeys_robots)}

    def confirm_robots_delay(self, now: float, until: float) -> None:
        if now >= self.fleet_robots_expiry:
            self.fleet_robots_delay = 0.0
        # A delay that stops the host would also keep the others from reading robots.txt.
        if self.fleet_robots_delay <= self.robots_delay <= self.limits.max_wait:
            self.fleet_robots_delay, self.fleet_robots_expiry = self.robots_delay, until

    def lowest(self) -> tuple[Limits, float]:
        """Return the limits and the robots delay for the pace."""
        own, robots, others = self.limits, self._binding_robots_delay(), self.others.values()
        delay = min([own.delay, *(delay for delay, _ in others)])
        # Only the pace can stop a host for its delay.
        is_kept = robots > own.max_wait or all(obeys for _, obeys in others)
        return own if delay == own.delay else replace(own, delay=delay), robots if is_kept else 0.0

    def delay_due(self, pace: HostPace) -> float:
        """Return when this worker's fixed delay has passed, if that is longer than the pace's."""
        own = self.limits
        is_longer = own.delay > pace.limits.delay
        return self.own.due(own.delay * (1 + own.jitter * self.luck)) if is_longer else 0.0

    def robots_due(self, pace: HostPace) -> float:
        delay = self._binding_robots_delay()
        return self.own.due(delay) if delay > pace.robots_delay else 0.0

    def _binding_robots_delay(self) -> float:
        return max(self.robots_delay, self.fleet_robots_delay if self._obeys_robots else 0.0)
