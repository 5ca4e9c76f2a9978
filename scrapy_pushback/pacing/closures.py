"""Weigh runs of failures as closures: times for which a host refuses everything.

A closure is a ban if a limiter explains the failure that began it, and an outage if none does.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from scrapy_pushback.pacing.candidates import LENGTHS, Sample
from scrapy_pushback.protocol.verdict import Answer

# The share of failures that begin a closure, and the seconds that one may last.
_LASTING = 0.15
SHORTEST_CLOSURE, _LONGEST_CLOSURE = 1.0, 86400.0
# Seconds. Runs of random failures are often alike if they are no longer than this.
_BY_CHANCE = 5.0
# A host that is down fails with a server error, or does not answer. It rarely blocks.
_ODD_OUTAGE = 0.1
# The shares of bans and of outages that last a round number of seconds.
_ROUND_BANS, _ROUND_OUTAGES = 0.8, 0.03


class _Streak(NamedTuple):
    """Failures with nothing accepted in between."""

    first: int
    rest: int
    shortest: float
    longest: float
    """The seconds for which the host may have been closed."""


class Closures:
    def __init__(self, sample: Sample, answer: Answer) -> None:
        self._runs = list(_runs(sample))
        self.failures = sum(run.rest for run in self._runs)
        """The set of failures that closures would explain, which is all but each run's first."""
        lone = len(sample.failed) - self.failures.bit_count() - len(self._runs)
        # Each failure that was over at once makes it less likely that this host's failures last.
        self._share = _LASTING / (1 + lone)
        self._outage_share = self._share * (1.0 if answer.may_be_outage else _ODD_OUTAGE)

    def likelihood(self, strays: int) -> float:
        """Return that of the closures which a limiter needs, if it leaves these failures."""
        runs = [run for run in self._runs if run.rest & strays]
        as_outages = math.prod(
            self._outage_share * _lasts(run.shortest, run.longest, _ROUND_OUTAGES)
            for run in runs
            if run.first & strays
        )
        return as_outages * self._as_bans([run for run in runs if not run.first & strays])

    def _as_bans(self, runs: list[_Streak]) -> float:
        """A site that bans mostly does so each time, and for as long."""
        apart = math.prod(self._share * _lasts(r.shortest, r.longest, _ROUND_BANS) for r in runs)
        if len(runs) < 2:
            return apart
        shortest, longest = max(run.shortest for run in runs), min(run.longest for run in runs)
        is_one_ban = _BY_CHANCE < shortest < longest
        return apart + self._share * _lasts(shortest, longest, _ROUND_BANS) * is_one_ban


def _runs(sample: Sample) -> Iterator[_Streak]:
    accepted, failed = sample.accepted, sample.failed
    runs: defaultdict[int, list[int]] = defaultdict(list)
    for index, at in enumerate(failed):
        runs[bisect_left(accepted, at)].append(index)
    for after, (first, *rest) in runs.items():
        if rest:
            shortest = max(failed[rest[-1]] - failed[first], SHORTEST_CLOSURE)
            longest = accepted[after] - failed[first] if after < len(accepted) else _LONGEST_CLOSURE
            yield _Streak(1 << first, sum(1 << index for index in rest), shortest, longest)


@lru_cache(maxsize=256)
def _lasts(shortest: float, longest: float, round_share: float) -> float:
    """Return the chance that a closure lasts so long, if people choose that share of lengths."""
    chosen = sum(share for length, share in LENGTHS.items() if shortest < length <= longest)
    span = math.log(max(longest / shortest, 1.01)) / math.log(_LONGEST_CLOSURE / SHORTEST_CLOSURE)
    return round_share * chosen + (1 - round_share) * span
