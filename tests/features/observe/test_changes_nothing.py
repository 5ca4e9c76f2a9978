"""An observed crawl is stock Scrapy's, to the server and to the project.

For other seeds than the usual few, give a range: PROJECT_SEEDS=0-999 pytest tests/features/observe
"""

import asyncio
import itertools
import logging
import os

import pytest
from scrapy import Request
from scrapy.exceptions import CloseSpider

import scrapy_pushback
from scrapy_pushback.features.observe.hosts import Host
from scrapy_pushback.features.observe.stock_ledger import StockLedger
from scrapy_pushback.features.report.stock_sampler import StockSampler
from tests.projects.random_projects import ADDONS, crawl_with, draw_project, run
from tests.projects.random_sites import FORBIDDEN_PAGE, HOST, draw_shop
from tests.projects.test_random_projects import false_accounts
from tests.support.crawling import Crawl, Recorder, crawl
from tests.support.models import Bucket, behind
from tests.support.site import closed_port
from tests.support.virtual import Web

FIRST_SEED, LAST_SEED = map(int, os.environ.get("PROJECT_SEEDS", "0-14").split("-"))
OBSERVE = {"ADDONS": ADDONS, "PUSHBACK_OBSERVE": True}
# These are read from the real clock or the real process, or count our own lines too.
INCOMPARABLE = ("pushback/", "memusage/", "start_time", "finish_time", "elapsed_time", "log_count/")
RATES = ("items_per_minute", "responses_per_minute")

pytestmark = pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")


class Deadline(float):
    def __new__(cls, when, order):
        deadline = super().__new__(cls, when)
        deadline.key = round(when, 7), order
        return deadline

    def __lt__(self, other):
        return self.key < other.key if isinstance(other, Deadline) else float(self) < other


@pytest.fixture(autouse=True)
def timers_that_tie_fire_in_order(monkeypatch):
    """Only virtual timers tie exactly, and asyncio orders those by what else is pending."""
    call_at, order = asyncio.BaseEventLoop.call_at, itertools.count()

    def in_order(loop, when, *arguments, **options):
        return call_at(loop, Deadline(when, next(order)), *arguments, **options)

    monkeypatch.setattr(asyncio.BaseEventLoop, "call_at", in_order)


class Near(float):
    """Each pass of the virtual event loop takes 10 microseconds, those for our own timers too."""

    def __eq__(self, other):
        return abs(self - other) < 0.001


def all_that_shows(spider, hits):
    def plain(meta):
        return {k: Near(v) if isinstance(v, float) else repr(v) for k, v in meta.items()}

    stats = spider.stats
    return {
        "hits": [(Near(h.elapsed), h.method, h.path, h.headers, h.body) for h in hits],
        "items": spider.items,
        "responses": [(r.url, r.status, r.flags, plain(r.meta)) for r in spider.responses],
        "failures": [(f.request.url, f.type, plain(f.request.meta)) for f in spider.failures],
        "stats": {k: stats[k] for k in stats if not k.startswith(INCOMPARABLE + RATES)},
        "errors": stats.get("log_count/ERROR"),
    }


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_a_random_project_runs_as_it_did_and_its_losses_are_counted(seed, tmp_path):
    project, shop = draw_project(seed), draw_shop(seed)
    stock_runs = run(project, shop, tmp_path / "stock")
    log = tmp_path / "log.jsonl"
    observed_runs = run(project, shop, tmp_path / "observed", **OBSERVE, PUSHBACK_LOG=log)
    for stock, observed in zip(stock_runs, observed_runs, strict=True):
        shown = all_that_shows(observed, observed.server.hits)
        assert shown == all_that_shows(stock, stock.server.hits), f"{project}\n{shop}"
        assert "pushback/observer_error" not in observed.stats
        # Stock Scrapy sends a forbidden page that waited for robots.txt, and so may lose it.
        was_sent = ("page", FORBIDDEN_PAGE) in stock.server.answers
        excused = f"falsely counted as lost: http://{HOST}/pages/{FORBIDDEN_PAGE}," * was_sent
        faults = [each for each in false_accounts(observed) if not each.startswith(excused or "-")]
        assert not faults, f"{project}\n{shop}"


def crawl_limited_site(spider=Recorder, **settings):
    """Return the spider, and all that shows of its crawl."""
    with Web() as web:
        robots = "User-agent: *\nCrawl-delay: 2\nDisallow: /29"
        site = web.serve(behind(Bucket(2, burst=3)), robots=robots)
        settings = {"ROBOTSTXT_OBEY": True, "DOWNLOAD_DELAY": 0.1, **settings}
        targets = [*site.urls(30), Request(site.url("/late"), meta={"pushback_delay": 60})]
        spider = web.run(crawl_with(settings, spider, targets=targets))
        return spider, all_that_shows(spider, site.hits)


def our_lines(caplog, level):
    ours = (each for each in caplog.records if each.name.startswith("scrapy_pushback"))
    return [each.getMessage() for each in ours if each.levelno == level]


@pytest.mark.parametrize("switch", [OBSERVE, {"ADDONS": ADDONS, "PUSHBACK_ENABLED": False}])
def test_middlewares_that_are_listed_by_hand_give_way_to_scrapys(switch):
    middlewares = {
        "scrapy.downloadermiddlewares.robotstxt.RobotsTxtMiddleware": None,
        "scrapy.downloadermiddlewares.retry.RetryMiddleware": None,
        "scrapy_pushback.RobotsMiddleware": 100,
        "scrapy_pushback.recovery.stock_retry.CooperativeRetryMiddleware": 550,
        "scrapy_pushback.recovery.middleware.RecoveryMiddleware": 10,
        "scrapy_pushback.identity.middleware.IdentityMiddleware": 740,
        "scrapy_pushback.replay.ReplayMiddleware": 940,
        "scrapy_pushback.PushbackMiddleware": 950,
    }
    blocked = {"scrapy_pushback.recovery.middleware.BlockedMiddleware": 49}
    by_hand = {"DOWNLOADER_MIDDLEWARES": middlewares, "SPIDER_MIDDLEWARES": blocked}
    assert crawl_limited_site(**switch, **by_hand)[1] == crawl_limited_site()[1]


def test_our_other_settings_do_nothing_and_one_line_says_so(tmp_path, caplog):
    idle = {
        "PUSHBACK_PROXIES": ["http://user:secret@proxy.example.com:8080"],
        "PUSHBACK_REPLAY": "offline",
        "PUSHBACK_REDIS_URL": f"redis://:secret@127.0.0.1:{closed_port()}",
        "PUSHBACK_LIMITS": {"10.0.0.1": "1/minute"},
        "PUSHBACK_STATE": str(tmp_path / "state.db"),
        "PUSHBACK_MAX_LOST": 0,
        "PUSHBACK_RETRY_LOST": True,
    }
    spider, shown = crawl_limited_site(**OBSERVE, **idle, PUSHBACK_ROTATE_SESSIONS="0")
    assert shown == crawl_limited_site()[1]
    assert spider.stats["pushback/lost"] > 0
    (line,) = our_lines(caplog, logging.WARNING)
    assert set(line.partition("meanwhile: ")[2].split(", ")) == set(idle)
    assert list(tmp_path.iterdir()) == []


def test_steering_does_nothing():
    class Steering(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if throttle := self.crawler.get_extension(scrapy_pushback.PushbackThrottle):
                throttle.hold("10.0.0.1", 60)
                throttle.set_limit("10.0.0.1", "1/minute")
                assert throttle.paces() == {}

    assert crawl_limited_site(Steering, **OBSERVE)[1] == crawl_limited_site(Steering)[1]


def raises(spider, response):
    raise RuntimeError


def closes(spider, response):
    raise CloseSpider


def edits(spider, response):
    response.flags.append("seen")


async def never_returns(spider, response):
    await asyncio.sleep(1e6)


@pytest.mark.parametrize("hook", [raises, closes, edits, never_returns])
def test_the_spiders_hook_cannot_disturb_the_crawl(hook, caplog):
    spider = type("Hooked", (Recorder,), {"is_blocked": hook})
    assert crawl_limited_site(spider, **OBSERVE)[1] == crawl_limited_site(spider)[1]
    assert len(our_lines(caplog, logging.WARNING)) == (hook is raises)


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        *((StockLedger, name) for name in ("open", "enqueued", "dequeued", "fetching", "fetched")),
        *((StockLedger, name) for name in ("judged", "wants_retry", "ended", "closing")),
        (Host, "sent"),
        (Host, "judged"),
        (StockSampler, "tick"),
        (StockSampler, "log_table"),
    ],
)
def test_a_bug_of_ours_cannot_disturb_the_crawl(owner, method, monkeypatch, caplog):
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    spider, shown = crawl_limited_site(**OBSERVE)
    assert shown == crawl_limited_site()[1]
    assert spider.stats["pushback/observer_error"] > 0
    assert "Observing has failed" in our_lines(caplog, logging.WARNING)[0]


@pytest.mark.parametrize(
    "bad", [{"PUSHBACK_LOG": "/"}, {"PUSHBACK_METRICS_PORT": "x"}, {"PUSHBACK_BLOCK_CODES": "x"}]
)
def test_a_bad_setting_is_named_and_the_crawl_goes_on(bad, caplog):
    assert crawl_limited_site(**OBSERVE, **bad)[1] == crawl_limited_site()[1]
    (line,) = our_lines(caplog, logging.WARNING)
    assert next(iter(bad)) in line


@pytest.mark.virtual
async def test_a_log_that_cannot_be_written_is_no_error(serve, tmp_path, caplog):
    log = tmp_path / "log.jsonl"
    running = Crawl(serve().urls(5), **OBSERVE, PUSHBACK_LOG=log, DOWNLOAD_DELAY=1)
    await asyncio.sleep(1)
    log.unlink()
    log.mkdir()
    assert "log_count/ERROR" not in (await running).stats
    assert "losing records" in our_lines(caplog, logging.WARNING)[0]


@pytest.mark.virtual
@pytest.mark.parametrize("first", [{"ADDONS": {}}, OBSERVE, {}], ids=["stock", "observed", "on"])
async def test_a_job_goes_on_in_scrapys_own_files(serve, tmp_path, first):
    site = serve()
    job = {"JOBDIR": str(tmp_path), "DOWNLOAD_DELAY": 1, "CONCURRENT_REQUESTS": 1}
    await crawl(site.urls(30), stop_after=5, **job, **first)
    observed = await crawl(stop_after=5, **job, **OBSERVE)
    assert observed.responses
    assert observed.stats["pushback/requests/unfinished"] == 30 - len(site.pages) > 0
    assert "pushback/requests/unaccounted" not in observed.stats
    await crawl(**job, ADDONS={})
    assert sorted(site.paths) == sorted(f"/{number}" for number in range(30))
    assert any("sqlite" in path.name for path in tmp_path.iterdir()) == (not first)
