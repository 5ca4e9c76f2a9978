"""The names that programs, settings files and dashboards written for release 0.1.0 rely on."""

import configparser
import inspect
import logging
from pathlib import Path

import pytest
from scrapy.commands import ScrapyCommand
from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError
from scrapy.utils.misc import load_object

import scrapy_pushback
from tests.released.shop import API, SHOP, Pages
from tests.released.support import crawl

SIGNATURES = {
    "Addon": [],
    "Addon.update_settings": ["self", "settings"],
    "CrawlFailed": ["reason"],
    "Decision": ["time", "action", "host", "cause", "reason", "url=", "seconds="],
    "HostUnavailable": ["host", "cause", "reason"],
    "Pace": ["delay", "concurrency", "in_flight", "hold"],
    "PushbackMiddleware.from_crawler": ["crawler"],
    "PushbackThrottle.from_crawler": ["crawler"],
    "RobotsMiddleware.from_crawler": ["crawler"],
    "Stream.aclose": ["self"],
    "is_resuming": ["spider"],
    "stream": ["spider", "settings=", "**"],
}
EXCEPTIONS = {
    "Blocked": HttpError,
    "CrawlFailed": Exception,
    "HostUnavailable": IgnoreRequest,
    "JobError": Exception,
    "NotRecorded": IgnoreRequest,
}
SETTINGS = {
    "PUSHBACK_ENABLED": True,
    "PUSHBACK_BLOCK_BACKOFF": True,
    "PUSHBACK_BLOCK_CODES": [403, 444],
    "PUSHBACK_GIVE_UP_AFTER": 900,
    "PUSHBACK_MAX_BLOCKED_RETRIES": 3,
    "PUSHBACK_MAX_WAIT": 7200,
    "PUSHBACK_PROXIES": None,
    "PUSHBACK_ROTATE_SESSIONS": False,
    "PUSHBACK_REPLAY": None,
    "PUSHBACK_REDIS_URL": None,
    "PUSHBACK_REDIS_NAMESPACE": "pushback",
    "PUSHBACK_LOG": None,
}
# Scrapy logs these paths, and users copy them into their settings to move or disable one.
EXTENSION = "scrapy_pushback.throttle.PushbackThrottle"
MIDDLEWARES = {
    "scrapy_pushback.recovery.middleware.RecoveryMiddleware": 10,
    "scrapy_pushback.middlewares.robots.RobotsMiddleware": 100,
    "scrapy_pushback.recovery.stock_retry.CooperativeRetryMiddleware": 550,
    "scrapy_pushback.replay.ReplayMiddleware": 901,
    "scrapy_pushback.identity.middleware.IdentityMiddleware": 949.5,
    "scrapy_pushback.middlewares.pushback.PushbackMiddleware": 950,
}


def describe(parameter):
    if parameter.kind is parameter.VAR_KEYWORD:
        return "**"
    return parameter.name + ("" if parameter.default is parameter.empty else "=")


def assert_only_gained_optional_arguments(name, released):
    first, _, attribute = name.partition(".")
    assert first in scrapy_pushback.__all__
    found = getattr(scrapy_pushback, first)
    signature = inspect.signature(getattr(found, attribute) if attribute else found)
    parameters = [describe(parameter) for parameter in signature.parameters.values()]
    assert parameters[: len(released)] == released
    assert all(added.endswith("=") for added in parameters[len(released) :])


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_arguments(name):
    assert_only_gained_optional_arguments(name, SIGNATURES[name])


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_an_exception_keeps_its_base(name):
    assert name in scrapy_pushback.__all__
    assert issubclass(getattr(scrapy_pushback, name), EXCEPTIONS[name])


def test_the_documented_modules_and_attributes_remain():
    for path in ("exceptions.Blocked", "exceptions.HostUnavailable", "replay.NotRecorded"):
        exception = getattr(scrapy_pushback, path.partition(".")[2])
        assert load_object(f"scrapy_pushback.{path}") is exception
        # Scrapy puts this path in the key of a stat.
        assert f"{exception.__module__}.{exception.__name__}" == f"scrapy_pushback.{path}"
    assert load_object("scrapy_pushback.decisions.Decision") is scrapy_pushback.Decision
    assert load_object("scrapy_pushback.signals.decision_made")
    assert {"stats", "paces", "__aiter__", "__aenter__"} <= set(dir(scrapy_pushback.Stream))


def test_the_command_keeps_its_entry_point():
    metadata = configparser.ConfigParser()
    metadata.read(Path(__file__).parents[2] / "setup.cfg")
    commands = metadata["options.entry_points"]["scrapy.commands"]
    assert "pushback = scrapy_pushback.report.command:Command" in commands.splitlines()
    assert issubclass(load_object("scrapy_pushback.report.command.Command"), ScrapyCommand)


async def test_every_setting_is_known(caplog):
    spider = await crawl(Pages, [f"{SHOP}/a"], **SETTINGS, PUSHBACK_MAX_WAITS=1)
    assert len(spider.responses) == 1
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "PUSHBACK_MAX_WAITS" in warning


@pytest.mark.parametrize("is_listed", [False, True], ids=["added", "listed"])
async def test_scrapy_logs_the_same_components(tmp_path, caplog, is_listed):
    caplog.set_level(logging.INFO)
    listed = {"ADDONS": {}, "EXTENSIONS": {EXTENSION: 0}, "DOWNLOADER_MIDDLEWARES": MIDDLEWARES}
    spider = await crawl(
        Pages,
        [f"{SHOP}/a"],
        PUSHBACK_REPLAY="auto",
        PUSHBACK_ROTATE_SESSIONS=True,
        HTTPCACHE_DIR=str(tmp_path),
        ROBOTSTXT_OBEY=True,
        **listed if is_listed else {},
    )
    assert len(spider.responses) == 1
    logged = [line.strip(" []',") for line in caplog.text.splitlines()]
    assert logged.count(EXTENSION) == 1
    assert [line for line in logged if line in MIDDLEWARES] == list(MIDDLEWARES)


# A host of its own, so that the counts don't depend on which page is answered first.
FORUM = "http://forum.example"


class Refused(Pages):
    def site(self, url):
        return {
            f"{FORUM}/blocked": (403, {}),
            f"{SHOP}/moved": (302, {"Location": "/b"}),
            f"{API}/a": (429, {"Retry-After": "9000"}),
            f"{API}/b": (429, {"Retry-After": "9000"}),
        }.get(url, (200, {}))


async def test_stats_meta_and_the_logger_keep_their_names(caplog):
    caplog.set_level(logging.INFO)
    targets = [f"{SHOP}/a", f"{SHOP}/moved", f"{FORUM}/blocked", f"{API}/a", f"{API}/b"]
    spider = await crawl(Refused, targets, PUSHBACK_MAX_BLOCKED_RETRIES=1)
    stats = spider.crawler.stats.get_stats()
    expected = {
        "pushback/answers/healthy": 2,
        "pushback/answers/hop": 1,
        "pushback/answers/blocked": 2,
        "pushback/answers/slow_down": 1,
        "pushback/retry/http_403": 1,
        "pushback/drop/http_403": 1,
        "pushback/drop/max_wait": 2,
        "pushback/drop": 3,
        "pushback/hold/retry_after": 1,
        "pushback/stop/max_wait": 1,
        "downloader/exception_type_count/scrapy_pushback.exceptions.HostUnavailable": 1,
    }
    assert {key: stats.get(key) for key in expected} == expected
    assert all(response.meta["pushback_latency"] > 0 for response in spider.responses)
    (stop,) = [r for r in caplog.records if r.getMessage().startswith("Stopped crawling")]
    assert stop.name == "scrapy_pushback.decisions"


@pytest.mark.parametrize(("meta", "sends"), [({}, 1), ({"pushback_resend": True}, 2)])
async def test_pushback_resend_is_read(meta, sends):
    class Posting(Refused):
        async def start(self):
            async for request in super().start():
                yield request.replace(method="POST", meta=meta)

    spider = await crawl(Posting, [f"{FORUM}/blocked"], PUSHBACK_MAX_BLOCKED_RETRIES=1)
    assert len(spider.hits) == sends


async def test_pushback_proxy_is_set():
    spider = await crawl(Pages, [f"{SHOP}/a"], PUSHBACK_PROXIES=["http://me:pw@proxy.example:1"])
    assert spider.responses[0].meta["pushback_proxy"] == "http://proxy.example:1"


async def test_the_features_keep_their_stats(tmp_path, redis):
    spider = await crawl(Pages, [f"{SHOP}/a"], PUSHBACK_REDIS_URL=redis.url)
    stats = spider.crawler.stats.get_stats()
    assert stats["pushback/fleet/max_workers"] == 1
    assert stats["pushback/fleet/round_trips"] > 0

    settings = {"PUSHBACK_REPLAY": "offline", "HTTPCACHE_DIR": str(tmp_path)}
    stats = (await crawl(Pages, [f"{SHOP}/a"], **settings)).crawler.stats.get_stats()
    assert stats["pushback/drop/not_recorded"] == 1
    assert stats["downloader/exception_type_count/scrapy_pushback.replay.NotRecorded"] == 1
