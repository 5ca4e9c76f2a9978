"""Waits that only the spider or the user's middlewares can see."""

import pytest
from scrapy import Request

from scrapy_pushback import SlowDown
from tests.support.crawling import Recorder, crawl
from tests.support.site import gaps

pytestmark = pytest.mark.virtual
STOCK_QUEUE = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}


def throttled_once(hit):
    return '{"retry_in": 30}' if hit.number == 1 else "{}"


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_slow_down_acts_like_a_429_with_that_retry_after(serve, method):
    class Api(Recorder):
        def is_blocked(self, response):
            return "retry_in" in response.json() and SlowDown(response.json()["retry_in"])

    site = serve(throttled_once)
    spider = await crawl([Request(url, method=method) for url in site.urls(3)], Api)
    assert [response.text for response in spider.responses] == ["{}"] * 3
    assert 30 <= gaps(site.hits)[0] < 31
    assert spider.stats["pushback/answers/slow_down"] == 1


@pytest.mark.parametrize("seconds", [None, "soon", -1, float("nan")])
async def test_slow_down_with_no_usable_wait_backs_off_and_retries(serve, seconds):
    class Api(Recorder):
        def is_blocked(self, response):
            return SlowDown(seconds) if "retry_in" in response.text else False

    spider = await crawl(serve(throttled_once).urls(2), Api)
    assert [response.text for response in spider.responses] == ["{}"] * 2
    assert spider.decided("backoff")
    assert not spider.decided("hold")


class Translating:
    def process_response(self, request, response):
        if "retry_in" in response.text:
            return response.replace(status=429, headers={"Retry-After": "30"})
        return response


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("place", [5, 100, 560, 920, 960])
async def test_a_refusal_that_a_middleware_makes_counts(serve, tmp_path, place, cache):
    site = serve(throttled_once)
    spider = await crawl(
        site.urls(3),
        DOWNLOADER_MIDDLEWARES={Translating: place},
        HTTPCACHE_ENABLED=cache,
        HTTPCACHE_DIR=str(tmp_path),
    )
    assert [response.text for response in spider.responses] == ["{}"] * 3
    assert gaps(site.hits)[0] >= 30
    answers = [spider.stats[f"pushback/answers/{verdict}"] for verdict in ("healthy", "slow_down")]
    assert answers == [3, 1]


@pytest.mark.parametrize("way", [{}, STOCK_QUEUE])
async def test_a_delayed_request_waits_alone_and_its_meta_does_not_pass_the_delay_on(serve, way):
    class Polling(Recorder):
        def parse(self, response):
            if response.url.endswith("/poll"):
                yield response.follow("/result", meta=response.meta)

    site = serve()
    poll = Request(site.url("/poll"), meta={"pushback_delay": 300})
    await crawl([poll, *site.urls(3)], Polling, **way)
    times = {hit.path: hit.elapsed for hit in site.hits}
    assert times["/2"] < 1
    assert 300 <= times["/poll"] < times["/result"] < 301


async def test_more_delayed_requests_than_may_be_parked_delay_no_other(serve, monkeypatch):
    monkeypatch.setattr("scrapy_pushback.core.queue.dispatch._MOST_PARKED", 2)
    site = serve()
    polls = [Request(url, meta={"pushback_delay": 60}) for url in site.urls(30, "/poll")]
    await crawl([*polls, site.url("/now")], CONCURRENT_REQUESTS=1)
    assert (site.hits[0].path, len(site.hits)) == ("/now", 31)
    assert site.hits[0].elapsed < 1 < 60 <= site.hits[1].elapsed


async def test_a_delay_survives_a_resume(serve, tmp_path):
    def poll():
        return [Request(site.url(), meta={"pushback_delay": 300}, dont_filter=True)]

    site = serve()
    await crawl(poll(), JOBDIR=tmp_path, stop_after=100)
    assert not site.hits
    await crawl(poll(), JOBDIR=tmp_path)
    (hit,) = site.hits
    assert 300 <= hit.elapsed < 302
