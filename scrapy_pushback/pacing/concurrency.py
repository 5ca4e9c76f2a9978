"""Learn how many open requests a host accepts.

A connection cap refuses a request exactly when it is one too many, so a refusal at
a level that has hardly ever been accepted points to a cap. A refusal under that cap
shows the guess to be wrong, and it is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass, field

# Our count and the server's can differ for an instant, so one success proves little.
_PROOF = 4
_FIRST_TRUST = 12
_MAX_TRUST = 400
_DOUBT = 4
_TRIAL_SPACING = 0.8


@dataclass(slots=True)
class LearnedConcurrency:
    cap: int = 0
    """Open requests, or 0 while no cap is known."""
    trust: int = _FIRST_TRUST
    progress: int = 0
    on_trial: bool = False
    spaced_left: int = 0
    confirmed: bool = False
    doubt: int = 0
    """Refusals to let pass, after a wrong guess, before guessing again."""
    fullest: list[int] = field(default_factory=list)
    """The highest levels that were accepted since the last refusal."""

    def accept(self, level: int) -> None:
        if len(self.fullest) < _PROOF:
            self.fullest.append(level)
        elif level > min(self.fullest):
            self.fullest[self.fullest.index(min(self.fullest))] = level

    def trial_gap(self, latency: float) -> float:
        """Space out the first requests of a trial, so that they test the cap alone.

        Sent back to back, they would trip a rate limiter with no burst just as well.
        """
        return _TRIAL_SPACING * latency / (self.cap - 1) if self.spaced_left else 0.0

    def grow(self, level: int) -> None:
        self.spaced_left = max(0, self.spaced_left - 1)
        if not self.cap or level < self.cap:
            return
        self.progress += 1
        if self.on_trial and self.progress >= _PROOF:
            self.trust = _FIRST_TRUST
        if self.progress >= self.trust:
            self.cap += 1
            self.progress = 0
            self.on_trial = True
            self.spaced_left = _FIRST_TRUST

    def explains(self, level: int) -> bool:
        """Take in a refusal at `level` open requests. Was that too many?"""
        proven = sum(accepted >= level for accepted in self.fullest) >= _PROOF
        contradicted = self.cap and not (self.on_trial and level >= self.cap)
        self.fullest.clear()
        self.progress = self.spaced_left = 0
        self.on_trial = False
        self.doubt = _DOUBT if contradicted and not self.confirmed else max(0, self.doubt - 1)
        if level < 2 or proven or contradicted or self.doubt:
            self.confirmed = False
            self.cap, self.trust = 0, _FIRST_TRUST
            return False
        if self.cap:
            self.confirmed = True
            self.trust = min(self.trust * 3, _MAX_TRUST)
        self.cap = level - 1
        return True
