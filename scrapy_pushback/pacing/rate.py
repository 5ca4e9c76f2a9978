"""Learn the rate that a host accepts, and stay just under it.

The ceiling starts from the rate that was accepted between two episodes of refusals,
pauses included. That one measure fits token buckets and windows alike, however deep or
long. Sending resumes a little under the ceiling, levels out at it for as long as it is
trusted, and then climbs until the next refusal. All this is clocked by healthy
responses, not seconds, so the share of refusals is the same at any rate.

The constants come from the simulation in tests/pacing, over many limiter shapes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from scrapy_pushback.pacing.delay import Episode
from scrapy_pushback.pacing.noise import Noise

_MARGIN = 0.03
# A ceiling is trusted for a number of responses that grows with the evidence for it,
# and with what it cost to find.
_TRUST_BASE = 11.0
_TRUST_PER_ACCEPTED = 1.5
_TRUST_PER_REFUSAL = 75.0
_TRUST_PER_NAMED_WAIT = 350.0
_FIRST_TRUST = 50.0
_MAX_TRUST = 400.0
# A ceiling that has just risen by this factor is probably still too low.
_BIG_RISE = 1.25
_TRUST_WHILE_RISING = 20.0
_TRUST_AFTER_A_FALL = 40.0
# Past the ceiling, the rate grows by a factor of e in so many responses.
_CLIMB_PER_TRUST = 7.0
_MIN_CLIMB = 22.0
_FIRST_CLIMB = 60.0
_MAX_CLIMB = 400.0
_CLIMB_TO_A_KNOWN_RATE = 80.0
_FIRST_PROOF = 10.0
_PROOF_GROWTH = 2.5
_PROOF_FADE = 0.95
_MAX_PROOF = 200.0
# Against a short sample, the old ceiling weighs as much as this many requests.
_PRIOR = 2.0
_LEAST_CUT = 0.95
_SOLID_SAMPLE = 40
# Seconds. Older traffic fades from the measure; a longer pause is an outage, not a limit.
_HORIZON = 120.0


@dataclass(slots=True)
class LearnedRate:
    ceiling: float = 0.0
    """Requests a second, or 0 while no limit is known."""
    gap: float = 0.0
    trust: float = 0.0
    progress: int = 0
    accepted: float = 0.0
    busy: float = 0.0
    best: float = 0.0
    """The highest rate that was accepted lately."""
    proof: float = field(default_factory=lambda: _FIRST_PROOF)
    """Responses for which a rate must be outdone. A deep burst takes more to rule out."""
    leans_on_proof: bool = False
    noise: Noise = field(default_factory=Noise)

    def spend(self, seconds: float) -> None:
        """Count time in which the crawl had requests for the host."""
        self.busy += seconds

    def accept(self) -> None:
        self.accepted += 1
        if self.busy > 2 * _HORIZON:
            self.accepted /= 2
            self.busy /= 2

    def grow(self) -> None:
        self.progress += 1
        self._follow_curve()

    def adopt(self, ceiling: float, trust: float) -> None:
        """Start again from a ceiling that was learned elsewhere."""
        self.ceiling, self.trust, self.progress = ceiling, trust, 0
        self.best = max(self.best, ceiling)
        self._follow_curve()

    def learn(self, episode: Episode, pause: float) -> None:
        """Close an episode of refusals that took `pause` seconds."""
        accepted, busy = self.accepted, self.busy + min(pause, _HORIZON)
        self.accepted = self.busy = 0.0
        if not accepted or busy <= 0:
            return
        if not episode.named_wait and self.noise.explains(accepted, busy, episode.cuts):
            self.ceiling = self.gap = self.trust = 0.0
            return
        old, self.ceiling = self.ceiling, self._estimate(accepted, busy, episode)
        if old and accepted >= _SOLID_SAMPLE:  # the first sample includes a whole burst
            self.best = max(accepted / busy, self.best * 0.9)
        cost = _TRUST_PER_NAMED_WAIT if episode.named_wait else _TRUST_PER_REFUSAL
        self.trust = min(
            _TRUST_BASE + _TRUST_PER_ACCEPTED * accepted,
            _FIRST_TRUST + 2 * self.trust,
            cost * episode.refusals,
            _MAX_TRUST,
        )
        if not episode.named_wait:
            if old and self.ceiling > old * _BIG_RISE:
                self.trust = min(self.trust, _TRUST_WHILE_RISING)
            elif self._has_fallen:
                self.trust = min(self.trust, _TRUST_AFTER_A_FALL)
        self.progress = 0
        self._follow_curve()

    @property
    def _has_fallen(self) -> bool:
        """A limit that fell may well come back."""
        return self.ceiling < self.best * 0.7

    def _estimate(self, accepted: float, busy: float, episode: Episode) -> float:
        if not self.ceiling:
            return accepted / busy
        measured = (accepted + _PRIOR) / (busy + _PRIOR / self.ceiling)
        if self.progress < self.trust:  # the ceiling did not hold
            if self.leans_on_proof:
                self.proof = min(_PROOF_GROWTH * self.proof, _MAX_PROOF)
            self.leans_on_proof = False
            return min(measured, self.ceiling * _LEAST_CUT)
        # A limiter with no burst wastes what we leave unused, so the average says too
        # little. A rate that was outdone for a good while before the refusal is proven.
        proven = self._rate_at(self.progress - self.proof) if episode.cuts == 1 else 0.0
        self.leans_on_proof = proven > measured
        self.proof = max(self.proof * _PROOF_FADE, _FIRST_PROOF)
        return max(measured, proven)

    def _rate_at(self, progress: float) -> float:
        past = progress - self.trust
        if past < 0:
            return self.ceiling * (1 + _MARGIN * max(past / self.trust, -1.0) ** 3)
        climb = min(max(self.trust * _CLIMB_PER_TRUST, _MIN_CLIMB), _MAX_CLIMB)
        if not self.best:  # all that was measured so far is the climb from the start delay
            climb = min(climb, _FIRST_CLIMB)
        elif self._has_fallen:
            climb = min(climb, _CLIMB_TO_A_KNOWN_RATE)
        return self.ceiling * math.exp(min(past / climb, 20))

    def _follow_curve(self) -> None:
        self.gap = 1 / self._rate_at(self.progress) if self.ceiling else 0.0
