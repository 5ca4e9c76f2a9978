"""Whole fleets on the virtual clock, with a real Redis."""

import asyncio
import json

import pytest

from tests.features.fleet.conftest import portions, worker_of
from tests.support.models import Bucket, ConnectionCap, FixedWindow, behind
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
BUDGET = {"CONCURRENT_REQUESTS_PER_DOMAIN": 4, "AUTOTHROTTLE_TARGET_CONCURRENCY": 4}
# Older versions of Scrapy don't know the second setting, and add up to half of the delay.
FLOOR = {"DOWNLOAD_DELAY": 2, "DOWNLOAD_DELAY_JITTER": 0}


def refused(site):
    return sum(hit.status != 200 for hit in site.pages) / len(site.pages)


def rate(site):
    return sum(hit.status == 200 for hit in site.pages) / sum(gaps(site.pages))


@pytest.mark.parametrize("workers", [2, 6])
@pytest.mark.slow
async def test_a_fleet_of_any_size_learns_the_whole_limit(serve, fleet, workers):
    site = serve(behind(Bucket(10, burst=5), latency=0.15))
    await fleet(*portions(site, workers, 480 // workers), **BUDGET)
    assert rate(site) >= 0.85 * 10
    assert refused(site) <= 0.03


@pytest.mark.slow
async def test_a_fleet_learns_a_connection_cap(serve, fleet):
    site = serve(behind(ConnectionCap(2), latency=0.3))
    await fleet(*portions(site, 3, 130), **BUDGET)
    assert rate(site) >= 0.75 * 2 / 0.3
    assert refused(site) <= 0.03


@pytest.mark.parametrize(("size", "seconds"), [(40, 5), (50, 100)])
@pytest.mark.slow
async def test_a_fleet_stays_inside_a_declared_quota(serve, fleet, size, seconds):
    window = FixedWindow(size, seconds)
    page = behind(window, latency=0.15)
    site = serve(lambda hit: window.declare(hit, page(hit)))
    await fleet(*portions(site, 3, size), **BUDGET)
    assert not refused(site)
    assert sum(gaps(site.pages)) <= 4 * seconds


async def test_the_longest_robots_delay_binds_all_until_its_reader_is_gone(serve, fleet):
    site = serve(robots="User-agent: strict\nCrawl-delay: 3\n\nUser-agent: lax\nCrawl-delay: 1\n")
    strict, lax = site.urls(4, "/0/"), site.urls(50, "/1/")
    await asyncio.gather(
        fleet(strict, USER_AGENT="strict", ROBOTSTXT_OBEY=True),
        fleet(lax, USER_AGENT="lax", ROBOTSTXT_OBEY=True),
    )
    assert min(gaps(site.pages[:15])) >= 3
    assert 1 <= gaps(site.pages)[-1] < 1.2


@pytest.mark.parametrize("moment", [5.0, pytest.param(6.3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", ["flush", 3600, 3, -3600])
async def test_a_floor_and_a_hold_outlast_a_flush_or_a_jump_of_the_clock(
    serve, fleet, redis, fault, moment
):
    paced, held = serve(), serve(lambda hit: slow_down(15) if hit.number == 1 else None)

    async def disturb():
        await asyncio.sleep(moment)
        if fault == "flush":
            redis.client.flushall()
        else:
            fleet.link.clock_error = fault

    first, second = portions(paced, 2, 5)
    targets = [*first, held.url("/a")], [*second, held.url("/b")]
    await asyncio.gather(fleet(*targets, **FLOOR), disturb())
    assert len(paced.pages) == 10
    assert 2 <= min(gaps(paced.pages)) <= max(gaps(paced.pages)) < 10
    assert 15 <= gaps(held.pages)[0] < 30


@pytest.mark.slow
async def test_workers_that_cannot_talk_keep_the_floor_and_most_of_the_speed(serve, fleet):
    def respond(hit):
        fleet.link.is_down |= hit.number == 6
        return Reply()

    site = serve(respond)
    await fleet(*portions(site, 3, 12), **FLOOR)
    assert min(gaps(site.pages)) >= 2
    assert sum(gaps(site.pages)) < 1.4 * 2 * 36


async def test_a_fallback_quota_counts_only_the_workers_on_its_host(serve, fleet):
    def respond(hit):
        fleet.link.is_down |= hit.number == 3
        return Reply()

    sites = [serve(respond) for _ in range(3)]
    await fleet(*(site.urls(10) for site in sites), **FLOOR)
    assert max(gap for site in sites for gap in gaps(site.pages)) < 3.1


async def test_a_state_with_other_keys_is_understood(serve, fleet, redis, caplog):
    site = serve(lambda hit: slow_down(30) if hit.number == 1 else None)
    await fleet([site.url("/0/")], RETRY_ENABLED=False)
    key = f"pushback:v1:pace:{site.host}"
    state = json.loads(redis.client.hget(key, "state"))
    state["new"] = state["pace"]["new"] = state["pace"]["running"]["new"] = 1
    state["pace"]["running"].popitem()
    del state["pace"]["running"]["quickest_page"]
    redis.client.hset(key, "state", json.dumps(state))
    await fleet([site.url("/1/")])
    assert 30 <= gaps(site.pages)[0] < 31
    assert "Ignoring" not in caplog.text


async def test_a_worker_that_finds_an_old_one_on_rejoining_waits_for_it(
    serve, fleet, redis, caplog
):
    site = serve()

    async def old_worker():
        await asyncio.sleep(5)
        redis.client.flushall()
        redis.client.zadd("pushback:v1:workers", {"old": site.pages[0].time + 4e9})
        await asyncio.sleep(2)
        before = len(site.pages)
        await asyncio.sleep(20)
        assert len(site.pages) == before
        redis.client.delete("pushback:v1:workers")

    await asyncio.gather(fleet(*portions(site, 2, 4), **FLOOR), old_worker())
    assert sorted(map(worker_of, site.pages)) == [0] * 4 + [1] * 4
    assert caplog.text.count("Workers of scrapy-pushback 0.1 have taken over") == 2
