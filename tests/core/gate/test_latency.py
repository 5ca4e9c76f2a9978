import time

import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, redirect, slow_down

pytestmark = pytest.mark.virtual
FOLLOWING = {"AUTOTHROTTLE_TARGET_CONCURRENCY": 1, "AUTOTHROTTLE_MAX_DELAY": 60}


def latency(spider):
    return spider.responses[0].meta["pushback_latency"]


async def test_the_body_counts(serve):
    spider = await crawl([serve(Reply(body_delay=0.5)).url()])
    assert latency(spider) == pytest.approx(0.5, abs=0.01)


async def test_hops_and_attempts_count_but_not_our_waiting(serve):
    replies = [redirect("/next", delay=0.3), Reply(500, delay=0.3), slow_down(2, delay=0.3)]
    site = serve(lambda hit: replies.pop(0) if replies else Reply(delay=0.3))
    spider = await crawl([site.url()])
    assert latency(spider) == pytest.approx(1.2, abs=0.02)


async def test_an_attempt_that_the_spider_retried_counts(serve):
    class Retrying(Recorder):
        def parse(self, response):
            if response.meta.get("retry_times"):
                return super().parse(response)
            return get_retry_request(response.request, spider=self)

    site = serve(lambda hit: Reply(delay=0.5 if hit.attempt == 1 else 0))
    assert latency(await crawl([site.url()], Retrying)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("slow", [Reply(body_delay=1), redirect("/end", delay=1)])
async def test_a_slow_fetch_raises_the_delay_at_once(serve, slow):
    site = serve(lambda hit: slow if hit.path == "/0" else None)
    await crawl(site.urls(4), CONCURRENT_REQUESTS=1, **FOLLOWING)
    assert gaps(site.hits)[-2] >= 0.4


async def test_dont_adjust_delay_keeps_the_start_delay(serve):
    site = serve()
    requests = [Request(url, meta={"autothrottle_dont_adjust_delay": True}) for url in site.urls(5)]
    await crawl(requests, AUTOTHROTTLE_START_DELAY=0.3)
    assert site.hits[-1].time - site.hits[1].time >= 3 * 0.3 * 0.8


async def test_a_blocked_event_loop_is_not_the_sites_latency(serve):
    quick, paced = serve(Reply(delay=0.15)), serve(Reply(delay=0.3))

    class Busy(Recorder):
        def parse(self, response):
            if response.url == quick.url():
                time.sleep(1.5)
            else:
                super().parse(response)

    spider = await crawl([quick.url(), paced.url()], Busy)
    assert spider.responses[0].meta["download_latency"] > 1.5
    assert latency(spider) < 1


async def test_a_host_that_only_redirects_speeds_up_with_its_target(serve):
    target = serve()
    source = serve(lambda hit: redirect(target.url(hit.path)))
    await crawl(source.urls(10), AUTOTHROTTLE_START_DELAY=2, **FOLLOWING)
    assert min(gaps(source.hits)) < 1
