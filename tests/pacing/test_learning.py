"""The share of a limit that a whole crawl reaches, and the share of its requests refused.

One case of each kind runs by default, and the rest with --slow.
"""

import math
import random
from functools import partial

import pytest

from tests.support.crawling import crawl
from tests.support.marks import slow
from tests.support.models import (
    CAPTCHA,
    Ban,
    Bucket,
    ConnectionCap,
    FixedWindow,
    Flaky,
    Jittery,
    LogNormal,
    Outage,
    Reloaded,
    SlidingWindow,
    Uniform,
    WeightedWindow,
    Workers,
    behind,
)
from tests.support.score import BUDGET, CaptchaAware, World, pages, score
from tests.support.site import RESET, Reply, gaps, redirect

WIDE = {"CONCURRENT_REQUESTS_PER_DOMAIN": 16, "AUTOTHROTTLE_TARGET_CONCURRENCY": 16}
FREE = 4 / 0.3
"""Pages a second with four in flight, where each takes 0.3 s."""


def world(count, rate, *limits, latency=0.03, spread=0.1, **parts):
    return World(
        pages(count), count / rate, list(limits), latency=Uniform(latency, spread), **parts
    )


def some_pages(count, share, status):
    return dict.fromkeys(random.sample(pages(count), round(share * count)), status)


def check(result, *, reached, refused):
    assert result.speed >= reached
    assert result.refused <= refused
    assert not result.lost


@pytest.mark.parametrize(
    ("rate", "burst", "status"),
    [(11, 10, 429), slow(0.7, 10, 429), slow(27, 100, 429), slow(4, 3, 403), slow(11, 100, 403)],
)
async def test_token_buckets(web, rate, burst, status):
    result = await score(web, world(1500, rate, Bucket(rate, burst, status)))
    # A block is ambiguous, so it takes a few more to find a limit that is enforced with them.
    check(result, reached=0.88, refused=0.02 if status == 429 else 0.025)


@pytest.mark.parametrize("rate", [1 / 3, slow(9)])
async def test_buckets_with_no_burst(web, rate):
    check(await score(web, world(600, rate, Bucket(rate))), reached=0.8, refused=0.02)


@pytest.mark.parametrize(
    ("size", "seconds", "counts_refusals"),
    [(60, 10, True), slow(40, 10, False), slow(150, 60, True)],
)
async def test_weighted_windows(web, size, seconds, counts_refusals):
    limit = Jittery(WeightedWindow(size, seconds, counts_refusals), 0.004)
    check(await score(web, world(1500, size / seconds, limit)), reached=0.88, refused=0.015)


@pytest.mark.parametrize("size", [7, slow(5), slow(10)])
async def test_a_window_on_the_clock_whose_edge_a_ban_hides(web, size):
    ban = Ban(FixedWindow(size, 1, random.random(), refusal=403), 10, renews=True)
    check(await score(web, world(300 * size, size, ban)), reached=0.7, refused=0.015)


@pytest.mark.slow
async def test_two_hundred_a_second(web):
    result = await score(web, world(4000, 200, Bucket(200, 20)), **WIDE)
    check(result, reached=0.85, refused=0.02)


@pytest.mark.parametrize(
    "window",
    [
        slow(partial(FixedWindow, phase=19)),
        slow(FixedWindow),
        slow(SlidingWindow),
        partial(SlidingWindow, counts_refusals=True),
    ],
    ids=["fixed", "from first request", "sliding", "counts refusals"],
)
@pytest.mark.slow
async def test_an_hour_of_a_minute_window_without_hints(web, window):
    check(await score(web, world(1200, 20 / 60, window(20, 60))), reached=0.8, refused=0.03)


@pytest.mark.parametrize(("size", "seconds"), [(15, 2), slow(300, 60)])
async def test_windows_with_retry_after(web, size, seconds):
    window = FixedWindow(size, seconds, phase=0.7, retry_after=True)
    check(
        await score(web, world(max(1000, 7 * size), size / seconds, window)),
        reached=0.88,
        refused=0.01,
    )


@pytest.mark.parametrize(
    ("size", "seconds", "rounding"),
    [
        (5, 2, math.ceil),
        (5, 2, math.floor),
        slow(45, 5, math.floor),
        slow(30, 300, lambda reset: f"{reset + 0.001:.3f}"),
    ],
)
async def test_declared_quotas_are_never_exceeded(web, size, seconds, rounding):
    window = FixedWindow(size, seconds, phase=0.7)
    declare = partial(window.declare, rounding=rounding)
    result = await score(web, world(20 * size, size / seconds, window, declare=declare))
    check(result, reached=0.95, refused=0)


@pytest.mark.parametrize(("cap", "spread"), [(1, 0.8), slow(3, 0.02), slow(6, 0.8)])
async def test_connection_caps(web, cap, spread):
    site = world(400 * cap, cap / 0.25, ConnectionCap(cap), latency=0.25, spread=spread)
    check(await score(web, site, **WIDE), reached=0.85, refused=0.02)


@pytest.mark.slow
async def test_a_connection_cap_that_moves(web):
    cap = ConnectionCap(lambda now: 2 if 50 <= now < 100 else 5)
    count = round((150 * 5 + 50 * 2) / 0.25)
    result = await score(web, world(count, count / 200, cap, latency=0.25), **WIDE)
    check(result, reached=0.75, refused=0.02)


@pytest.mark.parametrize(("first", "middle", "reached"), [(12, 4, 0.75), (6, 18, 0.7)])
@pytest.mark.slow
async def test_a_rate_that_moves(web, first, middle, reached):
    """Nothing shows that a limit has risen until the next test, which may be a minute away."""
    bucket = Bucket(lambda now: middle if 70 <= now < 140 else first, 5)
    count = 70 * (2 * first + middle)
    check(await score(web, world(count, count / 210, bucket)), reached=reached, refused=0.02)


async def test_a_rate_that_sinks_slowly_is_followed(web):
    bucket = Bucket(lambda now: max(1, 4 - now / 40), 0, 503)
    result = await score(web, World(pages(300), 120, [bucket], latency=0.1))
    check(result, reached=0.45, refused=0.1)


async def test_a_former_rate_is_tested_ever_more_rarely(web):
    bucket = Bucket(lambda now: 15 if now < 30 else 5, 5)
    result = await score(web, world(450 + 1500, 1950 / 330, bucket))
    assert sum(hit.status == 429 for hit in result.site.pages if hit.elapsed > 90) <= 6


@pytest.mark.parametrize("moment", [21, 30, slow(24), slow(27), slow(45), slow(62)])
async def test_a_limit_that_falls_is_not_taken_for_a_long_window(web, moment):
    bucket = Bucket(lambda now: 15 if now < moment else 5, 5)
    count = 15 * moment + 5 * 60
    result = await score(web, world(count, count / (moment + 60), bucket))
    assert max(gaps(result.site.pages)) < 5
    check(result, reached=0.88, refused=0.03)


@pytest.mark.parametrize(
    ("window", "size", "new_size", "seconds"),
    [
        (FixedWindow, 6, 4, 1),
        (SlidingWindow, 2, 1, 1),
        slow(FixedWindow, 8, 2, 1),
        slow(SlidingWindow, 40, 15, 10),
        slow(partial(SlidingWindow, counts_refusals=True), 50, 30, 10),
    ],
)
async def test_a_window_that_shrinks_is_not_taken_for_a_second_limit(
    web, window, size, new_size, seconds
):
    limit = Reloaded(window(size, seconds), 100, window(new_size, seconds))
    count = (100 * size + 300 * new_size) // seconds
    check(await score(web, world(count, count / 400, limit)), reached=0.85, refused=0.03)


@pytest.mark.parametrize(("first", "middle", "burst"), [(8, 2, 10), slow(20, 5, 3)])
async def test_a_rate_that_falls_and_comes_back_behind_jitter(web, first, middle, burst):
    """How soon the next test comes after the return is luck, so several moments are averaged."""
    speeds = []
    for back in (75, 90, 105):
        bucket = Bucket(lambda now, back=back: middle if 45 <= now < back else first, burst)
        count = 90 * first + (back - 45) * middle
        result = await score(web, world(count, count / (back + 45), Jittery(bucket, 0.01)))
        check(result, reached=0.75, refused=0.03)
        speeds.append(result.speed)
    assert sum(speeds) / len(speeds) >= 0.85


@pytest.mark.parametrize(("size", "seconds"), [(20, 10), slow(40, 60)])
async def test_a_sliding_window_behind_jitter(web, size, seconds):
    window = Jittery(SlidingWindow(size, seconds), 0.015)
    result = await score(web, world(20 * size, size / seconds, window))
    check(result, reached=0.9, refused=0.025)


@pytest.mark.parametrize(("size", "seconds", "count"), [(2, 1, 100), (30, 10, 600)])
async def test_a_ban_is_not_taken_for_a_window_of_its_length(web, size, seconds, count):
    ban = Ban(FixedWindow(size, seconds, refusal=RESET), 45, refusal=RESET)
    result = await score(web, world(count, size / seconds, ban, latency=0.3))
    assert not result.lost
    assert result.seconds < count * seconds / size + 4 * 60


@pytest.mark.slow
async def test_finding_the_limit_earns_no_ban(web):
    ban = Ban(Bucket(14, 5), seconds=60, strikes=8, within=10)
    result = await score(web, world(700, 14, ban))
    assert (ban.count, result.lost) == (0, 0)


@pytest.mark.slow
async def test_captchas_from_a_limit_that_is_barely_exceeded(web):
    result = await score(web, world(1500, 12, Bucket(12, 4, 403), latency=0.3))
    check(result, reached=0.9, refused=0.02)


@pytest.mark.parametrize(
    ("share", "status", "reached"), [slow(0, 200, 0.88), (0.05, 403, 0.8), slow(0.2, 404, 0.8)]
)
async def test_bad_pages_are_no_limit(web, share, status, reached):
    broken = some_pages(1000, share, status)
    result = await score(web, world(1000, FREE, latency=0.3, broken=broken))
    # Retries of the bad pages are left over at the end, so judge the pace before that.
    assert sum(hit.elapsed < 60 for hit in result.site.pages) / (60 * FREE) >= reached
    assert not result.lost


@pytest.mark.slow
async def test_forbidden_pages_do_not_lower_a_real_limit(web):
    broken = some_pages(1500, 0.05, 403)
    result = await score(web, world(1500, 9, Bucket(9, 5), broken=broken))
    accepted = sum(hit.status == 200 and hit.elapsed < 150 for hit in result.site.pages)
    assert accepted / (150 * 9 * 0.95) >= 0.85
    assert not result.lost


@pytest.mark.slow
async def test_random_refusals_do_not_grind_the_crawl_to_a_halt(web):
    result = await score(web, world(1500, FREE, latency=0.3, faults=[Flaky(0.05, 503)]))
    check(result, reached=0.75, refused=0)


@pytest.mark.slow
async def test_the_pace_comes_back_after_an_outage(web):
    result = await score(web, world(2500, FREE, latency=0.3, faults=[Outage(30, 330)]))
    hits = result.site.pages
    assert sum(hit.status == 503 for hit in hits) < 20
    assert 500 / (hits[-1].time - hits[-501].time) / FREE >= 0.85
    assert not result.lost


async def test_a_small_server_is_not_overloaded(web):
    latency = Workers(3, LogNormal(0.2, 0.3))
    result = await score(web, World(pages(600), 600 * 0.2 / 3, latency=latency), **WIDE)
    check(result, reached=0.85, refused=0)
    assert result.latency <= 2 * 0.2


@pytest.mark.parametrize("settings", [{}, slow(WIDE)])
async def test_uneven_latency_costs_little_speed(web, settings):
    rate = settings.get("CONCURRENT_REQUESTS_PER_DOMAIN", 4) / 0.3
    count = round(50 * rate)
    result = await score(web, World(pages(count), 50, latency=LogNormal(0.3, 0.8)), **settings)
    check(result, reached=0.82, refused=0)


@pytest.mark.slow
async def test_two_limits_at_once(web):
    """A window of an unusual length passes for a minute until a test shows that it is shorter."""
    site = world(1000, 90 / 40, FixedWindow(7, 1), FixedWindow(90, 40))
    check(await score(web, site), reached=0.8, refused=0.03)


@pytest.mark.slow
async def test_a_rate_limit_with_several_requests_in_flight_is_not_taken_for_a_cap(web):
    site = world(800, 10, Bucket(10, 5), latency=0.15, spread=0)
    check(await score(web, site), reached=0.9, refused=0.025)


@pytest.mark.slow
async def test_a_bucket_that_names_a_wait_is_not_taken_for_chance(web):
    bucket = Bucket(4, 10, Reply(429, headers={"Retry-After": 1}))
    check(await score(web, world(600, 4, bucket)), reached=0.85, refused=0.025)


@pytest.mark.parametrize("reply", [999, 400, RESET, slow(404), slow(418), slow(500), slow(529)])
async def test_a_limiter_is_learned_however_it_refuses(web, reply):
    result = await score(web, World(pages(300), 300 / 6, [Bucket(6, 4, reply)]))
    assert result.lost == 0
    assert result.speed >= 0.85
    # Dead links are common, so it takes the most refusals to recognise a limiter in them.
    assert result.refused <= (0.12 if reply == 404 else 0.07)


async def test_a_limiter_that_redirects_to_a_captcha_is_learned(web):
    bucket = Bucket(6, 4, redirect("/check"))
    site = web.serve(
        lambda hit: CAPTCHA if hit.path == "/check" else behind(bucket)(hit), host="a.example.com"
    )
    spider = await crawl(site.urls(300), CaptchaAware, **BUDGET)
    assert len(spider.responses) == 300
    assert spider.seconds < 300 / 6 / 0.8
    assert site.paths.count("/check") <= 15


@pytest.mark.slow
async def test_a_ban_is_remembered_and_waited_out_at_once(web):
    ban = Ban(FixedWindow(6, 1), seconds=12, renews=True)
    result = await score(web, World(pages(900), 900 / 6, [ban]))
    assert result.lost == 0
    assert ban.count <= 2
    assert result.refused * len(result.site.pages) <= 14
    assert result.speed >= 0.5


@pytest.mark.slow
async def test_an_hourly_limit_that_nothing_declares_loses_no_page(web):
    result = await score(web, World(pages(450), 3 * 3600, [SlidingWindow(150, 3600)]))
    assert (result.lost, result.spider.decided("stop")) == (0, [])
    assert result.speed >= 0.85
    assert result.refused <= 0.06


async def test_the_first_limit_is_near_the_truth_after_a_long_start_delay(web):
    result = await score(web, World(pages(200), 40, [Bucket(5, 5)]), AUTOTHROTTLE_START_DELAY=5)
    refused = next(hit.time for hit in result.site.pages if hit.status == 429)
    served = sum(hit.status == 200 and 0 < hit.time - refused < 10 for hit in result.site.pages)
    assert served >= 0.85 * 5 * 10
