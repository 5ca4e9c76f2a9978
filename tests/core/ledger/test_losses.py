import asyncio
import logging
from contextlib import suppress

import pytest
from scrapy import Request

from tests.support.crawling import Recorder, crawl
from tests.support.site import RESET, Reply, redirect

pytestmark = pytest.mark.virtual


def errors(caplog):
    ours = [r for r in caplog.records if r.name.startswith("scrapy_pushback")]
    return [record.getMessage() for record in ours if record.levelno >= logging.ERROR]


def endings(spider):
    prefix = "pushback/requests/"
    return {k.removeprefix(prefix): v for k, v in spider.stats.items() if k.startswith(prefix)}


async def test_each_request_ends_in_one_way(serve, caplog):
    replies = {"/404": 404, "/500": 500, "/403": 403, "/reset": RESET, "/hop": redirect("/new")}
    replies |= {"/loop": redirect("/loop"), "/away": redirect("http://elsewhere.example/")}
    site = serve(lambda hit: replies.get(hit.path), robots="User-agent: *\nDisallow: /private")

    class OneSite(Recorder):
        allowed_domains = (site.host,)

    urls = [*site.urls(20), site.url("/0"), site.url("/private"), *map(site.url, replies)]
    spider = await crawl(urls, OneSite, ROBOTSTXT_OBEY=True)
    assert endings(spider) == {
        "accepted": 29,
        "delivered": 22,
        "duplicate": 1,
        "forbidden": 1,
        "ignored": 1,
    }
    assert {(each.url, each.cause) for each in spider.decided("lost")} == {
        (site.url("/500"), "http_500"),
        (site.url("/403"), "http_403"),
        (site.url("/reset"), "connection"),
        (site.url("/loop"), "redirect_loop"),
    }
    assert (spider.stats["pushback/lost"], spider.stats["finish_reason"]) == (4, "finished")
    (error,) = errors(caplog)
    assert all(words in error for words in ("Lost 4 requests", "1 to http_500", "RETRY_LOST"))


async def test_a_crawl_that_loses_nothing_logs_no_error(serve, caplog):
    site = serve(lambda hit: 500 if hit.attempt == 1 or hit.path == "/wanted" else None)
    wanted = Request(site.url("/wanted"), meta={"handle_httpstatus_list": [500]})
    spider = await crawl([*site.urls(3), wanted, "gopher://example.com/"], PUSHBACK_MAX_LOST=0)
    assert (len(spider.responses), spider.stats["finish_reason"]) == (4, "finished")
    assert "pushback/lost" not in spider.stats
    assert not errors(caplog)


@pytest.mark.parametrize(
    ("most", "reason"),
    [(2, "finished"), ("1", "incomplete"), (0, "incomplete"), ("None", "finished")],
)
async def test_too_many_losses_make_a_crawl_incomplete(serve, most, reason):
    site = serve(lambda hit: 500 if hit.path in {"/1", "/2"} else None)
    spider = await crawl(site.urls(9), PUSHBACK_MAX_LOST=most)
    assert spider.stats["finish_reason"] == reason


async def test_a_crawl_that_is_stopped_keeps_its_reason_and_counts_what_is_left(serve):
    site = serve(lambda hit: 500 if hit.path == "/0" else None)
    settings = {"PUSHBACK_MAX_LOST": 0, "DOWNLOAD_DELAY": 1, "RETRY_ENABLED": False}
    spider = await crawl(site.urls(30), stop_after=10, **settings)
    assert (spider.stats["finish_reason"], spider.stats["pushback/lost"]) == ("shutdown", 1)
    assert endings(spider)["unfinished"] == 30 - len(site.hits)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"PUSHBACK_MAX_LOST": "few"}, "whole number"), ({"PUSHBACK_RETRY_LOST": 1}, "Set JOBDIR")],
)
async def test_a_bad_setting_names_its_fix(settings, words):
    with pytest.raises(ValueError, match=words):
        await crawl(**settings)


async def test_a_request_that_its_errback_recovers_is_not_lost(serve, caplog):
    class Persistent(Recorder):
        def failed(self, failure):
            yield Request(failure.request.url, errback=self.failed, dont_filter=True)

    site = serve(lambda hit: 500 if hit.attempt < 8 else None)
    spider = await crawl(site.urls(3), Persistent)
    assert endings(spider) == {"accepted": 3, "delivered": 3}
    assert not errors(caplog)


async def test_a_retry_that_the_duplicate_filter_drops_is_lost(serve):
    class Careless:
        def process_response(self, request, response):
            return request.copy()

    spider = await crawl(serve().urls(1), DOWNLOADER_MIDDLEWARES={Careless: 500})
    assert spider.stats["pushback/lost/filtered"] == 1


async def test_direct_downloads_are_counted(serve):
    site = serve(lambda hit: {"/bad": 500, "/slow": Reply(delay=9)}.get(hit.path))

    class Inline(Recorder):
        async def parse(self, response):
            for path in ("/good", "/bad", "/slow"):
                download = self.crawler.engine.download_async(Request(site.url(path)))
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(download, 5)
            await asyncio.sleep(10)

    spider = await crawl(site.urls(1), Inline)
    assert [each.url for each in spider.decided("lost")] == [site.url("/bad")]
    assert endings(spider)["accepted"] == 4
    assert "unaccounted" not in endings(spider)


async def test_a_request_that_vanishes_is_noticed(serve, caplog):
    class Thief(Recorder):
        def parse(self, response):
            self.crawler.engine._slot.scheduler.mqs = []

    site = serve()
    spider = await crawl(site.urls(9), Thief, DOWNLOAD_DELAY=5, CLOSESPIDER_PAGECOUNT=1)
    assert endings(spider)["unaccounted"] == 8
    assert "bug in scrapy-pushback" in errors(caplog)[0]


async def test_the_error_shows_no_credentials(serve, caplog):
    site = serve(500)
    await crawl([f"http://user:hunter2@{site.host}/?api_key=hunter2"])
    assert "hunter2" not in errors(caplog)[0]
