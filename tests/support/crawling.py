"""Run a real crawl in this process, and collect what the spider saw."""

from scrapy import Request, Spider, signals
from scrapy.crawler import CrawlerRunner

import scrapy_pushback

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


async def crawl(targets=(), spider=Recorder, **settings):
    """Crawl with the package on and short delays. Return the spider."""
    runner = CrawlerRunner({**SETTINGS, **settings})
    crawler = runner.create_crawler(spider)
    await runner.crawl(crawler, targets=targets)
    return crawler.spider
