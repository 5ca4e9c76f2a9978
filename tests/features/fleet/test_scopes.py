"""Stated limits, accounts, groups and live control in a fleet, on the virtual clock."""

import asyncio
from collections import Counter

import pytest
from scrapy import Request

from scrapy_pushback import PushbackThrottle
from tests.features.fleet.conftest import portions, worker_of
from tests.support.crawling import Crawl
from tests.support.models import Ban, Bucket, behind
from tests.support.score import BUDGET
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual


def assert_within(hits, requests, seconds):
    times = [hit.time for hit in hits]
    assert all(b - a >= seconds for a, b in zip(times, times[requests:], strict=False))


def with_key(urls, key):
    return [Request(url, headers={"Key": key}, meta={"pushback_account": key}) for url in urls]


@pytest.mark.slow
async def test_a_stated_rate_is_the_fleets_and_is_used_and_shared_fairly(serve, fleet):
    site = serve(behind(latency=0.05))
    await fleet(*portions(site, 3, 40), PUSHBACK_LIMITS={site.host: "4/second"})
    assert_within(site.hits, 4, 1)
    assert 119 / sum(gaps(site.hits)) >= 0.95 * 4
    assert min(Counter(map(worker_of, site.hits[:60]))[worker] for worker in range(3)) >= 10


async def test_one_limit_binds_workers_on_different_subdomains(web, fleet):
    site = web.serve(host="*.shop.example")
    targets = [[f"http://{name}.shop.example/{n}" for n in range(20)] for name in "abc"]
    await fleet(*targets, PUSHBACK_LIMITS={"*.shop.example": "20/minute"})
    assert len(site.hits) == 60
    assert_within(site.hits, 20, 60)
    assert sum(gaps(site.hits)) < 130


async def test_a_spent_path_holds_up_nobody_elses_requests(serve, fleet):
    site = serve()
    targets = site.urls(4, "/search/a"), site.urls(4, "/search/b"), site.urls(40, "/page/")
    spiders = await fleet(*targets, PUSHBACK_LIMITS={f"{site.host}/search": "2/minute"})
    assert_within([hit for hit in site.hits if "search" in hit.path], 2, 60)
    assert len(site.hits) == 48
    assert spiders[2].seconds < 3


@pytest.mark.parametrize("fault", [None, "flush", "outage"])
async def test_a_budget_is_never_overspent_and_outlives_its_workers(serve, fleet, redis, fault):
    def respond(hit):
        if hit.number == 20 and fault == "flush":
            redis.client.flushall()
        fleet.link.is_down = fault == "outage" and 20 <= hit.number < 32

    site = serve(respond)
    settings = {"PUSHBACK_LIMITS": {site.host: "60/day"}, "DOWNLOAD_DELAY": 0.3}
    await fleet(*portions(site, 3, 15), **settings)
    await fleet(*portions(site, 2, 15), **settings)
    assert (55 if fault else 60) <= len(site.hits) <= 60
    assert redis.client.ttl(f"pushback:v1:pace:{site.host} [limit]") > 86_400


@pytest.mark.slow
async def test_a_long_budget_stays_small_however_often_it_is_handed_over(serve, fleet, redis):
    def respond(hit):
        fleet.link.clock_error += 1e-4

    site = serve(respond)
    await fleet(*portions(site, 2, 60), PUSHBACK_LIMITS={site.host: "5000/day"}, DOWNLOAD_DELAY=0.1)
    assert len(redis.client.hget(f"pushback:v1:pace:{site.host} [limit]", "state")) < 3000


async def test_a_spent_key_is_held_in_every_worker_and_stops_no_other(serve, fleet, redis):
    def respond(hit):
        is_first = not any(h.status == 429 for h in site.hits)
        return slow_down(100) if hit.headers["Key"] == "sk-spent" and is_first else None

    site = serve(respond)
    targets = [
        [*with_key(urls[:5], "sk-spent"), *with_key(urls[5:], "sk-fresh")]
        for urls in portions(site, 2, 15)
    ]
    await fleet(*targets, DOWNLOAD_DELAY=0.2)
    spent = [hit for hit in site.hits if hit.headers["Key"] == "sk-spent"]
    fresh = [hit for hit in site.hits if hit.headers["Key"] == "sk-fresh"]
    assert gaps(spent)[0] >= 100
    assert fresh[-1].time - site.hits[0].time < 10
    stored = [(key, redis.client.hgetall(key)) for key in redis.client.keys("*:pace:*")]
    assert "[account " in str(stored)
    assert "sk-" not in str(stored)


@pytest.mark.slow
async def test_a_group_that_one_worker_found_binds_the_next(web, fleet):
    site = web.serve(behind(Bucket(5, burst=5)), host="*.shop.example")

    def urls(prefix):
        return [f"http://{prefix}{h}.shop.example/{n}" for n in range(12) for h in range(12)]

    await fleet(urls("a"), **BUDGET)
    seen = len(site.hits)
    await fleet(urls("b"), urls("c"), **BUDGET)
    later = site.hits[seen:]
    assert sum(hit.status == 429 for hit in later) <= 0.04 * len(later)
    assert len(later) / sum(gaps(later)) >= 0.7 * 5


@pytest.mark.slow
async def test_a_fleets_second_night_earns_no_ban(serve, fleet, web):
    ban = Ban(Bucket(3, burst=5), seconds=60)
    site = serve(behind(ban))
    await fleet(site.urls(400), **BUDGET)
    bans, seen = ban.count, len(site.hits)
    web.clock.skip(86_400)
    await fleet(*portions(site, 2, 100), **BUDGET)
    assert ban.count == bans > 0
    assert 200 / sum(gaps(site.hits[seen:])) >= 0.75 * 3


async def test_hold_and_set_limit_reach_every_worker(serve, fleet, redis):
    site = serve()
    settings = {"PUSHBACK_REDIS_URL": redis.url, "DOWNLOAD_DELAY": 0.2}
    bystander = Crawl(serve().urls(400), **{**settings, "DOWNLOAD_DELAY": 2})
    worker = Crawl(site.urls(1000), **settings)
    await asyncio.sleep(2)
    throttle = bystander.crawler.get_extension(PushbackThrottle)

    async def sent_in(seconds):
        await asyncio.sleep(0.05)
        before = len(site.hits)
        await asyncio.sleep(seconds)
        return len(site.hits) - before

    throttle.hold(site.host, 10)
    assert await sent_in(9.9) == 0
    assert await sent_in(2) > 5
    throttle.set_limit(site.host, "1 per 2 seconds")
    latecomer = Crawl(site.urls(1000, "/late/"), **settings)
    assert 9 <= await sent_in(20) <= 10
    throttle.set_limit(site.host, None)
    assert await sent_in(2) > 5
    throttle.set_limit(site.host, "1/hour")
    for each in (bystander, worker, latecomer):
        each.stop()
        await each
    [next_job] = await fleet(site.urls(5, "/next/"))
    assert next_job.seconds < 5
