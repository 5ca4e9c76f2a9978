"""Requests that a middleware, a pipeline or another scheme sends are paced like any other."""

import asyncio

import pytest
from scrapy import Request
from scrapy.pipelines.files import FilesPipeline

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
USUAL = {"AUTOTHROTTLE_MAX_DELAY": 60}


def post(site, body, **meta):
    return Request(site.url("/graphql"), method="POST", body=body, meta=meta)


@pytest.mark.parametrize("bad_files", [1, 3])
async def test_files_that_are_always_refused_do_not_take_every_turn(serve, tmp_path, bad_files):
    class Files(Recorder):
        def parse(self, response):
            self.responses.append(response)
            yield {"file_urls": [response.urljoin(f"/file/{n}") for n in range(bad_files)]}

    site = serve(lambda hit: slow_down(5) if "file" in hit.path else Reply(delay=0.2))
    spider = await crawl(
        [post(site, str(n)) for n in range(12)],
        Files,
        ITEM_PIPELINES={FilesPipeline: 1},
        FILES_STORE=str(tmp_path),
        CONCURRENT_REQUESTS_PER_DOMAIN=1,
        **USUAL,
    )
    assert len(spider.responses) == 12


@pytest.mark.parametrize(
    ("settings", "gap"),
    [({"DOWNLOAD_DELAY": 0.5}, 0.5), ({"PUSHBACK_LIMITS": {"shop.example": "1/second"}}, 1)],
)
async def test_requests_that_a_late_middleware_holds_do_not_leave_together(serve, settings, gap):
    class Token:
        seen, renewal = 0, None

        async def process_request(self, request):
            self.seen += 1
            if self.seen == 5:
                self.renewal = asyncio.ensure_future(asyncio.sleep(4))
            if self.renewal:
                await self.renewal

    site = serve(host="shop.example")
    spider = await crawl(site.urls(20), DOWNLOADER_MIDDLEWARES={Token: 960}, **settings)
    assert len(spider.responses) == 20
    assert min(gaps(site.hits)) >= gap - 0.002


async def test_a_stated_limit_binds_the_page_that_a_renderer_fetches(serve):
    class Render:
        def process_request(self, request):
            if "render" not in request.url:
                return request.replace(url=renderer.url("/render"), method="POST", body=request.url)
            return None

    renderer = serve()
    spider = await crawl(
        [f"http://shop.example/p/{n}" for n in range(8)],
        DOWNLOADER_MIDDLEWARES={Render: 725},
        PUSHBACK_LIMITS={"shop.example/p": "1/second"},
    )
    assert len(spider.responses) == 8
    assert min(gaps(renderer.hits)) >= 1
    assert spider.seconds < 12


async def test_an_api_that_fetches_for_us_still_learns_from_refusals(serve):
    def two_a_second(hit):
        recent = [each for each in site.hits if each.status == 200 and each.time > hit.time - 1]
        return 429 if len(recent) >= 2 else Reply(delay=0.2)

    site = serve(two_a_second)
    meta = {"autothrottle_dont_adjust_delay": True}
    spider = await crawl([Request(url, meta=meta) for url in site.urls(100)], **USUAL)
    assert len(spider.responses) == 100
    assert len(site.hits) < 125


async def test_ftp_links_keep_the_hosts_delay_and_rules(web):
    site = web.serve(
        Reply(delay=1), host="shop.example", robots="User-agent: *\nDisallow: /private"
    )
    files = [f"ftp://shop.example/{name}" for name in [*range(6), "private"]]

    class Links(Recorder):
        def parse(self, response):
            self.responses.append(response)
            site.robots = 503  # This is how Scrapy's FTP handler reports a refused login.
            return map(self.request, files) if response.url == site.url() else None

    spider = await crawl(
        [site.url()],
        Links,
        DOWNLOAD_HANDLERS={"ftp": "tests.support.virtual_network.VirtualHandler"},
        DOWNLOAD_DELAY=0.2,
        CONCURRENT_REQUESTS_PER_DOMAIN=2,
        ROBOTSTXT_OBEY=True,
    )
    assert len(spider.responses) == 7
    assert "/private" not in site.paths
    assert max(hit.open for hit in site.hits) == 2
    assert min(gaps(site.hits)) >= 0.2
