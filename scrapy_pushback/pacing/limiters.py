"""The kinds of limiter that sites run, each as a model that says when it will next accept.

Each lets `size` requests through in `seconds`. Those that need to know what we have sent read
it from the log, leaving out the requests that failed like `refusal`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum

from scrapy_pushback.pacing.log import Log

# Seconds. It costs a bucket with a burst nothing, since the tokens are saved meanwhile.
_BUCKET_MARGIN = 0.05
# Seconds. A margin is paid once a window, so a longer window can afford a wider one.
_MARGIN_OF_A_SECOND, _WIDEST_MARGIN = 0.02, 0.3


class Kind(str, Enum):
    BUCKET = "bucket"
    """It holds `size` tokens, and takes `seconds` to fill. A size of 1 is an even rate."""
    FIXED_WINDOW = "fixed_window"
    """A window opens with the first request after the last one has closed."""
    CLOCK_WINDOW = "clock_window"
    """A window opens the moment that the last one closes."""
    SLIDING_WINDOW = "sliding_window"
    STRICT_WINDOW = "strict_window"
    """A sliding window that counts the requests that it refuses as well."""
    CONNECTIONS = "connections"
    """It allows `size` open requests, and `seconds` is how long one takes."""
    NONE = "none"

    @property
    def is_steady(self) -> bool:
        """Whether it makes room a little at a time, where a window may do so all at once."""
        return self in {Kind.BUCKET, Kind.CONNECTIONS}

    @property
    def family(self) -> Kind:
        """The kind that people would call it."""
        alike = {Kind.CLOCK_WINDOW: Kind.FIXED_WINDOW, Kind.STRICT_WINDOW: Kind.SLIDING_WINDOW}
        return alike.get(self, self)


@dataclass(slots=True)
class Limiter:
    kind: Kind
    size: float = 1
    seconds: float = 0.0
    mark: float = 0.0
    """When a bucket will be full again, or when a fixed window opened."""

    @property
    def gap(self) -> float:
        """The mean seconds between the requests that it accepts."""
        return self.seconds / self.size

    @property
    def margin(self) -> float:
        """Seconds that a request waits beyond its turn, in case it travels faster than the last."""
        if self.kind is Kind.BUCKET:
            return min(_BUCKET_MARGIN, (self.seconds - self.gap) / 2)
        return min(_MARGIN_OF_A_SECOND * math.sqrt(self.seconds), _WIDEST_MARGIN)

    def is_like(self, other: Limiter) -> bool:
        """Whether it lets as much through, to within a tenth."""
        if self.kind is other.kind is Kind.CONNECTIONS:
            return self.size == other.size
        return math.isclose(self.gap, other.gap, rel_tol=0.1)

    def due(self, log: Log, refusal: str, requests: int = 1) -> float:
        """Return when it will accept the last of the next requests, with a margin for jitter."""
        at_once = 1 if self.kind is Kind.BUCKET else min(requests, int(self.size))
        due = self._room_for(at_once, log, refusal)
        return due and due + (requests - at_once) * self.gap

    def _room_for(self, requests: int, log: Log, refusal: str) -> float:
        kind, margin = self.kind, self.margin
        if kind is Kind.BUCKET:
            return self.mark - self.seconds + self.gap + margin
        if kind in {Kind.FIXED_WINDOW, Kind.CLOCK_WINDOW}:
            is_spent = log.count_since(self.mark, refusal) + requests > self.size
            return self.mark + self.seconds + margin if is_spent else 0.0
        if kind in {Kind.SLIDING_WINDOW, Kind.STRICT_WINDOW}:
            oldest = log.nth_latest(
                int(self.size) - requests + 1, refusal if kind is Kind.SLIDING_WINDOW else ""
            )
            return 0.0 if oldest is None else oldest + self.seconds + margin
        return 0.0

    def count(self, now: float) -> None:
        if self.kind is Kind.BUCKET:
            # A request that it would have refused leaves it empty, and not in debt.
            self.mark = min(max(self.mark, now) + self.gap, now + self.seconds)
        elif self.kind is Kind.FIXED_WINDOW and now >= self.mark + self.seconds:
            self.mark = now
        elif self.kind is Kind.CLOCK_WINDOW:
            self.mark += (now - self.mark) // self.seconds * self.seconds

    def refused_at(self, moment: float, reopened: float) -> None:
        """A bucket was empty when it refused, even if others have spent a part of it unseen."""
        if self.kind is Kind.BUCKET:
            self.mark = max(self.mark, min(moment + self.gap, reopened) + self.seconds)

    def refund(self, sent: float) -> None:
        """Take back the count of a request that the limiter never saw."""
        if self.kind is Kind.BUCKET:
            self.mark -= self.gap
        elif self.kind is Kind.FIXED_WINDOW and self.mark == sent:
            self.mark -= self.seconds

    def scaled(self, factor: float, now: float) -> Limiter:
        """Return one like it whose rate is that many times as high, and that is as full."""
        if self.kind is Kind.BUCKET:
            mark = now + (self.mark - now) / factor
            return replace(self, seconds=self.seconds / factor, mark=mark)
        size = (math.ceil if factor > 1 else round)(self.size * factor)
        if factor < 1 and size in {0, self.size}:  # No whole number of requests is a little fewer.
            is_a_cap = self.kind is Kind.CONNECTIONS
            return replace(self) if is_a_cap else even_rate(self.gap / factor, now)
        return replace(self, size=size)

    def shortened(self, factor: float) -> Limiter:
        """Return a window of the same size that reopens sooner, and so no longer by the clock."""
        kind = Kind.FIXED_WINDOW if self.kind is Kind.CLOCK_WINDOW else self.kind
        return replace(self, kind=kind, seconds=math.floor(self.seconds / factor))


def even_rate(gap: float, now: float) -> Limiter:
    """Return a limiter with no burst that has just accepted a request."""
    return Limiter(Kind.BUCKET, 1, gap, now + gap)
