"""The delay that a host's latency asks for: latency / target concurrency.

It follows the running mean, so that ordinary scatter costs no speed. A spike, which is a
sample far outside the usual spread, raises the delay at once. From there, as from the start
delay, each healthy answer takes it halfway back.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.records import Attempt, Limits
from scrapy_pushback.pacing.tuning import TUNING

SHORTEST_LATENCY = 1e-4
# Responses in an average. Fewer follow noise, and more lag behind a real change.
SAMPLES = 24
# Before so many responses, a quick page is no scatter around a mean, and earns no credit.
_SETTLED = 8
# Standard deviations above the usual latency that make a spike.
_SPIKE = 4.0
# Gaps that can be made up for.
_MOST_CREDIT = 16


@dataclass(slots=True)
class LatencyDelay:
    gap: float = 0.0
    samples: int = 0
    mean: float = 0.0
    log_mean: float = 0.0
    """Latencies scatter by factors, so the spread is kept in logarithms."""
    log_variance: float = 0.0
    credit: float = 0.0
    """Seconds by which recent requests went later than their latencies asked for, or sooner."""

    def sent(self, since_last: float, limits: Limits) -> None:
        most = _MOST_CREDIT * self.mean / limits.target_concurrency
        self.credit = min(max(self.credit + since_last - self.gap, min(self.credit, 0.0)), most)

    def spacing(self, in_flight: int, limits: Limits) -> float:
        """Return the gap before the next request.

        The gap is a mean. A page that is slower than that puts the next request off, and one that
        is quicker brings it forward, provided that it keeps the open requests within the target.
        """
        # No timer can keep so short a gap, and the cap on open requests keeps the target by itself.
        if self.gap < TUNING.timer_slack and limits.concurrency <= limits.target_concurrency:
            return 0.0
        if in_flight + 1 > limits.target_concurrency:
            return self.gap - min(self.credit, 0.0)
        return max(self.gap - self.credit, self.gap * in_flight / limits.target_concurrency)

    def raise_to(self, latency: float, limits: Limits) -> None:
        """Take a first page's latency even from an error, since there is no other yet."""
        self.gap = max(self.gap, min(latency / limits.target_concurrency, limits.max_delay))

    def follow(self, attempt: Attempt, limits: Limits, concurrency: int) -> None:
        latency = max(attempt.latency, SHORTEST_LATENCY)
        # Each redirect hop has waited out a delay of its own, which counts toward this one.
        waited = attempt.hops * self.gap * limits.target_concurrency
        latency = max(latency / (attempt.hops + 1), latency - waited)

        deviation = math.log(latency) - self.log_mean
        is_outlier = deviation**2 > _SPIKE**2 * self.log_variance
        self.samples = min(self.samples + 1, SAMPLES)
        weight = 1 / self.samples
        self.mean += (latency - self.mean) * weight
        self.log_mean += deviation * weight
        self.log_variance = (1 - weight) * (self.log_variance + weight * deviation**2)

        usual = self.mean
        if concurrency <= limits.target_concurrency:
            # The cap on open requests keeps the target by itself. Spacing them by the mean as
            # well would leave connections idle after every quick page.
            usual = math.exp(self.log_mean - 2 * self.log_variance**0.5)
        if is_outlier and deviation > 0:
            usual = max(usual, latency)
        target = usual / limits.target_concurrency
        self.gap = min(max(target, (self.gap + target) / 2), limits.max_delay)
        if concurrency > limits.target_concurrency and self.samples >= _SETTLED:
            # The request has waited out the usual latency, and now its own is known.
            self.credit += target - latency / limits.target_concurrency
        self.credit = max(self.credit, self.gap - limits.max_delay)
