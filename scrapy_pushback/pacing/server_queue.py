"""How many requests a host can work on at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.latency import SAMPLES, SHORTEST_LATENCY, LatencyDelay
from scrapy_pushback.pacing.records import Attempt

# So few open requests are not suspected of making a queue.
_FEW = 3
# Latency over the unloaded latency at which the server is suspected of queueing.
_QUEUEING = 1.7


@dataclass(slots=True)
class ServerQueue:
    """A host that accepts any number of requests, but makes them wait for a few workers.

    Beyond that number, latency grows with the requests in flight and throughput does not.
    Latency also grows for other reasons, such as heavier pages, so a rise only starts an
    experiment: fewer requests are kept open, and the cap stays only if latency falls nearly
    in proportion. The opposite experiment, ever more rarely, finds a server that has grown.
    """

    cap: int = 0
    """Open requests, or 0 while the server is not known to queue."""
    unloaded: float = math.inf
    """The logarithm of the latency without a queue."""
    since: float = -math.inf
    """Requests sent before this moment belong to the previous round of samples."""
    samples: int = 0
    log_latencies: float = 0.0
    log_levels: float = 0.0
    rounds: int = 0
    """Since the cap last changed for good."""
    before: tuple[int, float, float] | None = None
    """During an experiment: the earlier cap, open requests and logarithm of the latency."""

    def follow(self, attempt: Attempt, usual: LatencyDelay, now: float) -> None:
        """Take in a healthy answer. `usual` has taken it in already."""
        if attempt.sent < self.since:
            return
        if self.unloaded == math.inf:
            if attempt.in_flight <= _FEW:
                return
            self.unloaded = usual.log_mean  # Hardly any request so far can have met a queue.
        self.samples += 1
        self.log_latencies += math.log(max(attempt.latency, SHORTEST_LATENCY))
        self.log_levels += math.log(attempt.in_flight)
        # The more latencies scatter, the more of them it takes to see a change.
        needed = SAMPLES * (1 + 2 * min(usual.log_variance, 1))
        if self.samples >= max(needed, self.cap):
            latency = self.log_latencies / self.samples
            self._end_round(math.exp(self.log_levels / self.samples), latency)
            self.since, self.samples, self.log_latencies, self.log_levels = now, 0, 0.0, 0.0

    def _end_round(self, level: float, latency: float) -> None:
        if self.before and not self._end_experiment(level, latency, *self.before):
            return
        self.unloaded = min(self.unloaded, latency)
        slowdown = math.exp(latency - self.unloaded)
        self.rounds += 1
        if slowdown > _QUEUEING and level > _FEW:
            self.before = self.cap, level, latency
            self.cap = max(2, round(level * max(0.5, 1.2 / slowdown)))
        elif level > self.cap - 1 > 0 and (self.rounds.bit_count() == 1 or not self.rounds % 32):
            self.before = self.cap, level, latency
            self.cap += (self.cap + 1) // 2

    def _end_experiment(
        self, level: float, latency: float, old_cap: int, old_level: float, old_latency: float
    ) -> bool:
        """Keep the new cap or go back to the old one. Return whether it was kept."""
        self.before = None
        was_raised = 0 < old_cap < self.cap
        # By Little's law, latency in proportion to the open requests is equal throughput.
        change = math.log(level / old_level)
        is_queue = abs(change) > 0.1 and (latency - old_latency) / change > 0.6
        if not is_queue:
            self.unloaded = max(self.unloaded, latency)
        if is_queue == was_raised:
            self.cap = old_cap
            return False
        self.rounds = 0
        return True
