"""The limits that nginx lacks. Each is given a request's arrival, in seconds since the first."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class Ruling(NamedTuple):
    status: int = 200
    headers: tuple[tuple[str, int], ...] = ()


class Limiter:
    """Accepts whatever nginx accepted."""

    def rule(self, now: float, *, over_rate: bool) -> Ruling:
        """`over_rate` says that nginx's `limit_req` has refused the request already."""
        return Ruling()


class Window(Limiter):
    def __init__(self, allowed: int, seconds: float, *, declared: bool = False) -> None:
        self._allowed, self._seconds, self._declared = allowed, seconds, declared
        self._end = 0.0
        self._used = 0

    def rule(self, now: float, *, over_rate: bool) -> Ruling:
        if now >= self._end:
            self._end, self._used = (now // self._seconds + 1) * self._seconds, 0
        self._used += 1
        reset = math.ceil(self._end - now)
        quota = (
            ("X-RateLimit-Limit", self._allowed),
            ("X-RateLimit-Remaining", max(0, self._allowed - self._used)),
            ("X-RateLimit-Reset", reset),
        )
        headers = quota if self._declared else ()
        if self._used > self._allowed:
            return Ruling(429, (*headers, ("Retry-After", reset)))
        return Ruling(200, headers)


class MovingBucket(Limiter):
    """The leaky bucket of `limit_req ... nodelay`, with a rate that changes."""

    def __init__(self, rate_at: Callable[[float], float], burst: int) -> None:
        self._rate_at, self._burst = rate_at, burst
        self._excess = 0.0
        self._last = -math.inf

    def rule(self, now: float, *, over_rate: bool) -> Ruling:
        excess = max(0.0, self._excess - self._rate_at(now) * (now - self._last) + 1)
        if excess > self._burst:
            return Ruling(429)
        self._excess, self._last = excess, now
        return Ruling()


class Ban(Limiter):
    """Counts nginx's refusals, as fail2ban does."""

    def __init__(self, strikes: int, within: float, seconds: float) -> None:
        self._strikes: deque[float] = deque(maxlen=strikes)
        self._within, self._seconds = within, seconds
        self._until = 0.0

    def rule(self, now: float, *, over_rate: bool) -> Ruling:
        if now < self._until:
            return Ruling(403)
        if not over_rate:
            return Ruling()
        self._strikes.append(now)
        if len(self._strikes) == self._strikes.maxlen and now - self._strikes[0] <= self._within:
            self._until = now + self._seconds
            self._strikes.clear()
        return Ruling(429)


class Closed(Limiter):
    def __init__(self, retry_after: int) -> None:
        self._retry_after = retry_after

    def rule(self, now: float, *, over_rate: bool) -> Ruling:
        return Ruling(429, (("Retry-After", self._retry_after),))
