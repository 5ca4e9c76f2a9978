"""The delay that a host's latency asks for."""

import bisect
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.host import (
    OK,
    Host,
)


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


@given(st.lists(st.floats(0.1, 0.2), min_size=1, max_size=40), st.floats(0.5, 8))
def test_a_spike_raises_the_delay_at_once(latencies, target):
    host = Host(target_concurrency=target)
    for latency in latencies:
        host.fetch(OK, latency=latency)
    assert host.fetch(OK, latency=3) >= 3 / target
