"""scrapy-poet, whose page objects may skip a download, add one, or ask for a retry."""

import attrs
import pytest
from scrapy_poet import DummyResponse
from web_poet import ApplyRule, HttpClient, ItemPage, RequestUrl, WebPage
from web_poet.exceptions import Retry

from tests.support.crawling import SETTINGS, Recorder, crawl
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual
POET = {"ADDONS": {**SETTINGS["ADDONS"], "scrapy_poet.Addon": 300}, "ROBOTSTXT_OBEY": True}
ROBOTS = "User-agent: *\nCrawl-delay: 2"


@attrs.define
class Product(WebPage):
    http: HttpClient

    async def to_item(self):
        if self.response.text == "half drawn":
            raise Retry
        return {"price": (await self.http.get(f"{self.url}/price")).text}


@attrs.define
class Link(ItemPage):
    url: RequestUrl

    async def to_item(self):
        return {"url": str(self.url)}


class Products(Recorder):
    def request(self, target):
        return super().request(target).replace(callback=self.parse)

    async def parse(self, response, page: Product):
        yield await page.to_item()


class Links(Products):
    async def parse(self, response: DummyResponse, page: Link):
        yield await page.to_item()


async def test_additional_requests_and_retries_keep_the_pace(serve):
    first = {"/1/price": slow_down(30), "/2": "half drawn"}
    site = serve(lambda hit: (hit.attempt == 1 and first.get(hit.path)) or "9", robots=ROBOTS)
    spider = await crawl(site.urls(4), Products, CONCURRENT_REQUESTS=1, **POET)
    assert spider.items == [{"price": "9"}] * 4
    assert min(gaps(site.hits)) >= 2
    assert gaps(site.pages)[site.paths.index("/1/price")] >= 30
    assert not spider.stats.get("pushback/lost")


async def test_a_skipped_download_does_not_wait(serve):
    site = serve(robots=ROBOTS)
    spider = await crawl(site.urls(20), Links, **POET)
    assert (len(spider.items), site.pages) == (20, [])
    assert spider.seconds < 5


@attrs.define
class Price(WebPage):
    async def to_item(self):
        return Offer(int(self.response.text))


@attrs.define
class Offer:
    price: int


async def test_a_block_page_that_a_page_object_cannot_read_is_retried(serve):
    class Offers(Products):
        async def parse(self, response, offer: Offer):
            yield offer

    site = serve(lambda hit: 403 if hit.number % 4 == 0 else "9")
    rules = [ApplyRule(site.host, use=Price, to_return=Offer)]
    spider = await crawl(site.urls(12), Offers, SCRAPY_POET_RULES=rules, **POET)
    assert spider.items == [Offer(9)] * 12
