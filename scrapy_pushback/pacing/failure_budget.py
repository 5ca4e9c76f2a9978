"""Decide when a host that only fails is given up."""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.protocol.verdict import Answer, Verdict

# Seconds after which a host that has never served a page is given up. A minute's window is over.
PATIENCE_WITH_STRANGERS = 61.0
# A host may name this many waits in a row before they count as time spent failing.
_NAMED_WAITS = 3


@dataclass(slots=True)
class FailureBudget:
    """One unbroken run of failures that are not the pages' fault."""

    last_failure: float
    failing: float = 0.0
    """Seconds since the run began in which the crawl wanted something of the host."""
    excused: float = 0.0
    """The part of `failing` that was waits which the host named."""
    named_wait: float = 0.0
    named_waits: int = 0
    only_slow_downs: bool = True
    gives_up_at: float = math.inf

    def count(self, failure: Answer, now: float, *, idle: float, named_wait: float) -> None:
        elapsed = max(0.0, now - self.last_failure - idle)
        self.failing += elapsed
        self.excused += min(self.named_wait, elapsed)
        self.last_failure, self.named_wait = now, named_wait
        self.named_waits += named_wait > 0
        self.only_slow_downs &= failure.verdict in {Verdict.SLOW_DOWN, Verdict.ERROR}

    def plan_the_end(self, limits: Limits, pages: int) -> float:
        """Give the host up if the budget is spent, and return the latest time for the next try.

        A long pause must not put off the last try, after which the host is given up.
        """
        now, (limit, _) = self.last_failure, self.patience(limits, pages)
        if self.named_waits >= _NAMED_WAITS and self.failing + self.named_wait >= limit:
            self.gives_up_at = min(self.gives_up_at, now + max(0.0, limit - self.failing))
        elif self.failing - self.excused >= limit:
            self.gives_up_at = min(self.gives_up_at, now)
        return now + max(self.seconds_left(limit), min(limits.max_delay, limit / 15))

    def patience(self, limits: Limits, pages: int) -> tuple[float, str]:
        """Return the seconds after which the host is given up, and the setting behind them.

        A host that served pages and now says "slow down" has a limit, which will pass.
        """
        if not limits.give_up_is_set:
            if pages and self.only_slow_downs:
                return limits.max_wait, "PUSHBACK_MAX_WAIT"
            if not (pages or self.named_waits):
                seconds = min(PATIENCE_WITH_STRANGERS, limits.give_up_after)
                return seconds, "no page was ever served; PUSHBACK_GIVE_UP_AFTER waits longer"
        return limits.give_up_after, "PUSHBACK_GIVE_UP_AFTER"

    def seconds_left(self, limit: float) -> float:
        return limit - self.failing + self.excused
