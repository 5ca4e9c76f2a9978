"""Pace the requests that a download causes, such as a page's images. See core/gate/loads.py.

Each function is asked about the last of several `loads`, which follow some that are `unanswered`.
"""

from __future__ import annotations

import math

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.protocol.verdict import Answer

# Seconds for which a load waits for the answer to another.
_ANSWER_TIME = 1.0


def quota_due(pace: HostPace, loads: int, unanswered: int, last_sent: float) -> float:
    if not pace.quotas:
        return 0.0
    last = max(last_sent, pace.last_send)
    due = pace.quotas.due(last, unanswered + loads - 1)
    # Infinity asks for an answer from the new window first, and these loads will bring it.
    return 0.0 if due == math.inf else max(due, last + loads * pace.quotas.gap(last))


def learned_due(pace: HostPace, loads: int, unanswered: int, last_sent: float) -> float:
    controller, learned = pace.controller, pace.controller.learned
    cap = learned.cap(may_test=False) if learned.guesses else math.inf
    if unanswered and (pace.episode or unanswered >= cap):
        return max(pace.paused_until, last_sent + _ANSWER_TIME)
    if pace.episode or not learned.guesses:
        return max(pace.paused_until, last_sent + controller.backoff_gap * bool(pace.episode))
    spaced = last_sent + learned.gap * bool(unanswered)
    allowed = min(learned.due(loads + unanswered), last_sent + pace.limits.longest_pause)
    return max(pace.paused_until, spaced, allowed)


def log_load(pace: HostPace, attempt: Attempt, refusal: Answer | None) -> None:
    learned = pace.controller.learned
    learned.sent(attempt)
    learned.log.settle(attempt.sent, attempt.in_flight, refusal.cause if refusal else None)


def correct_departure(pace: HostPace, attempt: Attempt, moment: float) -> None:
    """Correct when a request was sent, so that it has its place among its loads."""
    pace.controller.learned.discard(attempt)
    attempt.sent = moment
    pace.controller.learned.sent(attempt)
