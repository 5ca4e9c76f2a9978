import logging

import pytest
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware

from tests.support.crawling import Recorder, crawl
from tests.support.process import Run
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual
BY_HAND = {
    "ADDONS": {},
    "EXTENSIONS": {"scrapy_pushback.PushbackThrottle": 0},
    "DOWNLOADER_MIDDLEWARES": {
        "scrapy_pushback.RobotsMiddleware": 100,
        "scrapy_pushback.PushbackMiddleware": 950,
    },
}
DELAYED = "User-agent: *\nCrawl-delay: 0.3\nDisallow: /private"


def middlewares(spider):
    return [type(each) for each in spider.crawler.engine.downloader.middleware.middlewares]


async def test_both_ways_to_set_up_are_the_same(serve):
    site = serve(robots=DELAYED)
    spiders = [await crawl(site.urls(2), ROBOTSTXT_OBEY=True, **way) for way in ({}, BY_HAND)]
    assert middlewares(spiders[0]) == middlewares(spiders[1])
    assert RobotsTxtMiddleware not in middlewares(spiders[0])
    assert [hit.path for hit in site.hits].count("/robots.txt") == 2
    assert min(gaps(site.hits[3:])) >= 0.3


async def test_a_spider_that_replaces_the_middlewares_is_still_paced(serve):
    class Replacing(Recorder):
        custom_settings = {"DOWNLOADER_MIDDLEWARES": {}}

    site = serve(robots=DELAYED)
    await crawl(site.urls(3), Replacing, ROBOTSTXT_OBEY=True, **BY_HAND)
    assert len(site.pages) == 3
    assert min(gaps(site.hits)) >= 0.3


@pytest.mark.parametrize("way", [{}, BY_HAND])
async def test_switched_off_it_is_stock_scrapy(serve, way):
    site = serve(403)
    stock = await crawl([site.url()], ADDONS={}, ROBOTSTXT_OBEY=True)
    off = await crawl([site.url()], PUSHBACK_ENABLED="False", ROBOTSTXT_OBEY=True, **way)
    assert middlewares(off) == middlewares(stock)
    assert len(site.pages) == 2
    assert not [key for key in off.stats if key.startswith("pushback")]


@pytest.mark.parametrize("place", [-1, 1])
async def test_autothrottle_steps_aside(serve, caplog, place):
    caplog.set_level(logging.INFO)
    site = serve()
    await crawl(
        site.urls(3),
        EXTENSIONS={"scrapy_pushback.PushbackThrottle": place},
        AUTOTHROTTLE_ENABLED=True,
        AUTOTHROTTLE_DEBUG=True,
    )
    lines = [record for record in caplog.records if record.getMessage().startswith("slot: ")]
    assert [record.name.split(".")[0] for record in lines] == ["scrapy_pushback"] * 3


async def test_middlewares_without_the_extension_name_the_fix():
    with pytest.raises(ValueError, match=r"PushbackThrottle.*EXTENSIONS"):
        await crawl(**{**BY_HAND, "EXTENSIONS": {}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PUSHBACK_ENABLED", "maybe"),
        ("PUSHBACK_BLOCK_BACKOFF", "sometimes"),
        ("PUSHBACK_BLOCK_CODES", "403,teapot"),
        ("PUSHBACK_BLOCK_CODES", [200]),
        ("PUSHBACK_MAX_WAIT", "2h"),
        ("PUSHBACK_MAX_WAIT", "nan"),
        ("PUSHBACK_GIVE_UP_AFTER", 0),
        ("PUSHBACK_MAX_BLOCKED_RETRIES", -1),
        ("PUSHBACK_MAX_BLOCKED_RETRIES", 1.5),
        ("AUTOTHROTTLE_TARGET_CONCURRENCY", 0),
        ("DOWNLOAD_DELAY", -1),
        ("CONCURRENT_REQUESTS_PER_DOMAIN", 0),
        ("DOWNLOAD_SLOTS", {"example.com": {"delay": "slow"}}),
        ("DOWNLOAD_SLOTS", {"example.com": 3}),
        ("DOWNLOADER_MIDDLEWARES", {"scrapy_pushback.PushbackMiddleware": 543}),
        ("DOWNLOADER_MIDDLEWARES", {"scrapy_pushback.PushbackMiddleware": None}),
    ],
)
async def test_a_bad_value_stops_the_crawl_with_the_fix(name, value):
    with pytest.raises(ValueError, match=rf"(?i)^{name}.* set "):
        await crawl(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DOWNLOAD_DELAY", None),
        *((f"PUSHBACK_{name}", "None") for name in ("PROXIES", "REDIS_URL", "LIMITS", "MAX_WAIT")),
    ],
)
async def test_none_leaves_a_setting_unset(serve, name, value):
    assert len((await crawl([serve().url()], **{name: value})).responses) == 1


async def test_a_misspelt_key_of_a_slot_is_pointed_out(caplog):
    await crawl(DOWNLOAD_SLOTS={"example.com": {"dealy": 2}})
    assert "Did you mean 'delay'?" in caplog.text


async def test_start_up_states_the_pace_and_points_out_a_typo(caplog):
    caplog.set_level(logging.INFO)
    await crawl(DOWNLOAD_DELAY="1.5", PUSHBACK_MAX_WAITS=3)
    assert caplog.text.count("Pace: each host's delay is at least 1.5 s") == 1
    assert "Did you mean PUSHBACK_MAX_WAIT?" in caplog.text


@pytest.mark.parametrize(
    "loop",
    [
        {},
        {
            "TWISTED_REACTOR": "twisted.internet.selectreactor.SelectReactor",
            "FORCE_CRAWLER_PROCESS": 1,
        },
        {"TWISTED_REACTOR_ENABLED": False},
    ],
    ids=["asyncio", "twisted", "reactorless"],
)
@pytest.mark.wire
def test_every_event_loop_with_settings_as_strings(serve, tmp_path, loop):
    def respond(hit):
        return {2: slow_down(1), 4: 418}.get(hit.number)

    site = serve(respond, robots=DELAYED + "\n# padding" * 5000)
    urls = [*site.urls(4), site.url("/private")]
    run = Run(tmp_path, urls, ROBOTSTXT_OBEY=True, PUSHBACK_BLOCK_CODES="403,418", **loop).wait()
    assert run.urls == site.urls(4)
    assert min(gaps(site.hits)) >= 0.3
    assert gaps(site.pages)[1] >= 1
    assert "ERROR" not in run.log
