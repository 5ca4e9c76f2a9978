"""The pace of one scope, which is usually a host, and what its answers say of that host.

An attempt's life is `send`, `release`, `obey`, `answered`, in that order. The first two are in
timing.py, with the delays and what always holds of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.episode import Episode
from scrapy_pushback.pacing.failure_budget import PATIENCE_WITH_STRANGERS, FailureBudget
from scrapy_pushback.pacing.findings import Finding, finding_of
from scrapy_pushback.pacing.floor import Floor
from scrapy_pushback.pacing.guess import Guess, Rung
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.limiters import even_rate
from scrapy_pushback.pacing.quota import DeclaredQuotas
from scrapy_pushback.pacing.records import Action, AtFault, Attempt, Reaction, Step
from scrapy_pushback.pacing.timing import Timing
from scrapy_pushback.protocol.verdict import ANSWERS, FAILURES, Answer, Verdict

# A host whose limit we keep testing should not fill the log, so each time it takes this
# many times more healthy answers before it counts as calm again.
_FIRST_CALM, _CALM_GROWTH = 3, 8
# A rate that was measured in passing is likely to be low, so its first test is this much faster.
_STEP_ABOVE_A_SEED = 1.15


@dataclass(slots=True, eq=False)
class HostPace(Timing):
    calm_needed: int = _FIRST_CALM
    calm_left: int = 0
    """Healthy answers still needed before the host counts as no longer pushing back."""

    # What is known of the host

    @property
    def latency_gap(self) -> float:
        return self.controller.latency_gap

    @property
    def pages(self) -> int:
        """Healthy answers, in this run and in those that it goes on from."""
        return self.controller.attribution.pages

    @property
    def episode(self) -> Episode | None:
        """The failures that are being looked into, if there are any."""
        return self.controller.episode

    @property
    def wants_control(self) -> bool:
        return self.controller.wants_control

    def control_is_coming(self) -> None:
        self.controller.wants_control = False

    @property
    def paused_until(self) -> float:
        return self.controller.paused_until

    @property
    def has_learned_limit(self) -> bool:
        return bool(self.controller.learned.guesses)

    @property
    def learned_rate(self) -> float:
        """Requests a second that the learned limits allow, or 0 if none is known."""
        gap = self.controller.learned.gap
        return 1 / gap if gap else 0.0

    @property
    def expects_a_refusal(self) -> bool:
        """Whether it has no rate to keep to, or is trying a higher one than it has learned."""
        return not self.learned_rate or self.controller.learned.is_above_the_fit

    @property
    def is_server_queueing(self) -> bool:
        return self.concurrency == self.controller.queue.cap < self.limits.concurrency

    @property
    def gives_up_at(self) -> float:
        return self.failure_budget.gives_up_at if self.failure_budget else math.inf

    def finding(self) -> Finding | None:
        return finding_of(self.controller.learned.credible, self.controller.learned.ban)

    def is_limiters(self, answer: Answer) -> bool:
        """Whether an answer is how the host's limiter refuses."""
        return self.controller.attribution.is_limiters(answer)

    def may_be_limiters(self, answer: Answer) -> bool:
        """Whether it is, or else no way of refusing is known at present."""
        return self.is_limiters(answer) or not self.controller.attribution.limiter

    def is_in_a_bad_run(self, answer: Answer) -> bool:
        """Whether it belongs to a run of failures that were shown to be the pages' own."""
        return answer.cause == self.controller.attribution.bad_pages

    def refuses_with(self, signature: str) -> bool | None:
        """Whether the host turns requests away with an error, or None if that is about to show."""
        if self.controller.refuses_with(signature):
            return True
        is_open = self.pages and self.controller.attribution.may_prove_a_limit(signature)
        return None if is_open else False

    # Answers

    def obey(self, attempt: Attempt, answer: Answer, now: float) -> Step | None:
        """Follow the wait or the quotas that an answer declares."""
        if answer.retry_after and answer.verdict in FAILURES:
            if self._waits_alone(attempt, answer):
                return None
            self.quotas = None
            return self.hold(answer.retry_after, "retry_after", now)
        if answer.quotas and not self.quotas:
            self.quotas = DeclaredQuotas()
        if not self.quotas or answer.status is None:
            return None
        self.quotas.read(answer.quotas, attempt.sent, now)
        wait = self.quotas.spent_until() - now
        return self.hold(wait, "quota", now) if wait > 0 else None

    def _waits_alone(self, attempt: Attempt, answer: Answer) -> bool:
        """Whether a named wait is one page's. Some caches put one on every error that they make."""
        attribution, episode = self.controller.attribution, self.controller.episode
        if attribution.is_limiters(answer):
            return False
        if not answer.is_client_wide:
            return episode is None or episode.signature != answer.cause
        if attempt.is_control or episode:
            return False
        is_the_page = (
            answer.cause == attribution.bad_pages or attribution.repeats(attempt, answer) > 0
        )
        return is_the_page and attempt.adapts

    def answered(self, attempt: Attempt, answer: Answer, now: float) -> Reaction:
        """Learn from the final verdict on an attempt."""
        controller, verdict = self.controller, answer.verdict
        if attempt.is_excused and verdict is not Verdict.HEALTHY:
            controller.learned.discard(attempt)
            return Reaction()
        if answer.retry_after and not answer.is_client_wide and self._waits_alone(attempt, answer):
            answer = answer._replace(retry_after=None)  # The wait says nothing about the host.
        if attempt.adapts and not attempt.is_robots:
            reaction = controller.answered(attempt, answer, now)
        else:
            reaction = Reaction()
            if not attempt.is_robots:
                controller.passed_over(attempt, answer)
        self.unresolved = verdict is Verdict.UNRESOLVED and (self.unresolved or self.is_new)
        if self.unresolved and not self.in_flight:
            self.floor = Floor()
        if self.is_new and (verdict in ANSWERS or verdict in FAILURES):
            self._answered_while_new(attempt, answer)

        is_hosts = reaction.fault in {AtFault.HOST, AtFault.UNCLEAR}
        if is_hosts:
            reaction.started_pushing_back = not self.calm_left
            self.calm_left = self.calm_needed
        elif self.calm_left and verdict is Verdict.HEALTHY and not controller.episode:
            self._calm_down(reaction)
        # One port's robots.txt may fail while the pages of another are served.
        is_unjudged = reaction.fault is None and (self.is_new or not attempt.is_robots)
        if is_hosts or (is_unjudged and verdict in FAILURES):
            self._spend_budget(attempt, answer, now)
            self._spare_the_host(reaction)
        elif verdict in ANSWERS and not self._is_inconclusive(verdict):
            self.failure_budget = None
        return reaction

    def _is_inconclusive(self, verdict: Verdict) -> bool:
        """Whether an answer is a redirect that may end as the latest requests have.

        A host that was given up gets the benefit of the doubt, or the chain could not go on.
        """
        return verdict is Verdict.HOP and self.episode is not None and self.gives_up_at == math.inf

    def _answered_while_new(self, attempt: Attempt, answer: Answer) -> None:
        self.is_new = attempt.is_robots
        if not attempt.is_timed or self.limits.rate_only:
            return
        latency = self.controller.latency
        if attempt.is_robots and answer.verdict is Verdict.HEALTHY:
            latency.gap /= 2  # A small static file says nothing about how long pages take.
        elif not attempt.is_robots and answer.status:
            latency.raise_to(attempt.latency, self.limits)

    def _calm_down(self, reaction: Reaction) -> None:
        self.calm_left -= 1
        if not self.calm_left:
            self.calm_needed *= _CALM_GROWTH
            reason = f"healthy answers again, at a delay of {self.gap:.2f} s"
            reaction.steps.append(Step(Action.RESUME, "healthy", reason, self.gap))

    def _spend_budget(self, attempt: Attempt, answer: Answer, now: float) -> None:
        budget = self.failure_budget
        if budget and attempt.sent < budget.last_failure:
            return
        budget = self.failure_budget = budget or FailureBudget(now)
        named_wait = max(0.0, self.held_until - now)
        budget.count(answer, now, idle=self.idle_before_send, named_wait=named_wait)
        last_try = budget.plan_the_end(self.limits, self.pages)
        self.controller.paused_until = min(self.controller.paused_until, last_try)

    def _spare_the_host(self, reaction: Reaction) -> None:
        """Give up a few pages that fail, and not a host that has served others.

        The failures go on counting, so the host is given up once more of its pages have failed.
        """
        episode, budget = self.episode, self.failure_budget
        is_over = budget is not None and budget.gives_up_at < math.inf
        if budget and is_over and self.pages and episode and not episode.condemns_the_host:
            budget.gives_up_at, self.controller.paused_until = math.inf, 0.0
            reaction.fault = AtFault.PAGE

    # Knowledge from elsewhere

    def seed(self, rate: float, signature: str, now: float) -> None:
        """Start from the requests a second that were measured to pass, such as a group's."""
        guess = Guess(
            signature, [Rung(even_rate(1 / rate, now), 1.0)], trouble=PATIENCE_WITH_STRANGERS
        )
        guess.step, guess.is_above_the_top = _STEP_ABOVE_A_SEED, True
        self.controller.learned.assume(guess, now)
        self.controller.learned.learned_at, self.controller.attribution.limiter = now, signature

    def forget_limit(self) -> LearnedLimits:
        """Drop the backoff and return the learned limit, which were another scope's. Holds stay."""
        learned = self.controller.learned
        self.controller.forget_limit()
        self.failure_budget, self.calm_left = None, 0
        return learned

    def take_in(self, learned: LearnedLimits) -> None:
        """Add the requests of a scope that has turned out to share this one's limiter."""
        self.controller.learned.log.extend(learned.log)

    def recall_limit(self, learned: LearnedLimits) -> None:
        """Take back what `forget_limit` returned, since it was this scope's after all."""
        learned.log.extend(self.controller.learned.log)
        self.controller.learned = learned
        if learned.guesses:
            self.controller.attribution.limiter = learned.guesses[-1].signature
