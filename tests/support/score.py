"""Crawl a modelled site to its end on the virtual clock, and rate the crawl.

    async def test_a_bucket(web):
        result = await score(web, World(pages(600), ideal=600 / 5, limits=[Bucket(5, burst=3)]))
        assert result.speed >= 0.9 and result.refused <= 0.02 and not result.lost

Retries and the end of the crawl count. A page costs about 2 ms of CPU, nearly all of it
Scrapy's own, so mark long crawls `slow`.
"""

from dataclasses import dataclass, field
from statistics import median
from urllib.parse import urlsplit

from scrapy.downloadermiddlewares.retry import get_retry_request

from tests.support.crawling import Recorder, crawl
from tests.support.models import CAPTCHA, behind, first_refusal
from tests.support.site import Reply, as_reply

BUDGET = {
    "CONCURRENT_REQUESTS": 16,
    "CONCURRENT_REQUESTS_PER_DOMAIN": 4,
    "AUTOTHROTTLE_TARGET_CONCURRENCY": 4,
    "AUTOTHROTTLE_START_DELAY": 1,
    "AUTOTHROTTLE_MAX_DELAY": 60,
    "DOWNLOAD_TIMEOUT": 30,
    "ROBOTSTXT_OBEY": True,
    # These have no bearing on the pace, and Scrapy's defaults cost over a third of the CPU.
    "CONCURRENT_ITEMS": 1,
    "COOKIES_ENABLED": False,
    "METAREFRESH_ENABLED": False,
}
STOCK = {"ADDONS": {}, "AUTOTHROTTLE_ENABLED": True}
"""Pass these settings to rate Scrapy's own AutoThrottle."""


def pages(count, host="shop.example.com", prefix="/"):
    return [f"http://{host}{prefix}{number}" for number in range(count)]


@dataclass
class World:
    """One server, which answers for all the hosts in `urls`."""

    urls: list
    ideal: float
    """The seconds that a crawler would need if it knew the site."""
    limits: list = field(default_factory=list)
    """Rules whose refusals a gentler crawler would have avoided."""
    faults: list = field(default_factory=list)
    """Rules that fail requests whatever the crawler does."""
    broken: dict = field(default_factory=dict)
    """URLs that have no page to lose, each with the reply that it always gets."""
    latency: object = 0.03
    declare: object = None
    """`declare(hit, reply)` gives the reply with its quota headers."""
    settings: dict = field(default_factory=dict)


@dataclass
class Score:
    speed: float
    """The ideal time over the time taken, at most 1, times the share of pages that arrived."""
    refused: float
    """The share of the requests that a limit refused."""
    lost: int
    """Pages that could be had, and did not reach the callback."""
    seconds: float
    latency: float
    """The median time that the server took for a page."""
    site: object = field(repr=False)
    spider: object = field(repr=False)


class CaptchaAware(Recorder):
    def is_blocked(self, response):
        return response.body == CAPTCHA.body.encode()

    def parse(self, response):
        if self.is_blocked(response):
            # Only stock Scrapy lets a captcha get this far, and this is the best that it offers.
            return get_retry_request(response.request, spider=self, reason="captcha")
        return super().parse(response)


async def score(web, world, spider=CaptchaAware, **settings):
    """A crawl that takes over twenty times the ideal, and an hour, is stopped."""
    refusals, latencies = [], []
    page = behind(latency=world.latency)

    def answer(hit):
        if refusal := first_refusal(world.limits, hit):
            refusals.append(hit)
            return refusal
        if fault := first_refusal(world.faults, hit):
            return fault
        if (fault := broken.get((hit.host, hit.path))) is not None:
            return as_reply(fault)
        reply = page(hit)
        latencies.append(reply.delay)
        return reply

    def respond(hit):
        return world.declare(hit, answer(hit)) if world.declare else answer(hit)

    broken = {(urlsplit(url).hostname, urlsplit(url).path): r for url, r in world.broken.items()}
    site = web.serve(respond, host="*", robots="User-agent: *\nAllow: /")
    settings = {"stop_after": 20 * world.ideal + 3600, **BUDGET, **world.settings, **settings}
    spider = await crawl(world.urls, spider, **settings)

    wanted = set(world.urls) - set(world.broken)
    lost = wanted - {r.url for r in spider.responses if r.body == Reply.body.encode()}
    return Score(
        speed=min(1, world.ideal / spider.seconds) * (1 - len(lost) / len(wanted)),
        refused=len(refusals) / max(1, len(site.pages)),
        lost=len(lost),
        seconds=spider.seconds,
        latency=median(latencies or [0]),
        site=site,
        spider=spider,
    )


def number_of(hit):
    return int(hit.path.rsplit("/", 1)[1])
