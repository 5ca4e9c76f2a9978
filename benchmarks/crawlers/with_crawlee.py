"""Crawlee's HTTP crawler, with its ThrottlingRequestManager."""

import asyncio

from crawlee import ConcurrencySettings, service_locator
from crawlee.crawlers import HttpCrawler
from crawlee.errors import RequestThrottledError
from crawlee.http_clients import ImpitHttpClient
from crawlee.request_loaders import ThrottlingRequestManager
from crawlee.storage_clients import MemoryStorageClient
from crawlee.storages import RequestQueue

from benchmarks.crawlers.job import CAPTCHA, IN_FLIGHT, PER_HOST, Job, wait_for_go


async def crawl(job):
    service_locator.set_storage_client(MemoryStorageClient())
    manager = ThrottlingRequestManager(
        await RequestQueue.open(), domains=job.roots, request_manager_opener=RequestQueue.open
    )

    async def handle(context):
        if CAPTCHA in await context.http_response.read():
            manager.record_domain_delay(context.request.url)
            raise RequestThrottledError("captcha")

    # It has no limit for each host. The least is set too, or a busy machine would scale it down.
    in_flight = min(IN_FLIGHT, PER_HOST * len(job.roots))
    crawler = HttpCrawler(
        request_manager=manager,
        request_handler=handle,
        http_client=ImpitHttpClient(browser=None),
        respect_robots_txt_file=True,
        concurrency_settings=ConcurrencySettings(
            min_concurrency=in_flight, desired_concurrency=in_flight, max_concurrency=in_flight
        ),
    )
    await manager.add_requests(list(job.urls()), wait_for_all_requests_to_be_added=True)
    await wait_for_go("crawlee")
    # Only URLs given to the crawler itself make it read robots.txt before it sends anything.
    await crawler.run([root + job.paths()[0] for root in job.roots])


if __name__ == "__main__":
    asyncio.run(crawl(Job.receive()))
