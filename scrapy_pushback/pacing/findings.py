"""Put learned limits into words, and into the value for `PUSHBACK_LIMITS` that would keep them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from scrapy_pushback.pacing.guess import Guess
from scrapy_pushback.pacing.limiters import Kind, Limiter

_UNITS = {1: "second", 60: "minute", 3600: "hour"}
_WINDOWS = {Kind.FIXED_WINDOW: "a fixed window", Kind.SLIDING_WINDOW: "a sliding window"}
# The least confidence for each word.
_CERTAINTY = ((0.9, "fairly sure"), (0.6, "likely"), (0.0, "a first guess"))
# A stated limit is spread evenly only if its window has at most so many seconds (budget.py).
_LONGEST_SPREAD = 10
# A bucket's rate is measured, where a window's size is counted, so it is stated a little lower.
_RATE_MARGIN = 0.98


class Finding(NamedTuple):
    words: str
    """Such as "about 100 a minute, in a fixed window; bans for 60 s"."""
    confidence: float
    """The chance that the limit is right to within a tenth."""
    stated: str
    """Such as "100/minute", or empty if only a cap on connections was found."""
    concurrency: int
    """The cap on connections, or 0."""

    @property
    def certainty(self) -> str:
        return next(word for least, word in _CERTAINTY if self.confidence >= least)


def finding_of(guesses: Sequence[Guess], ban: float = 0.0) -> Finding | None:
    if not guesses:
        return None
    guesses = sorted(guesses, key=lambda guess: guess.limiter.gap)
    caps = [int(g.limiter.size) for g in guesses if g.limiter.kind is Kind.CONNECTIONS]
    rates = (_stated(g.limiter) for g in guesses if g.limiter.kind is not Kind.CONNECTIONS)
    return Finding(
        "; ".join([*map(_words, guesses), *[f"bans for {ban:.0f} s"] * (ban >= 1)]),
        max(guesses, key=lambda guess: guess.limiter.gap).confidence,
        "; ".join(dict.fromkeys(rates)),
        min(caps, default=0),
    )


def _words(guess: Guess) -> str:
    limiter = guess.limiter
    if limiter.kind is Kind.CONNECTIONS:
        return f"at most {limiter.size:.0f} at once"
    if limiter.kind is Kind.BUCKET:
        seconds = next((unit for unit in _UNITS if unit >= limiter.gap), 3600)
        has_burst = guess.is_kind_known and limiter.size >= 2
        burst = f", with bursts of {limiter.size:.0f}" * has_burst
        return f"about {float(f'{seconds / limiter.gap:.2g}'):g} {_each(seconds)}{burst}"
    window = _WINDOWS[limiter.kind.family] if guess.is_kind_known else "a window"
    return f"about {limiter.size:.0f} {_each(limiter.seconds)}, in {window}"


def _each(seconds: float) -> str:
    unit = _UNITS.get(int(seconds))
    return f"in {seconds:g} s" if unit is None else "an hour" if unit == "hour" else f"a {unit}"


def _stated(limiter: Limiter) -> str:
    requests, seconds = int(limiter.size), round(limiter.seconds)
    if limiter.kind is Kind.BUCKET:  # A longer window would be spent in one burst.
        gap = limiter.gap / _RATE_MARGIN
        spread = ((int(length / gap), length) for length in range(1, _LONGEST_SPREAD + 1))
        requests, seconds = max(spread, key=lambda rate: round(rate[0] / rate[1] * gap, 2))
        if not requests:
            requests, seconds = 1, math.ceil(gap)
    unit = _UNITS.get(seconds)
    return f"{requests}/{unit}" if unit else f"{requests} per {seconds} seconds"
