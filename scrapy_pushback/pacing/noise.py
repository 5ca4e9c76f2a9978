"""Tell a rate limit from a flaky backend, which refuses a share at any rate.

Under a limiter, the accepted rate settles. Under random refusals, each cut is followed
by another, and a learner that believed them would slow down without end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# A limit that drops does so in a step or two, so one step counts for no more than this.
_LONGEST_STEP = 0.1
_DECLINE_OF_NOISE = 0.35
_FADE = 0.95
_TOLERANCE = 2.0
_EXCESS_OF_A_LIMIT = 5.0
_SMALLEST_SAMPLE = 3


@dataclass(slots=True)
class Noise:
    last_rate: float = 0.0
    decline: float = 0.0
    """How far the accepted rate has slid, as a logarithm."""
    spacing: float = 0.0
    """The usual number of accepted requests between two episodes."""
    excess: float | None = None
    """While refusals are taken for noise, how many more came than noise would bring."""

    def explains(self, accepted: float, seconds: float, refusals: int) -> bool:
        """Take in an episode, and say whether it was only noise."""
        if self.excess is not None:
            self.excess = max(0.0, self.excess - _TOLERANCE * accepted / self.spacing) + refusals
            if self.excess < _EXCESS_OF_A_LIMIT:
                return True
            self.excess = None
        rate = accepted / seconds
        self.spacing += (accepted - self.spacing) / (4 if self.spacing else 1)
        if accepted >= _SMALLEST_SAMPLE:
            step = math.log(self.last_rate / rate) if self.last_rate else 0.0
            step = min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
            self.decline = max(0.0, self.decline * _FADE + step)
            self.last_rate = rate
        if self.decline < _DECLINE_OF_NOISE:
            return False
        self.last_rate = self.decline = self.excess = 0.0
        return True
