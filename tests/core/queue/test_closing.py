"""Each wait here is an hour long, so a crawl that ends at all has cut it short."""

import signal

import pytest
from scrapy import Request

from scrapy_pushback import HostUnavailable
from tests.features.jobs.tree import lift_holds
from tests.support.crawling import Recorder, crawl
from tests.support.process import Run, wait_until
from tests.support.site import slow_down

HOUR = 3600
STOCK_QUEUE = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}


@pytest.mark.parametrize("queue", [{}, STOCK_QUEUE])
def test_ctrl_c_in_a_hold_keeps_the_waiting_requests(serve, tmp_path, queue):
    site = serve(lambda hit: slow_down(HOUR) if hit.number == 5 else None)
    settings = {"JOBDIR": "job", "DOWNLOAD_DELAY": 0.05, **queue}
    run = Run(tmp_path, site.urls(30), **settings)
    wait_until(lambda: "is pushing back" in run.log)
    run.process.send_signal(signal.SIGINT)
    assert run.wait().process.returncode == 0
    assert "ERROR" not in run.log
    lift_holds(tmp_path / "job")
    assert Run(tmp_path, [], **settings).wait().urls == sorted(site.urls(30))


def test_closing_keeps_requests_that_wait_for_robots_txt(serve, tmp_path):
    site = serve(robots=slow_down(HOUR))
    settings = {"JOBDIR": "job", "ROBOTSTXT_OBEY": True, **STOCK_QUEUE}
    Run(tmp_path, site.urls(5), CLOSESPIDER_TIMEOUT=1, **settings).wait()
    assert not site.pages
    site.robots = 404
    assert Run(tmp_path, [], ADDONS={}, **settings).wait().urls == site.urls(5)


def test_a_job_paused_by_stock_scrapy_resumes(serve, tmp_path):
    one, other = serve(), serve()
    urls = one.urls(20) + other.urls(20)
    stock = {"ADDONS": {}, "CONCURRENT_REQUESTS": 2, "CLOSESPIDER_PAGECOUNT": 6}
    paused = Run(tmp_path, urls, JOBDIR="job", DOWNLOAD_DELAY=0.1, **stock).wait()
    assert len(paused.urls) < 30
    assert Run(tmp_path, [], JOBDIR="job").wait().urls == sorted(urls)


@pytest.mark.virtual
async def test_a_download_made_inside_a_callback_fails_instead_of_spinning(serve):
    held, site = serve(slow_down(HOUR)), serve()

    class Inline(Recorder):
        async def parse(self, response):
            try:
                await self.crawler.engine.download_async(Request(held.url()))
            except HostUnavailable as error:
                self.items.append(error.cause)

    spider = await crawl([site.url()], Inline, CLOSESPIDER_TIMEOUT=2)
    assert spider.items == ["closing"]
    assert spider.seconds < 10
