"""Scrapy's own spider classes run unchanged on a site that pushes back."""

import pytest
from scrapy.crawler import CrawlerRunner
from scrapy.linkextractors import LinkExtractor
from scrapy.spiders import CrawlSpider, Rule, SitemapSpider
from scrapy.utils.defer import deferred_to_future

from tests.support.crawling import SETTINGS
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual


def refusing_once(content):
    refusals = [403, slow_down(0.2), 503]
    return lambda hit: refusals[hit.number % 3] if hit.attempt == 1 else content(hit)


async def run(spider, **attributes):
    crawler = CrawlerRunner({**SETTINGS, "ROBOTSTXT_OBEY": True}).create_crawler(spider)
    found = []
    await deferred_to_future(crawler.crawl(found=found, **attributes))
    return sorted(found)


async def test_crawl_spider(serve):
    class Links(CrawlSpider):
        name = "links"
        rules = [Rule(LinkExtractor(), "parse_page", follow=True)]

        def parse_page(self, response):
            self.found.append(response.url)

    links = "".join(f'<a href="/{name}">link</a>' for name in [*range(4), "private"])
    rules = "User-agent: *\nDisallow: /private\nCrawl-delay: 0.1"
    site = serve(refusing_once(lambda hit: links), robots=rules)
    assert await run(Links, start_urls=[site.url()]) == site.urls(4)
    assert "/private" not in site.paths
    assert min(gaps(site.hits)) >= 0.1


async def test_sitemap_spider_that_starts_from_robots_txt(serve):
    class Mapped(SitemapSpider):
        name = "mapped"

        def parse(self, response):
            self.found.append(response.url)

    def content(hit):
        entries = "".join(f"<url><loc>{url}</loc></url>" for url in site.urls(4))
        sitemap = Reply(body=f"<urlset>{entries}</urlset>", headers={"Content-Type": "text/xml"})
        return sitemap if hit.path == "/sitemap.xml" else None

    site = serve(refusing_once(content), robots=lambda hit: f"Sitemap: {site.url('/sitemap.xml')}")
    assert await run(Mapped, sitemap_urls=[site.url("/robots.txt")]) == site.urls(4)
