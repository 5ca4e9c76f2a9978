import time

import pytest
from scrapy import Request

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, redirect

pytestmark = pytest.mark.virtual


def crawl_delay(seconds):
    return f"User-agent: *\nCrawl-delay: {seconds}"


class Files(Recorder):
    def parse(self, response):
        yield {"file_urls": [response.urljoin(f"/file{response.url[-1]}{n}") for n in range(2)]}


async def test_jitter_and_max_delay_never_shorten_the_fixed_delay(serve):
    site = serve()
    await crawl(site.urls(10), DOWNLOAD_DELAY=0.2, AUTOTHROTTLE_MAX_DELAY=0.01)
    assert len(site.hits) == 10
    assert min(gaps(site.hits)) >= 0.2


async def test_retries_redirects_and_media_keep_the_robots_delay(serve, tmp_path):
    def respond(hit):
        return {"/0": redirect("/moved0"), "/1": 500 if hit.attempt == 1 else None}.get(hit.path)

    site = serve(respond, robots=crawl_delay(0.2))
    spider = await crawl(
        site.urls(2),
        Files,
        ROBOTSTXT_OBEY=True,
        ITEM_PIPELINES={"scrapy.pipelines.files.FilesPipeline": 1},
        FILES_STORE=str(tmp_path),
    )
    assert [len(item["files"]) for item in spider.items] == [2, 2]
    assert len(site.hits) == 9
    assert min(gaps(site.hits)) >= 0.2


async def test_a_request_that_is_slow_to_leave_does_not_shorten_the_next_gap(serve):
    class Stall:
        def process_request(self, request):
            if request.url.endswith(("/0", "/3")):
                time.sleep(0.25)

    site = serve(Reply(delay=0.4))
    await crawl(site.urls(6), DOWNLOAD_DELAY=0.2, DOWNLOADER_MIDDLEWARES={Stall: 990})
    assert min(gaps(site.hits)) >= 0.2


async def test_concurrency_is_reached_and_not_passed(serve):
    site, special = serve(Reply(delay=0.3)), serve(Reply(delay=0.3))
    await crawl(
        site.urls(12) + special.urls(8),
        CONCURRENT_REQUESTS_PER_DOMAIN=3,
        DOWNLOAD_SLOTS={special.host: {"concurrency": 2}},
    )
    assert max(hit.open for hit in site.hits) == 3
    assert max(hit.open for hit in special.hits) == 2


async def test_concurrent_requests_binds_across_hosts(serve):
    sites = [serve(Reply(delay=0.1), robots=crawl_delay(0.2)) for _ in range(6)]
    urls = [url for site in sites for url in site.urls(2)]
    spider = await crawl(urls, CONCURRENT_REQUESTS=2, ROBOTSTXT_OBEY=True)
    hits = [hit for site in sites for hit in site.hits]
    assert len(spider.responses) == 12
    assert max(sum(h.time <= hit.time < h.answered for h in hits) for hit in hits) <= 2


async def test_a_chosen_slot_has_its_own_delay_across_hosts(serve):
    one, other = serve(), serve()
    requests = [Request(url, meta={"download_slot": "api"}) for url in one.urls(2) + other.urls(2)]
    await crawl(requests, DOWNLOAD_SLOTS={"api": {"delay": 0.3}})
    assert min(gaps(sorted(one.hits + other.hits, key=lambda hit: hit.time))) >= 0.3


async def test_chosen_slots_do_not_escape_the_robots_delay(serve):
    site = serve(robots=crawl_delay(0.2))
    requests = [Request(url, meta={"download_slot": url}) for url in site.urls(5)]
    await crawl(requests, ROBOTSTXT_OBEY=True)
    assert len(site.pages) == 5
    assert min(gaps(site.hits)) >= 0.2


async def test_a_redirect_takes_the_pace_and_rules_of_its_new_host(serve):
    target = serve(robots="User-agent: *\nDisallow: /0")
    source = serve(lambda hit: redirect(target.url(hit.path)))
    await crawl(source.urls(4), ROBOTSTXT_OBEY=True, DOWNLOAD_SLOTS={target.host: {"delay": 0.3}})
    assert sorted(target.paths) == ["/1", "/2", "/3"]
    assert min(gaps(target.hits)) >= 0.3


async def test_forwarded_meta_brings_neither_slot_nor_latency(serve):
    target, source = serve(), serve(Reply(delay=1))

    class Forwarding(Recorder):
        def parse(self, response):
            for url in target.urls(3):
                yield Request(url, super().parse, meta=response.meta)

    spider = await crawl([source.url()], Forwarding, DOWNLOAD_SLOTS={target.host: {"delay": 0.3}})
    assert min(gaps(target.hits)) >= 0.3
    assert min(response.meta["pushback_latency"] for response in spider.responses) < 1


async def test_cache_hits_and_data_urls_do_not_wait(serve, tmp_path):
    site = serve()
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    await crawl(site.urls(5), **cache)
    urls = [site.url("/new"), *site.urls(5), "data:,one", "data:,two"]
    spider = await crawl(urls, DOWNLOAD_DELAY=3600, **cache)
    assert spider.urls == sorted(urls)
    assert spider.seconds < 10
    assert len(site.hits) == 6
    assert spider.stats["pushback/answers/healthy"] == 1
    assert all("pushback_latency" in response.meta for response in spider.responses)
