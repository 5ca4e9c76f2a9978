"""The adaptive part of a pace: a state machine over a classifier and an estimator.

Theory of operation
-------------------

A site tells us nothing but how it answers. `Controller.answered` takes each answer and asks:

1. If it failed, why? (attribution.py) A page's fault or chance costs a mild backoff, which
   the next healthy answers take away. Only a suspicion of the host changes the phase.
2. If the host is suspected, is it really at fault, and when is it back? (episode.py)
3. Once it is back, what did it accept before it refused? (rate.py, concurrency.py)

::

    SLOW_START   no limit is known, and latency sets the delay (latency.py)
    BACK_OFF     an episode: a pause, then one request at a time
    CRUISE       at the rate that is known to be safe
    PROBE        at a higher rate, to see whether that is safe too

    any phase -- the host is suspected -----------------------------> BACK_OFF
    BACK_OFF  -- it was an outage or a declared quota --------------> the phase before
    BACK_OFF  -- the first refusal, whose estimate is likely low ---> PROBE
    BACK_OFF  -- a later refusal -----------------------------------> CRUISE
    BACK_OFF  -- it was a cap on connections, chance or bad pages --> SLOW_START
    CRUISE    -- a probe's gain is now worth its price -------------> PROBE
    PROBE     -- it has outlasted the limiter's depth --------------> CRUISE, faster

Every transition is in this file, and the parameters are in tuning.py. A request is *fresh*
if it was sent after the latest pause began. Others say nothing about the pace since then, so
eight requests that fail together are one step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from scrapy_pushback.pacing.attribution import Attribution
from scrapy_pushback.pacing.concurrency import ConnectionCap, ServerQueue
from scrapy_pushback.pacing.episode import (
    CONTROLS_THAT_CLEAR_THE_HOST,
    NO_LONG_EPISODE,
    Episode,
    LongEpisode,
)
from scrapy_pushback.pacing.latency import LatencyDelay
from scrapy_pushback.pacing.rate import LARGEST_STEP, LearnedRate
from scrapy_pushback.pacing.records import (
    Action,
    AtFault,
    Attempt,
    Knowledge,
    Limits,
    Reaction,
    Step,
)
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import FAILURES, Answer, Verdict


class Phase(str, Enum):
    SLOW_START = "slow_start"
    BACK_OFF = "back_off"
    CRUISE = "cruise"
    PROBE = "probe"


@dataclass(slots=True)
class Controller:
    limits: Limits
    least_gap: float = 0.0
    """The floor. Backoff multiplies the whole gap, so it must know of it."""
    sending_phase: Phase = Phase.SLOW_START
    """The phase, or during an episode the one that it interrupted."""
    responses_left: int = 0
    """Until a cruise or a probe ends."""
    no_probe_before: float = 0.0
    """A ban that is remembered from another day is not risked again until then."""
    learned_at: float = 0.0
    """When the host last confirmed or corrected the learned limit."""
    episode: Episode | None = None
    backoff_gap: float = 0.0
    paused_at: float = -math.inf
    paused_until: float = 0.0
    wants_control: bool = False
    """The next request should be a control request."""
    last_long_episode: LongEpisode = NO_LONG_EPISODE
    pages_before_outage: int = 0
    attribution: Attribution = field(default_factory=Attribution)
    rate: LearnedRate = field(default_factory=LearnedRate)
    latency: LatencyDelay = field(default_factory=LatencyDelay)
    connections: ConnectionCap = field(default_factory=ConnectionCap)
    queue: ServerQueue = field(default_factory=ServerQueue)

    @property
    def phase(self) -> Phase:
        return Phase.BACK_OFF if self.episode else self.sending_phase

    @property
    def learned_gap(self) -> float:
        if not self.rate.safe:
            return 0.0
        step = self.rate.step if self.sending_phase is Phase.PROBE else 1.0
        return min(1 / (self.rate.safe * step), self.limits.max_delay)

    @property
    def gap(self) -> float:
        return max(self.latency.gap, self.backoff_gap, self.learned_gap)

    @property
    def concurrency(self) -> int:
        allowed = self.limits.concurrency
        return min(allowed, self.connections.cap or allowed, self.queue.cap or allowed)

    @property
    def _healthy_gap(self) -> float:
        return max(self.least_gap, self.latency.gap, self.learned_gap)

    @property
    def _whole_gap(self) -> float:
        return max(self.least_gap, self.gap)

    def answered(self, attempt: Attempt, answer: Answer, now: float) -> Reaction:
        reaction = Reaction()
        if answer.verdict is Verdict.HEALTHY:
            self._served(attempt, now, reaction)
        elif answer.verdict is Verdict.HOP:
            self._count_accepted(attempt)  # It may yet end on a block page, so nothing more.
        elif answer.verdict in FAILURES or answer.verdict is Verdict.ERROR:
            gap = self.gap
            reaction.repeats = self.attribution.repeats(attempt)
            reaction.fault = self._failed(attempt, answer, now, reaction)
            reaction.is_refusal = reaction.fault is AtFault.HOST or self.attribution.is_limiters(
                answer
            )
            reaction.retries_needed = self.attribution.retries_needed
            is_unknown = (
                self.attribution.pages and self.attribution.is_lasting(answer.cause) is None
            )
            if self.episode and is_unknown:
                reaction.retry_early = self.episode.is_tested_by(answer)
            if self.gap < gap:  # Only a healthy answer speeds a host up.
                self.backoff_gap = gap
        return reaction

    def refuses_with(self, signature: str) -> bool:
        """Whether the host has been shown to turn requests away like this."""
        episode = self.episode
        is_shown = episode is not None and episode.control_failed and episode.signature == signature
        return is_shown or signature == self.attribution.limiter

    # Phases

    def _slow_start(self) -> None:
        self.sending_phase, self.rate = Phase.SLOW_START, LearnedRate()

    def _cruise(self) -> None:
        self.sending_phase, self.responses_left = Phase.CRUISE, self.rate.cruise_length
        self.rate.requests_in_phase = 0
        if not self.responses_left:
            self._probe()

    def _probe(self) -> None:
        self.sending_phase, self.responses_left = Phase.PROBE, self.rate.probe_length
        self.rate.requests_in_phase = 0

    def start_from(self, known: Knowledge, now: float) -> None:
        """Cruise at a limit learned elsewhere. The older it is, the sooner it is tested."""
        weight = 0.5 ** (max(0.0, now - known.learned_at) / TUNING.memory_half_life)
        if not self.limits.backoff or weight < TUNING.tolerated_share:
            return
        self.learned_at, self.attribution.limiter = min(known.learned_at, now), known.signature
        self.connections.start_from(known.concurrency)
        if known.rate <= 0:
            return
        self.last_long_episode = LongEpisode(known.ban, known.ban)
        self.rate = LearnedRate.starting_from(known, weight)
        if known.ban and known.is_firm:
            self.no_probe_before = self.learned_at + TUNING.memory_half_life
        self._cruise()

    def forget_limit(self) -> None:
        """Drop the learned rate and all backoff, as the limit has turned out to be another's."""
        self._slow_start()
        self.episode, self.wants_control = None, False
        self.backoff_gap = self.paused_until = self.no_probe_before = 0.0
        self.last_long_episode, self.connections = NO_LONG_EPISODE, ConnectionCap()
        self.attribution.limiter, self.attribution.signatures = "", ()

    # Healthy answers

    def _served(self, attempt: Attempt, now: float, reaction: Reaction) -> None:
        is_fresh = attempt.sent >= self.paused_at
        self.attribution.served(attempt)
        if is_fresh and self.episode and attempt.is_control:
            self._control_passed(self.episode, attempt, reaction)
        elif is_fresh and self.episode:
            if attempt.failed_at is not None or self.episode.control_failed:
                self.attribution.found_passing(self.episode.signature)
            self._recovered(self.episode, attempt, reaction)
        elif is_fresh:
            self._speed_up(attempt, now)
        self._count_accepted(attempt)
        if self.limits.rate_only or not attempt.is_timed:
            return
        self.latency.follow(attempt, self.limits, self.concurrency, may_fall=is_fresh)
        if attempt.in_flight and not attempt.hops and attempt.failed_at is None:
            self.queue.follow(attempt, self.latency, now)

    def _count_accepted(self, attempt: Attempt) -> None:
        if attempt.in_flight and not (attempt.is_control and self.episode):
            self.rate.count_accepted()
            self.connections.accept(attempt.in_flight)

    def _speed_up(self, attempt: Attempt, now: float) -> None:
        if self.backoff_gap:
            healthy = self._healthy_gap
            excess = (self.backoff_gap - healthy) / 2
            self.backoff_gap = healthy + excess if excess > healthy / 50 else 0.0
        if now < self.no_probe_before:
            return
        is_capped = self.connections.cap and self.learned_gap * self.concurrency < self.latency.mean
        if is_capped and self.connections.begins_trial(attempt.in_flight):
            # Sent back to back, the extra request would trip a rate limit just as well.
            throughput = (self.connections.cap - 1) / self.latency.mean
            self.rate.climb_from(throughput, step=TUNING.mild_backoff)
            self._probe()
        elif attempt.at_limit and self.rate.safe:
            self.responses_left -= 1
            if self.sending_phase is Phase.CRUISE:
                self.rate.cruised()
                if self.responses_left <= 0:
                    self._probe()
            elif self.responses_left <= 0:
                self.rate.probe_passed(self.last_long_episode.length)
                self.learned_at = now
                self._cruise()

    # Failures

    def _failed(self, attempt: Attempt, answer: Answer, now: float, reaction: Reaction) -> AtFault:
        episode, attribution = self.episode, self.attribution
        is_fresh = self._failure_is_fresh(attempt, answer)
        if attempt.redirected_at and answer.verdict is Verdict.BLOCKED:
            self.rate.requests = max(0, self.rate.requests - 1)  # The redirect was the refusal.
        if episode:
            if answer.cause == episode.signature or not attribution.is_an_answer(answer):
                return self._failed_in_episode(episode, attempt, answer, now, reaction)
            if is_fresh and not attempt.is_control:
                self._recovered(episode, attempt, reaction)
        fault = AtFault.CHANCE if episode else attribution.classify(attempt, answer)
        if fault is AtFault.HOST:
            if is_fresh:
                self._back_off(attempt, answer, now, reaction)
            return self._fault_in_episode()
        is_ordinary = attribution.is_ordinary_error(answer)
        may_be_refusal = answer.cause == attribution.limiter or not (self.rate.safe or is_ordinary)
        if attempt.in_flight and (fault is AtFault.PAGE or not may_be_refusal):
            self.rate.count_accepted()  # A limiter counts a bad page like any other.
        if fault is AtFault.PAGE and answer.cause == attribution.limiter and self.rate.safe:
            # Bad pages that look like refusals would hide a probe's, so none is made among them.
            self.sending_phase = Phase.CRUISE
            self.responses_left = max(self.rate.cruise_length, TUNING.small_sample)
        if attempt.failed_at is None:
            self._back_off_mildly(answer, reaction)
        if (fault is AtFault.PAGE or is_ordinary) and self.limits.backoff:
            self.wants_control |= attribution.needs_check(answer)
        self.wants_control |= attribution.in_doubt == answer.cause and self.limits.backoff
        return fault

    def _failure_is_fresh(self, attempt: Attempt, answer: Answer) -> bool:
        """A redirect to a block page was a refusal already, however late the page is fetched."""
        if attempt.redirected_at and answer.verdict is Verdict.BLOCKED:
            return attempt.redirected_at >= self.paused_at
        return attempt.sent >= self.paused_at

    def _back_off_mildly(self, answer: Answer, reaction: Reaction) -> None:
        healthy, gap = self._healthy_gap, self._whole_gap
        raised = min(gap * TUNING.mild_backoff, 2 * healthy, self.limits.max_delay)
        if self.limits.backoff and raised > gap:
            self.backoff_gap = raised
            reason = f"{answer.words} raises the delay a little, to {raised:.2f} s"
            reaction.steps.append(Step(Action.BACKOFF, "page_error", reason, raised))

    def _back_off(self, attempt: Attempt, answer: Answer, now: float, reaction: Reaction) -> None:
        gap, max_delay = self._whole_gap, self.limits.max_delay
        # A limit that was only just exceeded needs no more than a doubled gap to recover.
        is_slight = attempt.at_limit and self.rate.step < LARGEST_STEP
        pause = min(max(2 * gap, 0.0 if is_slight else TUNING.shortest_pause), max_delay)
        if self.rate.is_banned_for_excess and answer.cause == self.attribution.limiter:
            pause = max(pause, self.last_long_episode.pause)
        self.episode = Episode(
            answer.cause,
            now,
            level=attempt.in_flight,
            sending_rate=1 / max(self._healthy_gap, 1e-6),
            at_limit=attempt.at_limit,
            names_the_rate=answer.names_the_rate,
            named_a_wait=answer.retry_after is not None,
            may_be_outage=answer.may_be_outage,
            quota_is_spent=answer.quota_is_spent,
            pause=pause,
            pages=int(attempt.failed_at is None),
            control_failed=attempt.is_control,
        )
        if self.limits.backoff:
            self.backoff_gap = min(2 * gap, max_delay)
            self.wants_control = attempt.failed_at is not None and not answer.names_the_rate
        self._pause(self.episode, answer, now, reaction)

    def _failed_in_episode(
        self, episode: Episode, attempt: Attempt, answer: Answer, now: float, reaction: Reaction
    ) -> AtFault:
        is_first = attempt.failed_at is None and not attempt.is_control
        episode.pages += is_first
        if not self._failure_is_fresh(attempt, answer):
            return self._fault_in_episode()
        # A host that says "slow down" in so many words is believed for a while, whatever
        # happens to the control page.
        is_believed = is_first and answer.names_the_rate and episode.pause < TUNING.long_pause
        if attempt.is_control:
            episode.control_failed, episode.controls_passed = True, 0
        elif episode.controls_passed and not is_believed:
            self.wants_control, episode.signature = True, answer.cause
            return AtFault.UNCLEAR
        elif not episode.control_failed and self.attribution.is_the_page(attempt, answer):
            self.wants_control = self.limits.backoff
            return AtFault.PAGE
        # The control page may have gone bad itself, so queued requests take turns with it.
        self.wants_control = self.limits.backoff and not (
            attempt.is_control or episode.controls_passed
        )
        episode.recovered_at = None
        if self.attribution.pages:
            episode.lengthen_pause(
                now, self.last_long_episode, self.rate.seconds_ahead, self.limits
            )
        else:
            episode.double_pause(self.limits.max_delay)
        self._pause(episode, answer, now, reaction)
        return self._fault_in_episode()

    def _fault_in_episode(self) -> AtFault:
        """A host that has never served a page may have none that it would serve."""
        episode, attribution = self.episode, self.attribution
        if not (episode and attribution.pages and self.limits.backoff):
            return AtFault.UNCLEAR
        is_sure = (
            episode.control_failed
            or episode.names_the_rate
            or episode.signature == attribution.limiter
            or episode.pages >= TUNING.run_length
        )
        return AtFault.HOST if is_sure else AtFault.UNCLEAR

    def _pause(self, episode: Episode, answer: Answer, now: float, reaction: Reaction) -> None:
        self.paused_at = now
        episode.pause = min(episode.pause, self.limits.longest_pause)
        if self.limits.backoff:
            self.paused_until = max(self.paused_until, now + episode.pause)
            reason = (
                f"{answer.words} pauses the host for {episode.pause:.2f} s; "
                f"the delay is now {self._whole_gap:.2f} s"
            )
            reaction.steps.append(Step(Action.BACKOFF, answer.cause, reason, self._whole_gap))

    # The end of an episode

    def _control_passed(self, episode: Episode, attempt: Attempt, reaction: Reaction) -> None:
        episode.controls_passed += 1
        episode.recovered_at = episode.recovered_at or attempt.sent
        self.wants_control = 1 < episode.controls_passed < CONTROLS_THAT_CLEAR_THE_HOST
        if episode.controls_passed >= CONTROLS_THAT_CLEAR_THE_HOST:
            self.episode, self.backoff_gap = None, 0.0
            self.attribution.found_bad_pages(episode.signature)
            was_misled = self.attribution.limiter in {"", episode.signature}
            if was_misled and self.attribution.is_lasting(episode.signature):
                self.attribution.limiter = ""
                self._give_speed_back()
            reason = "control requests are served, so the pages are at fault and not the host"
            reaction.steps.append(Step(Action.RESUME, "bad_pages", reason, self._whole_gap))

    def _recovered(self, episode: Episode, attempt: Attempt, reaction: Reaction) -> None:
        self.episode, self.wants_control = None, False
        seconds = (episode.recovered_at or attempt.sent) - episode.began
        if episode.quota_is_spent or not (self.limits.backoff and self.rate.requests):
            self.rate.seconds += min(seconds, self._whole_gap)
        elif self._was_outage(episode, seconds):
            self.rate.start_measuring()
        else:
            self._learn(episode, seconds, reaction)
            self.learned_at = attempt.sent
            self.backoff_gap = 0.0  # The pause has served it, and what was learned takes over.

    def _was_outage(self, episode: Episode, seconds: float) -> bool:
        """Server errors for a long time are an outage, unless they recur as a window's would."""
        if not (episode.may_be_outage and episode.failed_tries and seconds > TUNING.long_pause):
            return False
        if episode.signature == self.attribution.limiter and self.last_long_episode.length:
            return False
        pages = self.rate.since_long_episode.requests
        earlier, self.pages_before_outage = self.pages_before_outage, pages
        return pages > 2 * earlier

    def _learn(self, episode: Episode, seconds: float, reaction: Reaction) -> None:
        rate, attribution, signature = self.rate, self.attribution, episode.signature
        pause = episode.as_pause(seconds, self._healthy_gap, rate.seconds)
        if pause.is_long:
            self.last_long_episode = episode.to_remember(seconds, self.last_long_episode)
        # Lone failures may be chance, so it takes more to name the limiter's signature.
        is_prompt = rate.requests < TUNING.small_sample
        is_retest = self.sending_phase is Phase.PROBE and rate.refused < math.inf
        is_certain = (
            episode.names_the_rate
            or pause.is_long
            or (episode.control_failed and not episode.may_be_outage)
            or attribution.is_dense(signature)
            or (episode.at_limit and (is_prompt or is_retest))
        )
        attribution.found_limit(signature, is_certain=is_certain)

        is_noise = attribution.is_noise(signature) and (pause.is_brief_wait or not pause.is_long)
        may_be_cap = not (episode.failed_tries or is_noise or self.limits.rate_only)
        if self.connections.refused(episode.level if may_be_cap else 0):
            attribution.limiter = signature
            self._slow_start()
        elif self.sending_phase is Phase.SLOW_START:
            rate.first_refusal(pause)
            self._probe()
        elif is_noise:
            if self.sending_phase is Phase.CRUISE:  # There is more noise than was thought.
                attribution.found_noise(signature)
            rate.refused_amid_noise(pause, in_probe=self.sending_phase is Phase.PROBE)
            self._cruise()
        elif self.sending_phase is Phase.PROBE:
            rate.probe_refused(pause, episode.sending_rate)
            self._cruise()
        else:
            rate.cruise_refused(pause, by_limiter=signature == attribution.limiter)
            self._cruise()
        if rate.vain_cuts >= TUNING.vain_cuts:
            attribution.found_noise(signature)
            self._give_speed_back()
            reason = "requests fail at any rate, so the speed is given back"
            reaction.steps.append(Step(Action.RESUME, "chance", reason, self._whole_gap))

    def _give_speed_back(self) -> None:
        if self.rate.safe and self.last_long_episode.length > 3 * TUNING.long_pause:
            # Full speed at once might earn another ban.
            self.rate.depth = min(self.rate.depth, TUNING.share_samples)
            self.rate.climb_from(self.rate.safe)
            self._probe()
        else:
            self._slow_start()
            self.last_long_episode = NO_LONG_EPISODE
            if not self.connections.confirmations:
                self.connections = ConnectionCap()
