"""Scrapy's HTTP cache neither hides a refusal nor keeps one."""

import pytest

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, redirect

pytestmark = pytest.mark.virtual


class TestTheHttpCache:
    RFC_2616 = {"HTTPCACHE_POLICY": "scrapy.extensions.httpcache.RFC2616Policy"}

    class Products(Recorder):
        def is_blocked(self, response):
            return response.status != 302 and "product" not in response.text

    @pytest.fixture
    def cache(self, tmp_path):
        return {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}

    @staticmethod
    def product(hit):
        return (
            304 if "If-None-Match" in hit.headers else Reply(body="product", headers={"ETag": "1"})
        )

    async def test_a_304_is_not_shown_to_the_hook(self, serve, cache):
        site = serve(self.product)
        for _ in range(2):
            spider = await crawl(site.urls(5), self.Products, **cache, **self.RFC_2616)
            assert [response.text for response in spider.responses] == ["product"] * 5
        assert [hit.status for hit in site.hits] == [200] * 5 + [304] * 5

    @pytest.mark.parametrize("block", [403, "captcha", redirect("/captcha")])
    async def test_no_bare_304_follows_a_block(self, serve, cache, block):
        def respond(hit):
            return (
                "captcha"
                if hit.path == "/captcha"
                else block
                if hit.attempt == 2
                else self.product(hit)
            )

        site = serve(respond)
        for _ in range(2):
            spider = await crawl(site.urls(5), self.Products, **cache, **self.RFC_2616)
            assert [response.text for response in spider.responses] == ["product"] * 5

    @pytest.mark.parametrize("first_run", [{}, {"ADDONS": {}}])
    async def test_a_mended_page_is_fetched_and_then_kept(self, serve, cache, first_run):
        site = serve(500)
        await crawl([site.url()], **cache, **first_run)
        site.respond = None
        site.hits.clear()
        for _ in range(2):
            assert (await crawl([site.url()], **cache)).urls == [site.url()]
        assert len(site.hits) == 1

    async def test_a_crawl_of_the_cache_alone_downloads_no_retry(self, serve, cache):
        site = serve(500)
        await crawl([site.url()], ADDONS={}, **cache)
        await crawl([site.url()], HTTPCACHE_IGNORE_MISSING=True, **cache)
        assert len(site.hits) == 1
