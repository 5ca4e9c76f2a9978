"""A project's settings keep their meaning, and what can't be honoured is named."""

import logging

import pytest

from scrapy_pushback import HostUnavailable
from tests.support import crawling
from tests.support.crawling import crawl
from tests.support.site import Reply

pytestmark = pytest.mark.virtual
USUAL = {"AUTOTHROTTLE_MAX_DELAY": 60}


@pytest.mark.parametrize(
    ("settings", "most_open"),
    [
        ({}, 8),
        ({"DOWNLOAD_SLOTS": {"shop.example": {"concurrency": 12}}}, 12),
        ({"AUTOTHROTTLE_ENABLED": True}, 2),
        ({"AUTOTHROTTLE_TARGET_CONCURRENCY": 1}, 2),
    ],
)
async def test_a_project_without_autothrottle_keeps_its_speed(serve, caplog, settings, most_open):
    site = serve(Reply(delay=0.5), host="shop.example")
    caplog.set_level(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crawling, "SETTINGS", crawling.QUIET)
        stock = await crawl(site.urls(200), **settings)
        site.hits.clear()
        ours = await crawl(site.urls(200), ADDONS={"scrapy_pushback.Addon": 100}, **settings)
    assert max(hit.open for hit in site.hits) <= most_open
    assert ("since AutoThrottle is off" in caplog.text) == (most_open > 2)
    assert most_open == 2 or ours.seconds <= 1.15 * stock.seconds + 2


async def test_a_failing_robots_txt_names_the_setting_that_crawls_anyway(serve):
    site = serve(robots=500)
    (error,) = (await crawl([site.url()], ROBOTSTXT_OBEY=True)).errors
    assert isinstance(error, HostUnavailable)
    assert "PUSHBACK_REQUIRE_ROBOTS = False" in str(error)


@pytest.mark.parametrize(
    "settings",
    [
        {"PUSHBACK_REQUIRE_ROBOTS": False},
        {"DOWNLOADER_MIDDLEWARES": {"scrapy_pushback.RobotsMiddleware": None}},
    ],
)
async def test_a_user_may_crawl_past_a_failing_robots_txt(serve, settings):
    site = serve(robots=500)
    spider = await crawl(site.urls(2), ROBOTSTXT_OBEY=True, **USUAL, **settings)
    assert spider.urls == site.urls(2)
    assert len(site.hits) == 3 + 2
    assert spider.seconds < 5
    assert "pushback/lost" not in spider.stats


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"RETRY_ENABLED": False}, "RETRY_ENABLED is False"),
        ({"RETRY_HTTP_CODES": [500]}, "RETRY_HTTP_CODES leaves out 429"),
        ({"AUTOTHROTTLE_ENABLED": False}, "PUSHBACK_ENABLED = False"),
        ({"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}, "raise CONCURRENT"),
        ({"DOWNLOADER_MIDDLEWARES": {type("Selenium", (), {}): 800}}, "a position above 950"),
        (
            {
                "ROBOTSTXT_OBEY": True,
                "DOWNLOADER_MIDDLEWARES": {"scrapy_pushback.RobotsMiddleware": None},
            },
            "Crawl-delay of robots.txt is not obeyed",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_named_once_with_its_fix(caplog, settings, words):
    caplog.set_level(logging.INFO, "scrapy_pushback")
    await crawl()
    await crawl(**settings)
    assert sum(words in record.message for record in caplog.records) == 1
