"""The virtual clock and network, which most other tests rely on."""

import asyncio
import socket
import time

import pytest
from scrapy import Request

from scrapy_pushback.core import clock
from tests.support.crawling import Crawl, crawl
from tests.support.models import Bucket, Flaky
from tests.support.proxies import via
from tests.support.score import STOCK, World, pages, score
from tests.support.site import HANG, RESET, Reply, closed_port, gaps
from tests.support.virtual import Web


def test_a_seed_gives_one_result_and_leaves_the_real_clock_alone():
    def arrivals(seed):
        world = World(pages(40), 3600, limits=[Bucket(0.1, 3)], faults=[Flaky(0.1, 502)])
        with Web(seed) as web:
            return [(hit.time, hit.path) for hit in web.run(score(web, world)).site.hits]

    functions = time.time, time.monotonic, time.sleep, socket.getaddrinfo
    assert arrivals(1) == arrivals(1) != arrivals(2)
    assert functions == (time.time, time.monotonic, time.sleep, socket.getaddrinfo)
    assert clock.now() == pytest.approx(time.time(), abs=5)


async def test_failures_are_those_of_the_wire(serve):
    async def errors(serve):
        urls = [serve(RESET).url(), serve(Reply(delay=5)).url(), f"http://127.0.0.1:{port}"]
        spider = await crawl(urls, RETRY_ENABLED=False, DOWNLOAD_TIMEOUT=1, **STOCK)
        return sorted(repr(type(error)) for error in spider.errors)

    port = closed_port()
    real = await errors(serve)
    with Web() as web:
        assert web.run(errors(web.serve)) == real
    assert len(set(real)) == 3


async def test_names_ports_addresses_and_proxies(web):
    shop = web.serve(host="*.example.com", address="192.0.2.7")
    admin, proxy = web.serve(HANG, host="example.org", port=8080), web.proxy()
    urls = ["https://a.example.com/", admin.url(), "http://example.org/", "http://example.net/"]
    proxied = Request("http://b.example.com/?q=1", meta={"proxy": proxy.url("")})
    spider = await crawl([*urls, proxied], RETRY_ENABLED=False)
    assert sorted((hit.host, hit.path, via(hit)) for hit in shop.hits) == [
        ("a.example.com", "/", "direct"),
        ("b.example.com", "/?q=1", proxy.host),
    ]
    assert {str(r.ip_address) for r in spider.responses} == {"192.0.2.7", proxy.address}
    assert len({type(error) for error in spider.errors}) == 3
    assert spider.seconds == pytest.approx(180, abs=6)


async def test_scrapy_keeps_its_own_delay_on_the_virtual_clock(web):
    site = web.serve()
    await crawl(site.urls(4), ADDONS={}, DOWNLOAD_DELAY=600)
    assert [300 <= gap <= 901 for gap in gaps(site.hits)] == [True] * 3


async def test_a_job_is_stopped_and_goes_on_a_day_later(web, tmp_path):
    site, settings = web.serve(), {"JOBDIR": str(tmp_path), "DOWNLOAD_DELAY": 10}
    running = Crawl(site.urls(9), **settings)
    await asyncio.sleep(35)
    running.stop()
    first = await running
    web.clock.skip(86_400)
    second = await crawl(site.urls(9), **settings)
    assert 0 < len(first.urls) < 9
    assert sorted(first.urls + second.urls) == site.urls(9)
    assert max(gaps(site.hits)) >= 86_400


async def test_the_package_sees_a_jump_only_after_a_restart(web):
    web.clock.jump(-3600)
    assert clock.now() - time.time() == pytest.approx(3600)
    web.clock.restart()
    assert clock.now() - time.time() == pytest.approx(0, abs=1e-3)


def test_a_crawl_that_never_ends_fails(web):
    web.clock.limit = 100
    with pytest.raises(TimeoutError, match="Still running"):
        web.run(crawl(web.serve().urls(3), DOWNLOAD_DELAY=1000))


async def test_the_score_counts_what_stock_scrapy_loses(web):
    urls = pages(200)
    world = World(urls, 100, limits=[Bucket(2)], broken={urls[0]: 404})
    result = await score(web, world, **STOCK)
    statuses = [hit.status for hit in result.site.pages]
    assert result.refused == statuses.count(429) / len(statuses) > 0.5
    assert result.lost == 199 - statuses.count(200) > 0
    assert result.speed == pytest.approx(statuses.count(200) / 199)
