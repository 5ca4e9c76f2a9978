"""The controller's parameters. None is a setting: they describe sites, not crawls.

How common each kind of limiter and of failure is stands in candidates.py, habits.py and fit.py.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    mild_backoff: float = 1.1
    """Factor on the delay for one failed page. Noticeable, yet cheap on a site with many."""
    shortest_pause: float = 0.25
    """Seconds. Doubling a delay of a millisecond would give a failing host no rest."""
    alarm: float = 3.0
    """How unusual recent failures must be, as a log-likelihood ratio, to be worth a fit."""
    acceptable_loss: float = 1e-6
    """The chance that random failures take all of a request's attempts."""

    timer_slack: float = 0.004
    """Seconds by which a timer commonly fires late."""
    jitter: float = 0.004
    """Seconds by which the time between two requests may change on their way to the server."""
    window_jitter: float = 0.008
    """The same for the ends of a window. The request that opens one often finds the server idle."""
    first_risk: float = 0.55
    """The accepted chance that the first limiter to pace by is faster than the site's.

    It is half of this where a refusal brings a ban or a long wait.
    """
    margin: float = 0.9
    """Factor on a limit for each recent refusal that it did not foresee."""
    smallest_step: float = 1.04
    """Factor on a rate. A smaller gain is not worth a test."""
    refusal_price: float = 14.0
    """Pages that we would give up to avoid one refusal."""
    horizon: float = 5.0
    """What a test finds is expected to be of use for this many times as long as it was put off."""
    longest_trust: float = 2.0
    """However dear its test, a guess is tested within this many times the trouble it came from."""
    memory_half_life: float = 7 * 86400.0
    """Seconds in which the patience with a limit of an earlier run falls by half."""


TUNING = Tuning()
