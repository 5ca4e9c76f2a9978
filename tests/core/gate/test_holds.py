"""Holds and delays bind every request that they are meant for."""

import pytest
from scrapy import Request

from tests.support.crawling import crawl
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
    assert [wait >= least for wait, least in zip(waits, (1, 1, 1), strict=True)] == [True] * 3


async def test_a_delay_counts_from_when_a_slow_request_can_have_arrived(web):
    site = web.serve()
    times = iter([0.001] * 6 + [0.7])  # The fourth request is slow on its way in.
    web.travel_time = lambda: next(times, 0.001)
    await crawl(site.urls(8), DOWNLOAD_DELAY=1)
    assert min(gaps(site.hits)) >= 1
