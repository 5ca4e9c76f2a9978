"""Give the estimator a host's traffic, and ask it at the close which limit that points to.

The estimator was made for a crawl that slows down when it is refused, and reads only the latest
requests and failures. A crawl that goes on regardless may be refused a hundred times in a moment,
or only in its first hour. So this keeps the stretch with the most refusals, and shows the
estimator refusals from all over it.
"""

from __future__ import annotations

from array import array
from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from scrapy_pushback.pacing.findings import Finding, finding_of
from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.learned import guesses_of
from scrapy_pushback.pacing.limiters import Kind
from scrapy_pushback.pacing.log import ACCEPTED, LONGEST, Log
from scrapy_pushback.protocol.verdict import Answer

# The estimator weighs about two dozen failures, and each run gives its first and its last.
_RUNS_SHOWN = 12
# Refusals that so many accepted requests have followed may come from a limit that has changed.
_RECENT = 250
# If so many requests were accepted after the last refusal, at the same pace, it was no limit's.
_AFTERMATH = 100
# A crawl that was not always pressing got less than the bucket allows, so the margin has a bound.
_LARGEST_MARGIN = 1.08
# Retry-After is given in whole seconds.
_ROUNDING = 1.5
SURE_ENOUGH = 0.6
"""A limit that is stated is never tested again, so one with less confidence is not suggested."""


@dataclass(slots=True)
class Traffic:
    log: Log = field(default_factory=Log)
    earlier: Log | None = None

    def add(self, time: float) -> None:
        if len(self.log.times) >= LONGEST:
            self._make_room()
        self.log.add(time)

    def limit(self, answer: Answer) -> Finding | None:
        """Return the limit of the limiter that refuses like `answer`, if there seems to be one."""
        log = _most_refused(self.log, self.earlier)
        code = log.code(answer.cause)
        if code not in log.outcomes:
            return None
        has_reopened = ACCEPTED in log.outcomes[log.outcomes.index(code) :]
        log = _evidence_in(log, code)
        fit = Fit(log, answer, log.times[-1], latency=0.0)
        finding = _finding_in(fit)
        if finding is None or (has_reopened and finding.confidence >= SURE_ENOUGH):
            return finding
        # The answers don't show how long a window is, but a wait that they name may.
        if answer.retry_after and (named := _by_named_wait(fit, log, answer)):
            return named
        return finding._replace(confidence=0.0)

    def _make_room(self) -> None:
        log = self.log
        for code in map(log.code, log.signatures):
            log = _with_only(log, code, _runs(log, code))
        if len(log.times) > LONGEST * 3 // 4:
            self.earlier = _most_refused(log, self.earlier) if log.signatures else None
            log = _part(log, range(_place_to_cut(log), len(log.times)))
        self.log = log


def _place_to_cut(log: Log) -> int:
    """A fixed window is counted from the log's start, so that should be where one has opened."""
    outcomes, middle = log.outcomes, len(log.times) - LONGEST // 2
    reopenings = (
        i for i in range(LONGEST // 8, middle) if outcomes[i - 1] > outcomes[i] == ACCEPTED
    )
    return max(reopenings, default=middle)


def _finding_in(fit: Fit) -> Finding | None:
    """A bucket's rate is stated as no more than what was accepted between its refusals."""
    accepted, first, last = fit.sample.accepted, fit.sample.failed[0], fit.sample.failed[-1]
    guesses = guesses_of(fit, last, is_final=True)
    finding = finding_of(guesses)
    gap = (last - first) / max(bisect(accepted, last) - bisect(accepted, first), 1)
    for limiter in (guess.limiter for guess in guesses if guess.limiter.kind is Kind.BUCKET):
        limiter.seconds *= min(max(gap / limiter.gap, 1.0), _LARGEST_MARGIN)
    cautious = finding_of(guesses)
    return finding and cautious and finding._replace(stated=cautious.stated)


def _evidence_in(log: Log, code: int) -> Log:
    """Return a log that ends soon after its last refusal, and has only a few telling ones."""
    log = _part(log, range(min(log.outcomes.rindex(code) + _AFTERMATH, len(log.times))))
    runs = _runs(log, code)
    recent = [run for run in runs if log.outcomes.count(ACCEPTED, run[0]) < _RECENT]
    # A large window refuses seldom, and it takes a few runs to show its length.
    runs = max(recent, runs[-3:], key=len)
    if len(runs) > _RUNS_SHOWN:
        runs = [runs[(len(runs) - 1) * n // (_RUNS_SHOWN - 1)] for n in range(_RUNS_SHOWN)]
    return _with_only(log, code, runs)


def _by_named_wait(fit: Fit, log: Log, answer: Answer) -> Finding | None:
    """Return the limit among those that would reopen when the server said that it would."""
    end = fit.sample.failed[-1] + (answer.retry_after or 0.0)
    exact = (each for each in fit.lists[0] if not each.candidate.overloads)
    kept = [w for w in exact if abs(w.limiter.due(log, answer.cause) - end) < _ROUNDING]
    if not kept:
        return None
    total = sum(each.weight for each in kept)
    fit.lists = [[each._replace(weight=each.weight / total) for each in kept]]
    finding = _finding_in(fit)
    return finding and finding._replace(confidence=SURE_ENOUGH)


def _most_refused(log: Log, other: Log | None) -> Log:
    return max(log, other or log, key=lambda each: sum(code > ACCEPTED for code in each.outcomes))


def _runs(log: Log, code: int) -> list[list[int]]:
    """Return the indexes of each run of such failures."""
    groups = groupby(range(len(log.times)), log.outcomes.__getitem__)
    return [list(indexes) for outcome, indexes in groups if outcome == code]


def _with_only(log: Log, code: int, runs: list[list[int]]) -> Log:
    """Leave out such failures, apart from the first and the last of each of these runs."""
    edges = {index for run in runs for index in (run[0], run[-1])}
    return _part(log, (i for i, each in enumerate(log.outcomes) if each != code or i in edges))


def _part(log: Log, indexes: Iterable[int]) -> Log:
    kept = list(indexes)
    return Log(
        times=array("d", (log.times[index] for index in kept)),
        outcomes=bytearray(log.outcomes[index] for index in kept),
        levels=bytearray(log.levels[index] for index in kept),
        signatures=log.signatures,
    )
