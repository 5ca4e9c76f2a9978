"""Decide what each answer means for the adaptive part of a pace.

Theory of operation
-------------------

A site tells us nothing but how it answers. Real limiters are few in kind (limiters.py), and we
hold a log of what we sent (log.py). So when failures come, we ask which limiter would have given
these answers (fit.py), and act on the reply:

1. If the page is at fault (attribution.py), or no limiter, ban or outage explains the failure
   better than chance does, it costs a mild backoff, which the next healthy answers take away.
2. Otherwise an episode begins (episode.py). The host is paused until it is likely to accept
   again, and control requests make sure that the pages are not at fault after all.
3. Once it serves a page again, it is paced by the limiter that fits (learned.py). That is a plain
   rate if the failures follow our load but no model fits, and none after an outage.
4. The limiter is a guess, so it is tested again before it has cost much (guess.py). If it keeps
   being refused, the fit also asks whether the limit has changed (changes.py).

Apart from all this, latency sets a delay (latency.py) and a cap on open requests
(server_queue.py). delays.py puts them together, and the parameters are in tuning.py.

A request is *fresh* if it was sent after the latest pause began. Others say nothing about the
pace since then, so eight requests that fail together are one step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial

from scrapy_pushback.pacing.attribution import Attribution
from scrapy_pushback.pacing.changes import fit_latest_limit
from scrapy_pushback.pacing.delays import AdaptiveDelays
from scrapy_pushback.pacing.episode import (
    CONTROLS_THAT_CLEAR_THE_HOST,
    SEVERAL,
    Episode,
    KnownClosures,
)
from scrapy_pushback.pacing.failure_budget import PATIENCE_WITH_STRANGERS
from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.records import Action, AtFault, Attempt, Reaction, Step
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import FAILURES, Answer, Verdict

_PAUSE_IN_DOUBT = 0.5
# A page that is refused this often while others are served is at fault, whatever the fit says.
_MOST_REPEATS = 5


@dataclass(slots=True)
class Controller(AdaptiveDelays):
    answered_at: float = -math.inf
    """When the latest healthy answer came."""
    wants_control: bool = False
    """The next request should be a control request."""
    attribution: Attribution = field(default_factory=Attribution)

    def answered(self, attempt: Attempt, answer: Answer, now: float) -> Reaction:
        reaction, self.outer_gap = Reaction(), attempt.outer_gap
        if answer.verdict is Verdict.HEALTHY:
            self._served(attempt, now, reaction)
            return reaction
        gap = self.gap
        if answer.verdict is Verdict.HOP:
            self._log(attempt, None, now)  # It may yet end on a block page, so nothing more.
        elif answer.verdict in FAILURES or answer.verdict is Verdict.ERROR:
            reaction.failed_with = answer.cause
            reaction.fault = self._failed(attempt, answer, now, reaction)
            self._advise_retry(attempt, answer, reaction)
        else:
            self.learned.discard(attempt)
        if self.gap < gap:  # Only a healthy answer speeds a host up.
            self.backoff_gap = gap
        return reaction

    def passed_over(self, attempt: Attempt, answer: Answer) -> None:
        """Take in an answer that must teach nothing. An open episode still has to be settled."""
        self.learned.discard(attempt)
        if self.episode and answer.verdict in FAILURES and self.limits.backoff:
            self.wants_control = not attempt.is_control

    def refuses_with(self, signature: str) -> bool:
        """Whether the host has been shown to turn requests away like this."""
        episode = self.episode
        is_shown = episode is not None and episode.control_failed and episode.signature == signature
        return is_shown or signature == self.attribution.limiter

    def forget_limit(self) -> None:
        """Drop what was learned and all backoff, as the limit has turned out to be another's."""
        self.episode, self.wants_control, self.learned = None, False, LearnedLimits()
        self.backoff_gap = self.paused_until = 0.0
        self.attribution.limiter, self.attribution.signatures = "", ()

    def _log(self, attempt: Attempt, failure: Answer | None, now: float) -> None:
        learned = self.learned
        if not attempt.in_flight:  # Another scope's request, whose verdict this one only shares.
            if failure and failure.verdict is Verdict.BLOCKED:
                learned.log.settle(attempt.sent, 1, failure.cause)
        elif attempt.is_cached:
            learned.discard(attempt)
        elif failure and failure.verdict is Verdict.BLOCKED and attempt.redirected_at:
            learned.discard(attempt)  # The redirect to this block page was the refusal.
            learned.log.settle(attempt.redirected_at, attempt.in_flight, failure.cause)
        else:
            # It may end alone, but it overlapped an earlier request that has only just ended.
            overlapped = (
                self.attribution.served_at < attempt.sent < now - 2 * (now - self.answered_at)
            )
            level = max(attempt.in_flight, 1 + overlapped)
            cause = failure.cause if failure else None
            learned.log.settle(attempt.sent, level, cause, is_repeat=attempt.failed_with == cause)
            # Once the limiter has refused, a pause decides when a request goes, and not a test.
            if attempt.tests and failure is None and not (self.episode and self.episode.is_known):
                gap = self.learned_gap
                learned.passed(attempt, now)
                if self.limits.rate_only and not learned.guesses:
                    # No latency delay spaces a group's requests, so all that wait would go at once.
                    self.backoff_gap = max(self.backoff_gap, gap)

    def _fit(self, answer: Answer, now: float) -> Fit:
        log, limiters = self.learned.log, {guess.signature for guess in self.learned.guesses}
        fit_to = partial(Fit, answer=answer, now=now, latency=self.latency.mean, limiters=limiters)
        # Tests may have outgrown every guess, and so reached the limit from before a fall.
        may_have_changed = answer.cause in {*limiters, self.attribution.limiter}
        fit = fit_latest_limit(log, fit_to) if may_have_changed else fit_to(log)
        self.attribution.evidence(answer).chance = fit.chance
        return fit

    def _is_fresh(self, attempt: Attempt, answer: Answer) -> bool:
        """A redirect to a block page was a refusal already, however late the page is fetched."""
        if attempt.redirected_at and answer.verdict is Verdict.BLOCKED:
            return attempt.redirected_at >= self.paused_at
        return attempt.sent >= self.paused_at

    # Healthy answers

    def _served(self, attempt: Attempt, now: float, reaction: Reaction) -> None:
        is_fresh = attempt.sent >= self.paused_at
        self._log(attempt, None, now)
        self.answered_at = self.answered_at if attempt.is_cached else now
        if attempt.is_cached:  # A cached copy says nothing of the server behind the cache.
            self.attribution.pages += not attempt.is_control
            self.wants_control |= attempt.is_control
        else:
            self.attribution.served(attempt)
        episode = self.episode if is_fresh and not attempt.is_cached else None
        if episode and attempt.is_control and not episode.page_was_healthy:
            self._control_passed(episode, now, reaction)
        elif is_fresh:
            if episode:
                self._recovered(episode, attempt, now)
            if self.backoff_gap:
                self._ease_backoff()
        if not attempt.is_timed:
            return
        self.latency.follow(attempt, self.limits, self.concurrency)
        is_plain = attempt.in_flight and not attempt.hops and attempt.failed_at is None
        if is_plain and not self.limits.rate_only:
            self.queue.follow(attempt, self.latency, now)

    # Failures

    def _failed(self, attempt: Attempt, answer: Answer, now: float, reaction: Reaction) -> AtFault:
        episode, attribution = self.episode, self.attribution
        is_fresh = self._is_fresh(attempt, answer)
        if episode and is_fresh and episode.is_ended_by(attempt, answer):
            self._recovered(episode, attempt, now)
            episode = None
        if episode and (answer.cause == episode.signature or not attribution.is_an_answer(answer)):
            fault = self._failed_in_episode(episode, attempt, answer, now, reaction)
            if fault is AtFault.HOST and (episode.control_failed or not is_fresh):
                reaction.failed_with = ""
            return fault
        is_in_a_bad_run = answer.cause == attribution.bad_pages
        self._log(attempt, answer, now)
        if not attempt.is_control and (is_in_a_bad_run or self._is_the_page(attempt, answer, now)):
            self._page_failed(attempt, answer, reaction)
            self.learned.put_off_tests(attempt, answer.cause, now)
            self._give_a_rest(now, reaction)
            return AtFault.PAGE
        if episode:
            if is_fresh and not attempt.is_control:
                self._recovered(episode, attempt, now)
        elif not (is_fresh or attribution.is_an_answer(answer)):
            return AtFault.UNCLEAR
        elif fit := self._suspicion(attempt, answer, now):
            # Some limiter explains almost any failure of a bad page too. So a page keeps its
            # failure, unless that is its first and the site has said that the rate is the reason.
            if attempt.failed_at is None and fit.blame > 0.5 and answer.names_the_rate:
                reaction.failed_with = ""
            return self._back_off(attempt, fit, now, reaction)
        self._back_off_mildly(attempt, answer, reaction)
        return AtFault.CHANCE

    def _is_the_page(self, attempt: Attempt, answer: Answer, now: float) -> bool:
        """A limiter may well refuse one page twice, as retries come in the same order again."""
        if not self.attribution.is_the_page(attempt, answer):
            return False
        may_be_refused = self.attribution.is_limiters(answer) and attempt.repeats < _MOST_REPEATS
        return not (may_be_refused and self._fit(answer, now).refusal > 0.5)

    def _page_failed(self, attempt: Attempt, answer: Answer, reaction: Reaction) -> None:
        self.attribution.page_failed(attempt, answer)
        log, is_in_a_bad_run = self.learned.log, answer.cause == self.attribution.bad_pages
        # A limiter counts a bad page like any other, as it did the last time. But one refusal that
        # is logged as accepted would rule out the true limiter, so in doubt it is left out.
        if (is_in_a_bad_run or self.learned.guesses) and not answer.names_the_rate:
            log.settle(attempt.sent, attempt.in_flight)
            if attempt.failed_at is not None and attempt.failed_with == answer.cause:
                log.settle(attempt.failed_at, 1)
        elif is_in_a_bad_run or not answer.names_the_rate:
            log.excuse(attempt.sent, answer.cause, is_sure=False)
        self.wants_control |= self.attribution.bad_run_needs_check() and self.limits.backoff
        self._back_off_mildly(attempt, answer, reaction)

    def _suspicion(self, attempt: Attempt, answer: Answer, now: float) -> Fit | None:
        """Return the fit by which the host is suspected, if it is."""
        is_suspect = self.attribution.suspects_at_once(attempt, answer)
        if not (self.attribution.raises_alarm(answer) or is_suspect):
            return None
        fit = self._fit(answer, now)
        self.attribution.count_alarm(fit)
        if is_suspect or (fit.blame > 0.5 and not self.attribution.needs_a_control(fit)):
            return fit
        self.wants_control |= fit.blame > 0.5 and self.limits.backoff
        return None

    def _advise_retry(self, attempt: Attempt, answer: Answer, reaction: Reaction) -> None:
        attribution = self.attribution
        reaction.is_refusal = reaction.fault is AtFault.HOST or attribution.is_limiters(answer)
        reaction.repeats = attribution.repeats(attempt, answer)
        if attempt.repeats and attribution.fails_differently(attempt, answer):
            # A bad page meets the host's random failures too, so each cancels only one repeat.
            reaction.failed_with, reaction.repeats = attempt.failed_with, attempt.repeats - 1
        # However often a page has failed, it is not given up while healthy ones fail alike.
        is_closed = self.episode is not None and self.episode.fails_controls_like(answer)
        reaction.may_pass |= is_closed or attribution.may_pass(attempt, answer)
        if self.episode and attribution.pages and attribution.is_new(answer):
            reaction.retry_early = self.episode.is_tested_by(answer)

    # Episodes

    def _back_off(self, attempt: Attempt, fit: Fit, now: float, reaction: Reaction) -> AtFault:
        episode = self.episode = Episode(fit.answer, attempt.sent, was_a_test=bool(attempt.tests))
        episode.is_known = fit.answer.cause == self.attribution.limiter
        episode.control_failed = attempt.is_control
        episode.count_page(attempt)
        if episode.page_was_healthy:
            self.attribution.found_healthy_page_failing(fit.answer)
        if self.limits.backoff:
            self._double_backoff()
            is_retry = attempt.failed_at is not None
            self.wants_control = is_retry and not self.attribution.is_believed(attempt, fit.answer)
        self._plan_pause(episode, fit, now)
        self._pause(episode, fit.answer, now, reaction)
        return self._fault_in(episode)

    def _failed_in_episode(
        self, episode: Episode, attempt: Attempt, answer: Answer, now: float, reaction: Reaction
    ) -> AtFault:
        attribution, is_other = self.attribution, answer.cause != episode.signature
        # A failure of another kind may be a stray error of a host that is open, until it recurs.
        may_be_stray = is_other and attribution.pages and episode.other_failures < SEVERAL - 1
        is_spoiled_control = attempt.is_control and may_be_stray
        if not is_spoiled_control:
            episode.count_page(attempt)
        if not self._is_fresh(attempt, answer):
            self._log(attempt, answer, now)
            return self._fault_in(episode)
        # A host that refuses as its limiter does is believed for a while, without a control.
        is_believed = attribution.is_believed(attempt, answer) and episode.failed_tries < SEVERAL
        if attempt.is_control:
            if not is_spoiled_control:
                episode.control_failed, episode.controls_passed = True, 0
        elif episode.controls_passed and not is_believed:
            self._log(attempt, answer, now)
            self.wants_control, episode.answer = True, answer
            return AtFault.UNCLEAR
        elif self._says_nothing_of_the_host(episode, attempt, answer):
            self.learned.discard(attempt)
            self.wants_control = self.limits.backoff
            return AtFault.PAGE
        # The control page may have gone bad itself, so queued requests take turns with it.
        self.wants_control = self.limits.backoff and not (
            attempt.is_control or episode.controls_passed or is_believed
        )
        episode.failed_tries += 1
        episode.other_failures += is_other
        if not attribution.pages:
            self._log(attempt, answer, now)
            # Such a host is soon given up, so until then each try should go to another page.
            is_early = now - episode.began < PATIENCE_WITH_STRANGERS
            self.wants_control |= is_early and self.limits.backoff and not is_believed
            episode.double_pause(self.limits.max_delay)
        elif may_be_stray:
            self._log(attempt, answer, now)
            self.wants_control = attempt.is_control and self.limits.backoff
            episode.pause = max(self.backoff_gap, TUNING.shortest_pause * episode.other_failures)
        else:
            episode.answer = episode.answer if is_other else answer
            self._log(attempt, episode.answer, now)
            if is_other:
                self.learned.log.merge_failures(episode.began, episode.signature)
            self._plan_pause(episode, self._fit(episode.answer, now), now)
        self._pause(episode, answer, now, reaction)
        return self._fault_in(episode)

    def _says_nothing_of_the_host(self, episode: Episode, attempt: Attempt, answer: Answer) -> bool:
        """Whether a page would have failed like this anyway."""
        attribution = self.attribution
        if answer.cause == episode.signature:
            is_open = not episode.is_proven or attempt.repeats >= SEVERAL - 1
            return is_open and attribution.is_the_page(attempt, answer)
        is_usual = attempt.failed_at is not None and attribution.evidence(answer).is_lasting
        return is_usual or attribution.is_the_page(attempt, answer)

    def _plan_pause(self, episode: Episode, fit: Fit, now: float) -> None:
        known = self.learned.known_closures if episode.is_known else KnownClosures()
        episode.plan_pause(fit, known, self.backoff_gap, self.limits, now)
        is_sure = episode.control_failed or self.attribution.is_only_limiters(episode.answer)
        if not is_sure and episode.failed_tries < 2:
            # Until a control request has failed too, a long pause may be for two bad pages.
            episode.pause = min(episode.pause, max(self.backoff_gap, _PAUSE_IN_DOUBT))

    def _fault_in(self, episode: Episode) -> AtFault:
        """A host that has never served a page may have none that it would serve."""
        is_sure = episode.is_widespread or self.attribution.is_limiters(episode.answer)
        is_hosts = is_sure and self.attribution.pages and self.limits.backoff
        return AtFault.HOST if is_hosts else AtFault.UNCLEAR

    def _control_passed(self, episode: Episode, now: float, reaction: Reaction) -> None:
        episode.controls_passed += 1
        self.wants_control = 1 < episode.controls_passed < CONTROLS_THAT_CLEAR_THE_HOST
        if episode.controls_passed >= CONTROLS_THAT_CLEAR_THE_HOST:
            if episode.signature != self.attribution.limiter:  # A known limit spaces the retries.
                fit = self._fit(episode.answer, now)
                self.rest = episode.rest_in_doubt(fit, self.backoff_gap, now)
            self.episode, self.backoff_gap = None, 0.0
            self.attribution.found_bad_pages(episode.answer)
            is_sure = not (self.rest or episode.answer.names_the_rate)
            self.learned.log.excuse(episode.began, episode.signature, is_sure=is_sure)
            reason = "control requests are served, so the pages are at fault and not the host"
            reaction.steps.append(Step(Action.RESUME, "bad_pages", reason, self._whole_gap))
            self._give_a_rest(now, reaction)

    def _recovered(self, episode: Episode, attempt: Attempt, now: float) -> None:
        self.episode, self.wants_control = None, False
        if episode.answer.quota_is_spent or not self.limits.backoff:
            self.learned.log.excuse(episode.began, episode.signature)
            return
        if self.learned.adopt(self._fit(episode.answer, now), episode, attempt.sent, now):
            self.attribution.found_limit(episode.answer)
            self.backoff_gap = 0.0  # The pause has served it, and what was learned takes over.
        elif self.attribution.limiter == episode.signature:
            self.attribution.limiter = ""
