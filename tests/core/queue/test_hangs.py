"""Nothing keeps a permit for ever. Each crawl here is stopped after an hour if it hangs."""

import asyncio
import contextlib

import pytest
from scrapy import Request
from scrapy.exceptions import CloseSpider

from scrapy_pushback.core.assembly import Core
from tests.support.crawling import Recorder, crawl
from tests.support.site import RESET, Reply, gaps

pytestmark = pytest.mark.virtual
ONE_AT_A_TIME = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1, "stop_after": 3600}


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("moment", ["waiting", "admitted", "downloading"])
async def test_a_cancelled_download_gives_its_permit_back(serve, moment, turns):
    class Impatient(Recorder):
        async def start(self):
            download, gate = self.crawler.engine.download_async, Core.of(self.crawler).gate
            await download(Request(site.url("/first")))
            task = asyncio.ensure_future(download(Request(site.url("/cancelled"))))
            await asyncio.sleep(1.1 if moment == "downloading" else 0.5)
            while moment == "admitted" and not gate.open_downloads:
                await asyncio.sleep(0)
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(BaseException):
                await task
            yield self.request(site.url("/last"))

    site = serve(Reply(delay=0.5))
    slots = {site.host: {"delay": 1, "jitter": 0, "randomize_delay": False}}
    spider = await crawl((), Impatient, DOWNLOAD_SLOTS=slots, **ONE_AT_A_TIME)
    assert spider.urls == [site.url("/last")]
    assert spider.seconds < 5


class Token:
    """Fetches a token from the page's own host, once, behind a lock."""

    def __init__(self, crawler):
        self.crawler, self.lock, self.token = crawler, asyncio.Lock(), None

    @classmethod
    def from_crawler(cls, crawler):
        return cls(crawler)

    async def fetch(self, request):
        if not request.url.endswith("/token"):
            async with self.lock:
                url = request.url.rpartition("/")[0] + "/token"
                self.token = self.token or await self.crawler.engine.download_async(Request(url))


class TokenBefore(Token):
    async def process_request(self, request):
        await self.fetch(request)


class TokenAfterAnError(Token):
    async def process_exception(self, request, exception):
        await self.fetch(request)


@pytest.mark.parametrize("middleware", [TokenBefore, TokenAfterAnError])
@pytest.mark.parametrize("place", [540, 960])
async def test_a_middleware_may_download_from_the_same_host(serve, place, middleware):
    site = serve(lambda hit: RESET if hit.path == "/1" and hit.attempt == 1 else None)
    middlewares = {middleware: place if middleware is TokenBefore else place + 20}
    spider = await crawl(
        site.urls(3), DOWNLOADER_MIDDLEWARES=middlewares, DOWNLOAD_DELAY=1, **ONE_AT_A_TIME
    )
    assert spider.urls == site.urls(3)
    assert "/token" in site.paths
    assert min(gaps(site.hits)) >= 1
    assert spider.seconds < 15
    assert "pushback/watchdog" not in spider.stats


async def test_is_blocked_may_close_the_spider(serve):
    class Giving(Recorder):
        def is_blocked(self, response):
            if response.text == "captcha":
                raise CloseSpider("banned")

    site = serve(lambda hit: "captcha" if hit.number > 2 else None)
    spider = await crawl(site.urls(20), Giving, DOWNLOAD_DELAY=1)
    assert spider.stats["finish_reason"] == "banned"
    assert (len(spider.responses), len(site.hits)) == (2, 3)


async def test_the_watchdog_reports_a_leak_and_recovers(serve, caplog):
    class Leaking(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 1:
                Core.of(self.crawler).scopes[site.host].in_flight += 1

    site = serve()
    spider = await crawl(site.urls(4), Leaking, DOWNLOAD_DELAY=1, **ONE_AT_A_TIME)
    assert (len(spider.responses), spider.stats["pushback/watchdog"]) == (4, 1)
    assert "1 in flight" in caplog.text


async def test_the_watchdog_takes_no_long_wait_for_a_hang(serve):
    class Pausing(Recorder):
        async def parse(self, response):
            self.responses.append(response)
            self.crawler.engine.pause()
            await asyncio.sleep(100)
            self.crawler.engine.unpause()

    site = serve(Reply(delay=100))
    spider = await crawl(site.urls(3), Pausing, DOWNLOAD_DELAY=300, **ONE_AT_A_TIME)
    assert len(spider.responses) == 3
    assert "pushback/watchdog" not in spider.stats
