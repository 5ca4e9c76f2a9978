"""Holds and delays bind every request that they are meant for."""

import itertools
import random

import pytest
from scrapy import Request

from tests.support.crawling import crawl
from tests.support.models import LogNormal, behind
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual


async def test_a_wait_that_one_slot_is_told_holds_the_hosts_other_slots(serve):
    site = serve(lambda hit: slow_down(60) if hit.number == 5 else None)
    requests = [
        Request(url, meta={"download_slot": f"slot-{n % 2}"}) for n, url in enumerate(site.urls(20))
    ]
    spider = await crawl(requests, DOWNLOAD_DELAY=1)
    refused = site.hits[4].time
    assert len(spider.responses) == 20
    assert not [hit for hit in site.hits if refused + 0.01 < hit.time < refused + 60]


async def test_an_outage_that_one_account_meets_holds_the_others(serve):
    closed = Reply(503, headers={"Retry-After": 60})
    site = serve(lambda hit: closed if hit.number == 5 else None)
    requests = [
        Request(url, meta={"pushback_account": n % 2}) for n, url in enumerate(site.urls(20))
    ]
    await crawl(requests, DOWNLOAD_DELAY=1)
    assert gaps(site.hits)[4] >= 60


@pytest.mark.parametrize("queue", ["DownloaderAwarePriorityQueue", "ScrapyPriorityQueue"])
async def test_a_blocked_page_waits_before_each_retry(serve, queue):
    site = serve(lambda hit: 403 if hit.path == "/20" else Reply(delay=1))
    await crawl(
        site.urls(30), AUTOTHROTTLE_MAX_DELAY=60, SCHEDULER_PRIORITY_QUEUE=f"scrapy.pqueues.{queue}"
    )
    waits = gaps([hit for hit in site.hits if hit.path == "/20"])
    assert [wait >= least for wait, least in zip(waits, (0.25, 0.5, 1), strict=True)] == [True] * 3


async def test_a_delay_counts_from_when_a_slow_request_can_have_arrived(web):
    site = web.serve()
    times = iter([0.001] * 6 + [0.7])  # The fourth request is slow on its way in.
    web.travel_time = lambda: next(times, 0.001)
    await crawl(site.urls(8), DOWNLOAD_DELAY=1)
    assert min(gaps(site.hits)) >= 1


async def test_slow_connections_now_and_then_never_seem_usual(web):
    site = web.serve(Reply(delay=0.1))
    times = itertools.cycle([0.001] * 8 + [0.5, 0.001])
    web.travel_time = lambda: next(times)
    await crawl(site.urls(60), DOWNLOAD_DELAY=1)
    assert min(gaps(site.hits)) >= 1


async def test_uneven_pages_hardly_lengthen_the_operators_delay(web):
    site = web.serve(behind(latency=LogNormal(0.4, 0.5)))
    spider = await crawl(site.urls(200), DOWNLOAD_DELAY=1, CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert min(gaps(site.hits)) >= 1
    assert spider.seconds < 1.15 * 200


async def test_a_cdns_quick_copies_do_not_lengthen_the_delay_after_other_pages(web):
    copy, page = Reply(delay=0.02, headers={"Age": 99}), Reply(delay=0.5)
    site = web.serve(lambda hit: page if hit.number % 3 == 0 else copy)
    spider = await crawl(site.urls(200), DOWNLOAD_DELAY=1, CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert min(gaps(site.hits)) >= 1
    assert spider.seconds < 1.1 * 200


async def test_the_sites_own_delay_holds_however_uneven_the_way_in(web):
    site = web.serve(Reply(delay=0.1), robots="User-agent: *\nCrawl-delay: 1")
    times = itertools.chain([0.001] * 4, iter(lambda: random.uniform(0.001, 0.3), None))
    web.travel_time = lambda: next(times)
    await crawl(site.urls(60), DOWNLOAD_DELAY=1, ROBOTSTXT_OBEY=True)
    assert min(gaps(site.hits)) >= 1


@pytest.mark.parametrize("meta", [{"download_slot": "lane"}, {"pushback_account": "key"}])
async def test_backoff_starts_from_the_hosts_delay_in_any_scope(serve, meta):
    site = serve(
        lambda hit: 429 if hit.number == 6 else None, robots="User-agent: *\nCrawl-delay: 2"
    )
    requests = [Request(url, meta=meta) for url in site.urls(10)]
    await crawl(requests, ROBOTSTXT_OBEY=True, AUTOTHROTTLE_MAX_DELAY=60)
    assert max(gaps(site.pages)) >= 2.2 - 0.01  # Transit times differ a little.
