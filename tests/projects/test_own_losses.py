"""A page that the project's own code gives up is counted as lost."""

import asyncio
import logging

import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.pipelines.files import FilesPipeline, FSFilesStore
from twisted.internet.defer import fail

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply

pytestmark = pytest.mark.virtual


def post(site, body, **meta):
    return Request(site.url("/graphql"), method="POST", body=body, meta=meta)


@pytest.mark.parametrize(
    "options", [{}, {"stats_base_key": "mine", "logger": logging.getLogger("mine")}]
)
async def test_a_callback_whose_retries_run_out_has_lost_its_page(serve, options):
    class Picky(Recorder):
        def parse(self, response):
            if response.text == "empty":
                return get_retry_request(response.request, spider=self, **options)
            return {"url": response.url}

    site = serve(lambda hit: "empty" if hit.attempt <= int(hit.path[1:]) else None)
    spider = await crawl(site.urls(6), Picky)
    assert len(spider.items) == spider.stats["pushback/requests/delivered"] == 3
    assert sorted(decision.url for decision in spider.decided("lost")) == site.urls(6)[3:]
    assert spider.stats["pushback/requests/accepted"] == 6


async def test_a_callback_that_drops_its_retry_has_lost_its_page(serve):
    class Forgetful(Recorder):
        def parse(self, response):
            if response.text == "empty":
                get_retry_request(response.request, spider=self)
            else:
                yield {"url": response.url}

    site = serve(lambda hit: "empty" if hit.path == "/2" else None)
    spider = await crawl(site.urls(4), Forgetful)
    assert [decision.url for decision in spider.decided("lost")] == [site.url("/2")]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_each_post_to_one_url_that_fails_is_a_loss(serve, goes_on):
    class Pages(Recorder):
        def parse(self, response):
            return self.next_page(response.request)

        async def failed(self, failure):
            await asyncio.sleep(1)
            return self.next_page(failure.request) if goes_on else None

        def next_page(self, request):
            number = int(request.body) + 1
            return request.replace(body=str(number)) if number % 100 < 10 else None

    site = serve(lambda hit: 500 if hit.body in {b"3", b"6"} else Reply(delay=0.3))
    spider = await crawl([post(site, "0"), post(site, "100")], Pages)
    assert spider.stats["pushback/lost"] == (2 if goes_on else 1)


async def test_an_upload_that_fails_is_a_loss(serve, tmp_path):
    class Bucket(FSFilesStore):
        def persist_file(self, *arguments, **options):
            return fail(RuntimeError("the key is hunter2"))

    class Uploads(FilesPipeline):
        STORE_SCHEMES = {**FilesPipeline.STORE_SCHEMES, "file": Bucket}

    class Files(Recorder):
        def parse(self, response):
            yield {"file_urls": [response.urljoin("/file")]}

    settings = {"ITEM_PIPELINES": {Uploads: 1}, "FILES_STORE": str(tmp_path)}
    spider = await crawl([serve().url()], Files, **settings)
    (loss,) = spider.decided("lost")
    assert (loss.cause, loss.reason) == ("storage", "the file could not be written: RuntimeError")


async def test_only_the_same_request_again_withdraws_a_loss(serve):
    class GoingOn(Recorder):
        def failed(self, failure):
            yield Request(site.url("/next"))

    site = serve(lambda hit: 500 if hit.path == "/" else None)
    spider = await crawl([site.url()], GoingOn)
    assert (spider.urls, spider.stats["pushback/lost"]) == ([site.url("/next")], 1)


async def test_a_spiders_own_request_for_robots_txt_can_be_lost(serve):
    spider = await crawl([serve(robots=403).url("/robots.txt")])
    assert spider.stats["pushback/lost/http_403"] == 1
