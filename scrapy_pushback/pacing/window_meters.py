"""List the windows that could have given the answers in a log. See candidates.py."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import partial
from operator import sub
from typing import NamedTuple

from scrapy_pushback.pacing.candidates import (
    INEXACT_SIZES,
    KINDS,
    LENGTHS,
    STEEPNESSES,
    Candidate,
    Load,
    Sample,
    edge_likelihood,
    exact_sizes,
    inexact_sizes,
    share_of_rates,
)
from scrapy_pushback.pacing.limiters import Kind, Limiter
from scrapy_pushback.pacing.tuning import TUNING

_COMMON = 0.02
_SHARED, _SHARED_LENGTHS = 0.15, (10, 30, 60)
# A window on the clock is tried at so many phases, which are taken from so many moments.
_PHASES, _MOMENTS = 12, 60
_SHORT_WINDOW = 5.0
# Factor on the weight of a fixed window for each count that is over its size.
_MISCOUNT = 0.05


class _WindowCounts(NamedTuple):
    """What a meter of one kind and length has found in the log."""

    kind: Kind
    seconds: float
    load: Load
    highest: int
    """The highest load that was accepted."""
    refused: list[int]
    """The load of each failure."""
    opened: float = 0.0
    """When the last window opened."""


def windows(sample: Sample, named_wait: float) -> Iterator[Candidate]:
    accepted, failed, arrivals = sample.accepted, sample.failed, sample.arrivals
    recent = sample.recent
    for seconds, share in LENGTHS.items():
        # Jitter gets the benefit of the doubt, here and in the other meters.
        short, long = seconds - TUNING.window_jitter, seconds + TUNING.window_jitter
        refused = _counts(accepted, failed, long)
        highest = _highest_count(accepted, len(accepted) - len(recent), short, max(refused))
        # A window on the clock holds at least half of what some sliding one does.
        if 2 * max(refused) > highest and (share >= _COMMON or named_wait):
            yield from _clock_windows(sample, seconds, named_wait)
        load = partial(_sliding_load, accepted, seconds)
        sliding = _WindowCounts(Kind.SLIDING_WINDOW, seconds, load, highest, refused)
        yield from _candidates(sample, sliding)
        yield from _fixed_windows(sample, seconds)
        if share > _COMMON or seconds == 2:
            served, refused = _counts(arrivals, recent, short), _counts(arrivals, failed, long)
            load = partial(_sliding_load, arrivals, seconds)
            strict = _WindowCounts(
                Kind.STRICT_WINDOW, seconds, load, max(served, default=1), refused
            )
            yield from _candidates(sample, strict)
            if seconds in _SHARED_LENGTHS and max(refused) > INEXACT_SIZES:
                yield from _shared_windows(seconds, served, refused)


def _candidates(sample: Sample, meter: _WindowCounts, part: float = 1.0) -> Iterator[Candidate]:
    kind, seconds, load, highest, refused, opened = meter
    for size, above, explains in exact_sizes(highest, refused):
        prior = KINDS[kind] * LENGTHS[seconds] * share_of_rates(size / seconds, above / seconds)
        prior *= part * edge_likelihood(sample, explains, size, load, TUNING.window_jitter)
        yield Candidate(Limiter(kind, size, seconds, opened), prior, explains)


def _shared_windows(seconds: float, served: list[int], refused: list[int]) -> Iterator[Candidate]:
    """Yield windows whose size seems to waver, as when somebody else spends a part of it."""
    for size, above, likelihood, explains, overloads in inexact_sizes(
        served, refused, STEEPNESSES[-1:]
    ):
        prior = _SHARED * LENGTHS[seconds] * share_of_rates(size / seconds, above / seconds)
        limiter = Limiter(Kind.STRICT_WINDOW, max(1, int(size)), seconds)
        yield Candidate(limiter, prior * likelihood, explains, overloads)


def _sliding_load(counted: list[float], seconds: float, at: float, lateness: float) -> int:
    return bisect_left(counted, at) - bisect_left(counted, at + lateness - seconds) + 1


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


def _fixed_windows(sample: Sample, seconds: float) -> Iterator[Candidate]:
    accepted, counts, opened = sample.accepted, [], []
    first = 0
    while first < len(accepted):
        start = accepted[first]
        end = max(first + 1, bisect_left(accepted, start + seconds - TUNING.window_jitter, first))
        opened.append(start)
        if accepted[end - 1] >= sample.since:
            counts.append(end - first)
        first = end

    def load(at: float, lateness: float) -> int:
        start = opened[max(0, bisect_left(opened, at) - 1)]
        is_inside = at + lateness < start + seconds
        return 1 + is_inside * (bisect_left(accepted, at) - bisect_left(accepted, start))

    refused = [load(at, -TUNING.window_jitter) for at in sample.failed]
    highest = max(counts, default=1)
    meter = _WindowCounts(Kind.FIXED_WINDOW, seconds, load, highest, refused, opened[-1])
    yield from _candidates(sample, meter)
    if seconds <= _SHORT_WINDOW:
        yield from _out_of_step(sample, meter, counts)


def _out_of_step(sample: Sample, meter: _WindowCounts, counts: list[int]) -> Iterator[Candidate]:
    """Yield a fixed window without its few highest counts, if many windows were full.

    A request that was delayed across a window's edge puts the meter out of step for a while.
    """
    # Failures with nothing accepted in between show one full window, however many they are.
    befores = (bisect_left(sample.accepted, at) for at in sample.failed)
    runs = dict(zip(befores, meter.refused, strict=True))
    size, full = Counter(load - 1 for load in runs.values()).most_common(1)[0]
    miscounts = sum(count > size for count in counts)
    if miscounts and full > miscounts + 1 and size > 1 and meter.highest <= 2 * size:
        yield from _candidates(sample, meter._replace(highest=size), _MISCOUNT**miscounts)


def _count_clock_windows(sample: Sample, seconds: float, phase: float) -> _WindowCounts:
    """The count of accepted requests stops once it rules the phase out."""
    accepted, jitter = sample.accepted, TUNING.window_jitter

    def load(at: float, lateness: float) -> int:
        opened = at + lateness - (at + lateness - phase) % seconds
        return bisect_left(accepted, at) - bisect_left(accepted, opened) + 1

    refused = [load(at, -jitter) for at in sample.failed]
    end, highest, most = len(accepted), 0, max(refused)
    while end and highest < most and accepted[end - 1] >= sample.since:
        start = accepted[end - 1] - (accepted[end - 1] - phase) % seconds
        first = min(end - 1, bisect_left(accepted, start, 0, end))
        highest = max(highest, bisect_left(accepted, start + seconds - jitter, first, end) - first)
        end = first
    opened = accepted[-1] - (accepted[-1] - phase) % seconds
    return _WindowCounts(Kind.CLOCK_WINDOW, seconds, load, max(1, highest), refused, opened)


def _clock_windows(sample: Sample, seconds: float, named_wait: float) -> Iterator[Candidate]:
    """A window has opened between each refusal and the next accepted request."""
    accepted, failed = sample.accepted, sample.failed
    reopened = {bisect_left(accepted, at): at for at in failed if at < accepted[-1]}
    spans = [(at, accepted[index] - at) for index, at in reopened.items()][-3:]
    if 0 < named_wait <= seconds:  # It is rounded up to a whole second.
        spans.append((failed[-1] + named_wait - 1, 1.0))
    is_hidden = all(gap > seconds for _, gap in spans)
    if not spans or (is_hidden and seconds > _SHORT_WINDOW):
        return
    for phase, part in _phases([(0.0, seconds)] if is_hidden else spans, seconds):
        for candidate in _candidates(sample, _count_clock_windows(sample, seconds, phase), part):
            if is_hidden:
                # A ban hides when a window opens. A sliding one of its size is safe at any phase.
                sliding = Limiter(Kind.SLIDING_WINDOW, candidate.limiter.size, seconds)
                yield candidate._replace(limiter=sliding, shows_the_kind=False)
            else:
                yield candidate


def _phases(spans: list[tuple[float, float]], seconds: float) -> Iterator[tuple[float, float]]:
    """Yield the phases at which a window opens within every span, and the share of each.

    The latest comes first, since it is the safest.
    """
    start, doubt = min(spans, key=lambda span: span[1])
    moments = (start + doubt * (part - 0.01) / _MOMENTS for part in range(_MOMENTS, 0, -1))
    phases = [each for each in moments if all((each - at) % seconds <= gap for at, gap in spans)]
    # A short window is met so often that the answers pin its phase down closely.
    every = 1 if seconds <= _SHORT_WINDOW else len(phases) // _PHASES + 1
    yield from ((phase, doubt / seconds / _MOMENTS * every) for phase in phases[::every])
