"""Limiters of kinds that the controller has no model of. Keep them out of its tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class _Limiter:
    rate: float
    seconds: int
    refusal: object
    used: float = 0.0
    at: float = 0.0

    @property
    def size(self) -> float:
        return max(3.0, self.rate * self.seconds)


@dataclass
class UnevenWindows(_Limiter):
    """A counter whose expiry is scattered, so that a window is up to 30% shorter or longer."""

    windows: int = 0

    def __call__(self, hit):
        if hit.elapsed >= self.at:
            self.windows += 1
            scatter = 0.3 * math.sin(2.4 * self.windows)
            self.used, self.at = 0, hit.elapsed + self.seconds * (1 + scatter)
        if self.used + 1 > self.size:
            return self.refusal
        self.used += 1
        return None


class FadingScore(_Limiter):
    """Each request adds one to a score, which fades exponentially."""

    def __call__(self, hit):
        self.used *= math.exp((self.at - hit.elapsed) / self.seconds)
        self.at = hit.elapsed
        if self.used + 1 > self.size:
            return self.refusal
        self.used += 1
        return None


class BatchRefill(_Limiter):
    """A bucket that gets a third of its tokens back at a time."""

    def __call__(self, hit):
        batch = hit.elapsed * 3 // self.seconds
        self.used, self.at = max(0.0, self.used - (batch - self.at) * self.size / 3), batch
        if self.used + 1 > self.size:
            return self.refusal
        self.used += 1
        return None


class BucketWithFines(_Limiter):
    """A bucket in which a refusal costs three tokens."""

    def __call__(self, hit):
        self.used = max(0.0, self.used - (hit.elapsed - self.at) * self.rate)
        self.at, is_empty = hit.elapsed, self.used + 1 > min(self.size, 30)
        self.used += 3 if is_empty else 1
        return self.refusal if is_empty else None


LIMITERS = UnevenWindows, FadingScore, BatchRefill, BucketWithFines
