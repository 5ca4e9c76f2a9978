"""The periodic line and the closing table name what really held a crawl back."""

import logging
import re
import time

import pytest
from scrapy import Request

from scrapy_pushback.core.ledger.tally import TOP_SCOPES, Tally
from scrapy_pushback.core.public.status import bound_of
from scrapy_pushback.features.report.words import duration
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits
from tests.support.crawling import Recorder, crawl
from tests.support.models import Workers, behind
from tests.support.site import Reply, slow_down

pytestmark = pytest.mark.virtual
OWN_QUEUE = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO)
    return lambda opening: [line for line in caplog.messages if line.startswith(opening)]


@pytest.mark.parametrize(
    ("reply", "settings", "bound", "setting"),
    [
        (None, {"ROBOTSTXT_OBEY": True}, "robots.txt", None),
        (None, {"DOWNLOAD_DELAY": 0.3}, "the fixed delay", "DOWNLOAD_DELAY = 0.3"),
        (None, {"DOWNLOAD_DELAY": 0.3, **OWN_QUEUE}, "the fixed delay", "DOWNLOAD_DELAY = 0.3"),
        (
            None,
            {"DOWNLOAD_SLOTS": {"example.com": {"delay": 0.3}}},
            "the fixed delay",
            "DOWNLOAD_SLOTS['example.com']['delay'] = 0.3",
        ),
        (
            None,
            {"AUTOTHROTTLE_START_DELAY": 3, "AUTOTHROTTLE_MAX_DELAY": 3},
            "the start delay",
            "AUTOTHROTTLE_START_DELAY = 3",
        ),
        (
            Reply(delay=0.3),
            {"AUTOTHROTTLE_TARGET_CONCURRENCY": 1, "AUTOTHROTTLE_MAX_DELAY": 5},
            "latency",
            "AUTOTHROTTLE_TARGET_CONCURRENCY = 1",
        ),
        (
            Reply(delay=0.3),
            {"CONCURRENT_REQUESTS_PER_DOMAIN": 1},
            "the host's concurrency",
            "CONCURRENT_REQUESTS_PER_DOMAIN = 1",
        ),
        (
            Reply(delay=0.4),
            {"CONCURRENT_REQUESTS": 1},
            "the crawl's concurrency",
            "CONCURRENT_REQUESTS = 1",
        ),
        (Reply(headers={"RateLimit-Policy": "3;w=1"}), {}, "a quota", None),
    ],
)
async def test_the_bottleneck_is_named(serve, said, reply, settings, bound, setting):
    site = serve(reply, host="example.com", robots="User-agent: *\nCrawl-delay: 0.3")
    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 8, "LOGSTATS_INTERVAL": 0.23, **settings}
    await crawl(site.urls(9), **settings)

    named = f"Waiting for {site.host} ({bound}, {setting or ''}"
    assert any(line.startswith(named) for line in said("Waiting"))
    _, _, row, *advice = said("Top hosts")[0].splitlines()
    assert row.endswith(f"  {bound}")
    assert len(advice) == bool(setting)
    assert all(
        setting in line and line.endswith(f" set the pace of {site.host}.") for line in advice
    )


@pytest.mark.parametrize(
    ("delay", "at_once", "robots_delay", "named"),
    [
        (
            1,
            1,
            0,
            "DOWNLOAD_DELAY = 1, CONCURRENT_REQUESTS_PER_DOMAIN = 1 and "
            "AUTOTHROTTLE_TARGET_CONCURRENCY = 1",
        ),
        (0, 4, 0, "CONCURRENT_REQUESTS_PER_DOMAIN = 4 and AUTOTHROTTLE_TARGET_CONCURRENCY = 4"),
        (1, 8, 0, "DOWNLOAD_DELAY = 1"),
        (1, 1, 0.5, "DOWNLOAD_DELAY = 1"),
    ],
)
async def test_every_setting_in_the_way_is_named_at_once(
    serve, said, delay, at_once, robots_delay, named
):
    site = serve(Reply(delay=0.2), robots=f"User-agent: *\nCrawl-delay: {robots_delay}")
    await crawl(
        site.urls(30),
        ROBOTSTXT_OBEY=True,
        DOWNLOAD_DELAY=delay,
        CONCURRENT_REQUESTS_PER_DOMAIN=at_once,
        AUTOTHROTTLE_TARGET_CONCURRENCY=at_once,
    )
    assert said("Top hosts")[0].splitlines()[-1] == f"{named} set the pace of {site.host}."


@pytest.mark.parametrize(
    ("hosts", "settings"),
    [
        (3, {"DOWNLOAD_DELAY": 2}),
        (1, {"PUSHBACK_LIMITS": {"*.shop.example": "1/second"}}),
        (1, {"PUSHBACK_LIMITS": {"*.shop.example": "1/second; 25/minute"}}),
        (10, {"CONCURRENT_REQUESTS": 1}),
    ],
)
async def test_the_line_says_how_long_the_queue_will_take(web, said, hosts, settings):
    site = web.serve(Reply(delay=0.9), host="*.shop.example")
    urls = [f"http://h{page % hosts}.shop.example/{page}" for page in range(50)]
    spider = await crawl(urls, LOGSTATS_INTERVAL=10, **settings)
    line = re.search(r"\. (\d+) requests queued, about (\d+) s at this pace\.$", said("Waiting")[0])
    unsent = sum(hit.elapsed > 10 for hit in site.hits)
    assert int(line[1]) == pytest.approx(unsent, abs=1)
    assert int(line[2]) == pytest.approx(spider.seconds - 10, rel=0.25)


async def test_a_scope_is_named_in_the_line(web, said):
    urls = web.serve(host="api.example").urls(5, "/search/")
    await crawl(urls, PUSHBACK_LIMITS={"api.example/search": "2/minute"}, LOGSTATS_INTERVAL=30)
    assert said("Waiting for api.example/search [limit] (a stated limit, 3")


async def test_a_server_that_only_queues_is_named(serve, said):
    site = serve(behind(latency=Workers(2, 0.2)))
    at_once = dict.fromkeys(
        ["CONCURRENT_REQUESTS_PER_DOMAIN", "AUTOTHROTTLE_TARGET_CONCURRENCY"], 16
    )
    await crawl(site.urls(300), LOGSTATS_INTERVAL=10, **at_once)
    assert "(a queue at the server, " in said("Waiting")[-1]
    assert said("Top hosts")[0].endswith("a queue at the server")


async def test_a_hold_counts_down(serve, said):
    site = serve(lambda hit: slow_down(3) if hit.number == 1 else None)
    await crawl(site.urls(2), LOGSTATS_INTERVAL=0.5)
    left = [float(each) for each in re.findall(r"a hold, ([\d.]+) s left", str(said("Waiting")))]
    assert len(left) >= 2
    assert left == sorted(left, reverse=True)
    assert left[0] <= 3


async def test_a_slot_is_bound_by_its_hosts_robots_delay(serve, said):
    site = serve(robots="User-agent: *\nCrawl-delay: 0.5")
    requests = [Request(url, meta={"download_slot": "mine"}) for url in site.urls(4)]
    await crawl(requests, ROBOTSTXT_OBEY=True)
    assert re.search(r"^mine .* 2/s  robots.txt$", said("Top hosts")[0], re.MULTILINE)


async def test_a_slow_callback_is_not_blamed_on_a_setting(serve, said):
    class Slow(Recorder):
        def parse(self, response):
            time.sleep(0.35)

    await crawl(serve(Reply(delay=0.1)).urls(14), Slow, CONCURRENT_REQUESTS_PER_DOMAIN=2)
    assert said("Top hosts")[0].endswith("the crawl's own work")


async def test_a_resting_retry_does_not_look_like_a_hang(serve, said):
    site = serve(lambda hit: 403 if hit.number == 1 else None)
    await crawl(
        site.urls(1), LOGSTATS_INTERVAL=0.2, AUTOTHROTTLE_MAX_DELAY=1, PUSHBACK_BLOCK_BACKOFF=False
    )
    assert said("Waiting with 1 request")


async def test_many_hosts_give_a_short_line_a_short_table_and_no_stats(serve, said):
    site = serve()
    requests = [
        Request(site.url(f"/{slot}/{page}"), meta={"download_slot": f"slot{slot}"})
        for slot in range(25)
        for page in range(2)
    ]
    spider = await crawl(requests, DOWNLOAD_DELAY=2, LOGSTATS_INTERVAL=0.3)
    assert max(line.count("slot") for line in said("Waiting")) == 3
    assert any(re.search(r"; and \d+ more\. ", line) for line in said("Waiting"))
    assert "\nand 15 more hosts\n" in said("Top hosts")[0]
    assert not [key for key in spider.stats if "slot" in key]


async def test_no_interval_means_no_line(serve, said):
    await crawl(serve().urls(3), DOWNLOAD_DELAY=0.3, LOGSTATS_INTERVAL=0)
    assert said("Top hosts")
    assert not said("Waiting")


def test_a_learned_limit_binds_until_something_slower_does():
    pace = HostPace(Limits(start_delay=0))
    pace.seed(4, "http_429", 0.0)
    assert bound_of(pace, pace, now=100) == ("learned_limit", 0.25, 0)
    pace.pause(102)
    assert bound_of(pace, pace, now=100) == ("backoff", 0.25, 2)
    pace.hold(60, "retry_after", now=100)
    assert bound_of(pace, pace, now=110) == ("hold", 0.25, 50)


def test_forgotten_hosts_take_no_memory_but_the_top_ones_stay():
    tally = Tally()
    for number in range(100_000):
        tally.totals[f"host{number}"].pages = 500 if number == 7 else 1
        tally.forget(f"host{number}")
    assert (len(tally.totals), tally.dropped) == (TOP_SCOPES, 100_000 - TOP_SCOPES)
    assert tally.busiest()[0] == "host7"


def test_a_forgotten_host_that_is_crawled_again_keeps_its_counts():
    tally = Tally()
    tally.count_loss("back", "timeout", "http://back/")
    tally.forget("back")
    tally.count_loss("back", "timeout", "http://back/")
    for number in range(100):
        tally.count_wait(f"host{number}", "latency", 5)
        tally.forget(f"host{number}")
    assert tally.totals["back"].lost == 2


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.25, "0.25 s"), (99.9, "100 s"), (125, "2 min 5 s"), (3000, "50 min"), (7199, "2 h 0 min")],
)
def test_durations(seconds, words):
    assert duration(seconds) == words
