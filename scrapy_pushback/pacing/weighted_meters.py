"""List the weighted windows that could have given the answers in a log. See candidates.py.

HAProxy and Cloudflare approximate a sliding window with two counters. The load is the present
window's count, plus the last one's in proportion to how much of it is less than a window ago.
After the first burst such a limiter makes room a little at a time, so it is paced as an even rate.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from scrapy_pushback.pacing.candidates import (
    LENGTHS,
    Candidate,
    Sample,
    edge_likelihood,
    exact_sizes,
    share_of_rates,
)
from scrapy_pushback.pacing.limiters import even_rate

_WEIGHTED, _WEIGHTED_LENGTHS = 0.04, (10, 30, 60)
# HAProxy's first window opens with the request for robots.txt, which is not in the log. These are
# the seconds by which it may have come before the first page, each to within the second figure.
# Trying every phase would let this model explain the refusals of any other window as well.
_HEAD_STARTS, _PHASE_DOUBT = (0.1, 0.4, 0.7, 1.0), 0.15


@dataclass(frozen=True, slots=True)
class _Meter:
    counted: list[float]
    seconds: float
    phase: float

    def counts(self, moment: float) -> tuple[float, int, int]:
        """Return when that moment's window opened, its count before then, and the last one's."""
        counted, opened = self.counted, moment - (moment - self.phase) % self.seconds
        first = bisect_left(counted, opened)
        earlier = first - bisect_left(counted, opened - self.seconds, 0, first)
        return opened, bisect_left(counted, moment, first) - first, earlier

    def load(self, moment: float, lateness: float) -> float:
        opened, present, earlier = self.counts(moment)
        return present + 1 + earlier * max(0.0, 1 - (moment + lateness - opened) / self.seconds)

    def due(self, size: float) -> float:
        """Return the moment from which it accepts an even rate of `size` in each window."""
        opened, present, earlier = self.counts(self.counted[-1])
        present += 1
        if present + 1 > size:
            return opened + self.seconds * (2 - (size - 1) / present)
        faded = 1 - (size - present - 1) / earlier if earlier else 0.0
        return opened + self.seconds * max(present / size, faded)


def weighted_windows(sample: Sample) -> Iterator[Candidate]:
    accepted, failed, arrivals = sample.accepted, sample.failed, sample.arrivals
    # Until it has refused again in a later window, it can't be told from a fixed one.
    if bisect_left(accepted, failed[0]) == bisect_left(accepted, failed[-1]):
        return
    for seconds in (each for each in _WEIGHTED_LENGTHS if arrivals[0] + each < failed[-1]):
        # HAProxy counts the requests that it refuses. The other kind follows the clock.
        meters = [_Meter(arrivals, seconds, arrivals[0] - each) for each in _HEAD_STARTS]
        meters.append(_Meter(accepted, seconds, 0.0))
        for meter in meters:
            yield from _candidates(sample, meter, _WEIGHTED * LENGTHS[seconds] / len(meters))


def _candidates(sample: Sample, meter: _Meter, share: float) -> Iterator[Candidate]:
    refused = [meter.load(at, -_PHASE_DOUBT) for at in sample.failed]
    highest, most, seconds = 1.0, max(refused), meter.seconds
    for at in reversed(sample.accepted):
        if highest >= most or at < sample.since:
            break
        highest = max(highest, meter.load(at, _PHASE_DOUBT))
    for size, above, explains in exact_sizes(highest, refused):
        # At an even rate, the load is up to one more than a window holds on average.
        gap = seconds / max(size - 1, 0.8 * size)
        limiter = even_rate(gap, max(meter.due(size) - gap, meter.counted[-1]))
        sizes = share_of_rates(size / seconds, min(above, size + 1) / seconds)
        edge = edge_likelihood(sample, explains, size, meter.load, _PHASE_DOUBT)
        yield Candidate(limiter, share * sizes * edge, explains)
