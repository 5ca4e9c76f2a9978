"""How often each way of failing is a limiter's, and how often it is chance, before any fit."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from scrapy_pushback.pacing.log import Log
from scrapy_pushback.protocol.verdict import Answer, Verdict

# Chance is estimated as if this many requests had been accepted before the first.
PRIOR_REQUESTS = 60
# A server error of another kind counts as this much of a stray, up to so many in all.
_FLAKY, _MOST_FLAKY = 0.3, 1.5
# The share of limited sites that run a second limiter.
SECOND_LIMITER = 0.05
# Factor on the odds of a limiter where one has fallen, since its refusals are no evidence any more.
_STILL_LIMITED = 10
_GATEWAY_ERRORS = frozenset({502, 504, 520, 521, 522, 523, 524})


class Habit(NamedTuple):
    """How usual one way of failing is, among all sites."""

    limiters: float
    """As a limiter's refusal, compared with a 429."""
    strays: float
    """With no limit to blame. It is about the share of sites that ever fail so."""


def _habit_of(answer: Answer) -> Habit:
    if answer.names_the_rate:
        return Habit(1.0, 0.02)
    if answer.verdict is Verdict.BLOCKED:
        return Habit(1.0, 0.2 if answer.cause == f"http_{answer.status}" else 0.04)
    if answer.verdict is Verdict.ERROR:
        return Habit(0.02, 1.0)
    if answer.status in _GATEWAY_ERRORS:
        return Habit(0.005, 0.3)
    return Habit(0.5, 0.2) if answer.status else Habit(0.2, 0.3)


def habit_of_host(log: Log, answer: Answer, limiters: Collection[str]) -> Habit:
    """Adjust the habit of all sites by the other ways in which this host fails."""
    odds, strays = _habit_of(answer)
    if answer.cause in limiters and log.times and log.valid_since > log.times[0]:
        odds *= _STILL_LIMITED
    if answer.names_the_rate:
        return Habit(odds, strays)
    if any(each != answer.cause for each in limiters):
        odds *= SECOND_LIMITER
    if answer.may_be_outage:
        others = set(filter(_is_server_error, log.signatures)) - {answer.cause, *limiters}
        errors = sum(log.outcomes.count(log.code(each)) for each in others)
        strays += min(_FLAKY * errors / max(1, len(log.times) / PRIOR_REQUESTS), _MOST_FLAKY)
    return Habit(odds, strays)


def _is_server_error(signature: str) -> bool:
    return signature.startswith("http_5") or signature in {"connection", "timeout"}


def usual_chance(answer: Answer) -> float:
    """Return the share of requests that is expected to fail like this, before any has."""
    return min(_habit_of(answer).strays / 20, 0.02)
