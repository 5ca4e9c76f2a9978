"""Seeded crawls that mix redirects, blocks, outages, cancellations, files, stops and kills."""

import asyncio
import random
import shutil
from contextlib import suppress

import pytest
from scrapy import Request
from scrapy.pipelines.files import FilesPipeline

from tests.support.crawling import Crawl, Recorder, crawl
from tests.support.site import RESET, Reply, redirect, slow_down
from tests.support.virtual import Web
from tests.support.virtual_network import DNS_FAILURE

PAGES = 30
TROUBLES = [
    500,
    503,
    403,
    RESET,
    slow_down(3),
    redirect("/captcha"),
    redirect("/login"),
    '<meta http-equiv="refresh" content="0; url=/captcha">',
    Reply(delay=4),
]


class Shop(Recorder):
    def is_blocked(self, response):
        return response.url.endswith(("/captcha", "/login"))

    async def parse(self, response):
        number = int(response.url.rpartition("/")[2])
        if number % 7 == 0:
            with suppress(Exception):
                download = self.crawler.engine.download_async(Request(response.urljoin("/extra")))
                await asyncio.wait_for(download, random.choice([0.001, 1]))
        for child in (2 * number + 1, 2 * number + 2, number // 2):
            if child < PAGES:
                path = f"/old/{child}" if child % 3 == 0 else f"/{child}"
                yield response.follow(path, errback=self.failed)
        yield {"number": number, "file_urls": [response.urljoin(f"/files/{number % 5}")]}


def serve_shop(web, chance):
    """Return the site, and a list that ends its troubles when it is emptied."""
    troubles = chance.sample(TROUBLES, 4)
    share, outage = chance.uniform(0.05, 0.5), chance.uniform(1, 20)
    down = chance.choice([DNS_FAILURE, RESET, 503])
    broken = {f"/{chance.randrange(PAGES)}", f"/files/{chance.randrange(10)}"}

    def respond(hit):
        if troubles and hit.path != "/captcha":
            if outage < hit.elapsed < outage + 10:
                return down
            if hit.path in broken:
                return troubles[0]
            if chance.random() < share:
                return chance.choice(troubles)
        return redirect(hit.path[4:], 301) if hit.path.startswith("/old/") else None

    robots = "User-agent: *\nDisallow: /login"
    return web.serve(respond, host="shop.example.com", robots=robots), troubles


async def crawl_at_random(web, chance, directory):
    site, troubles = serve_shop(web, chance)
    start, job, spiders = [site.url("/0")], directory / "job", []
    settings = {
        "ROBOTSTXT_OBEY": True,
        "ITEM_PIPELINES": {FilesPipeline: 1},
        "FILES_STORE": directory / "files",
        "DOWNLOAD_DELAY": chance.choice([0.05, 0.3]),
        "RETRY_ENABLED": chance.random() < 0.7,
        "PUSHBACK_GIVE_UP_AFTER": chance.choice([5, 900]),
    }
    items = []
    for run in range(2):
        running = Crawl(start, Shop, JOBDIR=job, **settings)
        await asyncio.sleep(chance.uniform(0.1, 15))
        if is_killed := chance.random() < 0.5:
            job = shutil.copytree(job, directory / f"job{run}")
            items += running.spider.items
        running.stop()
        spiders.append(await running)
        items += [] if is_killed else running.spider.items
    spiders.append(await crawl(start, Shop, JOBDIR=job, **settings))
    items += spiders[-1].items
    is_whole = {item["number"] for item in items if item["files"]} == set(range(PAGES))
    assert is_whole or spiders[-1].stats["pushback/job/lost"]

    troubles.clear()
    web.clock.skip(3600)
    spiders.append(await crawl(start, Shop, JOBDIR=job, PUSHBACK_RETRY_LOST=True, **settings))
    items += spiders[-1].items
    assert {item["number"] for item in items if item["files"]} == set(range(PAGES))
    assert not {"pushback/job/lost", "pushback/job/kept"} & set(spiders[-1].stats)
    for spider in spiders:
        assert "pushback/requests/accepted" in spider.stats
        assert "pushback/requests/unaccounted" not in spider.stats


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_every_page_is_delivered_or_can_be_fetched_again(seed, tmp_path):
    with Web(seed) as web:
        web.run(crawl_at_random(web, random.Random(seed), tmp_path))
