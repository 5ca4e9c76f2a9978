import bisect
import gc
import math
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt, Limits
from scrapy_pushback.pacing.stops import stop_of
from scrapy_pushback.protocol.quota_headers import Quota
from scrapy_pushback.protocol.verdict import Answer, Verdict

OK = Answer(Verdict.HEALTHY, "http_200", 200)
HOP = Answer(Verdict.HOP, "http_302", 302)
DEAD_LINK = Answer(Verdict.ERROR, "http_404", 404)
SLOW_DOWN = Answer(Verdict.SLOW_DOWN, "http_429", 429)
BLOCK = Answer(Verdict.BLOCKED, "http_403", 403)
TIMEOUT = Answer(Verdict.NO_ANSWER, "timeout")
PROXY = Answer(Verdict.PROXY_FAULT, "proxy")


def wait(seconds):
    return SLOW_DOWN._replace(retry_after=seconds)


def quota(*fields):
    return OK._replace(quotas=(Quota("test", *fields),))


class Host:
    """Drives a pace on a fake clock."""

    def __init__(self, **limits):
        self.pace = HostPace(Limits(**{"start_delay": 1, **limits}))
        self.now = 1000.0

    def send(self, luck=0.0, **past):
        self.now = max(self.now, self.pace.due())
        attempt = Attempt(**past)
        self.pace.send(attempt, self.now, luck)
        return attempt

    def answer(self, attempt, answer, latency=0.1):
        self.now = max(self.now, attempt.sent + latency)
        attempt.latency = latency
        self.pace.release(attempt)
        self.pace.floor.answered(attempt.sent, self.now, is_page=answer is OK)
        self.pace.obey(attempt, answer, self.now)
        return self.pace.answered(attempt, answer, self.now)

    def fetch(self, *answers, latency=0.1):
        for answer in answers:
            self.answer(self.send(), answer, latency)
        return self.pace.gap

    def seconds_until_given_up(self, answer):
        began = self.now
        while self.pace.gives_up_at == math.inf:
            self.fetch(answer)
        return self.pace.gives_up_at - began


def test_a_host_starts_from_its_first_page_which_goes_alone():
    host = Host(start_delay=0, target_concurrency=2)
    host.answer(host.send(is_robots=True), OK, latency=3)
    first = host.send()
    assert (first.sent, host.pace.due()) == (1003, math.inf)
    host.answer(first, OK, latency=0.5)
    assert host.pace.gap == 0.25


def test_ordinary_scatter_is_no_spike():
    host = Host(start_delay=0)
    for latency in [0.1, 0.3] * 20:
        host.fetch(OK, latency=latency)
    assert host.fetch(OK, latency=0.4) == pytest.approx(0.2, rel=0.1)
    assert host.fetch(OK, latency=6) == 6


@pytest.mark.parametrize(
    ("latency", "limits", "is_spaced"),
    [
        (0.008, {}, False),
        (0.04, {}, True),
        (0.008, {"concurrency": 8}, True),
        (0.008, {"delay": 0.001}, True),
    ],
)
def test_a_latency_delay_too_short_for_a_timer_is_left_to_the_cap(latency, limits, is_spaced):
    host = Host(**{"concurrency": 4, "target_concurrency": 4} | limits)
    host.fetch(*[OK] * 30, latency=latency)
    first, *_, last = (host.send() for _ in range(4))
    assert (last.sent > first.sent) == is_spaced
    assert (host.pace.due() == math.inf) == ("concurrency" not in limits)


def test_a_chain_of_pages_that_scatter_leaves_its_one_connection_busy():
    host, luck = Host(start_delay=0), random.Random(0)
    latencies = [luck.uniform(0.1, 0.9) for _ in range(130)]
    for latency in latencies[:30]:
        host.fetch(OK, latency=latency)
    began = host.now
    for latency in latencies[30:]:
        host.fetch(OK, latency=latency)
    assert host.now - began == pytest.approx(sum(latencies[30:]), rel=0.01)


@pytest.mark.parametrize("target", [1, 4])
@pytest.mark.parametrize("seed", range(5))
def test_pages_that_scatter_keep_the_target_open_on_average(target, seed):
    host, luck = Host(start_delay=0, concurrency=16, target_concurrency=target), random.Random(seed)
    began, busy, ends = host.now, 0.0, []
    for _ in range(600):
        while ends and ends[0][0] <= max(host.now, host.pace.due()):
            _, latency, attempt = ends.pop(0)
            host.answer(attempt, OK, latency)
        attempt, latency = host.send(), luck.lognormvariate(-1, 0.9)
        busy += latency
        bisect.insort(ends, (attempt.sent + latency, latency, attempt))
    assert 0.9 * target < busy / (ends[-1][0] - began) < 1.01 * target


def test_the_delay_halves_its_way_down_and_jumps_up():
    host = Host(start_delay=5, target_concurrency=2)
    assert host.fetch(OK, latency=2) == 3
    assert host.fetch(OK, latency=2) == 2
    assert host.fetch(OK, latency=9) == 4.5


@pytest.mark.parametrize("failure", [SLOW_DOWN, TIMEOUT, BLOCK])
def test_a_failure_doubles_the_delay_and_further_ones_the_pause(failure):
    host = Host(give_up_is_set=True)
    pauses = []
    for _ in range(8):
        assert host.fetch(failure) == 2
        pauses.append(host.pace.due() - host.now)
    assert pauses == pytest.approx([2, 4, 8, 16, 32, 60, 60, 60])


def test_a_lone_block_is_mild_and_a_run_of_them_is_not():
    host = Host()
    host.fetch(OK, OK, latency=1)
    assert [host.fetch(BLOCK) for _ in range(2)] == pytest.approx([1.1, 2.2])


def test_a_seeded_limit_binds_and_can_be_forgotten_but_a_hold_stays():
    host = Host(rate_only=True)
    host.pace.seed(0.5, "http_429", host.now)
    assert host.fetch(OK, latency=9) == 2
    host.fetch(wait(30))
    host.pace.forget_limit()
    assert (host.pace.gap, host.pace.due()) == (0, host.now + 30)


def test_a_group_whose_limit_is_gone_does_not_send_all_that_waits_at_once():
    host = Host(rate_only=True)
    host.pace.seed(2, "http_429", host.now)
    while host.pace.has_learned_limit:
        gap = host.pace.gap
        host.fetch(OK, latency=0.001)
    first, second = host.send(), host.send()
    assert second.sent - first.sent >= gap / 3
    assert host.fetch(*[OK] * 30, latency=0.001) < gap / 1000


def test_a_redirect_that_passes_a_test_speeds_nothing_up_until_its_page_is_served():
    host = Host(start_delay=0)
    host.pace.seed(0.5, "http_429", host.now)
    assert host.fetch(*[HOP] * 200) == 2
    assert host.fetch(*[OK] * 5) < 2


def test_another_scopes_failure_changes_nothing():
    host = Host()
    gap = host.fetch(OK)
    reaction = host.answer(host.send(is_excused=True), SLOW_DOWN)
    assert (host.pace.gap, reaction.steps, host.pace.failure_budget) == (gap, [], None)


def test_a_long_quota_with_plenty_left_is_not_spread():
    host = Host(start_delay=0)
    host.fetch(*[quota(900 - used, 86400) for used in range(50)], latency=0.01)
    assert host.now < 1001


def test_a_long_quota_that_is_spent_stops_the_host():
    host = Host()
    host.fetch(quota(0, 86400))
    assert stop_of(host.pace, host.now).cause == "max_wait"
    assert stop_of(host.pace, host.now + 80000).cause == "max_wait"
    assert stop_of(host.pace, host.now + 86000) is None  # What is left of it is worth waiting for.
    assert stop_of(host.pace, host.now + 86402) is None


@pytest.mark.parametrize(("size", "window"), [(10, 20), (5, 3600)])
def test_a_policy_alone_binds(size, window):
    host = Host(start_delay=0)
    host.fetch(*[quota(size, window, True)] * (size + 1))
    assert host.now - 1000 >= window


def test_retry_after_wins_over_a_quota():
    host = Host()
    host.fetch(wait(5)._replace(quotas=(Quota("test", 0, 500),)))
    assert host.pace.due() == pytest.approx(host.now + 5)


@pytest.mark.parametrize("failure", [SLOW_DOWN, TIMEOUT, BLOCK, wait(30)])
def test_a_host_that_only_fails_is_given_up_then_probed_and_forgiven(failure):
    host = Host()
    patience = 900 if failure.retry_after else 60
    assert patience <= host.seconds_until_given_up(failure) <= patience * 1.1
    host.now = max(host.now, host.pace.gives_up_at)
    assert stop_of(host.pace, host.now).cause == "gave_up"
    host.now += 300
    assert stop_of(host.pace, host.now) is None
    probe = host.send()
    assert stop_of(host.pace, host.now).cause == "gave_up"
    host.answer(probe, OK)
    assert stop_of(host.pace, host.now) is None


def test_it_takes_three_long_named_waits_to_give_up():
    assert Host().seconds_until_given_up(wait(3600)) == pytest.approx(7200, abs=1)


@pytest.mark.parametrize("answer", [HOP, DEAD_LINK])
def test_redirects_and_dead_links_are_answers(answer):
    host = Host(give_up_after=100)
    host.fetch(*[TIMEOUT, TIMEOUT, answer] * 50)
    assert host.pace.gives_up_at == math.inf


def test_time_with_nothing_to_ask_is_not_time_spent_failing():
    host = Host()
    host.fetch(TIMEOUT)
    host.now += 5000
    host.fetch(TIMEOUT)
    assert host.pace.gives_up_at == math.inf


@pytest.mark.parametrize(
    ("answers", "most"),
    [([OK] * 30, 1800), ([*[OK] * 5, SLOW_DOWN, OK, quota(5, 10), TIMEOUT], 3500)],
)
def test_a_pace_takes_few_bytes(answers, most):
    limits = Limits()
    paces = [None] * 200
    tracemalloc.start()
    for number in range(200):
        host = Host()
        host.pace = HostPace(limits)
        host.fetch(*answers)
        paces[number] = host.pace
    gc.collect()  # It also empties the interpreter's free lists.
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size / len(paces) < most


ANSWERS = st.sampled_from(
    [OK, OK, OK, HOP, DEAD_LINK, SLOW_DOWN, BLOCK, TIMEOUT, PROXY, wait(7), quota(2, 5)]
)
EVENTS = st.lists(st.tuples(st.booleans(), ANSWERS, st.floats(0, 3)), min_size=20, max_size=80)
LIMITS = st.builds(
    Limits,
    delay=st.floats(0, 2),
    jitter=st.floats(0, 1),
    concurrency=st.integers(1, 5),
    start_delay=st.floats(0, 5),
    max_delay=st.floats(0, 10),
    target_concurrency=st.floats(0.5, 8),
    backoff=st.booleans(),
)


@given(LIMITS, st.floats(0, 3), EVENTS)
def test_invariants(limits, robots_delay, events):
    host = Host()
    pace = host.pace = HostPace(limits)
    pace.set_robots_delay(robots_delay)
    floor = max(limits.delay, robots_delay)
    attempts, last_send, held_until = [], -math.inf, 0
    for wants_to_send, answer, number in events:
        if not attempts or (wants_to_send and pace.due() < math.inf):
            attempts.append(host.send(luck=number / 3))
            assert host.now < math.inf
            assert host.now - last_send >= floor - 1e-9
            assert host.now >= held_until
            assert len(attempts) <= limits.concurrency
            last_send = host.now
            continue
        gap = pace.gap
        host.answer(attempts.pop(int(number * 10) % len(attempts)), answer, latency=number)
        held_until = max(held_until, host.now + (answer.retry_after or 0))
        assert floor <= pace.gap <= max(floor, limits.max_delay)
        assert answer.verdict is Verdict.HEALTHY or pace.gap >= gap


@given(st.lists(ANSWERS, max_size=60), st.sampled_from([DEAD_LINK, SLOW_DOWN, BLOCK, TIMEOUT]))
def test_a_fast_failure_of_a_healthy_host_always_backs_off(history, failure):
    host = Host(max_delay=1e6)
    host.fetch(*history, OK, OK, OK)
    gap, before = host.pace.gap, host.pace.gaps()
    assert host.fetch(failure, latency=0.001) >= gap
    # A learned limit with a burst has a longer mean gap, but lets requests go closer together.
    spacing = max(before["latency"], before["backoff"])
    assert host.pace.gaps()["backoff"] > spacing or spacing >= 2 * before["latency"]


@given(st.lists(st.floats(0.1, 0.2), min_size=1, max_size=40), st.floats(0.5, 8))
def test_a_spike_raises_the_delay_at_once(latencies, target):
    host = Host(target_concurrency=target)
    for latency in latencies:
        host.fetch(OK, latency=latency)
    assert host.fetch(OK, latency=3) >= 3 / target


PASTS = st.fixed_dictionaries(
    {"is_control": st.booleans(), "failed_at": st.none() | st.floats(1000, 1100)}
)


@given(st.lists(st.tuples(ANSWERS, PASTS), max_size=120))
def test_retries_and_control_requests_keep_the_invariants(events):
    host = Host()
    for answer, past in events:
        gap = host.pace.gap
        host.answer(host.send(**past), answer)
        assert answer.verdict is Verdict.HEALTHY or host.pace.gap >= gap
        assert host.pace.due() < math.inf
        assert host.pace.gap <= 60
        if answer.status == 429 and answer.retry_after:
            assert host.pace.due() >= host.now + answer.retry_after


@pytest.mark.parametrize("seed", range(30))
def test_no_run_of_answers_breaks_the_fit(seed):
    chance, host, attempts = random.Random(seed), Host(), []
    failures = chance.sample([SLOW_DOWN, BLOCK, TIMEOUT, DEAD_LINK, wait(3)], 2)
    share, pause = chance.random(), chance.choice([0, 0.001, 1, 100])
    for _ in range(150):
        if not attempts or (chance.random() < 0.5 and host.pace.due() < math.inf):
            past = chance.choice([{}, {}, {"is_control": True}, {"failed_at": host.now - 5}])
            attempts.append(host.send(**past))
        else:
            answer = chance.choice(failures) if chance.random() < share else OK
            host.answer(attempts.pop(0), answer, latency=pause * chance.random())
        assert attempts or host.pace.due() < math.inf
