"""Ask whether a host's limit has fallen within its log, or has come back after a fall.

What the host accepted under the old limit rules out the new one. So a fit to the whole log has to
explain the new refusals by chance, or by a second and longer limiter. A change is one more
explanation, and is weighed by Bayes' rule like the others: against one fit to the whole log stand
two, for the requests before and after the change.

A limit that rises causes no refusals, and is found by tests (guess.py). But once those reach the
old limit, a fit would put its refusal down to the lower one, and all that they gained would be
lost. So it is weighed in the same way whether the fall was only a bad spell.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator

from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.log import Log

# A limit is expected to fall once in so many seconds.
_STEADY_FOR = 2000.0
# The odds that a fall has ended at about a given moment, and that the old limit is back.
_ODDS_OF_A_RETURN = 0.1
# Seconds. A longer mean gap mostly comes from bans, or from the time between two runs.
_LONGEST_GAP = 2.0
# More fits take time, so they are made only for a change in failures with this log-likelihood.
_CLEAR_CHANGE = 2.0
# The clearest rise may begin with a refused test of the old limit, so the next is weighed too.
_MOMENTS = 2

Fitter = Callable[[Log], Fit]
Counts = tuple[int, int]
"""Runs of failures, and accepted requests. The later failures of a run may be a ban's."""


def fit_latest_limit(log: Log, fit: Fitter) -> Fit:
    """Fit the log since the limit last changed, and note in it any change that this shows."""
    whole = fit(log)
    if log.changed_at and (end := _end_of_a_bad_spell(log, whole, fit)) is not None:
        log.take_back_fall(whole.answer.cause, end)
        return fit(log)
    clear = [at for rise, at in sorted(_rises(whole), reverse=True) if rise > _CLEAR_CHANGE]
    best, best_evidence = whole, whole.evidence
    for moment in list(dict.fromkeys(clear))[:_MOMENTS]:
        after = fit(log.between(moment, math.inf))
        if any(after.explained):
            before = fit(log.between(whole.sample.since, moment))
            evidence = _odds_of_a_fall(log) * before.evidence * after.evidence
            if evidence > best_evidence:
                best, best_evidence = after, evidence
    if best is not whole:
        log.changed_at = best.sample.changed_at
    return best


def _end_of_a_bad_spell(log: Log, whole: Fit, fit: Fitter) -> float | None:
    """Return when the fall ended, if the limit from before it best explains the answers since."""
    clearness, end = max(_declines(whole), default=(0.0, 0.0))
    if clearness <= _CLEAR_CHANGE:
        return None
    without = log.between(-math.inf, math.inf)
    without.take_back_fall(whole.answer.cause, end)
    around = fit(without)
    before = fit(without.between(around.sample.since, log.changed_at))
    during = fit(log.between(whole.sample.since, end))
    evidence = _ODDS_OF_A_RETURN * during.evidence * around.evidence
    return end if evidence > whole.evidence * before.evidence else None


def _odds_of_a_fall(log: Log) -> float:
    """Return the odds that the limit has fallen between one request and the next."""
    gap = (log.times[-1] - log.times[0]) / len(log.times)
    return min(gap, _LONGEST_GAP) / _STEADY_FOR


def _rises(fit: Fit) -> Iterator[tuple[float, float]]:
    """Yield how clearly failures became more frequent at each moment, and that moment.

    The new refusals may pass for those of either limiter or for strays, so each set is searched.
    """
    failed, recent = fit.sample.failed, fit.sample.recent
    served = [bisect_left(recent, at) for at in failed]
    firsts = [n for n, count in enumerate(served) if not n or count > served[n - 1]]
    for failures in (*fit.explained, fit.strays):
        runs = [n for n in firsts if failures >> n & 1]
        for earlier, n in enumerate(runs[:-1]):
            if n:
                yield _rise((earlier, served[n]), (len(runs), len(recent))), failed[n]


def _declines(fit: Fit) -> Iterator[tuple[float, float]]:
    """Yield how clearly failures became rarer after each run of them, and when that run ended."""
    recent = fit.sample.recent
    runs = sorted({bisect_left(recent, at) for at in fit.sample.failed})
    for earlier, served in enumerate(runs[:-1], 1):
        yield -_rise((earlier, served), (len(runs), len(recent))), recent[served]


def _rise(before: Counts, whole: Counts) -> float:
    """Return the log-likelihood that a change adds. It is below 0 if failures became rarer."""
    after = whole[0] - before[0], whole[1] - before[1]
    gain = _log_likelihood(*before) + _log_likelihood(*after) - _log_likelihood(*whole)
    return math.copysign(gain, after[0] * before[1] - before[0] * after[1])


def _log_likelihood(failures: int, served: int) -> float:
    """Return that of these answers, if requests fail at just this share."""
    return sum(each * math.log(each / (failures + served)) for each in (failures, served) if each)
