"""Scrapling's spider, with its AutoThrottle on."""

import logging

from scrapling.fetchers import FetcherSession
from scrapling.spiders import Request, Spider

from benchmarks.crawlers import job as common
from benchmarks.crawlers.job import CAPTCHA, Job, wait_for_go


class ListSpider(Spider):
    name = "list"
    robots_txt_obey = True
    concurrent_requests = common.IN_FLIGHT
    concurrent_requests_per_domain = common.PER_HOST
    autothrottle_enabled = True
    autothrottle_start_delay = common.START_DELAY
    autothrottle_target_concurrency = common.TARGET_CONCURRENCY
    logging_level = logging.WARNING

    def __init__(self, job):
        super().__init__()
        self.job = job

    def configure_sessions(self, manager):
        # By default it refuses a redirect to a loopback address.
        session = FetcherSession(impersonate=None, stealthy_headers=False, follow_redirects=True)
        manager.add("plain", session)

    async def start_requests(self):
        for url in self.job.urls():
            yield Request(url)
        await wait_for_go("scrapling")

    async def is_blocked(self, response):
        return CAPTCHA in response.body or await super().is_blocked(response)

    async def parse(self, response):
        yield None


if __name__ == "__main__":
    ListSpider(Job.receive()).start()
