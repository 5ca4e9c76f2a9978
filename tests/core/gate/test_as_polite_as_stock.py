"""Every way of slowing down that stock Scrapy honours."""

import pytest
from scrapy import Request
from scrapy.core.downloader import Downloader
from scrapy.extensions.throttle import AutoThrottle

from scrapy_pushback.core.gate.gate import Gate
from tests.support import crawling
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(
    "spellings",
    [
        ["shop.example", "SHOP.Example", "shop.example.", "ann@shop.example:80"],
        ["bücher.example", "BÜCHER.example", "xn--bcher-kva.example."],
    ],
)
async def test_a_host_is_one_host_however_it_is_spelled(web, spellings):
    site = web.serve(host="*")
    urls = [f"http://{host}/{n}/{k}" for n, host in enumerate(spellings) for k in range(2)]
    slots = {spellings[1]: {"delay": 1}}
    await crawl(urls, DOWNLOAD_SLOTS=slots, ROBOTSTXT_OBEY=True)
    assert len(site.hits) == len(urls) + 1
    assert min(gaps(site.hits)) >= 1


@pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
async def test_concurrent_requests_per_ip_makes_the_address_the_slot(web):
    site, other = web.serve(Reply(delay=0.6), host="*.shop.example"), web.serve()
    urls = [f"http://s{n % 5}.shop.example/{n}" for n in range(15)] + other.urls(2)
    await crawl(urls, CONCURRENT_REQUESTS_PER_IP=1, DOWNLOAD_DELAY=0.4)
    assert len(site.hits) == 15
    assert min(gaps(site.hits)) >= 0.6
    assert other.hits[-1].elapsed < 1


async def test_a_delay_that_the_spider_gives_scrapys_slot_is_kept(serve):
    class Careful(Recorder):
        def parse(self, response):
            self.responses.append(response)
            slot = self.crawler.engine.downloader.slots[response.meta["download_slot"]]
            if len(self.responses) == 3:
                slot.delay *= 10

    site = serve()
    await crawl(site.urls(8), Careful, DOWNLOAD_DELAY=0.1)
    assert max(gaps(site.hits)[:2]) < 0.2
    assert min(gaps(site.hits)[2:]) >= 1


async def test_a_concurrency_that_the_spider_gives_scrapys_slot_is_kept(serve):
    class Careful(Recorder):
        def parse(self, response):
            self.crawler.engine.downloader.slots[response.meta["download_slot"]].concurrency = 1

    site = serve(Reply(delay=1))
    await crawl(site.urls(16), Careful)
    # Scrapy 2.14 runs a callback a moment late, by when a few more requests have gone.
    assert max(hit.open for hit in site.hits[8:]) == 1


@pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
async def test_a_spiders_download_delay_is_kept_beside_the_jitter_setting(serve):
    class Slow(Recorder):
        download_delay = 1

    site = serve()
    await crawl(site.urls(4), Slow, DOWNLOAD_DELAY_JITTER=0.1)
    assert min(gaps(site.hits)) >= 1


ONE_A_HOST = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1}


class Cautious(AutoThrottle):
    def _adjust_delay(self, slot, latency, response):
        slot.delay = 2


class OneSlot(Downloader):
    def get_slot_key(self, request):
        return "shared"


class OneAtATime(Downloader):
    def needs_backout(self):
        return bool(self.active)


class LateSlot:
    def process_request(self, request):
        request.meta["download_slot"] = "shared"


class Tampering(Recorder):
    async def start(self):
        self.settings["TAMPER"](self.crawler.engine.downloader)
        for target in self.targets:
            yield self.request(target)


@pytest.mark.parametrize(
    "way",
    [
        {"EXTENSIONS": {Cautious: 0}, "AUTOTHROTTLE_ENABLED": True, **ONE_A_HOST},
        {"DOWNLOADER": OneSlot},
        {"DOWNLOADER": OneAtATime},
        {"DOWNLOADER_MIDDLEWARES": {LateSlot: 990}},
        {"TAMPER": lambda downloader: setattr(downloader, "total_concurrency", 1)},
        {"TAMPER": lambda d: d.per_slot_settings.update({"a.example": {"delay": 2}})},
    ],
)
async def test_other_ways_of_slowing_down_are_honoured(web, way):
    web.serve(Reply(delay=0.5), host="*")
    urls = [f"http://{host}.example/{n}" for n in range(8) for host in "ab"]
    settings = {"TAMPER": bool, "DOWNLOAD_SLOTS": {"shared": {"delay": 1}}, **way}
    stock = await crawl(urls, Tampering, ADDONS={}, **settings)
    ours = await crawl(urls, Tampering, **settings)
    assert len(ours.responses) == 16
    assert ours.seconds >= 0.75 * stock.seconds > 5


async def test_a_plugin_that_clears_a_slots_delay_does_not_undercut_the_setting(serve):
    class Hasty(Recorder):
        def parse(self, response):
            self.crawler.engine.downloader.slots[response.meta["download_slot"]].delay = 0

    site = serve()
    await crawl(site.urls(4), Hasty, DOWNLOAD_DELAY=1)
    assert min(gaps(site.hits)) >= 1


async def test_many_slots_keep_one_crawl_delay_at_a_flat_cost(serve, monkeypatch):
    looks, due = [], Gate.due
    monkeypatch.setattr(Gate, "due", lambda *parts: looks.append(1) or due(*parts))
    site = serve(robots="User-agent: *\nCrawl-delay: 0.2")
    requests = [Request(url, meta={"download_slot": url}) for url in site.urls(300)]
    await crawl(requests, ROBOTSTXT_OBEY=True)
    assert len(site.pages) == 300
    assert min(gaps(site.hits)) >= 0.2
    assert len(looks) < 30 * 300


async def test_slots_wait_for_a_crawl_delay_in_the_scheduler(serve):
    class Watchful(Recorder):
        in_downloader = ()

        def parse(self, response):
            self.in_downloader += (len(self.crawler.engine.downloader.active),)

    site = serve(robots="User-agent: *\nCrawl-delay: 0.2")
    requests = [Request(url, meta={"download_slot": url}) for url in site.urls(300)]
    spider = await crawl(requests, Watchful, ROBOTSTXT_OBEY=True)
    # The first requests have left the scheduler before the delay is known.
    assert max(spider.in_downloader[200:]) <= 1


async def test_a_project_without_a_target_keeps_stocks_mean_gap(serve, monkeypatch):
    monkeypatch.setattr(crawling, "SETTINGS", crawling.QUIET)
    seconds = []
    for addons in ({}, {"scrapy_pushback.Addon": 100}):
        site = serve()
        await crawl(site.urls(300), ADDONS=addons, DOWNLOAD_DELAY=1)
        seconds.append(sum(gaps(site.hits)))
    assert seconds[1] == pytest.approx(seconds[0], rel=0.05)
