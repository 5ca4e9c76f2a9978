"""List the buckets and rates that could have given the answers in a log. See candidates.py."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, pairwise
from operator import sub

from scrapy_pushback.pacing.candidates import (
    KINDS,
    STEEPNESSES,
    Candidate,
    Sample,
    beta_binomial,
    density,
    exact_sizes,
    inexact_sizes,
    share_of_rates,
)
from scrapy_pushback.pacing.limiters import Kind, Limiter, even_rate
from scrapy_pushback.pacing.tuning import TUNING

_NO_BURST = 0.1
_PLAIN = 0.1
# Seconds for which a plain rate's meters remember a request.
_MEMORIES = (1, 3, 10, 40)
_USUAL_BURST, _BURST_SPREAD = 15.0, 3.5
_LEAST_BURST = 1.5  # A smaller bucket is an even rate.
# Seconds. Few buckets take longer to fill.
_LONG_REFILL = 60.0
# A bucket is tried at so many rates.
_BUCKET_METERS = 20
_FINER_METERS = 11  # These lie around the rate that comes closest.
_FINEST_STEP = 1.0005  # A bisection ends when its two rates are within this factor.


def plain_rates(sample: Sample) -> Iterator[Candidate]:
    """Yield the fallback that assumes no model: the faster we have been, the more is refused.

    The load is the rate of an even pace that would leave the same exponentially fading count.
    Refused requests count too, since a load shedder accepts no more however many are sent.
    """
    accepted, latest = sample.accepted, sample.arrivals[-1]
    before = [bisect_left(accepted, at) for at in sample.failed]
    first = max(1, bisect_left(accepted, sample.since))
    if len(set(before)) > 2:  # The first burst says nothing of a rate that has to last.
        first = max(first, before[0])
    for memory in _MEMORIES:
        loads = _fading_rates(sample.arrivals, memory)
        served, refused = ([loads[at] for at in each] for each in (accepted[first:], sample.failed))
        for rate, above, likelihood, explains, overloads in inexact_sizes(
            served, refused, STEEPNESSES
        ):
            prior = _PLAIN / len(_MEMORIES) * share_of_rates(rate, above) * likelihood
            fading = memory * math.log(max(1.0, loads[latest] / rate))
            # To wait any longer for the load to fade would cost more than a refusal.
            fading = min(fading, TUNING.refusal_price / rate)
            yield Candidate(even_rate(1 / rate, latest + fading), prior, explains, overloads)


def _fading_rates(arrivals: list[float], memory: float) -> dict[float, float]:
    count, last, rates = -1.0, arrivals[0], {}
    for at in arrivals:
        count, last = (count + 1) * math.exp((last - at) / memory), at
        rates[at] = 1 / memory / math.log1p(1 / (count + 1e-99))
    return rates


def buckets(sample: Sample, *, is_limited: bool) -> Iterator[Candidate]:
    """The evidence of a limit that has fallen begins with a refusal, when its bucket is spent."""
    first = bisect_left(sample.accepted, sample.changed_at)
    sample = sample._replace(accepted=sample.accepted[first:])
    if len(sample.accepted) > 1:
        yield from _buckets(sample, is_spent=False)
        if is_limited and sample.failed[0] < sample.accepted[0]:
            yield from _buckets(sample, is_spent=True)


def _buckets(sample: Sample, *, is_spent: bool) -> Iterator[Candidate]:
    accepted, start = sample.accepted, min(sample.accepted[0], sample.failed[0])
    before = [bisect_left(accepted, at) for at in sample.failed]
    first = bisect_left(accepted, sample.since)
    times = [start, *accepted]
    steps = list(map(sub, accepted, times))
    # Only the first failure of a run has to be the bucket's. The others may be a ban's.
    openers = [before.index(count) for count in set(before)]

    @cache
    def meter(rate: float) -> tuple[list[float], list[float], float]:
        """Return the level at each accepted request and at each failure, and the highest."""
        spent, levels = 0.0, _levels(steps, rate, 0.0)
        if is_spent:
            # It began as full as it can have been, without holding more than it has shown since.
            overdrawn = max(accumulate(1 - step * rate for step in steps))
            spent = max(*levels, _LEAST_BURST) - max(overdrawn, 0.0)
            levels = _levels(steps, rate, spent)
        refused = [
            (levels[count - 1] if count else spent) - (at - times[count]) * rate + 1
            for at, count in zip(sample.failed, before, strict=True)
        ]
        highest = max(levels[first:], default=1) - TUNING.jitter * rate
        return levels, refused, max(highest, _LEAST_BURST)

    def shortfall(rate: float) -> float:
        _, refused, highest = meter(rate)
        return sum(max(0.0, 1 - refused[index] / highest) for index in openers)

    def explains_latest(rate: float) -> bool:
        _, refused, highest = meter(rate)
        return refused[max(openers)] > highest

    rates = _bucket_rates(accepted, sample.failed, before)
    best = min(range(len(rates) - 2, 0, -1), key=lambda index: shortfall(rates[index]))
    low, high = rates[best - 1], rates[best + 1]
    finer = (low * (high / low) ** (part / _FINER_METERS) for part in range(1, _FINER_METERS))
    rates = sorted({*rates, *finer})
    if all(map(shortfall, rates)):
        # After a long run just above a bucket's rate, only a narrow range of rates explains both
        # the latest refusal and the earlier ones. It lies just below the fastest that explains the
        # latest.
        rates = sorted({*rates, *_close_in(rates, explains_latest)})
    for slower, rate, faster in zip(rates, rates[1:], rates[2:], strict=False):
        levels, refused, highest = meter(rate)
        for size, above, explains in exact_sizes(highest, refused):
            sizes = math.log(above / size) * density(size, _USUAL_BURST, _BURST_SPREAD)
            prior = KINDS[Kind.BUCKET] * share_of_rates(slower, faster) / 2 * sizes
            prior *= 0.5 ** sum(map(above.__le__, levels[first:]))
            prior /= 1 + (size / rate / _LONG_REFILL) ** 3
            limiter = Limiter(Kind.BUCKET, size, size / rate, accepted[-1] + levels[-1] / rate)
            yield Candidate(limiter, prior, explains)


def _levels(steps: list[float], rate: float, level: float) -> list[float]:
    levels = []
    for step in steps:
        level -= step * rate
        level = level + 1 if level > 0 else 1.0
        levels.append(level)
    return levels


def _close_in(rates: list[float], holds: Callable[[float], bool]) -> Iterator[float]:
    """Yield the rates that a bisection tries in search of the fastest for which a test holds."""
    edges = [(low, high) for low, high in pairwise(rates) if holds(low) and not holds(high)]
    for low, high in edges[-1:]:
        while high > low * _FINEST_STEP:
            middle = math.sqrt(low * high)
            yield middle
            low, high = (middle, high) if holds(middle) else (low, middle)


def _bucket_rates(accepted: list[float], failed: list[float], before: list[int]) -> list[float]:
    """Return a coarse range of rates, and more where the failures point.

    A bucket is empty whenever it refuses. So between two refusals it has accepted what it
    earned, give or take a token.
    """
    slowest = 0.25 / max(accepted[-1] - accepted[0], failed[-1] - accepted[0], 1.0)
    slowest = max(slowest, len(accepted) * slowest / 8)
    few = min(len(accepted) - 1, 4)
    fastest = few / max(min(map(sub, accepted[few:], accepted)), TUNING.jitter)
    ratio = max(fastest / slowest, 2.0) ** (1 / _BUCKET_METERS)
    rates = {slowest * ratio**power for power in range(_BUCKET_METERS + 2)}
    empty = list(dict(zip(before, failed, strict=True)).items())
    for count, at in {*empty[:-1][:1], *empty[-3:-1]}:
        earned, seconds = empty[-1][0] - count, empty[-1][1] - at
        if seconds > 0:
            rates |= {(earned + part) / seconds for part in (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9)}
    return sorted(rates)


def even_rates(sample: Sample) -> Iterator[Candidate]:
    """Here the load is the rate from one request to the next."""
    accepted, jitter = sample.accepted, TUNING.jitter
    recent = accepted[max(0, bisect_left(accepted, sample.since) - 1) :]
    gaps = list(map(sub, recent[1:], recent))
    refused = [
        1 / max(at - accepted[count - 1], jitter) if count else 0.0
        for at in sample.failed
        for count in [bisect_left(accepted, at)]
    ]
    shortest = min(gaps, default=math.inf)
    highest = 1 / (shortest + jitter) if gaps else max(refused) / 8
    for low, high, explains in exact_sizes(highest, refused):
        # Of the requests at the limiter's very edge, the jitter lets some unknown share through.
        lucky = sum(gap <= 1 / high + jitter / 2 for gap in gaps)
        edge = min(1 / high - jitter / 2, shortest)
        unlucky = sum(load >= high and 1 / load > edge for load in refused)
        doubt = beta_binomial(1, 1, unlucky, lucky) if lucky else 1.0
        edges = [low * (high / low) ** (part / 4) for part in range(5)]
        for rate, above in pairwise(edges if low * jitter < 0.1 else ()):
            limiter = Limiter(Kind.BUCKET, 1, 1 / rate, accepted[-1] + 1 / rate)
            yield Candidate(limiter, _NO_BURST * doubt * share_of_rates(rate, above), explains)
