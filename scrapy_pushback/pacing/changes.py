"""Ask whether a host's limit has fallen within its log.

What the host accepted under the old limit rules out the new one. So a fit to the whole log has to
explain the new refusals by chance, or by a second and longer limiter. A change is one more
explanation, and is weighed by Bayes' rule like the others: against one fit to the whole log stand
two, for the requests before and after the change.

A limit that rises causes no refusals, and is found by tests (guess.py).
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator

from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.log import Log

# A limit is expected to fall once in so many seconds.
_STEADY_FOR = 2000.0
# Seconds. A longer mean gap mostly comes from bans, or from the time between two runs.
_LONGEST_GAP = 2.0
# Two more fits take time, so they are made only for a rise in failures with this log-likelihood.
_CLEAR_RISE = 2.0
# The clearest rise may begin with a refused test of the old limit, so the next is weighed too.
_MOMENTS = 2


def fit_latest_limit(log: Log, fit: Callable[[Log], Fit]) -> Fit:
    """Fit the log since the limit last changed, and note in it any change that this shows."""
    whole = fit(log)
    clear = [moment for rise, moment in sorted(_rises(whole), reverse=True) if rise > _CLEAR_RISE]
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


def _odds_of_a_fall(log: Log) -> float:
    """Return the odds that the limit has fallen between one request and the next."""
    gap = (log.times[-1] - log.times[0]) / len(log.times)
    return min(gap, _LONGEST_GAP) / _STEADY_FOR


def _rises(fit: Fit) -> Iterator[tuple[float, float]]:
    """Yield how clearly failures became more frequent at each moment, and that moment.

    The new refusals may pass for those of either limiter or for strays, so each set is searched.
    """
    failed, recent = fit.sample.failed, fit.sample.recent
    # Failures with nothing accepted in between count once, as the later ones may be a ban's.
    served = [bisect_left(recent, at) for at in failed]
    firsts = [n for n, count in enumerate(served) if not n or count > served[n - 1]]
    for failures in (*fit.explained, fit.strays):
        runs = [n for n in firsts if failures >> n & 1]
        for earlier, n in enumerate(runs[:-1]):
            before, after = (earlier, served[n]), (len(runs) - earlier, len(recent) - served[n])
            if n and before[0] * after[1] < after[0] * before[1]:
                unchanged = _log_likelihood(len(runs), len(recent))
                yield _log_likelihood(*before) + _log_likelihood(*after) - unchanged, failed[n]


def _log_likelihood(failures: int, served: int) -> float:
    """Return that of these answers, if requests fail at just this share."""
    return sum(each * math.log(each / (failures + served)) for each in (failures, served) if each)
