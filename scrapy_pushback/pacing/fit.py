"""Ask which limiter would have given the answers in the log.

Each candidate (candidates.py) is weighed by Bayes' rule: how common it is, times how likely the
failures are that it leaves unexplained. Those are either *chance*, at a share that is unknown,
or *lasting*, as in a ban or an outage (closures.py). "No limiter" is one more candidate, which
explains nothing.

The weights then answer all that the controller asks: whether a failure is the host's doing, when
the host is likely to accept again, and which limiters to pace by.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, reduce
from itertools import compress
from operator import or_
from typing import NamedTuple

from scrapy_pushback.pacing.candidates import (
    LENGTHS,
    Candidate,
    Sample,
    beta_binomial,
    connection_caps,
)
from scrapy_pushback.pacing.closures import SHORTEST_CLOSURE, Closures
from scrapy_pushback.pacing.habits import PRIOR_REQUESTS, SECOND_LIMITER, habit_of_host
from scrapy_pushback.pacing.limiters import Kind, Limiter
from scrapy_pushback.pacing.log import OPEN, REPEAT, Log
from scrapy_pushback.pacing.rate_meters import buckets, even_rates, plain_rates
from scrapy_pushback.pacing.weighted_meters import weighted_windows
from scrapy_pushback.pacing.window_meters import windows
from scrapy_pushback.protocol.verdict import Answer

# The latest failures that are evidence. Older ones may come from a limit that has changed since.
_MOST_FAILURES = 48
# The share of sites that fail at any share of requests whatever, even at most of them.
_ANY_SHARE = 0.02
# The share of limiters that drift or have other users, and so refuse about one in so many of the
# requests that they should accept. Without this, each such refusal would call for a new limiter.
_WAVERING, _ONE_IN = 0.5, 12
# The share of other sites that fail about as often, as when one of their servers is overloaded.
_NOISY = 0.05
# The odds that each request starts a short ban again, and the most seconds of such a ban.
_RENEWING, _LONGEST_RENEWING = 0.5, 30
# Factor on the weight of a ban that is as long as the host's last one.
_BANS_ALIKE = 30
# Factor on the weight of a limiter that reopens just when the server has said that it would.
_KEEPS_ITS_WORD = 5.0
_NEGLIGIBLE = 1e-3
# The chance that a page which has failed by chance is bad, and so fails alike again.
_BAD_PAGE = 0.15
_NO_LIMITER = Candidate(Limiter(Kind.NONE), 1.0, 0)

Reopenings = list[tuple[float, float]]
"""The times at which a host may accept again, in order, and the chance of each."""


class Weighed(NamedTuple):
    candidate: Candidate
    weight: float
    lasting: float
    """The part of the weight by which the latest failure belongs to a ban or an outage."""

    @property
    def limiter(self) -> Limiter:
        return self.candidate.limiter


class Fit:
    """The candidates for the limiter that refuses like `answer`, with weights that add up to 1.

    A site may run two, such as 8 a second and 100 a minute. Then there are two `lists`, and each
    is weighed by the failures that the other leaves.
    """

    def __init__(
        self, log: Log, answer: Answer, now: float, latency: float, limiters: Collection[str] = ()
    ) -> None:
        """`limiters` are the signatures of those that the host is believed to run."""
        self._log, self.answer, self._now = log, answer, now
        self._habit = habit_of_host(log, answer, limiters)
        self.sample = sample = _sample(log, answer.cause)
        self._accepted = len(sample.accepted_levels)
        self._closures = Closures(sample, answer)
        self._all = (1 << len(sample.failed)) - 1
        self._latest = self._all - (self._all >> 1)
        self._candidates = [_NO_LIMITER]
        if sample.recent and sample.failed:
            found = _candidates(sample, latency, answer, limiters)
            self._candidates += map(self._hold_to_its_word, found) if answer.retry_after else found
        weighed, evidence = self._weigh(0)
        self.lists, self.evidence = [weighed], evidence
        """`evidence` is how likely the answers are, by which fits are compared (changes.py)."""
        first = _likeliest(weighed)
        if first and first != self._all:
            others, given_the_first = self._weigh(first, is_second=True)
            priors = (each.prior for each in self._candidates if each.explains == first)
            self.evidence = max(self.evidence, self._habit.limiters * sum(priors) * given_the_first)
            if second := _likeliest(others) & ~first:
                self.lists = [self._weigh(second)[0], others]

    @property
    def explained(self) -> list[int]:
        """For each of the `lists`, the set of failures that its limiter is likely to explain."""
        return list(map(_likeliest, self.lists))

    @property
    def strays(self) -> int:
        """The set of failures that no limiter is likely to explain."""
        return self._all & ~reduce(or_, self.explained)

    @property
    def blame(self) -> float:
        """The chance that the latest failure is a limiter's, a ban's or an outage's."""
        return max(map(self._blame, self.lists))

    @property
    def refusal(self) -> float:
        """The chance that the latest failure is a limiter's, with no ban or outage needed."""
        return self.blame - self.lasting

    @property
    def chance(self) -> float:
        """The share of requests that fail like this at any rate."""
        strays = self.strays
        if self.lasting > 0.5:
            strays &= ~self._closures.failures
        count = strays.bit_count()
        return (count + self._habit.strays) / (count + self._accepted + PRIOR_REQUESTS)

    @property
    def lasting(self) -> float:
        """The chance that the latest failure belongs to a ban or an outage."""
        return min(sum(each.lasting for each in weighed) for weighed in self.lists)

    def reopenings(self, began: float, last_ban: float) -> Reopenings:
        """`last_ban` is the most seconds for which the host has banned us before, if it has."""
        weighed = max(self.lists, key=self._blame)
        chances = [(self._due(each.candidate), each.weight - each.lasting) for each in weighed]
        lasting, elapsed = sum(each.lasting for each in weighed), self._now - began
        ends = {length: share for length, share in LENGTHS.items() if length > elapsed}
        ends = ends or {1.5 * elapsed: 1.0}
        for length in ends:
            if last_ban / 2 < length <= last_ban + SHORTEST_CLOSURE:
                ends[length] *= _BANS_ALIKE
        total = sum(ends.values())
        # A window opens a little before a ban of its length ends. Only a try then tells them apart.
        likeliest_last = sorted(weighed, key=lambda each: each.weight - each.lasting)
        opens = {w.limiter.seconds: self._due(w.candidate) for w in likeliest_last}
        for length, share in ends.items():
            end = began + length + 0.05
            end = opens[length] if self._now < opens.get(length, 0.0) < end else end
            chances.append((end, lasting * share / total))
            if length <= _LONGEST_RENEWING and not self.answer.may_be_outage:
                chances.append((self._now + length + 0.05, _RENEWING * lasting * share / total))
        return sorted(chances)

    def _due(self, candidate: Candidate) -> float:
        return candidate.limiter.due(self._log, self.answer.cause)

    def _blame(self, weighed: list[Weighed]) -> float:
        return sum(w.weight if w.candidate.explains & self._latest else w.lasting for w in weighed)

    def _hold_to_its_word(self, candidate: Candidate) -> Candidate:
        """A named wait is the rest of the window, rounded up, or else the whole of it."""
        wait, limiter = self.answer.retry_after or 0.0, candidate.limiter
        named = self.sample.failed[-1] + wait
        if limiter.seconds == wait or named - 1.1 < self._due(candidate) < named + 0.1:
            return candidate._replace(prior=candidate.prior * _KEEPS_ITS_WORD)
        if limiter.kind is Kind.CONNECTIONS and wait > 2:  # A connection is free far sooner.
            return candidate._replace(prior=candidate.prior / _KEEPS_ITS_WORD)
        return candidate

    def _weigh(self, settled: int, *, is_second: bool = False) -> tuple[list[Weighed], float]:
        """Weigh the candidates by the failures that are not `settled` by another limiter.

        Return them, and how likely those failures are under all of them together.
        """
        likelihood = cache(self._likelihood)
        weighed, odds = [], self._habit.limiters * (SECOND_LIMITER if is_second else 1)
        for candidate in self._candidates:
            if candidate.explains & ~settled or not candidate.explains:
                strays = self._all & ~(settled | candidate.explains)
                accepted = max(0, self._accepted - candidate.overloads)
                # A limiter can't take the credit for strays that far outnumber its refusals.
                is_limited = 2 * (self._all & ~strays).bit_count() >= max(strays.bit_count(), 3)
                whole, lasting = likelihood(strays, accepted, is_limited)
                prior = candidate.prior * (odds if candidate.explains else 1)
                weighed.append((candidate, prior * whole, prior * lasting))
        total = sum(weight for _, weight, _ in weighed)
        return [
            Weighed(candidate, weight / total, lasting / total)
            for candidate, weight, lasting in weighed
            if weight > _NEGLIGIBLE * total
        ], total

    def _likelihood(self, strays: int, accepted: int, is_limited: bool) -> tuple[float, float]:
        """Return how likely these failures are, and the part by which the latest is lasting."""
        by_chance = self._by_chance(strays, accepted, is_limited)
        closed = strays & self._closures.failures
        if not closed:
            return by_chance, 0.0
        lasting = self._closures.likelihood(strays)
        lasting *= self._by_chance(strays & ~closed, accepted, is_limited)
        return by_chance + lasting, lasting if self._latest & closed else 0.0

    def _by_chance(self, strays: int, accepted: int, is_limited: bool) -> float:
        repeats = 0 if self.answer.names_the_rate else strays & self.sample.repeats
        failures = (strays & ~repeats).bit_count()
        usual = beta_binomial(self._habit.strays, PRIOR_REQUESTS, failures, accepted)
        often = _WAVERING if is_limited else _NOISY
        usual += often * beta_binomial(1, _ONE_IN, failures, accepted)
        usual += _ANY_SHARE * beta_binomial(1, 1, failures, accepted)
        return usual * _BAD_PAGE ** repeats.bit_count()


def _candidates(
    sample: Sample, latency: float, answer: Answer, limiters: Collection[str]
) -> Iterator[Candidate]:
    yield from buckets(sample, is_limited=answer.cause in limiters)
    yield from plain_rates(sample)
    yield from even_rates(sample)
    yield from windows(sample, answer.retry_after or 0.0)
    yield from weighted_windows(sample)
    yield from connection_caps(sample, latency)


def _sample(log: Log, signature: str) -> Sample:
    code, times, outcomes = log.code(signature), log.times, log.outcomes
    first = bisect_left(times, log.valid_since)
    failures = [index for index in range(first, len(times)) if outcomes[index] == code]
    if len(failures) > _MOST_FAILURES:
        first = failures[-_MOST_FAILURES - 1] + 1
    failures = failures[-_MOST_FAILURES:]
    # Refusals are quick, so an open request that was sent before one has been accepted.
    last = failures[-1] if failures else 0
    is_accepted = [o != code and (o != OPEN or index < last) for index, o in enumerate(outcomes)]
    return Sample(
        accepted=list(compress(times, is_accepted)),
        failed=[times[index] for index in failures],
        arrivals=list(times),
        accepted_levels=bytes(
            each % REPEAT for each in compress(log.levels[first:], is_accepted[first:])
        ),
        failed_levels=bytes(log.levels[index] % REPEAT for index in failures),
        repeats=sum((log.levels[index] >= REPEAT) << n for n, index in enumerate(failures)),
        since=times[first] if 0 < first < len(times) else -math.inf,
        changed_at=log.valid_since,
    )


def _likeliest(weighed: list[Weighed]) -> int:
    """Return the failures that a limiter is more likely than not to explain."""
    if sum(each.weight for each in weighed if each.candidate.explains) < 0.5:
        return 0
    weights: defaultdict[int, float] = defaultdict(float)
    for candidate, weight, _ in weighed:
        weights[candidate.explains] += weight * bool(candidate.explains)
    return max(weights, key=weights.__getitem__)
