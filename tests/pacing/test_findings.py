"""What a crawl says of the limit that it has found, and what the suggested setting is worth."""

import json
import logging
import random

import pytest

from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.learned import guesses_of
from scrapy_pushback.pacing.log import Log
from scrapy_pushback.protocol.verdict import Answer, Verdict
from tests.support.models import Ban, Bucket, FixedWindow, SlidingWindow
from tests.support.score import World, pages, score
from tests.support.virtual import Web


def findings(result, cause):
    return [each.reason for each in result.spider.decided("finding") if each.cause == cause]


async def test_the_closing_log_names_the_limiter_and_the_setting(web, caplog):
    caplog.set_level(logging.INFO)
    await score(web, World(pages(500), 300, [FixedWindow(100, 60)]))
    assert "about 100 a minute, in a" in caplog.text
    assert 'PUSHBACK_LIMITS = {"shop.example.com": "100/minute"}' in caplog.text


async def test_a_ban_is_named_with_its_length(web):
    ban = Ban(SlidingWindow(20, 10), seconds=60, refusal=429)
    (words,) = findings(await score(web, World(pages(400), 200, [ban])), "limit")
    assert "bans for 6" in words


async def test_a_site_with_no_limit_gets_no_finding(web):
    assert not (await score(web, World(pages(50), 1))).spider.decided("finding")


def draw_limiter(seed):
    """Return a new limiter, and its requests a second."""
    chance = random.Random(seed)
    rate, seconds = 0.5 * 12 ** chance.random(), chance.choice([1, 10, 60])
    size = min(max(2, round(rate * seconds)), 90)
    if chance.random() < 0.5:
        return Bucket(rate, chance.choice([0, 5, 20])), rate
    return chance.choice([FixedWindow, SlidingWindow])(size, seconds), size / seconds


def is_good_advice(seed):
    results, settings = [], {}
    for _ in range(2):
        limiter, rate = draw_limiter(seed)
        with Web(seed) as web:
            results.append(
                web.run(score(web, World(pages(300), 300 / rate, [limiter]), **settings))
            )
        for line in findings(results[0], "setting"):
            name, _, value = line.partition(" = ")
            settings[name] = json.loads(value)
    return not results[1].refused and results[1].speed >= 0.9


@pytest.mark.slow
def test_the_suggested_limit_is_never_refused_and_nearly_reached():
    assert sum(map(is_good_advice, range(20))) >= 18


def test_one_late_arrival_does_not_rule_out_a_fixed_window():
    log, refusal = Log(), Answer(Verdict.SLOW_DOWN, "http_429", 429)
    chance, opens, before = random.Random(0), 0.0, 0.0
    for window in range(12):
        times = [opens, *sorted(opens + chance.uniform(0, 0.95) for _ in range(8))]
        if window == 6:  # Its first request was sent before the last window closed.
            times[0] = before + 0.97
        for number, sent in enumerate(times):
            log.add(sent)
            log.settle(sent, 1, refusal.cause if number == 8 else None)
        before, opens = opens, opens + chance.uniform(1.03, 1.5)
    (guess,) = guesses_of(Fit(log, refusal, opens, 0.03), opens)
    assert (guess.limiter.size, guess.limiter.seconds) == (8, 1)
