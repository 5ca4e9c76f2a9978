"""Crawlers in one process, and processes with one state file, share their paces without Redis."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from scrapy.settings import default_settings

from scrapy_pushback import PushbackThrottle
from scrapy_pushback.adapter.runtime import can_run_without_reactor
from tests.features.fleet.conftest import portions, worker_of
from tests.features.fleet.test_one_pace import rate, refused
from tests.features.fleet.test_scopes import assert_within
from tests.support.crawling import Crawl, crawl, crawl_apart
from tests.support.models import Bucket, behind
from tests.support.process import Run
from tests.support.programs import nginx
from tests.support.score import BUDGET
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
JITTER = "DOWNLOAD_DELAY_JITTER"
EXACT = {JITTER: 0} if hasattr(default_settings, JITTER) else {"RANDOMIZE_DOWNLOAD_DELAY": False}


@pytest.fixture(params=["one process", "one state file"])
def begin(request, tmp_path):
    def apart(targets, **settings):
        return crawl_apart(targets, PUSHBACK_STATE=tmp_path / "state", **settings)

    return Crawl if request.param == "one process" else apart


def hits_of(site, worker):
    return [hit for hit in site.pages if worker_of(hit) == worker]


async def test_they_have_one_floor(serve, begin):
    site = serve()
    await asyncio.gather(*(begin(urls, DOWNLOAD_DELAY=1, **EXACT) for urls in portions(site, 3, 5)))
    assert len(site.hits) == 15
    assert 1 <= min(gaps(site.hits)) <= max(gaps(site.hits)) < 1.2


async def test_one_crawlers_hold_stops_the_other(serve, begin):
    site = serve(lambda hit: slow_down(20) if hit.number == 8 else None)
    await asyncio.gather(*(begin(urls, DOWNLOAD_DELAY=0.3) for urls in portions(site, 2, 8)))
    assert 20 <= gaps(site.hits)[7] < 21


@pytest.mark.slow
async def test_they_learn_one_limit(serve, begin):
    site = serve(behind(Bucket(10, burst=5), latency=0.15))
    await asyncio.gather(*(begin(urls, **BUDGET) for urls in portions(site, 2, 200)))
    assert rate(site) >= 0.8 * 10
    assert refused(site) <= 0.04


async def test_a_latecomer_sits_out_a_hold_that_began_before_it(serve, begin):
    site = serve(lambda hit: slow_down(20) if hit.number == 2 else None)
    first = begin(site.urls(3, "/0/"), DOWNLOAD_DELAY=1)
    await asyncio.sleep(10)
    await asyncio.gather(first, begin(site.urls(3, "/1/")))
    assert 20 <= gaps(site.hits)[1] < 21
    assert len(site.hits) == 7


async def test_a_latecomer_counts_the_requests_that_are_open(serve, begin, caplog):
    site = serve(Reply(delay=2))
    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 3}
    first = begin(site.urls(15, "/0/"), **settings)
    await asyncio.sleep(5)
    await asyncio.gather(first, begin(site.urls(6, "/1/"), **settings))
    assert len(site.hits) == 21
    assert_within(site.hits, 3, 2)
    assert sum(gaps(site.hits)) < 20
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize(
    "strict", [{"DOWNLOAD_DELAY": 3}, {"ROBOTSTXT_OBEY": True}], ids=["delay", "robots"]
)
async def test_each_keeps_its_own_floor(serve, begin, strict):
    site, lax = serve(robots="User-agent: *\nCrawl-delay: 3"), {"DOWNLOAD_DELAY": 0.2, **EXACT}
    slow, quick = await asyncio.gather(
        begin(site.urls(8, "/0/"), **lax | strict), begin(site.urls(40, "/1/"), **lax)
    )
    assert min(gaps(hits_of(site, 0))) >= 3
    assert min(gaps(site.pages)) >= 0.2
    assert quick.seconds < 17
    assert slow.seconds < 28


@pytest.mark.parametrize("second", [{}, {"PUSHBACK_LIMITS": {"api.example": "2/second"}}])
async def test_a_limit_that_one_states_binds_all_until_the_last_has_ended(web, second, caplog):
    site = web.serve(host="api.example")
    await asyncio.gather(
        crawl(site.urls(25, "/0/"), **second),
        crawl(site.urls(3, "/1/"), PUSHBACK_LIMITS={"api.example": "10/minute"}),
    )
    assert len(site.hits) == 28
    assert_within(site.hits, 10, 60)
    assert_within(site.hits, 2, 1 if second else 0)
    assert sum(gaps(site.hits)) < 135
    assert (await crawl(site.urls(25))).seconds < 2
    assert "WARNING" not in caplog.text


async def test_nothing_outlives_the_last(serve):
    site = serve(lambda hit: slow_down(1000) if hit.number == 1 else None)
    await asyncio.gather(crawl(site.urls(1), RETRY_ENABLED=False), crawl(serve().urls(3)))
    later = await asyncio.gather(crawl(site.urls(3)), crawl(site.urls(3)))
    assert max(spider.seconds for spider in later) < 2


async def test_what_one_left_behind_binds_while_another_runs(serve):
    site = serve(lambda hit: slow_down(20) if hit.number == 1 else None)
    bystander = Crawl(serve().urls(10), DOWNLOAD_DELAY=1)
    await crawl(site.urls(1), RETRY_ENABLED=False)
    await asyncio.gather(crawl(site.urls(1)), bystander)
    assert 20 <= gaps(site.hits)[0] < 21


async def test_a_crawler_can_opt_out(serve, begin):
    site = serve()
    one, other = portions(site, 2, 10)
    settings = {"DOWNLOAD_DELAY": 1, **EXACT}
    await asyncio.gather(begin(one, **settings), begin(other, PUSHBACK_SHARE=False, **settings))
    assert sum(gaps(site.hits)) < 10


async def test_hold_reaches_the_others(serve, begin):
    site = serve()
    one, other = begin(serve().urls(10), DOWNLOAD_DELAY=1), begin(site.urls(10), DOWNLOAD_DELAY=1)
    await asyncio.sleep(3)
    one.crawler.get_extension(PushbackThrottle).hold(site.host, 10)
    await asyncio.gather(one, other)
    assert 10 <= max(gaps(site.hits)) < 12


async def test_a_stall_of_the_whole_process_loses_no_hold(web, begin):
    site = web.serve(lambda hit: slow_down(30) if hit.number == 4 else None)
    both = [begin(urls, DOWNLOAD_DELAY=0.5) for urls in portions(site, 2, 5)]
    await asyncio.sleep(5)
    web.clock.skip(12)
    await asyncio.gather(*both)
    assert 30 <= gaps(site.hits)[3] < 31
    assert len(site.hits) == 11


async def test_a_crawler_without_a_state_file_follows_its_neighbour_to_the_others(serve, tmp_path):
    site = serve()
    settings, state = {"DOWNLOAD_DELAY": 1, **EXACT}, {"PUSHBACK_STATE": tmp_path / "state"}
    here = Crawl(site.urls(8, "/0/"), **settings), Crawl(site.urls(8, "/1/"), **settings, **state)
    await asyncio.sleep(3.3)
    await asyncio.gather(*here, crawl_apart(site.urls(5, "/2/"), **settings, **state))
    assert len(site.hits) == 21
    assert min(gaps(site.hits)) >= 1


@pytest.mark.parametrize("has_state", [False, True])
async def test_a_lone_crawler_is_no_worker(serve, tmp_path, has_state):
    settings = {"PUSHBACK_STATE": tmp_path / "state"} if has_state else {}
    for _ in range(2):
        spider = await crawl(serve().urls(3), DOWNLOAD_DELAY=1, **settings)
        assert not [key for key in spider.stats if "fleet" in key]


async def test_a_run_does_not_wait_for_processes_that_were_killed(serve, tmp_path):
    site, settings = serve(), {"PUSHBACK_STATE": tmp_path / "live/state", "DOWNLOAD_DELAY": 0.5}
    both = [crawl_apart(urls, **settings) for urls in portions(site, 2, 3)]
    await asyncio.sleep(2)
    killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    assert (await crawl_apart(site.urls(2), PUSHBACK_STATE=killed / "state")).seconds < 0.5
    await asyncio.gather(*both)


async def test_a_damaged_hub_costs_only_the_sharing(serve, tmp_path, caplog):
    (tmp_path / "state-fleet").write_text("my notes\n" * 100)
    spider = await crawl(serve().urls(3), DOWNLOAD_DELAY=1, PUSHBACK_STATE=tmp_path / "state")
    assert len(spider.responses) == 3
    assert caplog.text.count("state-fleet can't be used") == 1


async def test_a_locked_hub_is_an_outage(serve, tmp_path, caplog):
    site, settings = serve(), {"PUSHBACK_STATE": tmp_path / "state", "DOWNLOAD_DELAY": 1}
    both = [crawl_apart(urls, **settings) for urls in portions(site, 2, 8)]
    await asyncio.sleep(3)
    with closing(sqlite3.connect(tmp_path / "state-fleet")) as other:
        other.execute("BEGIN IMMEDIATE")
        await asyncio.gather(*both)
    assert len(site.hits) == 16
    assert min(gaps(site.hits)) >= 1
    assert caplog.text.count("Lost a hub on this machine") == 2


TWO_CRAWLERS = """
import sys
sys.modules["redis"] = None
import scrapy
from scrapy.crawler import CrawlerProcess

class Pages(scrapy.Spider):
    name = "pages"

    def parse(self, response):
        yield {"url": response.url}

settings = {"ADDONS": {"scrapy_pushback.Addon": 100}, "LOG_LEVEL": "WARNING",
    "DOWNLOAD_DELAY": 0.1, "TELNETCONSOLE_ENABLED": False, "REMOTE_CONTROL_ENABLED": False}
halves = sys.argv[1::2], sys.argv[2::2]
"""
ON_A_PLAIN_REACTOR = """
process = CrawlerProcess(settings | {"TWISTED_REACTOR": None})
for urls in halves:
    process.crawl(Pages, start_urls=urls)
process.start()
"""
IN_TWO_THREADS = """
import asyncio
from scrapy_pushback import stream

async def consume(urls):
    return [item async for item in stream(Pages, settings=settings, start_urls=urls)]

async def main():
    await asyncio.gather(*map(consume, halves))

asyncio.run(main())
"""


@pytest.mark.wire
@pytest.mark.parametrize("how", [ON_A_PLAIN_REACTOR, IN_TWO_THREADS], ids=["reactor", "threads"])
def test_real_crawlers_keep_one_floor_without_the_redis_package(serve, how):
    if how is IN_TWO_THREADS and not can_run_without_reactor():
        pytest.skip("streams need a newer Scrapy")
    site = serve()
    command = [sys.executable, "-c", TWO_CRAWLERS + how, *site.urls(16)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90)
    assert "ERROR" not in result.stderr
    assert len(site.hits) == 16
    assert min(gaps(site.hits)) >= 0.1


@pytest.mark.wire
@pytest.mark.slow
def test_two_real_processes_on_one_file_are_seldom_refused(serve, tmp_path):
    zone = "limit_req_zone $server_port zone=all:1m rate=10r/s"
    limit = "limit_req zone=all burst=5 nodelay; limit_req_status 429"
    with nginx(tmp_path, serve(Reply(delay=0.15)), zone, limit) as (root, statuses):
        runs = []
        for name in "ab":
            (tmp_path / name).mkdir()
            urls = [f"{root}/{name}/{number}" for number in range(150)]
            runs.append(Run(tmp_path / name, urls, PUSHBACK_STATE=tmp_path / "state", **BUDGET))
        for run in runs:
            assert len(run.wait().urls) == 150
            assert "as one of" in run.log
            assert "ERROR" not in run.log
        assert statuses().count(429) <= 0.05 * len(statuses())
