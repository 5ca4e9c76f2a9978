"""A limiter that could have accepted what a site did, and the failures that it explains.

A limiter compares a *load* with its size. The load depends on one number alone: a window's count
on its length, and a bucket's level on its rate. So a few dozen *meters* replay the log, and each
finds the highest load that was accepted. A limiter of just that size explains every failure that
came at a higher load. The meters are in the three files that end in _meters.py.

A candidate's `prior` is the share of all limited sites that run one like it. The figures are
rough, and the answers soon outweigh them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from scrapy_pushback.pacing.limiters import Kind, Limiter
from scrapy_pushback.pacing.tuning import TUNING

LENGTHS: dict[float, float] = {
    **dict.fromkeys((3, 4, 6, 8, 12, 25, 40, 45, 90, 180, 1200, 2700), 0.004),
    **dict.fromkeys((2, 15, 20, 120, 600, 900, 1800), 0.02),
    **dict.fromkeys((5, 30, 300, 3600), 0.05),
    1: 0.17,
    10: 0.16,
    60: 0.28,
}
"""The seconds that people choose for a window or a ban, and how often."""
KINDS = {
    Kind.BUCKET: 0.3,
    Kind.FIXED_WINDOW: 0.12,
    Kind.CLOCK_WINDOW: 0.08,
    Kind.SLIDING_WINDOW: 0.2,
    Kind.STRICT_WINDOW: 0.08,
    Kind.CONNECTIONS: 0.1,
}
# A limiter that is not exact is tried at so many sizes or up to twice as many, each that much below
# the last. It may refuse little until the load is several tenths above its size.
INEXACT_SIZES, _INEXACT_STEP, _CLEAR_EXCESS = 12, 1.12, 1.5
STEEPNESSES = (1, 4, 16)
# Requests a second. Limits scatter around the first by factors of the second.
_USUAL_RATE, _RATE_SPREAD = 3.0, 4.5


class Sample(NamedTuple):
    """The log, as the limiter behind one way of failing would have seen it."""

    accepted: list[float]
    failed: list[float]
    """Only the latest are evidence. In a set of failures, bit n stands for the nth of these."""
    arrivals: list[float]
    """All requests, with the earlier failures too."""
    accepted_levels: bytes
    failed_levels: bytes
    repeats: int
    """The set of failures whose pages had failed alike before, with nothing else to blame."""
    since: float
    """The evidence begins here. Earlier requests only add to the loads."""
    changed_at: float
    """When the limit last fell. A bucket's level is unknown then, as it filled at another rate."""

    @property
    def recent(self) -> list[float]:
        """The accepted requests that are evidence."""
        return self.accepted[bisect_left(self.accepted, self.since) :]


Load = Callable[[float, float], float]
"""Returns the load of the request sent at a moment, had it arrived so many seconds late."""


class Candidate(NamedTuple):
    limiter: Limiter
    prior: float
    explains: int
    """The set of failures that it would have refused."""
    overloads: int = 0
    """How many requests it would have refused that were accepted."""
    shows_the_kind: bool = True
    """Otherwise the limiter is only a safe way to keep within the site's."""


def density(value: float, usual: float, spread: float) -> float:
    """Return the share of a log-normal distribution for each unit of the value's logarithm."""
    sigma = math.log(spread)
    return math.exp(-((math.log(value / usual) / sigma) ** 2) / 2) / sigma / math.sqrt(math.tau)


def share_of_rates(low: float, high: float) -> float:
    return math.log(high / low) * density(math.sqrt(low * high), _USUAL_RATE, _RATE_SPREAD)


def beta_binomial(a: float, b: float, failures: int, accepted: int) -> float:
    """Return how likely these answers are, if some share fails and we don't know which."""
    ln = math.lgamma
    after = ln(a + failures) + ln(b + accepted) - ln(a + b + failures + accepted)
    return math.exp(after - (ln(a) + ln(b) - ln(a + b)))


def edge_likelihood(sample: Sample, explains: int, size: float, load: Load, doubt: float) -> float:
    """Return how likely the answers are to the requests that came at a limiter's very edge.

    A meter takes each to have arrived up to `doubt` seconds early or late, whichever suits its
    answer. If that were free, a limiter at just our own steady pace would explain every stray
    failure. So some unknown share of them is taken to get through.
    """
    explained = (at for index, at in enumerate(sample.failed) if explains >> index & 1)
    unlucky = sum(load(at, doubt) <= size for at in explained)
    lucky = unlucky and sum(load(at, -doubt) > size for at in sample.recent)
    return beta_binomial(1, 1, unlucky, lucky) if lucky else 1.0


def _at_least(loads: Sequence[float], threshold: float) -> int:
    return sum(1 << index for index, load in enumerate(loads) if load >= threshold)


def exact_sizes(highest: float, failed: Sequence[float]) -> Iterator[tuple[float, float, int]]:
    """Yield the ranges of sizes that explain the most failures, and those failures."""
    above = sorted({load for load in failed if load > highest})
    for low, high in pairwise([highest, *above[:2], *above[2:][-1:]]):
        yield low, high, _at_least(failed, high)


def inexact_sizes(
    served: Sequence[float], refused: Sequence[float], steepnesses: Sequence[float]
) -> Iterator[tuple[float, float, float, int, int]]:
    """Yield limiters that refuse only some of an excess, as ranges of sizes with their evidence.

    Above its size, one accepts a request with the chance `(size / load) ** steepness`.
    """
    served, ordered = sorted(served), sorted(refused)
    logs = [0.0, *accumulate(map(math.log, served))]
    # One burst can bring most of the refusals, at loads that are far above the limiter's size.
    lowest, highest = ordered[len(ordered) // 10] / _CLEAR_EXCESS, ordered[len(ordered) * 3 // 4]
    steps = math.ceil(math.log(highest / lowest, _INEXACT_STEP))
    steps = min(max(steps, INEXACT_SIZES), 2 * INEXACT_SIZES)
    sizes = [highest * _INEXACT_STEP**-power for power in range(steps, -1, -1)]
    for size, above in pairwise(sizes):
        first = bisect_right(served, size)
        overloads = len(served) - first
        excess = logs[-1] - logs[first] - overloads * math.log(size)
        likelihood = sum(
            math.prod(1 - (size / load) ** steepness for load in refused if load > size)
            * math.exp(-steepness * excess)
            for steepness in steepnesses
        ) / len(steepnesses)
        if likelihood:
            yield size, above, likelihood, _at_least(refused, size), overloads


def connection_caps(sample: Sample, latency: float) -> Iterator[Candidate]:
    """Our count of open requests and the server's differ for an instant, so no cap is exact."""
    for cap in {level - 1 for level in sample.failed_levels[-3:] if level > 1}:
        explains = _at_least(sample.failed_levels, cap + 1)
        overloads = sum(level > cap for level in sample.accepted_levels)
        prior = KINDS[Kind.CONNECTIONS] / (cap + 1) * 0.1**overloads
        yield Candidate(
            Limiter(Kind.CONNECTIONS, cap, max(latency, TUNING.jitter)), prior, explains
        )
