"""When a host that only fails is given up."""

import math

import pytest

from scrapy_pushback.pacing.stops import stop_of
from tests.support.host import BLOCK, DEAD_LINK, HOP, OK, SLOW_DOWN, TIMEOUT, Host, wait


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
