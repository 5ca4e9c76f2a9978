"""Run a real crawl in this process, and collect what the spider saw."""

import time
from unittest.mock import patch

from scrapy import Request, Spider, signals
from scrapy.crawler import CrawlerRunner
from scrapy.utils.asyncio import call_later
from scrapy.utils.defer import deferred_from_coro, deferred_to_future

import scrapy_pushback
from scrapy_pushback.core.startup import neighbours
from tests.support.virtual_time import is_virtual

QUIET = {"TELNETCONSOLE_ENABLED": False, "REMOTE_CONTROL_ENABLED": False}
SETTINGS = {
    **QUIET,
    "ADDONS": {"scrapy_pushback.Addon": 100},
    "AUTOTHROTTLE_START_DELAY": 0,
    "AUTOTHROTTLE_MAX_DELAY": 0.3,
    "AUTOTHROTTLE_TARGET_CONCURRENCY": 8,
}


class Recorder(Spider):
    """Fetches `targets`, each a URL or a Request."""

    name = "recorder"
    targets = ()

    def __init__(self, **attributes):
        super().__init__(**attributes)
        self.responses, self.failures, self.items, self.decisions = [], [], [], []

    @classmethod
    def from_crawler(cls, crawler, **attributes):
        spider = super().from_crawler(crawler, **attributes)
        crawler.signals.connect(spider._decided, scrapy_pushback.signals.decision_made)
        crawler.signals.connect(spider._scraped, signals.item_scraped)
        return spider

    async def start(self):
        for target in self.targets:
            yield self.request(target)

    def request(self, target):
        request = Request(target) if isinstance(target, str) else target
        return request.replace(errback=self.failed)

    def parse(self, response):
        self.responses.append(response)

    def failed(self, failure):
        self.failures.append(failure)

    def _decided(self, decision):
        self.decisions.append(decision)

    def _scraped(self, item):
        self.items.append(item)

    @property
    def urls(self):
        return sorted(response.url for response in self.responses)

    @property
    def errors(self):
        return [failure.value for failure in self.failures]

    @property
    def stats(self):
        return self.crawler.stats.get_stats()

    def decided(self, action):
        return [decision for decision in self.decisions if decision.action == action]


class Crawl:
    """A crawl that has begun. Await it for its spider, whose `seconds` say how long it took."""

    def __init__(self, targets=(), spider=Recorder, **settings):
        runner = CrawlerRunner({**SETTINGS, **settings})
        self.crawler = runner.create_crawler(spider)
        self._began = time.monotonic()
        self._ended = runner.crawl(self.crawler, targets=targets).addCallback(self._finish)

    @property
    def spider(self):
        return self.crawler.spider

    def stop(self):
        """Begin to shut down, as the first Ctrl-C does."""
        deferred_from_coro(self.crawler.stop_async())

    def _finish(self, _):
        self.spider.seconds = time.monotonic() - self._began
        return self.spider

    def __await__(self):
        # A test is an asyncio task on the virtual clock, and a Deferred on the real one.
        return (deferred_to_future(self._ended) if is_virtual() else self._ended).__await__()


def crawl_apart(targets=(), spider=Recorder, **settings):
    """Begin a crawl as if in a process of its own, with only files in common with others."""
    with patch.object(neighbours, "_THIS_PROCESS", neighbours.Neighbourhood()):
        return Crawl(targets, spider, **settings)


async def crawl(targets=(), spider=Recorder, *, stop_after=None, **settings):
    """Crawl with the package on and short delays. Return the spider."""
    running = Crawl(targets, spider, **settings)
    if stop_after is None:
        return await running
    timer = call_later(stop_after, running.stop)
    try:
        return await running
    finally:
        timer.cancel()
