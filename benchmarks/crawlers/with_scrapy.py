"""One spider, with this package, with stock AutoThrottle, or with AutoThrottle observed."""

from __future__ import annotations

import time

import scrapy
from scrapy.crawler import AsyncCrawlerProcess
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.resolver import CachingThreadedResolver
from twisted.internet.defer import succeed

from benchmarks.crawlers import job as common
from benchmarks.crawlers.job import CAPTCHA, Job, report, wait_for_go

SETTINGS = {
    "CONCURRENT_REQUESTS": common.IN_FLIGHT,
    "CONCURRENT_REQUESTS_PER_DOMAIN": common.PER_HOST,
    "AUTOTHROTTLE_TARGET_CONCURRENCY": common.TARGET_CONCURRENCY,
    "AUTOTHROTTLE_START_DELAY": common.START_DELAY,
    "DOWNLOAD_DELAY": 0,
    "ROBOTSTXT_OBEY": True,
    "LOG_LEVEL": "INFO",
    "REMOTE_CONTROL_ENABLED": False,
    "TELNETCONSOLE_ENABLED": False,
}
THROTTLES = {
    "pushback": {"ADDONS": {"scrapy_pushback.Addon": 100}},
    "autothrottle": {"AUTOTHROTTLE_ENABLED": True},
    "observed": {
        "ADDONS": {"scrapy_pushback.Addon": 100},
        "AUTOTHROTTLE_ENABLED": True,
        "PUSHBACK_OBSERVE": True,
    },
}


class LoopbackResolver(CachingThreadedResolver):
    """Gives a crawl any number of hosts on one address."""

    def getHostByName(self, name, timeout=()):
        return succeed("127.0.0.1")


class ListSpider(scrapy.Spider):
    name = "list"
    job: Job

    async def start(self):
        self.delivered, self.failed = [], []
        requests = (scrapy.Request(url, errback=self.on_error) for url in self.job.urls())
        if self.job.queue_first:
            self.crawler.engine.pause()
            for request in requests:
                yield request
        await wait_for_go("scrapy-pushback" if self.job.crawler == "pushback" else "Scrapy")
        self.cpu_before = time.process_time()
        self.crawler.engine.unpause()
        for request in requests:
            yield request

    def parse(self, response):
        if CAPTCHA not in response.body:
            self.delivered.append(response.url)
        elif retry := get_retry_request(response.request, spider=self, reason="captcha"):
            yield retry  # the best that stock Scrapy offers

    def on_error(self, failure):
        self.failed.append(failure.request.url)

    def closed(self, reason):
        report(
            cpu=time.process_time() - self.cpu_before,
            reason=reason,
            delivered=self.delivered,
            failed=self.failed,
            pace_bytes=self._pace_bytes(),
        )

    def _pace_bytes(self) -> float | None:
        if self.job.crawler != "pushback":
            return None
        from benchmarks.memory import bytes_a_pace  # noqa: PLC0415 (stock must not load the package)

        return bytes_a_pace(self.crawler)


class CaptchaSpider(ListSpider):
    def is_blocked(self, response):
        return CAPTCHA in response.body


if __name__ == "__main__":
    job = Job.receive()
    process = AsyncCrawlerProcess(SETTINGS | THROTTLES[job.crawler] | job.settings)
    process.crawl(CaptchaSpider if job.captcha else ListSpider, job=job)
    process.start()
