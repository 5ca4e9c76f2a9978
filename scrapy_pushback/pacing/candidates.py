"""List the limiters that could have accepted what a site did, and the failures that each explains.

A limiter compares a *load* with its size. The load depends on one number alone: a window's count
on its length, and a bucket's level on its rate. So a few dozen *meters* replay the log, and each
finds the highest load that was accepted. A limiter of just that size explains every failure that
came at a higher load.

A candidate's `prior` is the share of all limited sites that run one like it. The figures are
rough, and the answers soon outweigh them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from operator import sub
from typing import NamedTuple

from scrapy_pushback.pacing.limiters import Kind, Limiter, even_rate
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
_COMMON = 0.02
_KINDS = {
    Kind.BUCKET: 0.3,
    Kind.FIXED_WINDOW: 0.12,
    Kind.CLOCK_WINDOW: 0.08,
    Kind.SLIDING_WINDOW: 0.2,
    Kind.STRICT_WINDOW: 0.08,
    Kind.CONNECTIONS: 0.1,
}
_NO_BURST = 0.1
_PLAIN = 0.01
_SHARED, _SHARED_LENGTHS = 0.05, (10, 30, 60)
# A limiter that is not exact is tried at so many sizes, each that much below the last.
_INEXACT_SIZES, _INEXACT_STEP = 12, 1.07
_STEEPNESSES = (1, 4, 16)
# Seconds for which a plain rate's meters remember a request.
_MEMORIES = (0.3, 1.5, 6, 25)
# Requests a second. Limits scatter around the first by factors of the second.
_USUAL_RATE, _RATE_SPREAD = 2.0, 4.5
_USUAL_BURST, _BURST_SPREAD = 15.0, 3.5
# Seconds. Few buckets take longer to fill.
_LONG_REFILL = 60.0
# A bucket is tried at so many rates, and a window on the clock at so many phases.
_BUCKET_METERS = 20
_FINER_METERS = 11  # These lie around the rate that comes closest.
_PHASES = 12
# The phases are taken from so many moments.
_MOMENTS = 60
_SHORT_WINDOW = 5.0


class Sample(NamedTuple):
    """The log, as the limiter behind one way of failing would have seen it."""

    accepted: list[float]
    failed: list[float]
    """Only the latest are evidence. In a set of failures, bit n stands for the nth of these."""
    arrivals: list[float]
    """All requests, with the earlier failures too."""
    accepted_levels: bytes
    failed_levels: bytes
    since: float
    """The evidence begins here. Earlier requests only add to the loads."""


class Candidate(NamedTuple):
    limiter: Limiter
    prior: float
    explains: int
    """The set of failures that it would have refused."""
    overloads: int = 0
    """How many requests it would have refused that were accepted."""


def candidates(sample: Sample, latency: float, named_wait: float) -> Iterator[Candidate]:
    yield from _buckets(sample)
    yield from _plain_rates(sample)
    yield from _even_rates(sample)
    yield from _windows(sample, named_wait)
    yield from _connection_caps(sample, latency)


def _density(value: float, usual: float, spread: float) -> float:
    """Return the share of a log-normal distribution for each unit of the value's logarithm."""
    sigma = math.log(spread)
    return math.exp(-((math.log(value / usual) / sigma) ** 2) / 2) / sigma / math.sqrt(math.tau)


def _share_of_rates(low: float, high: float) -> float:
    return math.log(high / low) * _density(math.sqrt(low * high), _USUAL_RATE, _RATE_SPREAD)


def _at_least(loads: Sequence[float], threshold: float) -> int:
    return sum(1 << index for index, load in enumerate(loads) if load >= threshold)


def _sizes(highest: float, failed: Sequence[float]) -> Iterator[tuple[float, float, int]]:
    """Yield the ranges of sizes that explain the most failures, and those failures."""
    above = sorted({load for load in failed if load > highest})
    for low, high in pairwise([highest, *above[:2], *above[2:][-1:]]):
        yield low, high, _at_least(failed, high)


def _inexact(
    served: Sequence[float], refused: Sequence[float], steepnesses: Sequence[float]
) -> Iterator[tuple[float, float, float, int, int]]:
    """Yield limiters that refuse only some of an excess, as ranges of sizes with their evidence.

    Above its size, one accepts a request with the chance `(size / load) ** steepness`.
    """
    served, ordered = sorted(served), sorted(refused)
    logs = [0.0, *accumulate(map(math.log, served))]
    highest = ordered[len(ordered) * 3 // 4]
    sizes = [highest * _INEXACT_STEP**-power for power in range(_INEXACT_SIZES, -1, -1)]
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


def _plain_rates(sample: Sample) -> Iterator[Candidate]:
    """Yield the fallback that assumes no model: the faster we have been, the more is refused.

    The load is the rate of an even pace that would leave the same exponentially fading count.
    """
    accepted = sample.accepted
    before = [bisect_left(accepted, at) for at in sample.failed]
    first = max(1, bisect_left(accepted, sample.since))
    if len(set(before)) > 2:  # The first burst says nothing of a rate that has to last.
        first = max(first, before[0])
    steps = list(map(sub, accepted[1:], accepted))
    for memory in _MEMORIES:
        counts = [0.0]
        for step in steps:
            counts.append((counts[-1] + 1) * math.exp(-step / memory))
        at_failures = [
            number and (counts[number - 1] + 1) * math.exp((accepted[number - 1] - at) / memory)
            for at, number in zip(sample.failed, before, strict=True)
        ]
        served, refused = (
            [1 / memory / math.log1p(1 / (count + 1e-99)) for count in each]
            for each in (counts[first:], at_failures)
        )
        for rate, above, likelihood, explains, overloads in _inexact(served, refused, _STEEPNESSES):
            prior = _PLAIN / len(_MEMORIES) * _share_of_rates(rate, above) * likelihood
            yield Candidate(even_rate(1 / rate, accepted[-1]), prior, explains, overloads)


def _windows(sample: Sample, named_wait: float) -> Iterator[Candidate]:
    accepted, failed, arrivals = sample.accepted, sample.failed, sample.arrivals
    recent = accepted[bisect_left(accepted, sample.since) :]
    for seconds, share in LENGTHS.items():
        # Jitter gets the benefit of the doubt, here and in the other meters.
        short, long = seconds - TUNING.jitter, seconds + TUNING.jitter
        refused = _counts(accepted, failed, long)
        highest = _highest_count(accepted, len(accepted) - len(recent), short, max(refused))
        meters = [
            (Kind.SLIDING_WINDOW, 1.0, [highest], refused, 0.0),
            (Kind.FIXED_WINDOW, 1.0, *_count_windows(sample, seconds)),
        ]
        for phase, part in (
            _phases(sample, seconds, named_wait) if 2 * max(refused) > highest else ()
        ):
            meters.append((Kind.CLOCK_WINDOW, part, *_count_clock_windows(sample, seconds, phase)))
        if share > _COMMON or seconds == 2:
            served, refused = _counts(arrivals, recent, short), _counts(arrivals, failed, long)
            meters.append((Kind.STRICT_WINDOW, 1.0, served, refused, 0.0))
            if seconds in _SHARED_LENGTHS and max(refused) > _INEXACT_SIZES:
                yield from _shared_windows(seconds, served, refused)
        for kind, part, served, refused, mark in meters:
            for size, above, explains in _sizes(max(served, default=1), refused):
                sizes = _share_of_rates(size / seconds, above / seconds)
                prior = _KINDS[kind] * share * part * sizes
                yield Candidate(Limiter(kind, size, seconds, mark), prior, explains)


def _shared_windows(seconds: float, served: list[int], refused: list[int]) -> Iterator[Candidate]:
    """Yield windows whose size seems to waver, as when somebody else spends a part of it."""
    for size, above, likelihood, explains, overloads in _inexact(
        served, refused, _STEEPNESSES[-1:]
    ):
        prior = _SHARED * LENGTHS[seconds] * _share_of_rates(size / seconds, above / seconds)
        limiter = Limiter(Kind.STRICT_WINDOW, max(1, int(size)), seconds)
        yield Candidate(limiter, prior * likelihood, explains, overloads)


def _counts(counted: list[float], moments: list[float], seconds: float) -> list[int]:
    """Return the load on a sliding window of a request at each of the moments."""
    return [bisect_left(counted, at) - bisect_left(counted, at - seconds) + 1 for at in moments]


def _highest_count(times: list[float], first: int, seconds: float, most: int) -> int:
    """Return the highest of the `_counts` from that index on, up to `most`. This is far quicker."""

    def is_unreached(count: int) -> bool:
        last = max(first, count - 1)
        spans = map(sub, times[last:], times[last - count + 1 :])
        return min(spans, default=seconds) >= seconds

    low = most
    while low > 1 and is_unreached(low):
        low = max(1, 2 * low - most - 1)
    return low + bisect_left(range(low + 1, most + 1), True, key=is_unreached)


def _count_windows(sample: Sample, seconds: float) -> tuple[list[int], list[int], float]:
    """Return each window's count, each failure's load, and when the last window opened."""
    accepted, counts, opened = sample.accepted, [], []
    first = 0
    while first < len(accepted):
        start = accepted[first]
        end = max(first + 1, bisect_left(accepted, start + seconds - TUNING.jitter, first))
        opened.append(start)
        if accepted[end - 1] >= sample.since:
            counts.append(end - first)
        first = end
    loads = []
    for at in sample.failed:
        start = opened[max(0, bisect_left(opened, at) - 1)]
        is_inside = at < start + seconds + TUNING.jitter
        loads.append(1 + is_inside * (bisect_left(accepted, at) - bisect_left(accepted, start)))
    return counts, loads, opened[-1]


def _count_clock_windows(
    sample: Sample, seconds: float, phase: float
) -> tuple[list[int], list[int], float]:
    """Return the same for windows on the clock. It stops once the counts rule the phase out."""
    accepted, jitter = sample.accepted, TUNING.jitter
    loads = [
        bisect_left(accepted, at)
        - bisect_left(accepted, at - jitter - (at - jitter - phase) % seconds)
        + 1
        for at in sample.failed
    ]
    end, highest, most = len(accepted), 0, max(loads)
    while end and highest < most and accepted[end - 1] >= sample.since:
        start = accepted[end - 1] - (accepted[end - 1] - phase) % seconds
        first = min(end - 1, bisect_left(accepted, start, 0, end))
        highest = max(highest, bisect_left(accepted, start + seconds - jitter, first, end) - first)
        end = first
    return [max(1, highest)], loads, accepted[-1] - (accepted[-1] - phase) % seconds


def _phases(sample: Sample, seconds: float, named_wait: float) -> Iterator[tuple[float, float]]:
    """Yield moments at which a window on the clock may have opened, and the share of each.

    One has opened between each refusal and the next accepted request. The latest moment comes
    first, since it is the safest.
    """
    accepted, failed = sample.accepted, sample.failed
    reopened = {bisect_left(accepted, at): at for at in failed if at < accepted[-1]}
    spans = [(at, accepted[index] - at) for index, at in reopened.items()][-3:]
    if 0 < named_wait <= seconds:  # It is rounded up to a whole second.
        spans.append((failed[-1] + named_wait - 1, 1.0))
    start, doubt = min(spans, key=lambda span: span[1], default=(0.0, math.inf))
    if doubt > seconds:
        return
    moments = (start + doubt * (part - 0.01) / _MOMENTS for part in range(_MOMENTS, 0, -1))
    phases = [each for each in moments if all((each - at) % seconds <= gap for at, gap in spans)]
    # A short window is met so often that the answers pin its phase down closely.
    every = 1 if seconds <= _SHORT_WINDOW else len(phases) // _PHASES + 1
    yield from ((phase, doubt / seconds / _MOMENTS * every) for phase in phases[::every])


def _buckets(sample: Sample) -> Iterator[Candidate]:
    accepted = sample.accepted
    if len(accepted) < 2:
        return
    before = [bisect_left(accepted, at) for at in sample.failed]
    first = bisect_left(accepted, sample.since)
    steps = [0.0, *map(sub, accepted[1:], accepted)]
    # Only the first failure of a run has to be the bucket's. The others may be a ban's.
    openers = [before.index(count) for count in set(before)]

    @cache
    def meter(rate: float) -> tuple[list[float], list[float], float]:
        """Return the level at each accepted request and at each failure, and the highest."""
        level, levels = 0.0, []
        for step in steps:
            level -= step * rate
            level = level + 1 if level > 0 else 1.0
            levels.append(level)
        refused = [
            count and levels[count - 1] - (at - accepted[count - 1]) * rate + 1
            for at, count in zip(sample.failed, before, strict=True)
        ]
        return levels, refused, max(1.5, max(levels[first:], default=1) - TUNING.jitter * rate)

    def shortfall(rate: float) -> float:
        _, refused, highest = meter(rate)
        return sum(max(0.0, 1 - refused[index] / highest) for index in openers)

    rates = _bucket_rates(accepted, sample.failed, before)
    best = min(range(len(rates) - 2, 0, -1), key=lambda index: shortfall(rates[index]))
    low, high = rates[best - 1], rates[best + 1]
    finer = (low * (high / low) ** (part / _FINER_METERS) for part in range(1, _FINER_METERS))
    rates = sorted({*rates, *finer})
    for slower, rate, faster in zip(rates, rates[1:], rates[2:], strict=False):
        levels, refused, highest = meter(rate)
        for size, above, explains in _sizes(highest, refused):
            sizes = math.log(above / size) * _density(size, _USUAL_BURST, _BURST_SPREAD)
            prior = _KINDS[Kind.BUCKET] * _share_of_rates(slower, faster) / 2 * sizes
            prior *= 0.5 ** sum(map(above.__le__, levels[first:]))
            prior /= 1 + (size / rate / _LONG_REFILL) ** 2
            limiter = Limiter(Kind.BUCKET, size, size / rate, accepted[-1] + levels[-1] / rate)
            yield Candidate(limiter, prior, explains)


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
        if count and seconds > 0:
            rates |= {(earned + part) / seconds for part in (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9)}
    return sorted(rates)


def _even_rates(sample: Sample) -> Iterator[Candidate]:
    """Here the load is the rate from one request to the next."""
    accepted, jitter = sample.accepted, TUNING.jitter
    recent = accepted[max(0, bisect_left(accepted, sample.since) - 1) :]
    gaps = list(map(sub, recent[1:], recent))
    refused = [
        1 / max(at - accepted[count - 1], jitter) if count else 0.0
        for at in sample.failed
        for count in [bisect_left(accepted, at)]
    ]
    highest = 1 / (min(gaps) + jitter) if gaps else max(refused) / 8
    for low, high, explains in _sizes(highest, refused):
        # Each accepted request that was as quick as a refused one needed luck with the jitter.
        doubt = 0.5 ** sum(gap <= 1 / high + jitter / 2 for gap in gaps)
        edges = [low * (high / low) ** (part / 4) for part in range(5)]
        for rate, above in pairwise(edges if low * jitter < 0.1 else ()):
            limiter = Limiter(Kind.BUCKET, 1, 1 / rate, accepted[-1] + 1 / rate)
            yield Candidate(limiter, _NO_BURST * doubt * _share_of_rates(rate, above), explains)


def _connection_caps(sample: Sample, latency: float) -> Iterator[Candidate]:
    """Our count of open requests and the server's differ for an instant, so no cap is exact."""
    for cap in {level - 1 for level in sample.failed_levels[-3:] if level > 1}:
        explains = _at_least(sample.failed_levels, cap + 1)
        overloads = sum(level > cap for level in sample.accepted_levels)
        prior = _KINDS[Kind.CONNECTIONS] / (cap + 1) * 0.1**overloads
        yield Candidate(
            Limiter(Kind.CONNECTIONS, cap, max(latency, TUNING.jitter)), prior, explains
        )
