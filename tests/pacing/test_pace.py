"""How a pace follows failures, learned limits and declared quotas."""

import gc
import tracemalloc
from itertools import pairwise

import pytest

from scrapy_pushback.pacing.guess import Guess, Rung
from scrapy_pushback.pacing.limiters import even_rate
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.pacing.stops import stop_of
from scrapy_pushback.protocol.quota_headers import Quota
from tests.support.host import BLOCK, HOP, OK, SLOW_DOWN, TIMEOUT, Host, quota, wait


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


def test_a_stray_failure_does_not_make_us_forget_a_ban():
    host = Host(start_delay=0)
    host.fetch(*[OK] * 20)
    ends = host.now + 60
    while host.pace.due() < ends:
        host.fetch(SLOW_DOWN)
    host.fetch(OK, OK)
    learned = host.pace.controller.learned
    ban, penalty = learned.ban, learned.guesses[0].penalty
    host.now += 100
    host.fetch(OK, SLOW_DOWN, OK)
    assert ban >= 60
    assert (learned.closures, learned.ban, learned.guesses[0].penalty) == (2, ban, penalty)


def test_a_margin_grows_with_each_surprise_but_stays_near_the_fit():
    def fitted():
        return Guess("http_429", [Rung(even_rate(1, 0), 1.0)], 30, confidence=1)

    guesses = [fitted() for _ in range(50)]
    for old, new in pairwise(guesses):
        new.succeed(old, 0, is_a_surprise=True, is_dear=False)
    gaps = [guess.limiter.gap for guess in guesses]
    assert gaps[0] < gaps[1] < gaps[2] < gaps[-1] < 1.4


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
