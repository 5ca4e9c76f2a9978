"""When the next request of a scope may go. pace.py adds what its answers teach.

    gap = max(fixed delay, robots delay, declared quotas, learned limit, latency delay, backoff)

The operator and the site declare the first three. The controller finds the others.
These always hold:

- No send is due inside the fixed delay, the robots delay or a hold.
- `max_delay` caps the adaptive parts of the gap only.
- Only a healthy answer shortens the gap.
- A new host, a failing host and one that comes out of a hold get one request at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from scrapy_pushback.pacing.controller import Controller
from scrapy_pushback.pacing.failure_budget import FailureBudget
from scrapy_pushback.pacing.floor import Floor
from scrapy_pushback.pacing.quota import DeclaredQuotas
from scrapy_pushback.pacing.records import Action, Attempt, Limits, Step
from scrapy_pushback.pacing.tuning import TUNING

# Seconds of silence after which connections are likely closed, as for a new host.
COLD_AFTER = 30.0
_WHO_HOLDS = {"retry_after": "Retry-After", "operator": "PushbackThrottle.hold()"}


@dataclass(slots=True, eq=False)
class Timing:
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
    def least_gap(self) -> float:
        return self.controller.least_gap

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

    # A download's start and end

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
