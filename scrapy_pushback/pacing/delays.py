"""The adaptive delays of a pace, and when they let the next request go.

They are latency, a learned limit, backoff and a pause. controller.py decides when each changes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from scrapy_pushback.pacing.episode import Episode
from scrapy_pushback.pacing.latency import LatencyDelay
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.records import Action, Attempt, Limits, Reaction, Step
from scrapy_pushback.pacing.server_queue import ServerQueue
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import Answer

# Seconds. Even a burst is spaced a little, so that a refusal is known before many more have gone.
_BURST_GAP = 0.02


@dataclass(slots=True)
class AdaptiveDelays:
    limits: Limits
    least_gap: float = 0.0
    """The floor. Backoff multiplies the whole gap, so it must know of it."""
    outer_gap: float = 0.0
    """What other scopes asked of the latest request. Backoff multiplies that too."""
    episode: Episode | None = None
    backoff_gap: float = 0.0
    paused_at: float = -math.inf
    paused_until: float = 0.0
    rest: float = 0.0
    """Seconds of silence after the next failure that is put down to its page."""
    learned: LearnedLimits = field(default_factory=LearnedLimits)
    latency: LatencyDelay = field(default_factory=LatencyDelay)
    queue: ServerQueue = field(default_factory=ServerQueue)

    @property
    def learned_gap(self) -> float:
        return min(self.learned.gap, self.limits.max_delay) if self.learned.guesses else 0.0

    @property
    def latency_gap(self) -> float:
        return 0.0 if self.limits.rate_only else self.latency.gap

    @property
    def gap(self) -> float:
        return max(self.latency_gap, self.backoff_gap, self.learned_gap)

    @property
    def concurrency(self) -> int:
        cap, most = self.queue.cap, self.limits.concurrency
        allowed = cap if 0 < cap < most else most
        if not self.learned.guesses:
            return allowed
        return int(min(allowed, self.learned.cap(may_test=self.episode is None)))

    def spacing(self, in_flight: int) -> float:
        """Return the least seconds since the last request. A learned limit may allow a burst."""
        if self.limits.rate_only:
            return self.backoff_gap
        return max(self.latency.spacing(in_flight, self.limits), self.backoff_gap)

    def due(self, last_send: float, in_flight: int) -> float:
        due = max(last_send + self.spacing(in_flight), self.paused_until)
        if self.episode or not self.learned.guesses:  # An episode's pause rests on a newer fit.
            return due
        spacing = min(self.learned.guesses[0].limiter.gap / 4, _BURST_GAP)
        allowed = max(self.learned.due(), last_send + spacing)
        return max(due, min(allowed, last_send + self.limits.longest_pause))

    @property
    def _healthy_gap(self) -> float:
        """What backoff multiplies. Under a limit with a burst, a failure costs a token too."""
        learned = min(self.learned.even_gap, self.limits.max_delay) if self.learned.guesses else 0.0
        return max(self.least_gap, self.outer_gap, self.latency_gap, learned)

    @property
    def _whole_gap(self) -> float:
        return max(self._healthy_gap, self.backoff_gap)

    def _back_off_mildly(self, attempt: Attempt, answer: Answer, reaction: Reaction) -> None:
        healthy, gap = self._healthy_gap, self._whole_gap
        raised = min(gap * TUNING.mild_backoff, 2 * healthy, self.limits.max_delay)
        if self.limits.backoff and raised > gap and attempt.failed_at is None:
            self.backoff_gap = raised
            reason = f"{answer.words} raises the delay a little, to {raised:.2f} s"
            reaction.steps.append(Step(Action.BACKOFF, "page_error", reason, raised))

    def _double_backoff(self) -> None:
        # The fit knows better how long a learned limit needs, so that part is not doubled.
        doubled = 2 * max(self.least_gap, self.outer_gap, self.latency_gap, self.backoff_gap)
        raised = max(doubled, TUNING.mild_backoff * self.learned_gap)
        self.backoff_gap = min(raised, self.limits.max_delay)

    def _ease_backoff(self) -> None:
        healthy = self._healthy_gap
        excess = (self.backoff_gap - healthy) / 2
        self.backoff_gap = healthy + excess if excess > healthy / 8 else 0.0

    def _give_a_rest(self, now: float, reaction: Reaction) -> None:
        """Each is half as long as the last, so that a run of bad pages pays only for a few."""
        seconds, gap = min(self.rest, self.limits.max_delay), self._whole_gap
        self.rest = seconds / 2 if seconds > gap else 0.0
        if seconds > gap:
            self.paused_until, reaction.may_pass = max(self.paused_until, now + seconds), True
            reason = f"the host is paused for {seconds:.2f} s, in case those pages met a limit"
            reaction.steps.append(Step(Action.BACKOFF, "page_error", reason, gap))

    def _pause(self, episode: Episode, answer: Answer, now: float, reaction: Reaction) -> None:
        self.paused_at = now
        episode.pause = min(episode.pause, self.limits.longest_pause)
        if self.limits.backoff:
            self.paused_until = max(self.paused_until, now + episode.pause)
            reason = (
                f"{answer.words} pauses the host for {episode.pause:.2f} s; "
                f"the delay is now {self._whole_gap:.2f} s"
            )
            reaction.steps.append(Step(Action.BACKOFF, answer.cause, reason, self._whole_gap))
