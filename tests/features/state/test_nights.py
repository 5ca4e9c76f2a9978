"""What one run passes on to the next through PUSHBACK_STATE."""

import asyncio
import shutil

import pytest
from scrapy import Request

from tests.support.crawling import Crawl, crawl, crawl_apart
from tests.support.models import Ban, Bucket, FixedWindow, behind
from tests.support.score import BUDGET
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual
DAY = 86_400


@pytest.fixture
def night(web, state):
    """Run a crawl, and let a day pass."""

    async def run(targets, wait=DAY, **settings):
        spider = await crawl(targets, **{**BUDGET, "PUSHBACK_STATE": state, **settings})
        web.clock.skip(wait)
        return spider

    return run


@pytest.mark.parametrize(
    ("rate", "pages"), [(2, 400), pytest.param(5, 900, marks=pytest.mark.slow)]
)
async def test_the_second_night_earns_no_ban(serve, night, rate, pages):
    ban = Ban(Bucket(rate, burst=5), seconds=300)
    site = serve(behind(ban))
    await night(site.urls(pages))
    bans = ban.count
    second = await night(site.urls(pages))
    assert ban.count == bans > 0
    assert len(second.responses) / second.seconds >= 0.75 * rate


@pytest.mark.slow
async def test_a_raised_limit_is_found_in_the_end(serve, night):
    bucket = Bucket(2, burst=5)
    site = serve(behind(Ban(bucket, seconds=300)))
    await night(site.urls(400), wait=30 * DAY)
    bucket.rate = 10
    site.hits.clear()
    await night(site.urls(1000))  # At the old rate, that takes longer than a ban would.
    between = gaps(site.pages)
    assert 50 / min(sum(between[n : n + 50]) for n in range(len(between) - 50)) > 2 * 2


@pytest.mark.parametrize("has_job", [False, True])
async def test_a_hold_binds_the_next_run(serve, night, tmp_path, has_job):
    site = serve(lambda hit: slow_down(3000) if hit.number == 1 else None)
    jobs = [{"JOBDIR": tmp_path / name} if has_job else {} for name in "ab"]
    await night([site.url("/a")], wait=100, RETRY_ENABLED=False, **jobs[0])
    await night([site.url("/b")], **jobs[1])
    assert 3000 <= gaps(site.pages)[0] < 3010


async def test_a_clock_that_was_set_back_does_not_lengthen_a_hold(serve, night, web):
    site = serve(lambda hit: slow_down(100) if hit.number == 1 else None)
    await night([site.url("/a")], wait=0, RETRY_ENABLED=False)
    web.clock.jump(-3600)
    web.clock.restart()
    assert 99 < (await night([site.url("/b")])).seconds < 110


async def test_a_declared_quota_stays_spent(serve, night):
    window = FixedWindow(30, 3600)
    site = serve(lambda hit: window.declare(hit, behind(window)(hit)))
    await night(site.urls(20), wait=60)
    await night(site.urls(20))
    assert [hit.status for hit in site.pages] == [200] * 40


async def test_a_stated_budget_is_spent_across_runs_and_renews(serve, night):
    site = serve()
    limits = {"PUSHBACK_LIMITS": {site.host: "50/day"}, "ROBOTSTXT_OBEY": False}
    await night(site.urls(30), wait=3600, **limits)
    second = await night(site.urls(30), **limits)
    assert len(site.hits) == 50
    assert [error.cause for error in second.errors] == ["max_wait"] * 10
    assert len((await night(site.urls(50), **limits)).responses) == 50


async def test_a_kill_loses_no_spent_request_and_no_hold(serve, state, tmp_path):
    site, held = serve(), serve(slow_down(9000))
    settings = {"PUSHBACK_LIMITS": {site.host: "40/day"}, "DOWNLOAD_DELAY": 1}
    running = Crawl([held.url(), *site.urls(100)], PUSHBACK_STATE=state, **settings)
    await asyncio.sleep(10)
    copy = shutil.copytree(state.parent, tmp_path / "as-killed") / state.name
    sent = len(site.hits)
    running.stop()
    await running
    spider = await crawl([held.url(), *site.urls(100)], PUSHBACK_STATE=copy, **settings)
    assert 0 < sent == 40 - len(spider.responses)
    assert len(held.hits) == 1


@pytest.mark.parametrize("shares", [False, True])
async def test_two_crawls_on_one_file_share_every_window(serve, state, shares):
    site = serve()
    limits = {"PUSHBACK_LIMITS": {site.host: "20/minute; 70/day"}, "PUSHBACK_STATE": state}
    limits["PUSHBACK_SHARE"] = shares
    await asyncio.gather(*(crawl_apart(site.urls(60, f"/{n}/"), **limits) for n in range(2)))
    times = [hit.time for hit in site.hits]
    assert len(times) == 70
    assert all(later - earlier >= 60 for earlier, later in zip(times, times[20:], strict=False))


@pytest.mark.slow
async def test_a_crawl_that_learned_less_erases_nothing(serve, state):
    site = serve(lambda hit: {"/long": slow_down(5000), "/short": slow_down(5)}.get(hit.path))
    settings = {"PUSHBACK_STATE": state, "RETRY_ENABLED": False, "DOWNLOAD_DELAY": 5}
    settings["PUSHBACK_SHARE"] = False
    unaware = [Request(site.url("/a"), priority=1), site.url("/short")]
    await asyncio.gather(crawl(unaware, **settings), crawl([site.url("/long")], **settings))
    assert (await crawl([site.url("/b")], **settings)).seconds > 4900


@pytest.mark.slow
async def test_hosts_that_share_a_limiter_are_one_group_from_the_start(web, night):
    site = web.serve(behind(Bucket(5, burst=5)), host="*.shop.example")
    urls = [f"http://s{host}.shop.example/{page}" for page in range(20) for host in range(20)]
    await night(urls, ROBOTSTXT_OBEY=False)
    seen = len(site.pages)
    second = await night(urls, ROBOTSTXT_OBEY=False)
    refused = [
        sum(h.status != 200 for h in hits) for hits in (site.pages[:seen], site.pages[seen:])
    ]
    assert refused[1] < min(refused[0] / 2, 0.03 * len(urls))
    assert len(urls) / second.seconds >= 0.75 * 5


async def test_the_file_holds_no_key_no_url_and_no_untroubled_host(serve, night, state):
    site, calm = serve(slow_down(9000)), serve()
    request = Request(site.url("/private-path"), meta={"pushback_account": "sk-secret"})
    await night([request, *calm.urls(5)], PUSHBACK_LIMITS={site.host: "5/day"})
    content = b"".join(path.read_bytes() for path in state.parent.iterdir())
    assert b"[account " in content
    assert not [
        text for text in ("sk-secret", "private-path", calm.host) if text.encode() in content
    ]


async def test_a_run_with_a_shorter_window_counts_in_the_longer_one(serve, night):
    site = serve()
    for limit in ("50/day", "10/second", "50/day"):
        await night(site.urls(20), 60, PUSHBACK_LIMITS={site.host: limit}, ROBOTSTXT_OBEY=False)
    assert len(site.hits) == 50


async def test_a_fleet_whose_redis_was_emptied_knows_from_the_file_what_it_spent(
    serve, fleet, redis, state
):
    site = serve()
    settings = {"PUSHBACK_STATE": state, "PUSHBACK_LIMITS": {site.host: "30/day"}}
    for _ in range(2):
        await fleet(site.urls(10, "/a"), site.urls(10, "/b"), **settings)
        redis.client.flushall()
    assert len(site.hits) == 30
