import logging
import math

import pytest
from scrapy import Request, signals
from scrapy.exceptions import CloseSpider

from scrapy_pushback import HostUnavailable
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.scopes import registry
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
HOUR = 3600


class Until(Recorder):
    """Closes once it has `wanted` responses, however many requests still wait."""

    wanted = 10

    def parse(self, response):
        super().parse(response)
        if len(self.responses) == self.wanted:
            raise CloseSpider("enough")


async def test_waiting_hosts_stall_nobody(serve):
    held, slow = serve(slow_down(HOUR)), serve(robots=f"User-agent: *\nCrawl-delay: {HOUR}")
    broken, healthy = serve(robots=503), serve()
    urls = held.urls(100) + slow.urls(100) + broken.urls(100) + healthy.urls(10)
    spider = await crawl(urls, Until, CONCURRENT_REQUESTS=2, ROBOTSTXT_OBEY=True)
    assert spider.urls == healthy.urls(10)
    assert spider.seconds < 10
    assert (slow.pages, broken.pages, spider.errors) == ([], [], [])
    assert len(held.pages) <= 2  # those that left before the first refusal was in


async def test_a_held_image_host_does_not_stall_the_pages(serve, tmp_path):
    images, site = serve(slow_down(HOUR)), serve(Reply(delay=0.05))

    class Files(Until):
        def parse(self, response):
            super().parse(response)
            yield {"file_urls": images.urls(5, f"/{len(self.responses)}-")}

    pipeline = {"scrapy.pipelines.files.FilesPipeline": 1}
    spider = await crawl(
        site.urls(10),
        Files,
        CONCURRENT_REQUESTS=2,
        ITEM_PIPELINES=pipeline,
        FILES_STORE=str(tmp_path),
    )
    assert spider.urls == site.urls(10)
    assert spider.seconds < 10
    assert len(images.hits) == 1
    assert len(spider.items) == 9


async def test_priorities_hold_within_a_host(serve):
    site = serve()
    priorities = [100, 3, 9, 1, 7, 5]
    await crawl([Request(site.url(f"/{p}"), priority=p) for p in priorities], DOWNLOAD_DELAY=0.2)
    assert site.paths == ["/100", "/9", "/7", "/5", "/3", "/1"]


async def test_due_hosts_take_turns(serve):
    sites = [serve(Reply(delay=0.03)) for _ in range(3)]
    await crawl([url for site in sites for url in site.urls(10)], CONCURRENT_REQUESTS=1)
    assert max(site.hits[4].time for site in sites) < min(site.hits[-1].time for site in sites)


async def test_the_engine_wakes_without_its_heartbeat(serve, monkeypatch):
    monkeypatch.setattr("scrapy.core.engine.ExecutionEngine._SLOT_HEARTBEAT_INTERVAL", HOUR)
    site = serve(lambda hit: slow_down(0.5) if hit.number == 2 else None)
    spider = await crawl(site.urls(4), DOWNLOAD_DELAY=0.2)
    assert len(spider.responses) == 4
    assert spider.seconds < 10


async def test_a_lazy_start_is_not_drained(serve):
    site = serve()

    class Lazy(Until):
        made = 0

        async def start(self):
            for self.made in range(100_000):
                if self.crawler.engine.needs_backout():
                    await self.crawler.signals.wait_for(signals.scheduler_empty)
                yield Request(site.url(f"/{self.made}"))

    spider = await crawl(spider=Lazy, DOWNLOAD_DELAY=0.1)
    assert len(spider.responses) >= 10
    assert spider.made < 100


async def test_a_queue_of_the_users_own_keeps_the_pace_and_is_told_what_is_lost(serve, caplog):
    caplog.set_level(logging.INFO)
    site = serve(lambda hit: slow_down(1) if hit.number == 2 else None)
    queue = "scrapy.pqueues.ScrapyPriorityQueue"
    spider = await crawl(site.urls(5), DOWNLOAD_DELAY=0.2, SCHEDULER_PRIORITY_QUEUE=queue)
    assert spider.urls == site.urls(5)
    assert min(gaps(site.hits)) >= 0.2
    assert gaps(site.hits)[1] >= 1
    assert "one slow host can stall the others" in caplog.text


@pytest.mark.parametrize("failure", [429, slow_down(0.3), Reply(hang_up=True)])
async def test_a_hopeless_host_is_given_up(serve, failure, caplog):
    site, healthy = serve(failure), serve()
    spider = await crawl(site.urls(200) + healthy.urls(3), PUSHBACK_GIVE_UP_AFTER=1.5)
    assert spider.urls == healthy.urls(3)
    assert len(spider.failures) == 200
    assert sum(isinstance(e, HostUnavailable) and e.cause == "gave_up" for e in spider.errors) > 180
    assert max(hit.open for hit in site.hits) == 1
    assert f"Gave up on {site.host}" in caplog.text


@pytest.mark.parametrize("obey", [False, True])
async def test_a_name_that_does_not_resolve_is_never_waited_for(obey):
    urls = [f"http://nowhere.invalid/{number}" for number in range(20)]
    delays = {"AUTOTHROTTLE_START_DELAY": HOUR, "AUTOTHROTTLE_MAX_DELAY": HOUR}
    spider = await crawl(urls, ROBOTSTXT_OBEY=obey, **delays)
    assert len(spider.errors) == 20
    assert spider.seconds < 10
    assert {type(e).__name__ for e in spider.errors} <= {"CannotResolveHostError", "DNSLookupError"}


async def test_idle_hosts_are_forgotten_but_never_a_hold(serve, monkeypatch):
    monkeypatch.setattr(registry, "MAX_IDLE_SCOPES", 2)
    held, others = serve(slow_down(HOUR)), [serve() for _ in range(5)]
    urls = [site.url() for site in [held, *others]]
    spider = await crawl(urls, RETRY_ENABLED=False, CONCURRENT_REQUESTS=1)
    known = Core.of(spider.crawler).scopes
    known.forget_idle(known[held.host].held_until - 1, set)
    assert set(known.paces) == {held.host, others[-2].host, others[-1].host}
    known.forget_idle(math.inf, set)
    assert held.host not in known.paces
