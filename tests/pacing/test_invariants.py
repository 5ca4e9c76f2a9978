"""What holds of a pace whatever the host answers."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.protocol.verdict import Verdict
from tests.support.host import (
    BLOCK,
    DEAD_LINK,
    HOP,
    OK,
    PROXY,
    SLOW_DOWN,
    TIMEOUT,
    Host,
    quota,
    wait,
)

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
