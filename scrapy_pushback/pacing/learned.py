"""The limits that a scope has learned: its log, and the guesses that were fitted to it."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import accumulate

from scrapy_pushback.pacing.candidates import Sample
from scrapy_pushback.pacing.episode import Episode, KnownClosures
from scrapy_pushback.pacing.fit import Fit, Weighed
from scrapy_pushback.pacing.guess import BRIEF, Guess, Rung
from scrapy_pushback.pacing.limiters import Kind, Limiter
from scrapy_pushback.pacing.log import Log
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.pacing.tuning import TUNING

_MOST_GUESSES = 3
# So many tests that pass, above a limit with this confidence, show that the limit has risen.
_CLIMBS_OF_A_RISE, _ALL_BUT_CERTAIN = 4, 0.98
_SLIGHT = 0.1  # The confidence in a guess that the latest fit does not bear out.
# Each rung of a ladder above the first is at least as fast as this share of the candidates.
_RUNGS = (0.5, 0.7, 0.85, 0.95, 0.99)
# What the first step above a ladder grows by, if the fit has no confidence at all.
_STEP_IN_THE_DARK = 0.05
# Seconds. One closure that is longer may have been a bad night, and is not held against another.
_LONG_CLOSURE = 240.0
_ENOUGH_FOR_A_PACE = 20  # Requests.
# A stray failure is no surprise once chance has had time for this share of one.
_DUE = 0.3


@dataclass(slots=True)
class LearnedLimits:
    log: Log = field(default_factory=Log)
    guesses: tuple[Guess, ...] = ()
    ban: float = 0.0
    """Seconds for which the latest excess kept us out, if the host bans."""
    closures: int = 0
    """How often the host has refused us and then served us again."""
    learned_at: float = 0.0
    """When the host last confirmed or corrected the guesses."""
    reopened_at: float = 0.0
    """When the request was sent that ended the latest episode."""

    @property
    def gap(self) -> float:
        """The mean seconds between the requests that they allow."""
        rates = (g.limiter for g in self.guesses if g.limiter.kind is not Kind.CONNECTIONS)
        return max((limiter.gap for limiter in rates), default=0.0)

    @property
    def even_gap(self) -> float:
        """The same for those that allow no burst, and so keep every two requests apart."""
        rates = (g.limiter for g in self.guesses if g.limiter.kind is not Kind.CONNECTIONS)
        return max((limiter.gap for limiter in rates if limiter.size < 2), default=0.0)

    @property
    def known_closures(self) -> KnownClosures:
        windows = (guess.limiter.seconds + guess.limiter.margin for guess in self.guesses)
        return KnownClosures(max(windows, default=0.0), self.ban)

    @property
    def is_above_the_fit(self) -> bool:
        """Whether tests have taken a guess above the fit's choice, where a refusal is likely."""
        return any(guess.climbs > 0 for guess in self.guesses)

    @property
    def credible(self) -> list[Guess]:
        """A single closure that no limiter accounts for any more may well have been an outage."""
        return [guess for guess in self.guesses if not (guess.is_outgrown and self.closures == 1)]

    def due(self, requests: int = 1) -> float:
        return max(guess.due(self.log, requests) for guess in self.guesses)

    def cap(self, *, may_test: bool) -> float:
        latest = self.log.times[-1] if self.log.times and may_test else -math.inf
        return min(guess.cap(latest) for guess in self.guesses)

    def sent(self, attempt: Attempt) -> None:
        attempt.tests = 0
        for index, guess in enumerate(self.guesses):
            attempt.tests |= guess.is_tested_by(attempt, self.log) << index
            guess.count(attempt.sent)
        self.log.add(attempt.sent)

    def passed(self, attempt: Attempt, now: float) -> None:
        """Take in a test that got past the limiter."""
        for index, guess in enumerate(self.guesses):
            if attempt.tests >> index & 1 and guess.is_disproved_by(attempt):
                guess.climb(now)
                if guess.climbs == _CLIMBS_OF_A_RISE and guess.confidence > _ALL_BUT_CERTAIN:
                    # The refusals so far were the old limit's.
                    self.log.excuse(0.0, guess.signature, is_sure=False)
                self.learned_at = now
        self.guesses = tuple(g for g in self.guesses if g.limiter.kind is not Kind.NONE)

    def put_off_tests(self, attempt: Attempt, signature: str, now: float) -> None:
        """Take in a test whose page fails just as the limiter refuses, and so showed nothing."""
        for index, guess in enumerate(self.guesses):
            if attempt.tests >> index & 1 and guess.signature == signature:
                guess.untested_since = now
                guess.begin(now)

    def discard(self, attempt: Attempt) -> None:
        """Take back a request that no limiter saw."""
        if attempt.in_flight and self.log.discard(attempt.sent):
            for guess in self.guesses:
                for rung in guess.ladder:
                    rung.limiter.refund(attempt.sent)

    def adopt(self, fit: Fit, episode: Episode, reopened: float, now: float) -> bool:
        """Replace the guesses about a signature by a fit's. Return whether any is left."""
        signature, closed_for = fit.answer.cause, reopened - episode.began
        old = [guess for guess in self.guesses if guess.signature == signature]
        is_brief = not (episode.failed_tries or fit.answer.retry_after)
        if is_brief and self._is_a_stray_in_a_climb(fit, episode, old):
            self.reopened_at = reopened
            return True
        new = guesses_of(fit, now)
        if not (new or any(guess.confidence for guess in old)):
            return bool(old)  # A guess that was made without this log is not disproved by it.
        ban = closed_for if new and fit.lasting > 0.5 else 0.0
        penalty = max(ban, fit.answer.retry_after or 0.0)
        is_dear = penalty > max(episode.began - self.reopened_at, BRIEF)
        if is_brief and old and new and fit.blame < 0.5:
            # A failure that no limiter explains does not show what a refusal costs.
            ban, penalty = self.ban, max(guess.penalty for guess in old)
        if is_dear and not new:  # Going slower costs little, even if it turns out not to help.
            new = [replace(guess, ladder=guess.ladder[:1], confidence=_SLIGHT) for guess in old]
        _hand_over(old, new, episode, now, is_dear=is_dear)
        kept_up = [guess.former_gap for guess in old]
        if len(new) == 1:  # Of two limits, the pace does not show which one it has kept to.
            kept_up.append(_gap_since_refused(fit.sample, now))
        for guess in new:
            guess.former_gap = min([guess.former_gap, *kept_up])
            guess.penalty = penalty
            guess.closed_for = fit.sample.failed[-1] - episode.began
            for limiter, _ in guess.ladder:
                limiter.refused_at(fit.sample.failed[-1], reopened)
            guess.begin(now)
        others = [guess for guess in self.guesses if guess.signature != signature]
        self.guesses = tuple((others + new)[-_MOST_GUESSES:])
        self.closures, self.learned_at = self.closures + 1, now
        self.ban, self.reopened_at = ban, reopened
        return bool(new)

    def _is_a_stray_in_a_climb(self, fit: Fit, episode: Episode, guesses: list[Guess]) -> bool:
        """Whether tests have passed, and a failure has then come no sooner than the host's strays.

        It must not undo those tests, or a host that fails at random could never outgrow a limit.
        """
        is_climbing = any(guess.climbs > 0 for guess in guesses) and not episode.was_a_test
        return is_climbing and self.log.count_since(self.reopened_at, "") * fit.chance > _DUE

    def assume(self, guess: Guess, now: float) -> None:
        """Pace by a limit that was found without this log."""
        guess.begin(now)
        self.guesses = (*self.guesses, guess)[-_MOST_GUESSES:]

    def resume(self, stopped: float, now: float) -> None:
        """Go on after a time between two runs, in which believing has cost nothing."""
        idle = max(0.0, now - stopped)
        is_a_bad_night = (g for g in self.guesses if _LONG_CLOSURE < g.trouble < idle)
        if self.closures == 1 and any(is_a_bad_night):
            self.log, self.guesses, self.ban, self.closures = Log(), (), 0.0, 0
        weight = 0.5 ** (idle / TUNING.memory_half_life)
        for guess in self.guesses:
            guess.trust *= weight
            guess.vain_tests *= weight
            guess.untested_since = now
            guess.retest_at = now + max(0.0, guess.retest_at - stopped) * weight


def guesses_of(fit: Fit, now: float, *, is_final: bool = False) -> list[Guess]:
    """Return a guess for each limiter that the site is likely to run. None has begun.

    One that `is_final` will not be corrected by tests, so it is as careful as one about a ban.
    """
    guesses = []
    is_a_ban = fit.lasting > 0.5 and not fit.answer.may_be_outage
    is_dear = is_final or is_a_ban or (fit.answer.retry_after or 0.0) > BRIEF
    for weighed in fit.lists:
        ladder = _ladder(weighed, TUNING.first_risk / (2 if is_dear else 1))
        limiter = ladder[0].limiter
        if limiter.kind is not Kind.NONE:
            near = [w for w in weighed if w.limiter.is_like(limiter)]
            guess = Guess(fit.answer.cause, ladder, trouble=now - fit.sample.failed[0])
            guess.confidence = sum(each.weight for each in near)
            alike = (w for w in near if w.limiter.kind.family is limiter.kind.family)
            guess.is_kind_known = sum(w.weight for w in alike if w.candidate.shows_the_kind) > 0.8
            guess.step += _STEP_IN_THE_DARK * (1 - guess.confidence)
            guesses.append(guess)
    return guesses


def _hand_over(
    old: list[Guess], new: list[Guess], episode: Episode, now: float, *, is_dear: bool
) -> None:
    """Let each new guess take after the old one of its rank, as a host may have two limits."""
    was_risked = episode.was_a_test or any(guess.climbs > 0 for guess in old)
    ranked = (sorted(each, key=lambda guess: -guess.limiter.gap) for each in (new, old))
    for guess, former in zip(*ranked, strict=False):
        if was_risked and former.climbs <= 0 and episode.began < former.retest_at:
            guess.go_on_from(former)  # The refusal was another guess's.
        else:
            guess.succeed(former, now, is_a_surprise=not was_risked, is_dear=is_dear)


def _gap_since_refused(sample: Sample, now: float) -> float:
    """Return the mean seconds a page since the first failure. What came before it was a burst."""
    served = len(sample.accepted) - bisect_left(sample.accepted, sample.failed[0])
    return (now - sample.failed[0]) / served if served >= _ENOUGH_FOR_A_PACE else math.inf


def _ladder(weighed: list[Weighed], risk: float) -> list[Rung]:
    weighed = sorted(weighed, key=lambda each: _safest_first(each.limiter))
    slower = [0.0, *accumulate(each.weight for each in weighed)]
    ladder: list[Rung] = []
    for share in (risk, *_RUNGS):
        index = bisect_left(slower, share * slower[-1]) - 1
        gap = weighed[index].limiter.gap
        if not ladder or gap * TUNING.smallest_step < ladder[-1].limiter.gap:
            while index and weighed[index - 1].limiter.gap == gap:
                index -= 1
            ladder.append(Rung(replace(weighed[index].limiter), 1 - slower[index] / slower[-1]))
    return ladder


def _safest_first(limiter: Limiter) -> tuple[float, float, bool]:
    """Of windows that are equally fast, a short and sliding one keeps within the others too."""
    return -limiter.gap, limiter.seconds, limiter.kind is not Kind.SLIDING_WINDOW
