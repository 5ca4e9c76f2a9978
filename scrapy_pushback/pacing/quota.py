"""Stay inside the quotas that a host declares.

A short window is spread evenly. A long one is spent at whatever pace the host
otherwise allows and then waited out, since spreading a day's quota would make a
crawl of ten pages take minutes.

Some hosts say what is left of a window, but not when it ends. It ends at the latest one
length after we first saw it, so that is how long a spent one is waited for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from scrapy_pushback.protocol.quota_headers import MAX_QUOTAS, SHORT_WINDOW, Quota

# Resets come in whole seconds, so two readings of one window differ by up to this.
_ROUNDING = 1.0
_POLICY_MARGIN = 1.02
# A policy names no end, so it ends when this many answers in a row have declared nothing.
_UNDECLARED_TO_LAPSE = 3

WITHDRAWN = (Quota("withdrawn", 0.0, 0.0, is_policy=True),)
"""In the place of an answer's quotas, this says that the earlier ones were another scope's."""


@dataclass(slots=True)
class Window:
    remaining: float
    ends: float
    spread: bool
    as_of: float
    """When the request was sent that `remaining` was last read from."""
    rounds_down: bool = False
    """The host has named a reset of zero, so a window may outlast its reset by a second."""
    renewed: bool = False
    lacks_reset: bool = False
    """The host names no reset, so `ends` is the latest at which the window can end."""

    def read(self, quota: Quota, sent: float, now: float) -> None:
        if sent < self.as_of:  # The answer to a later request has already been read.
            if now < self.ends:
                self.remaining = min(self.remaining, quota.requests)
            return
        ends = now + quota.seconds
        falling = quota.requests < self.remaining
        if quota.lacks_reset:
            ends = ends if self._begins_again(quota, sent) else min(ends, self.ends)
        elif falling and abs(ends - self.ends) < _ROUNDING:
            ends = min(ends, self.ends)  # Resets are rounded up, so the earliest is the best.
        self.renewed |= quota.requests > self.remaining
        self.rounds_down |= quota.seconds == 0
        self.spread &= quota.seconds <= SHORT_WINDOW
        self.lacks_reset = quota.lacks_reset
        self.remaining, self.ends, self.as_of = quota.requests, ends, sent

    def _begins_again(self, quota: Quota, sent: float) -> bool:
        if self.spread:
            # The gap of the window's policy keeps us inside it, even where a sliding window
            # reports that nothing is left. Only what others spent while we were idle is news.
            return sent - self.as_of > quota.seconds
        return sent >= self.ends or quota.requests > self.remaining

    @property
    def renews(self) -> float:
        if self.lacks_reset:
            return self.ends
        return self.ends + (_ROUNDING if self.rounds_down or not self.spread else 0.0)

    def due(self, last_send: float, in_flight: int) -> float:
        available = self.remaining - in_flight
        if self.lacks_reset and self.spread:  # The gap of the window's policy does the spreading.
            return self.ends if available < 1 else 0.0
        if last_send >= self.renews:  # The next answer will describe a new window.
            return math.inf if in_flight and available < 1 else 0.0
        if available < 1:
            return self.renews
        if not self.spread:
            return 0.0
        # A host may round its reset up or down. Until a renewal has been seen, one request is
        # kept for the very end of the window, where its answer shows which and can't be refused.
        shares = available + 1 if self.renewed else available
        return last_send + (self.ends - last_send) / shares


@dataclass(slots=True)
class DeclaredQuotas:
    windows: dict[str, Window] = field(default_factory=dict)
    policy_gap: float = 0.0
    concurrency: int = 0
    """The most requests that may be open, or 0 for any number."""
    undeclared: int = 0
    """The latest answers in a row that declared nothing."""

    @property
    def binds(self) -> bool:
        return bool(self.windows or self.policy_gap or self.concurrency)

    def read(self, quotas: tuple[Quota, ...], sent: float, now: float) -> None:
        """Take in one answer, which may have declared nothing."""
        if quotas == WITHDRAWN:
            self.windows.clear()
        balances = {quota.name for quota in quotas if not quota.is_policy}
        for name, window in list(self.windows.items()):
            if name in balances:
                continue
            window.remaining -= 1
            if sent >= window.renews:
                del self.windows[name]
        self.undeclared = 0 if quotas else min(self.undeclared + 1, _UNDECLARED_TO_LAPSE)
        if quotas or self.undeclared == _UNDECLARED_TO_LAPSE:
            self.policy_gap, self.concurrency = 0.0, 0
        policies = {quota.name for quota in quotas if quota.is_policy}
        for quota in quotas:
            self._read_one(quota, sent, now, has_policy=quota.name in policies)

    def _read_one(self, quota: Quota, sent: float, now: float, *, has_policy: bool) -> None:
        short = quota.seconds <= SHORT_WINDOW
        if quota.is_policy and not quota.seconds:
            self.concurrency = int(min(quota.requests, self.concurrency or math.inf))
        elif quota.is_policy and short:
            gap = quota.seconds / quota.requests * _POLICY_MARGIN
            self.policy_gap = max(self.policy_gap, min(gap, SHORT_WINDOW))
        elif quota.name in self.windows:
            if not quota.is_policy:
                self.windows[quota.name].read(quota, sent, now)
        elif len(self.windows) < MAX_QUOTAS:
            remaining = quota.requests - 1 if quota.is_policy else quota.requests
            self.windows[quota.name] = Window(
                remaining,
                ends=now + quota.seconds,
                spread=short and (has_policy or not quota.lacks_reset),
                as_of=sent,
                rounds_down=quota.seconds == 0,
                lacks_reset=quota.lacks_reset,
            )

    def due(self, last_send: float, in_flight: int) -> float:
        if 0 < self.concurrency <= in_flight:
            return math.inf
        due = last_send + self.policy_gap
        for window in self.windows.values():
            due = max(due, window.due(last_send, in_flight))
        return due

    def spent_until(self) -> float:
        return max((w.renews for w in self.windows.values() if w.remaining < 1), default=0.0)

    def gap(self, last_send: float) -> float:
        spread = [w for w in self.windows.values() if w.spread and w.remaining >= 1]
        gaps = [window.due(last_send, 0) - last_send for window in spread]
        return max([self.policy_gap, *gaps]) if math.isfinite(last_send) else self.policy_gap
