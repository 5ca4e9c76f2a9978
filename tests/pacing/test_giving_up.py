"""When a host that only fails is given up."""

import math

import pytest

from scrapy_pushback import HostUnavailable
from scrapy_pushback.pacing.stops import stop_of
from tests.support.crawling import crawl
from tests.support.host import BLOCK, DEAD_LINK, HOP, OK, SLOW_DOWN, TIMEOUT, Host, wait
from tests.support.score import BUDGET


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
    ("reply", "settings", "setting", "seconds"),
    [
        (429, {"PUSHBACK_MAX_WAIT": 1500}, "PUSHBACK_MAX_WAIT", 1500),
        (429, {"PUSHBACK_GIVE_UP_AFTER": 300}, "PUSHBACK_GIVE_UP_AFTER", 300),
        (403, {}, "PUSHBACK_GIVE_UP_AFTER", 900),
    ],
)
async def test_a_hopeless_host_ends_the_crawl_with_a_reason(web, reply, settings, setting, seconds):
    site = web.serve(lambda hit: reply if hit.number > 20 else None, host="shop.example.com")
    spider = await crawl(site.urls(60), **BUDGET, **settings)
    (stop,) = spider.decided("stop")
    assert setting in stop.reason
    assert seconds <= spider.seconds <= seconds + 130
    assert len(spider.responses) + len(spider.errors) == 60
    assert any(isinstance(error, HostUnavailable) for error in spider.errors)
