"""A limit that we believe in, and when it is tested again.

A limit that is set too high shows by a refusal. One that is set too low never shows, so it has
to be tested: a request is sent sooner than the limit allows. One rule says when, whether the limit
is a host's, a group's or a section's, whether the site bans, and whether it was learned a second
or a week ago:

    A guess is tested by the time that believing it has cost as much as the test would.

A guess is a ladder of limiters that the answers leave possible, the slowest first. It paces by
the first and tests the second. A test that passes takes the first away, and one that is refused
leads to a new fit. Above the last of them the steps grow, until no limit is left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from scrapy_pushback.pacing.limiters import Kind, Limiter, even_rate
from scrapy_pushback.pacing.log import Log
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.pacing.tuning import TUNING

# The odds that a test is refused, for rungs that no fit has weighed. One above a limit that has
# proved to be too low is likely to pass, since the site has changed.
_ODDS_ABOVE_THE_TOP, _ODDS_AFTER_A_CHANGE, _ODDS_ABOVE_A_MARGIN = 5.0, 1.0, 2.0
# A limit that has fallen often comes back, so that is tested until so many tests were in vain.
_ODDS_AFTER_A_FALL, _TESTS_AFTER_A_FALL = 8.0, 7
_MOST_CONFIRMATIONS = 2  # Each test that confirms the limit adds the first odds again.
_MOST_DOUBLINGS = 5
BRIEF, _LEAST_TROUBLE = 5.0, 30.0  # Seconds.
_FIRST_STEP_TO_NO_LIMIT, _LARGEST_STEP = 1.4, 2.5
# Factor on the count of surprises at each refusal.
_FADING = 0.7
_REPEATED_SURPRISES = 1.8  # It takes three in a row.
# A limit that proves a little too low is often much too low, so no test gains less than this.
_LEAST_GAIN = 0.08
_SURE = 0.9
# Factor on the rate while refusals cost more time than the crawling between them.
_CUT = 0.7
_SPARE_IF_DEAR = 2  # Tokens.
_MOST_RENEWALS = 3  # Of the wait for a margin's test, by further surprises.
# Without any limit, a host is expected to be at least this many times as fast.
_UNLIMITED = 5
# Seconds. It is longer than any gap, and unlike infinity it can be stored as JSON.
_NO_GAP = 1e9


class Rung(NamedTuple):
    limiter: Limiter
    chance: float
    """That the site accepts at least this much. Only the ratios between rungs matter."""


@dataclass(slots=True)
class Guess:
    signature: str
    """How the limiter refuses."""
    ladder: list[Rung]
    trouble: float
    """For how many seconds the site has given us reason to believe in a limit."""
    penalty: float = 0.0
    """Seconds for which a refusal keeps us out, by a ban or a named wait."""
    closed_for: float = 0.0
    """Seconds for which the host went on refusing. What no rung accounts for was a ban."""
    step: float = TUNING.smallest_step
    """Factor from the last rung to one that is made up above it."""
    is_above_the_top: bool = False
    """Such a rung has been made up."""
    is_outgrown: bool = False
    """It paces by such a rung, since the host has accepted more than all that the fit found."""
    untested_since: float = 0.0
    """A new fit does not start this again, or frequent failures would put off every test."""
    retest_at: float = 0.0
    trust: float = 1.0
    """Factor on the time between tests. It fades while no run uses the guess."""
    climbs: int = 0
    """Rungs above the one that the fit chose. A refusal up there is no surprise."""
    confirmations: int = 0
    """Tests in a row that were refused, and that left us as sure as before."""
    vain_tests: float = 0.0
    """A count of the tests that were refused. Four that pass take one away."""
    surprises: float = 0.0
    """A fading count of the refusals that came although the guess allowed the request."""
    former_gap: float = _NO_GAP
    """That of the fastest pace that the host has kept up for long since it first refused."""
    confidence: float = 0.0
    """The chance that the site's limit is within a tenth of the first rung's."""
    is_kind_known: bool = False

    @property
    def limiter(self) -> Limiter:
        return self.ladder[0].limiter

    @property
    def is_sure(self) -> bool:
        return self.confidence > _SURE

    def begin(self, now: float) -> None:
        """Start to pace by the first rung, and choose which other to test, and when."""
        ladder, climbs = self.ladder, max(self.climbs, 0)
        above_margin = ladder[1] if self.climbs < 0 else None
        trouble = max(self.trouble, _LEAST_TROUBLE) + 2 * self.penalty
        # No fit can be surer of a limit than we are that the site has not changed since.
        cost = TUNING.refusal_price * self.limiter.gap + self.penalty
        price = self._odds_of_no_change * cost
        longest = min(TUNING.longest_trust * trouble, price / _LEAST_GAIN / TUNING.horizon)
        # If we were sure of a limit that a test has passed, the site has changed.
        longest /= (4 if self.is_sure else 2) ** climbs
        if min(map(self._patience, ladder[1:]), default=0.0) > longest:
            # The odds are those of a site that never changes. The more tests have passed in spite
            # of them, the sooner the next one comes, and the larger is its step.
            self.step = max(self.step, TUNING.smallest_step**2 ** min(climbs, _MOST_DOUBLINGS))
            ladder[1:] = [r for r in ladder[1:] if r.limiter.gap * self.step <= self.limiter.gap]
        if len(ladder) == 1:
            ladder.append(self._make_up_a_rung(now))
        self._add_the_former_rung(now)
        seconds, best = min((self._patience(ladder[n]), n) for n in range(1, len(ladder)))
        del ladder[1:best]
        if ladder[1].limiter.kind is Kind.NONE and self.step <= _LARGEST_STEP:
            # Full speed at once would earn several refusals, and tell little of the limit.
            self.step, self.is_above_the_top = max(self.step, _FIRST_STEP_TO_NO_LIMIT), True
            ladder[1] = self._make_up_a_rung(now)
        if above_margin and ladder[1] is not above_margin:
            self.climbs = 0  # The test goes beyond the fit's rung, so a refusal is no surprise.
        # The odds are only as good as the fit, so each test that it got wrong puts off the next.
        seconds = max(seconds, cost * (2 ** min(self.vain_tests - 1, _MOST_DOUBLINGS) - 1) / 2)
        self.untested_since = self.untested_since or now
        if self.climbs < 0:  # A margin is kept for a while, even if the guess's test is overdue.
            seconds += min(now - self.untested_since, _MOST_RENEWALS * seconds)
        self.retest_at = max(now, self.untested_since + min(seconds, longest) * self.trust)

    @property
    def _odds_of_no_change(self) -> float:
        return _ODDS_ABOVE_THE_TOP * (1 + min(self.confirmations, _MOST_CONFIRMATIONS))

    def _patience(self, faster: Rung) -> float:
        """Return the seconds after which not testing a rung has cost as much as the test would."""
        gap, faster_gap = self.limiter.gap, faster.limiter.gap
        odds = self.ladder[0].chance / faster.chance - 1
        wasted_share = max(1 - faster_gap / gap, _LEAST_GAIN)
        # A window that is spent early keeps us waiting anyway, so a refusal then costs less.
        idle = 0.0 if self.limiter.kind.is_steady else self.limiter.seconds * wasted_share
        penalty = max(0.0, self.penalty - idle)
        price = odds * (TUNING.refusal_price * (faster_gap or gap / _UNLIMITED) + penalty)
        return price / max(wasted_share, self._regret(faster)) / TUNING.horizon

    def _regret(self, faster: Rung) -> float:
        """Return the share of its time that the guess wastes, if the site accepts that rung.

        It may then accept faster ones too, so a small step is worth more than its own gain.
        """
        above = [rung for rung in self.ladder if rung.limiter.gap <= faster.limiter.gap]
        wasted = sum(
            (rung.chance - higher) * (1 - rung.limiter.gap / self.limiter.gap)
            for rung, higher in zip(above, [*(rung.chance for rung in above[1:]), 0.0], strict=True)
        )
        return min(wasted / faster.chance, 1.0)

    def _add_the_former_rung(self, now: float) -> None:
        limiter, chance = self.ladder[0]
        fall = limiter.gap / self.former_gap
        is_a_rate = limiter.kind is Kind.BUCKET  # A window may be a second, longer limit.
        if is_a_rate and fall > _FIRST_STEP_TO_NO_LIMIT and self.vain_tests < _TESTS_AFTER_A_FALL:
            self.ladder.append(Rung(limiter.scaled(fall, now), chance / (1 + _ODDS_AFTER_A_FALL)))
            self.ladder.sort(key=lambda rung: -rung.limiter.gap)

    def _make_up_a_rung(self, now: float) -> Rung:
        limiter, chance = self.ladder[0]
        if self.step > _LARGEST_STEP:
            faster = Limiter(Kind.NONE)
        elif limiter.kind.is_steady or limiter.seconds <= BRIEF:
            faster = limiter.scaled(self.step, now)
        else:
            # A long window may be a ban behind a short one, and a larger burst would only earn that
            # ban again. An earlier burst passes both if the window is larger and if it is shorter.
            faster = limiter.shortened(self.step)
        odds = _ODDS_AFTER_A_CHANGE if self.is_above_the_top else self._odds_of_no_change
        # A whole request more may be a far larger step than was meant, and is as much less likely.
        odds *= (1 - faster.gap / limiter.gap) / (1 - 1 / self.step)
        self.step, self.is_above_the_top = self.step**2, True
        return Rung(faster, chance / (1 + odds))

    def go_on_from(self, old: Guess) -> None:
        """Take the place of a guess that nothing has spoken for or against."""
        self.untested_since, self.vain_tests = old.untested_since, old.vain_tests
        self.confirmations = old.confirmations

    def succeed(self, old: Guess, now: float, *, is_a_surprise: bool, is_dear: bool) -> None:
        """Take the place of a guess that was refused.

        A refusal `is_dear` if it has cost more time than the crawling since the last one.
        """
        self.surprises = _FADING * old.surprises + is_a_surprise
        self.vain_tests = old.vain_tests + (is_dear or not is_a_surprise)
        if old.is_sure and self.is_sure:
            self.confirmations = old.confirmations + (not is_a_surprise)
        if is_a_surprise:
            self.untested_since = now if is_dear else old.untested_since
            self._add_a_margin(now)
        least_gap = old.limiter.gap / (_CUT if is_a_surprise or old.climbs > 0 else 1.0)
        if is_dear and not self.is_sure and self.limiter.gap < least_gap:
            self._put_below(even_rate(least_gap, now))

    def _add_a_margin(self, now: float) -> None:
        """Go slower than the fit says, since the site has lately refused what such fits allowed.

        The count of surprises fades, so the margin is bounded even if going slower does not help.
        """
        # The first surprise is only the risk that every guess takes, so it counts half.
        slower = self.limiter.scaled(TUNING.margin ** (self.surprises - 0.5), now)
        if slower.gap > self.limiter.gap:
            self._put_below(slower)
        self.confirmations = 0

    def _put_below(self, slower: Limiter) -> None:
        self.ladder.insert(0, Rung(slower, self.ladder[0].chance * (1 + _ODDS_ABOVE_A_MARGIN)))
        self.climbs = -1

    def count(self, now: float) -> None:
        for index, (limiter, _) in enumerate(self.ladder):
            limiter.count(now)
            if index and limiter.kind is Kind.BUCKET:
                # A test is of its rate. What it would have saved up by now would go in one burst.
                saved = limiter.gap / 2 + max(limiter.margin, 2 * TUNING.jitter)
                limiter.mark = max(limiter.mark, now + limiter.seconds - saved)

    def due(self, log: Log, requests: int = 1) -> float:
        limiter = self.limiter
        due = allowed = limiter.due(log, self.signature, requests)
        if limiter.kind is Kind.BUCKET:
            # A bucket that surprises us may have other users, so some tokens are left for them.
            # Its size is not known exactly either, which matters where a refusal is dear.
            spare = self.surprises + _SPARE_IF_DEAR * (self.penalty > BRIEF)
            due += min(spare, (limiter.size - 1) / 2) * limiter.gap
        # A slow window still allows a burst, which may be too much for a faster limiter. Where a
        # refusal is dear, a request has to suit every rung.
        is_dear = max(self.penalty, self.closed_for) > BRIEF
        if due <= self.retest_at and not is_dear:
            return due
        rungs = self.ladder[1 : None if is_dear else 2]
        faster = max(rung.limiter.due(log, self.signature, requests) for rung in rungs)
        due = min(due, max(self.retest_at, min(allowed, faster)))
        return max(due, faster) if is_dear else due

    def cap(self, now: float) -> float:
        """Return the open requests that it allows."""
        limiter = self.ladder[now >= self.retest_at].limiter
        return limiter.size if limiter.kind is Kind.CONNECTIONS else math.inf

    def is_tested_by(self, attempt: Attempt, log: Log) -> bool:
        """Whether the first rung would refuse a request that is about to be logged."""
        if attempt.sent < self.retest_at:
            return False
        if self.limiter.kind is Kind.CONNECTIONS:
            return attempt.in_flight > self.limiter.size
        return attempt.sent < self.limiter.due(log, self.signature)

    def is_disproved_by(self, test: Attempt) -> bool:
        """A test says nothing if the guess has changed since, or if the other requests ended."""
        was_alone = self.limiter.kind is Kind.CONNECTIONS and test.in_flight <= self.limiter.size
        return test.sent >= self.retest_at and not was_alone

    def climb(self, now: float) -> None:
        del self.ladder[0]
        self.is_outgrown |= self.is_above_the_top and len(self.ladder) == 1
        self.climbs += 1
        # If margins keep coming, getting past each must not put off the test of the limit above.
        if self.climbs > 0 or self.surprises < _REPEATED_SURPRISES:
            self.untested_since = now
        self.surprises *= _FADING
        self.vain_tests = max(0.0, self.vain_tests - 0.25)
        if self.closed_for > self.limiter.seconds:
            self.penalty = max(self.penalty, self.closed_for)
        if self.limiter.kind is not Kind.NONE:
            self.begin(now)
