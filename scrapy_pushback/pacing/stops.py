"""Say when a scope's requests must fail instead of waiting.

That is when the wait is too long, or when the host has used up its failure budget
(failure_budget.py).
"""

from __future__ import annotations

import math

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Action, Step

# A hold that is too long is waited for once this share of `max_wait` is left of it. With the whole,
# one just over the limit would fail the first requests and make the others wait for nearly as long.
_LAST_OF_A_HOLD = 0.25
# How often a host that was given up is tried, in the time that it took to give it up.
_TRIES_AFTER_GIVING_UP = 3


def stop_of(pace: HostPace, now: float) -> Step | None:
    """Return why requests must fail now, if they must."""
    held, max_wait = pace.held_until - pace.held_since, pace.limits.max_wait
    if pace.robots_delay > max_wait:
        return _too_long("robots.txt asks for a delay", pace.robots_delay, max_wait)
    if held > max_wait and pace.held_until - now > max_wait * _LAST_OF_A_HOLD:
        return _too_long("the host asks for a wait", held, max_wait)
    budget = pace.failure_budget
    if budget is None or now < budget.gives_up_at:
        return None
    after, setting = budget.patience(pace.limits, pace.pages)
    if now >= max(pace.due(), pace.last_send + after / _TRIES_AFTER_GIVING_UP):
        return None
    reason = f"only refusals, blocks or no answer for {after:g} s ({setting})"
    return Step(Action.STOP, "gave_up", reason)


def would_give_up_at(pace: HostPace) -> float:
    """Return when the host is given up if it goes on failing as it does, or infinity."""
    if (budget := pace.failure_budget) is None:
        return math.inf
    left = budget.seconds_left(budget.patience(pace.limits, pace.pages)[0]) + budget.named_wait
    return min(budget.gives_up_at, max(budget.last_failure + left, pace.paused_until))


def _too_long(demand: str, seconds: float, max_wait: float) -> Step:
    reason = f"{demand} of {seconds:.0f} s, over PUSHBACK_MAX_WAIT ({max_wait:g} s)"
    return Step(Action.STOP, "max_wait", reason, seconds)
