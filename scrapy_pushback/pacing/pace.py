"""The pace of one scope, which is usually a host.

    gap = max(fixed delay, robots delay, declared quotas, learned limit, latency delay, backoff)

The operator and the site declare the first three. The controller finds the others.
These always hold:

- No send is due inside the fixed delay, the robots delay or a hold.
- `max_delay` caps the adaptive parts of the gap only.
- Only a healthy answer shortens the gap.
- A new host, a failing host and one that comes out of a hold get one request at a time.

An attempt's life is `send`, `release`, `obey`, `answered`, in that order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from scrapy_pushback.pacing.controller import Controller
from scrapy_pushback.pacing.episode import Episode
from scrapy_pushback.pacing.failure_budget import PATIENCE_WITH_STRANGERS, FailureBudget
from scrapy_pushback.pacing.findings import Finding, finding_of
from scrapy_pushback.pacing.floor import Floor
from scrapy_pushback.pacing.guess import Guess, Rung
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.limiters import even_rate
from scrapy_pushback.pacing.quota import DeclaredQuotas
from scrapy_pushback.pacing.records import (
    Action,
    AtFault,
    Attempt,
    Limits,
    Reaction,
    Step,
)
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import ANSWERS, FAILURES, Answer, Verdict

# Seconds of silence after which connections are likely closed, as for a new host.
COLD_AFTER = 30.0
# A host whose limit we keep testing should not fill the log, so each time it takes this
# many times more healthy answers before it counts as calm again.
_FIRST_CALM, _CALM_GROWTH = 3, 8
# A rate that was measured in passing is likely to be low, so its first test is this much faster.
_STEP_ABOVE_A_SEED = 1.15
_WHO_HOLDS = {"retry_after": "Retry-After", "operator": "PushbackThrottle.hold()"}


@dataclass(slots=True, eq=False)
class HostPace:
    limits: Limits
    robots_delay: float = 0.0
    jittered_delay: float = 0.0
    in_flight: int = 0
    last_send: float = -math.inf
    idle_before_send: float = 0.0
    last_latency: float = 0.0
    is_new: bool = True
    """No page has been answered yet."""
    unresolved: bool = False
    """The name has never resolved, so there is no server to be gentle with."""
    probe: Attempt | None = None
    """The open request that all others wait for."""
    held_since: float = 0.0
    held_until: float = 0.0
    calm_needed: int = _FIRST_CALM
    calm_left: int = 0
    """Healthy answers still needed before the host counts as no longer pushing back."""
    floor: Floor = field(default_factory=Floor)
    controller: Controller = field(init=False)
    quotas: DeclaredQuotas | None = None
    failure_budget: FailureBudget | None = None

    def __post_init__(self) -> None:
        limits = self.limits
        self.controller = Controller(limits, least_gap=max(limits.delay, self.robots_delay))
        if not limits.rate_only:
            self.controller.latency.gap = min(limits.start_delay, limits.max_delay)

    def set_limits(self, limits: Limits) -> None:
        """Follow a change of the settings in mid-crawl. A longer delay binds the next request."""
        self.limits = self.controller.limits = limits
        self.controller.least_gap = max(limits.delay, self.robots_delay)
        self.jittered_delay = min(
            max(self.jittered_delay, limits.delay), limits.delay * (1 + limits.jitter)
        )

    def skip_start_delay(self) -> None:
        if not self.controller.latency.samples:
            self.controller.latency.gap = 0.0

    def set_robots_delay(self, seconds: float) -> None:
        self.robots_delay = seconds
        self.controller.least_gap = max(self.limits.delay, seconds)

    @property
    def gap(self) -> float:
        return max(self.controller.least_gap, self.controller.gap)

    @property
    def concurrency(self) -> int:
        return self.controller.concurrency

    def gaps(self) -> dict[str, float]:
        """Return the gap that each part asks for. The longest one binds."""
        return {
            "robots": self.robots_delay,
            "fixed_delay": self.limits.delay,
            "quota": self.quotas.gap(self.last_send) if self.quotas else 0.0,
            "learned_limit": self.controller.learned_gap,
            "latency": self.controller.latency_gap,
            "backoff": self.controller.backoff_gap,
        }

    # What is known of the host

    @property
    def least_gap(self) -> float:
        return self.controller.least_gap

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

    # When a request may go

    def due(self) -> float:
        """Return when the next send may go; infinity if an answer must come first."""
        controller = self.controller
        if self.probe or self.in_flight >= controller.concurrency:
            return math.inf
        last_send = -math.inf if self.unresolved else self.last_send
        due = max(controller.due(last_send, self.in_flight), self.held_until)
        if controller.least_gap:
            floor = self.floor.due(self.robots_delay, self.limits.delay)
            due = max(due, floor, last_send + self.jittered_delay)
        return max(due, self.quotas.due(self.last_send, self.in_flight)) if self.quotas else due

    def due_behind(self, others: int, latest: float) -> float:
        """Return the earliest turn behind `others`, the last of which set out at `latest`."""
        if self._needs_probe(latest) or self.in_flight + others >= self.concurrency:
            return math.inf
        if self.unresolved:
            return latest
        return latest + max(self.least_gap, self.controller.spacing(self.in_flight + others))

    def due_for_anyone(self) -> float:
        """Return the part of `due` that binds even a request with a slot of its own."""
        return max(self.floor.due(self.robots_delay), self.held_until)

    def pause(self, until: float) -> None:
        self.controller.paused_until = max(self.controller.paused_until, until)

    def hold(self, seconds: float, cause: str, now: float) -> Step | None:
        """Send nothing for `seconds`. A hold can grow but never shrink."""
        if now + seconds <= self.held_until:
            return None
        # Requests that were in flight together all name the same wait, and make one decision.
        is_new = now >= self.held_until or now + seconds > self.held_until + 1
        self.held_since, self.held_until = now, now + seconds
        asker = _WHO_HOLDS.get(cause, "a spent quota")
        reason = f"{asker} holds the host for {seconds:.1f} s"
        return Step(Action.HOLD, cause, reason, seconds) if is_new else None

    def _needs_probe(self, now: float) -> bool:
        if self.unresolved:
            return self.controller.least_gap > 0
        if self.last_send < self.held_until or self.controller.episode is not None:
            return True
        is_cold = self.is_new or now - self.last_send > COLD_AFTER
        return self.failure_budget is not None or (is_cold and not self.limits.rate_only)

    # An attempt's life

    def send(self, attempt: Attempt, now: float, luck: float = 0.0) -> None:
        """Record a send. `luck` is a random number from 0 to 1, for the jitter."""
        controller = self.controller
        gap, since = controller.spacing(self.in_flight), now - self.last_send
        self.idle_before_send = max(0.0, now - self.due()) if self.failure_budget else 0.0
        on_time = since <= gap * 1.5 + TUNING.timer_slack
        controller.latency.sent(since, self.limits)
        self.in_flight += 1
        attempt.sent, attempt.in_flight = now, self.in_flight
        if not attempt.is_robots:
            controller.learned.sent(attempt)
        if attempt.is_control:
            controller.wants_control = False
        # A test of a cap on connections has to stay open together with others.
        tests_a_rate = attempt.tests and self.in_flight <= controller.learned.cap(may_test=False)
        if tests_a_rate or self._needs_probe(now):
            self.probe = attempt
        # Timers fire a little late. Without making up for it, a fast limit is never reached.
        lateness = min(max(0.0, since - gap), gap / 2, TUNING.timer_slack) if on_time else 0.0
        self.last_send = max(now - lateness, self.held_until)
        if self.limits.delay:
            self.jittered_delay = self.limits.delay * (1 + self.limits.jitter * luck)
        self.floor.arrived_by(now)

    def release(self, attempt: Attempt) -> None:
        """End a download. From now on it counts only the requests that stayed open with it."""
        if self.probe is attempt:
            self.probe = None
        attempt.in_flight = min(attempt.in_flight, self.in_flight)
        self.in_flight -= 1

    def own_time(self, elapsed: float, lag: float, *, is_page: bool) -> float:
        """Return a download's time without our own lag.

        The truth lies between `elapsed - lag` and `elapsed`. The nearest value to the last
        page's time is taken, so that lag neither slows a host down nor speeds it up.
        """
        seconds = min(max(elapsed - lag, self.last_latency), elapsed)
        if is_page:
            self.last_latency = seconds
        return seconds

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
