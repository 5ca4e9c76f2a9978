"""Limiters that belong to several hosts, or to a part of one."""

import asyncio
import random

import pytest

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from tests.support.crawling import Recorder, crawl
from tests.support.models import CAPTCHA, Bucket, Each, behind
from tests.support.score import BUDGET, World, pages, score

pytestmark = pytest.mark.virtual


def spread(hosts, count):
    return [f"http://{hosts[n % len(hosts)]}/{n}" for n in range(count)]


def subdomains(count):
    return [f"s{n}.shop.example" for n in range(count)]


def last_hit(result, host):
    return max(hit.elapsed for hit in result.site.pages if hit.host == host)


@pytest.mark.parametrize(
    ("hosts", "refusal", "group"),
    [
        (subdomains(12), 429, "*.shop.example [group]"),
        pytest.param(subdomains(90), 503, "*.shop.example [group]", marks=pytest.mark.slow),
        pytest.param(subdomains(6), CAPTCHA, "*.shop.example [group]", marks=pytest.mark.slow),
        pytest.param(
            [f"shop{n}.example" for n in range(12)], 429, "10.0.0.1 [group]", marks=pytest.mark.slow
        ),
    ],
)
async def test_hosts_that_are_refused_together_learn_one_limit(web, hosts, refusal, group):
    result = await score(web, World(spread(hosts, 900), 900 / 6, [Bucket(6, 4, refusal)]))
    assert (result.lost, result.spider.decided("scope")[0].host) == (0, group)
    assert result.speed >= 0.75
    assert result.refused <= 0.07


@pytest.mark.parametrize("hosts", [subdomains(4), [f"shop{n}.example" for n in range(4)]])
@pytest.mark.slow
async def test_siblings_and_neighbours_with_limits_of_their_own_keep_their_speed(web, hosts):
    rates = dict(zip(hosts, [1, 1.5, 2.5, 4], strict=True))
    urls = [url for host, rate in rates.items() for url in pages(int(90 * rate), host)]
    limiter = Each(lambda hit: hit.host, lambda host: Bucket(rates[host], 3))
    result = await score(web, World(urls, 90, [limiter]))
    assert not result.lost
    assert result.speed >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "burst"), [(2, 3), (2.2, 3), (2.5, 2)])
async def test_a_sibling_outside_the_shared_limiter_is_let_go(web, rate, burst):
    shared = Bucket(rate, burst)
    urls = spread(subdomains(8), 300) + pages(300, "static.shop.example")
    limiter = Each(lambda hit: hit.host, lambda host: None if "static" in host else shared)
    result = await score(web, World(urls, 150, [limiter]))
    assert not result.lost
    assert last_hit(result, "static.shop.example") < 100


async def test_dead_subdomains_do_not_hold_a_healthy_one_back(web):
    dead = spread(subdomains(3), 30)
    world = World(dead + pages(200, "www.shop.example"), 10, broken=dict.fromkeys(dead, 503))
    result = await score(web, world)
    assert not result.lost
    assert last_hit(result, "www.shop.example") < 45


async def test_a_limited_section_does_not_slow_the_rest_of_its_site(web):
    urls = pages(60, prefix="/en/search/") + pages(540, prefix="/en/book/")
    random.Random(1).shuffle(urls)
    limiter = Each(lambda hit: "search" in hit.path, {True: Bucket(0.5, 2)}.get)
    result = await score(web, World(urls, 120, [limiter], latency=0.2))
    (found,) = result.spider.decided("scope")
    assert (found.host, result.lost) == ("shop.example.com [path /en/search]", 0)
    assert max(hit.elapsed for hit in result.site.pages if "book" in hit.path) < 60
    assert result.refused <= 0.03


async def test_a_dissolved_group_gives_its_members_their_own_limits_back(web):
    limiter = Bucket(1, 3)
    own = web.serve(behind(limiter), host="own.shop.example")
    web.serve(lambda hit: 429 if hit.number <= 3 else None, host="*.shop.example")

    class Wandering(Recorder):
        async def parse(self, response):
            super().parse(response)
            if len(self.responses) == 60:
                limiter.tokens = -1  # Its refusal falls together with those of the others.
                await asyncio.sleep(Core.of(self.crawler).scopes[own.host].due() - clock.now())
                for url in spread(subdomains(3), 400):
                    yield self.request(url)

        def _decided(self, decision):
            if decision.action == "scope":
                rates[decision.cause] = Core.of(self.crawler).scopes[own.host].learned_rate

    rates = {}
    await crawl(own.urls(220), Wandering, **BUDGET | {"ROBOTSTXT_OBEY": False})
    assert rates == {"shared_limit": 0, "own_limit": pytest.approx(1, rel=0.3)}


async def test_a_section_that_refuses_with_403_is_not_taken_for_forbidden_pages(web):
    limiter = Bucket(1, 5, 403)
    site = web.serve(behind(lambda hit: limiter(hit) if "search" in hit.path else None))
    urls = [site.url(f"/{'search' if n % 4 == 3 else 'pages'}/{n}") for n in range(120)]
    spider = await crawl(urls, **BUDGET)
    assert len(spider.responses) == 120
