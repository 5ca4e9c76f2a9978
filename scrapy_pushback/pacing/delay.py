"""The adaptive delay of one host: what its latency asks for, and what backoff adds."""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.records import Fetch, Limits

_MILD_STEP = 1.2
_MILD_LIMIT = 2.0
# Seconds. Doubling a delay of a millisecond would give a limiter no time to recover.
_SHORTEST_PAUSE = 0.25


@dataclass(slots=True)
class Episode:
    """A run of failures. It ends when a request sent after the last cut is accepted."""

    began: float
    pause: float
    expected: bool
    """It began with our testing a limit that we already knew."""
    cuts: int = 1
    refusals: int = 0
    named_wait: bool = False
    about_rate: bool = False


@dataclass(slots=True)
class AdaptiveDelay:
    for_latency: float
    for_backoff: float = 0.0
    cut_at: float = -math.inf
    """Requests sent before this moment say nothing about the pace after it."""
    paused_until: float = 0.0
    episode: Episode | None = None

    def follow_latency(self, fetch: Fetch, limits: Limits, *, may_fall: bool) -> None:
        target = fetch.latency / limits.target_concurrency
        # Each redirect hop has waited out a delay of its own, which counts toward this one.
        target = max(target / (fetch.hops + 1), target - fetch.hops * self.for_latency)
        eased = (self.for_latency + target) / 2 if may_fall else self.for_latency
        self.for_latency = min(max(target, eased), limits.max_delay)

    def ease(self, healthy_gap: float) -> None:
        excess = (self.for_backoff - healthy_gap) / 2
        self.for_backoff = healthy_gap + excess if excess > healthy_gap / 50 else 0.0

    def nudge(self, healthy_gap: float, limits: Limits) -> bool:
        """Back off mildly, and say whether there was room to."""
        gap = max(healthy_gap, self.for_backoff)
        raised = min(gap * _MILD_STEP, healthy_gap * _MILD_LIMIT, limits.max_delay)
        if raised > gap:
            self.for_backoff = raised
        return raised > gap

    def cut(self, gap: float, now: float, limits: Limits, *, expected: bool) -> Episode:
        """Double the delay at an episode's first failure, and the pause at each later one."""
        if self.episode is None:
            least_pause = 0.0 if expected else _SHORTEST_PAUSE
            self.for_backoff = min(2 * gap, limits.max_delay)
            self.episode = Episode(now, max(2 * gap, least_pause), expected)
        else:
            self.episode.pause = max(2 * self.episode.pause, _SHORTEST_PAUSE)
            self.episode.cuts += 1
        self.episode.pause = min(self.episode.pause, limits.max_delay)
        self.cut_at = now
        self.paused_until = max(self.paused_until, now + self.episode.pause)
        return self.episode
