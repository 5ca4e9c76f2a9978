"""What a control request repeats, who sees it, and what its answer proves."""

import pytest
from scrapy import Request

from tests.support.crawling import crawl
from tests.support.score import BUDGET, number_of
from tests.support.site import Reply, gaps


async def test_a_control_request_is_a_visible_repeat_that_nobody_else_sees(web, tmp_path):
    site = web.serve(
        lambda hit: 403 if 10 <= number_of(hit) < 25 else None,
        host="shop.example.com",
        robots="User-agent: *\nCrawl-delay: 1",
    )
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    spider = await crawl(site.urls(30), **BUDGET, **cache)
    repeats = [hit for hit in site.pages if hit.status == 200 and hit.attempt > 1]
    assert [site.url(hit.path) for hit in repeats] == [d.url for d in spider.decided("control")]
    assert 0 < len(repeats) < 10
    assert (len(spider.responses), len(spider.errors)) == (15, 15)
    assert min(gaps(site.hits)) >= 1


@pytest.mark.parametrize("unrepeatable", [{"method": "POST"}, {"meta": {"dont_retry": True}}])
async def test_only_a_plain_get_is_repeated(web, unrepeatable):
    site = web.serve(lambda hit: 403 if 10 <= number_of(hit) < 20 else None, host="a.example.com")
    spider = await crawl([Request(url, **unrepeatable) for url in site.urls(80)], **BUDGET)
    assert len(site.pages) == 80
    assert len(spider.responses) == 70
    assert not spider.decided("stop")


async def test_a_control_page_from_a_cdn_does_not_clear_a_host_that_is_down(web):
    def respond(hit):
        if number_of(hit) < 20:
            return Reply(headers={"Age": 9} if hit.attempt > 1 else {})
        return 503 if hit.elapsed < 200 else None

    site = web.serve(respond, host="shop.example.com")
    spider = await crawl(site.urls(100), **BUDGET)
    assert len(spider.responses) == 100
    assert sum(hit.status == 503 for hit in site.pages) < 25


async def test_a_control_page_that_has_gone_does_not_keep_the_host_down(web):
    served = set()

    def respond(hit):
        if hit.path in served or (hit.number > 20 and hit.elapsed < 30):
            return 403
        return served.add(hit.path)

    spider = await crawl(web.serve(respond, host="shop.example.com").urls(60), **BUDGET)
    assert len(spider.responses) == 60
    assert not spider.decided("stop")


async def test_a_control_request_may_wait_for_a_token_from_the_same_host(web):
    class Token:
        def __init__(self, crawler):
            self.crawler = crawler

        from_crawler = classmethod(lambda cls, crawler: cls(crawler))

        async def process_request(self, request):
            is_control = request.meta.get("needs_token") and request.meta.get("dont_cache")
            if is_control and "/1000" not in site.paths:
                token = Request(site.url("/1000"), meta={"dont_retry": True})
                await self.crawler.engine.download_async(token)

    site = web.serve(lambda hit: 403 if 10 <= number_of(hit) < 25 else None, host="a.example.com")
    requests = [Request(url, meta={"needs_token": True}) for url in site.urls(40)]
    spider = await crawl(requests, **BUDGET, DOWNLOADER_MIDDLEWARES={Token: 500}, stop_after=900)
    assert "/1000" in site.paths
    assert (len(spider.responses), len(spider.errors)) == (25, 15)
    assert not spider.decided("stop")
