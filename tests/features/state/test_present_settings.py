"""What is stored, in any of the three places, obeys the settings of the run that reads it."""

import time

import pytest

from scrapy_pushback.pacing.budget import Budget, Rate
from tests.support.crawling import Crawl, crawl
from tests.support.models import Ban, Bucket, FixedWindow, behind
from tests.support.score import BUDGET
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual
FILES = ["PUSHBACK_STATE", "JOBDIR"]
in_files = pytest.mark.parametrize("store", FILES, indirect=True)


@pytest.fixture(params=[*FILES, "PUSHBACK_REDIS_URL"])
def store(request, tmp_path):
    if request.param in FILES:
        return {request.param: str(tmp_path / "store")}
    request.getfixturevalue("fleet")
    return {request.param: request.getfixturevalue("redis").url}


@pytest.mark.parametrize("off", [False, ["api.example"]])
async def test_a_spent_quota_binds_no_run_that_ignores_its_headers(web, store, off):
    window = FixedWindow(5, 3600)
    site = web.serve(
        lambda hit: None if hit.number > 5 else window.declare(hit, behind(window)(hit)),
        host="api.example",
    )
    await crawl(site.urls(5), **store)
    second = await crawl(site.urls(5, "/new/"), PUSHBACK_QUOTA_HEADERS=off, stop_after=5, **store)
    assert len(second.responses) == 5


async def test_retry_after_binds_with_every_feature_off(serve, store):
    site = serve(lambda hit: slow_down(30) if hit.number == 1 else None)
    await crawl(site.urls(1), RETRY_ENABLED=False, **store)
    off = {"PUSHBACK_QUOTA_HEADERS": False, "PUSHBACK_BLOCK_BACKOFF": False}
    await crawl(site.urls(1, "/new/"), **off, **store)
    assert 30 <= gaps(site.hits)[0] < 31


@pytest.mark.parametrize("stop_after", [25, 150], ids=["in a ban", "after it"])
async def test_no_limit_or_pause_binds_a_run_without_backoff(serve, store, stop_after):
    limited = behind(Ban(Bucket(1, burst=5), seconds=60))
    site = serve(lambda hit: None if began else limited(hit))
    began = 0
    await crawl(site.urls(120), stop_after=stop_after, **BUDGET, **store)
    began = time.monotonic()
    await crawl(site.urls(20, "/new/"), PUSHBACK_BLOCK_BACKOFF=False, **BUDGET, **store)
    assert [hit.time - began for hit in site.hits if hit.time > began][19] < 5


async def test_a_crawl_delay_binds_no_run_that_does_not_read_it(serve, store):
    site = serve(robots="User-agent: *\nCrawl-delay: 10")
    await crawl(site.urls(2), ROBOTSTXT_OBEY=True, **store)
    assert (await crawl(site.urls(5, "/new/"), **store)).seconds < 2


async def test_a_delay_that_was_lowered_is_gone(serve, store):
    site = serve()
    await crawl(site.urls(2), DOWNLOAD_DELAY=20, **store)
    assert (await crawl(site.urls(5, "/new/"), **store)).seconds < 2


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ("100000/month", "100000/month; 10/second", 8),
        ("100000/month", "10/second", 8),
        ("50/day", "100/day", 2),
        ("50/day", None, 2),
        ("50/day", "50/minute", 75),
    ],
)
async def test_an_edited_limit_alone_binds(serve, store, first, second, seconds):
    site = serve()
    await crawl(site.urls(50), PUSHBACK_LIMITS={site.host: first}, **store)
    limits = {site.host: second} if second else {}
    spider = await crawl(site.urls(50, "/new/"), PUSHBACK_LIMITS=limits, **store)
    assert len(spider.responses) == 50
    assert spider.seconds < seconds


@pytest.mark.parametrize("between", [{}, {"api.example": "9/second"}])
async def test_what_was_spent_counts_when_its_limit_is_stated_again(web, store, between):
    site = web.serve(host="api.example")
    daily = {site.host: "20/day"}
    for number, (pages, limits) in enumerate([(12, daily), (3, between), (20, daily)]):
        await crawl(site.urls(pages, f"/{number}/"), PUSHBACK_LIMITS=limits, **store)
        web.clock.skip(60)
    assert len(site.hits) == (20 if between else 23)


async def test_a_longer_window_counts_what_a_shorter_one_let_through(serve, store):
    site = serve()
    await crawl(site.urls(15), PUSHBACK_LIMITS={site.host: "2/second"}, **store)
    await crawl(site.urls(15, "/new/"), PUSHBACK_LIMITS={site.host: "20/day"}, **store)
    assert len(site.hits) == 20


def test_a_month_that_0_2_stored_does_not_fill_a_second():
    monthly, added = Budget([Rate(100_000, 30 * 86_400)]), Budget([Rate(10, 1)])
    for _ in range(50):
        monthly.spend(1e9)
    added.load({key: monthly.dump()[key] for key in ("next_send", "windows")})
    assert 1e9 + 1 < added.due() < 1e9 + 1.1


async def test_the_last_seconds_of_a_long_hold_are_waited_for(web, store):
    site = web.serve(lambda hit: slow_down(86_400) if hit.number == 1 else None)
    await crawl(site.urls(1), RETRY_ENABLED=False, **store)
    web.clock.skip(86_400 - 3)
    second = await crawl(site.urls(10, "/new/"), **store)
    assert len(second.responses) >= 10
    assert 86_400 <= gaps(site.hits)[0] < 86_401


@in_files
@pytest.mark.parametrize("reboots", [False, True])
async def test_a_clock_that_is_set_back_changes_no_pace(web, store, reboots):
    site = web.serve()
    settings = {"PUSHBACK_LIMITS": {site.host: "5/second"}, **store}
    await crawl(site.urls(10), **settings)
    web.clock.jump(-900)
    web.clock.reboot() if reboots else web.clock.restart()
    assert (await crawl(site.urls(10, "/new/"), **settings)).seconds < 6


@in_files
@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("event", ["sleep", -900])
async def test_what_follows_an_event_in_mid_run_still_binds(web, store, event, reboots):
    site, held = web.serve(), web.serve(slow_down(3000))
    settings = {"PUSHBACK_LIMITS": {site.host: "10/hour"}, "PUSHBACK_MAX_WAIT": 60, **store}
    first = Crawl([held.url(), *site.urls(10)], **settings)
    web.clock.suspend(7200) if event == "sleep" else web.clock.jump(event)
    await first
    web.clock.reboot() if reboots else web.clock.restart()
    await crawl([held.url("/new"), *site.urls(10, "/new/")], **settings)
    assert (len(site.hits), len(held.hits)) == (10, 1)


@in_files
async def test_hosts_is_not_misled_by_the_clock(web, store, pushback):
    await crawl(web.serve(slow_down(9000)).urls(1), **store)
    web.clock.jump(-900)
    web.clock.restart()
    assert "on hold for 2:30:00" in pushback("hosts", **store)[1]
