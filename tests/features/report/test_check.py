"""`scrapy pushback check`."""

import time

import pytest

from tests.support.crawling import QUIET, crawl
from tests.support.models import FixedWindow, behind
from tests.support.site import Reply, redirect
from tests.support.virtual import Web

ROBOTS = """\
User-agent: other
Crawl-delay: 6

User-agent: *
Crawl-delay: 2
Disallow: /private

User-agent: shelfbot
Request-rate: 10/1m
Disallow: /shelf
"""
SETTINGS = """
SPIDER_MODULES = ["spiders"]
ADDONS = {"scrapy_pushback.Addon": 100}
ROBOTSTXT_OBEY = True
DOWNLOAD_DELAY = 3
FEEDS = {"items.json": {"format": "json", "overwrite": True}}
JOBDIR = "job"
PUSHBACK_OBSERVE = True
PUSHBACK_LOG = "decisions.jsonl"
HTTPCACHE_ENABLED = True
LOG_FILE = "crawl.log"
PUSHBACK_STATE = "state.sqlite3"
PUSHBACK_LIMITS = {"127.0.0.1/shelf": "10/minute; 5000/day", "127.0.0.1/cart": "1/hour"}
"""
SPIDERS = """
import scrapy

class Shelf(scrapy.Spider):
    name = "shelf"
    custom_settings = {"USER_AGENT": "ShelfBot/1.0"}
"""


@pytest.fixture
def check(pushback):
    def run(*arguments):
        result = pushback("check", *arguments, *(f"--set={name}=0" for name in QUIET))
        assert "Traceback" not in result.stderr
        lines = (line.split(":", 1) for line in result.stdout.splitlines())
        return result.returncode, {label: finding.strip() for label, finding in lines}

    return run


def test_it_uses_the_projects_settings_and_touches_nothing(serve, check, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "scrapy.cfg").write_text("[settings]\ndefault = settings")
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "spiders.py").write_text(SPIDERS)
    site = serve(robots=ROBOTS)

    status, found = check(site.url("/shelf?token=hunter2"))
    assert (status, found["Allowed"], found["URL"]) == (0, "yes", site.url("/shelf?token=***"))
    assert found["Floor"] == "3 s between requests (1 in 3 s), from DOWNLOAD_DELAY = 3"
    assert found["Not binding"] == "2 s, from robots.txt, line 5: Crawl-delay: 2"
    assert found["Scope"].startswith("127.0.0.1/shelf [limit]: at most 10 a minute and 5,000 a day")

    status, found = check(site.url("/shelf"), "--spider", "shelf")
    assert (status, found["Allowed"]) == (1, "no, robots.txt forbids it")
    assert found["Floor"].endswith("(1 in 6 s), from robots.txt, line 9: Request-rate: 10/1m")
    assert site.hits[1].headers["User-Agent"] == "ShelfBot/1.0"
    assert [hit.path for hit in site.hits] == ["/robots.txt"] * 2
    assert len(list(tmp_path.iterdir())) == 3


def test_it_gives_the_limit_that_an_earlier_crawl_learned(serve, check, tmp_path):
    site, state = serve(robots=""), str(tmp_path / "state.sqlite3")
    now = time.time()
    with Web() as web:
        web.clock.jump(now - 3600 - time.time())
        web.clock.restart()
        limited = web.serve(behind(FixedWindow(30, 60)), host=site.host)
        web.run(crawl(limited.urls(130), PUSHBACK_STATE=state, AUTOTHROTTLE_MAX_DELAY=60))
    _, found = check(site.url("/"), "--set", f"PUSHBACK_STATE={state}")
    assert f'PUSHBACK_LIMITS = {{"{site.host}": "30/minute"}}' in found["Remembered"]


PARTS = """
from pathlib import Path
from scrapy import Spider, signals

class Part:
    def __init__(self, *args, **kwargs):
        Path("ran").touch()

class Header:
    def process_request(self, request):
        request.headers["X-From"] = "the project"

def meddle(settings, priority):
    for name in ("EXTENSIONS", "ITEM_PIPELINES", "SPIDER_MIDDLEWARES"):
        for key in (name, f"{name}_BASE"):
            settings.set(key, {**settings.getdict(key), Part: 1}, priority)
    for name in (
        "STATS_CLASS", "LOG_FORMATTER", "ITEM_PROCESSOR", "DUPEFILTER_CLASS", "SCHEDULER",
        "SCHEDULER_PRIORITY_QUEUE", "SCHEDULER_MEMORY_QUEUE", "SCHEDULER_START_MEMORY_QUEUE",
    ):
        settings.set(name, Part, priority)
    for name in ("JOBDIR", "LOG_FILE", "FEED_URI", "PUSHBACK_LOG", "PUSHBACK_STATE"):
        settings.set(name, name.lower(), priority)
    settings.set("FEEDS", {"items.json": {"format": "json"}}, priority)
    settings.set("HTTPCACHE_ENABLED", True, priority)
    settings.set("DOWNLOADER_MIDDLEWARES", {Header: 500}, priority)

class Addon:
    @classmethod
    def from_crawler(cls, crawler):
        crawler.signals.connect(Part, signals.spider_closed)
        return cls()

    def update_settings(self, settings):
        meddle(settings, 100)

class Meddling(Spider):
    name = "meddling"

    @classmethod
    def update_settings(cls, settings):
        meddle(settings, 100)
"""


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ("meddle(own := BaseSettings(), 20); globals().update(own.copy_to_dict())", []),
        ("ADDONS = {'parts.Addon': 1}", []),
        ("", ["--spider", "meddling"]),
    ],
    ids=["settings.py", "add-on", "spider"],
)
def test_only_the_parts_that_download_are_run(
    serve, check, tmp_path, monkeypatch, settings, arguments
):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "scrapy.cfg").write_text("[settings]\ndefault = settings")
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "settings.py").write_text(
        "from parts import meddle\nfrom scrapy.settings import BaseSettings\n"
        f"SPIDER_MODULES = ['parts']\n{settings}"
    )
    site = serve(robots=ROBOTS)
    assert check(site.url("/private"), *arguments)[0] == 1
    assert [hit.headers["X-From"] for hit in site.hits] == ["the project"]
    assert {path.name for path in tmp_path.iterdir()} == {"scrapy.cfg", "parts.py", "settings.py"}


def test_outside_a_project_it_says_that_a_crawl_would_ignore_the_rules(serve, check):
    elsewhere = serve(robots=ROBOTS)
    site = serve(robots=redirect(elsewhere.url("/robots.txt")))
    status, found = check(site.url("/private"))
    assert status == 1
    assert found["robots.txt"] == f"{elsewhere.url('/robots.txt')} (HTTP 200)"
    assert found["Floor"].startswith("none")
    assert found["Note"].startswith("ROBOTSTXT_OBEY is off")
    assert not site.pages


def test_a_missing_file_allows_everything(serve, check):
    status, found = check(serve(robots=Reply(404, ROBOTS)).url("/private"))
    assert (status, found["Allowed"]) == (0, "yes")
    assert found["robots.txt"].endswith("(HTTP 404, no rules)")


def test_a_failing_file_is_asked_for_once(serve, check):
    site = serve(robots=503)
    status, found = check(site.url())
    assert (status, len(site.hits)) == (2, 1)
    assert found["Allowed"].startswith("unknown")
    assert "HTTP 503" in found["Allowed"]


def test_a_delay_that_would_stop_the_crawl(serve, check):
    site = serve(robots="User-agent: *\nCrawl-delay: 86400")
    assert "PUSHBACK_MAX_WAIT" in check(site.url(), "-s", "ROBOTSTXT_OBEY=1")[1]["Note"]


def test_it_needs_a_web_address(pushback):
    result = pushback("check", "file:///robots.txt")
    assert result.returncode == 2
    assert "needs an HTTP or HTTPS URL" in result.stderr
