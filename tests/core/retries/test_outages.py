import socket
import time

import pytest
from scrapy import Request
from twisted.internet import error

from tests.support.crawling import crawl
from tests.support.site import HANG

pytestmark = pytest.mark.virtual


@pytest.fixture
def cut(web, monkeypatch):
    """Take our DNS, or with another `fault` our network, down for some seconds."""

    def cut(seconds, after=0, fault=error.DNSLookupError):
        began, connect, resolve = time.monotonic() + after, web.connect, web.resolve

        def unless_down(function, failure):
            def call(argument):
                if began <= time.monotonic() < began + seconds:
                    raise failure
                return function(argument)

            return call

        monkeypatch.setattr(web, "connect", unless_down(connect, fault))
        monkeypatch.setattr(web, "resolve", unless_down(resolve, socket.gaierror))

    return cut


def pages(hosts, each=2):
    return [f"http://{host}.example.com/{page}" for page in range(each) for host in range(hosts)]


@pytest.mark.parametrize(
    ("seconds", "after", "retries"),
    [(6, 0, True), (6, 0.5, False), (45, 0, False), (90, 0.5, True)],
)
async def test_a_dns_outage_loses_nothing(web, cut, seconds, after, retries):
    web.serve(host="*.example.com")
    cut(seconds, after)
    spider = await crawl(pages(6), DOWNLOAD_DELAY=1, ROBOTSTXT_OBEY=retries, RETRY_ENABLED=retries)
    assert spider.urls == sorted(pages(6))
    assert seconds < spider.seconds < seconds + 40


async def test_a_network_outage_loses_nothing(web, cut):
    web.serve(host="*.example.com")
    cut(90, 0.5, error.NoRouteError)
    spider = await crawl(pages(6), DOWNLOAD_DELAY=1)
    assert spider.urls == sorted(pages(6))


async def test_a_job_that_is_resumed_while_dns_is_down_waits(web, cut, tmp_path, caplog):
    urls = web.serve(host="shop.example.com").urls(12)
    first = await crawl(urls, JOBDIR=tmp_path, DOWNLOAD_DELAY=1, stop_after=5)
    cut(50)
    second = await crawl(urls, JOBDIR=tmp_path, stop_after=30)
    third = await crawl(urls, JOBDIR=tmp_path)
    assert (second.urls, second.failures) == ([], [])
    assert sorted(first.urls + third.urls) == sorted(urls)
    assert "DNS seems to be down" in caplog.text


async def test_an_outage_that_outlasts_the_wait_leaves_its_requests_to_the_next_run(
    web, cut, tmp_path
):
    urls = web.serve(host="shop.example.com").urls(10)
    cut(500, after=3)
    first = await crawl(urls, JOBDIR=tmp_path, DOWNLOAD_DELAY=1, PUSHBACK_GIVE_UP_AFTER=100)
    assert first.stats["pushback/lost/network"] == 10 - len(first.urls) > 0
    assert first.seconds < 200
    web.clock.skip(500)
    assert sorted(first.urls + (await crawl(urls, JOBDIR=tmp_path)).urls) == urls


@pytest.mark.parametrize(("dead", "seconds"), [(1, 3), (8, 20)])
async def test_dead_names_fail_fast(web, dead, seconds):
    web.serve(host="*.example.com")
    names = [f"http://{number}.gone.test/" for number in range(dead)]
    spider = await crawl(pages(10) + names)
    assert (len(spider.urls), spider.stats["pushback/lost/dns"]) == (20, dead)
    assert spider.seconds < seconds


async def test_a_post_that_timed_out_is_not_sent_again_for_an_outage(web):
    site = web.serve(lambda hit: HANG if hit.elapsed < 40 else None, host="*.example.com")
    posts = [Request(url, method="POST") for url in pages(6, each=1)]
    gets = [url + "/get" for url in pages(6, each=1)]
    spider = await crawl(posts + gets, DOWNLOAD_TIMEOUT=2, RETRY_TIMES=0)
    assert spider.decided("hold")[0].cause == "network"
    assert sum(hit.method == "POST" for hit in site.hits) == 6
