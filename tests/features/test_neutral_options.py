"""An option changes only what it is for.

Each seed draws a site, and some options that have no bearing on it. The crawl must get the same
pages with them as without, in about the same time. To run other seeds: `SEEDS=0-999 pytest ...`.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import pytest
from scrapy import Request

from tests.features.fleet.conftest import redis  # noqa: F401 - a fixture
from tests.features.fleet.virtual_redis import VirtualLink
from tests.projects.random_sites import FAILURES
from tests.support.crawling import Recorder, crawl
from tests.support.models import Ban, Bucket, ConnectionCap, FixedWindow, Outage, SlidingWindow
from tests.support.site import Reply, as_reply, closed_port, redirect
from tests.support.virtual import Web

FIRST_SEED, LAST_SEED = map(int, os.environ.get("SEEDS", "0-23").split("-"))
# These draw an account with redirects, a limited section, and bad pages behind a limiter.
TELLING_SEEDS = {293, 474, 956, 964}
HOST = "shop.example.com"
OPTIONS = ("account", "slot", "limit", "state", "job", "cache", "log", "metrics", "fleet")
LIMITERS = {
    "bucket": lambda rate: Bucket(rate, burst=5),
    "bucket of 503s": lambda rate: Bucket(rate, burst=5, refusal=503),
    "bucket of 403s": lambda rate: Bucket(rate, burst=5, refusal=403),
    "window": lambda rate: FixedWindow(rate * 10, 10),
    "window with a wait": lambda rate: FixedWindow(rate * 10, 10, retry_after=True),
    "declared window": lambda rate: FixedWindow(rate * 10, 10),
    "sliding window": lambda rate: SlidingWindow(rate * 5, 5),
    "two connections": lambda _: ConnectionCap(2),
    "ban": lambda rate: Ban(Bucket(rate, burst=10), 60, strikes=3),
    "outage": lambda rate: Outage(1, 10 * rate),
}


@dataclass(frozen=True)
class Site:
    seed: int
    pages: int
    latency: float
    crawl_delay: float
    has_redirects: bool
    limiter: str | None
    rate: int
    limited_section: str
    bad_pages: range
    bad_reply: str
    stray_share: float
    stray_reply: str


def draw_site(seed):
    chance = random.Random(f"site/{seed}")
    pages = chance.randint(25, 60)
    first_bad = chance.randrange(1, pages)
    return Site(
        seed=seed,
        pages=pages,
        latency=chance.choice([0.05, 0.2, 0.8]),
        crawl_delay=chance.choice([0, 0, 0, 0.5]),
        has_redirects=chance.random() < 0.2,
        limiter=chance.choice(list(LIMITERS)) if chance.random() < 0.7 else None,
        rate=chance.choice([1, 2, 5]),
        limited_section=chance.choice(["/", "/", "/", "/search/"]),
        bad_pages=range(first_bad, first_bad + chance.choice([0, 0, 0, 1, 3, 10])),
        bad_reply=chance.choice(list(FAILURES)),
        stray_share=chance.choice([0, 0, 0.02, 0.1]),
        stray_reply=chance.choice(list(FAILURES)),
    )


def draw_options(seed):
    chance = random.Random(f"options/{seed}")
    return sorted(chance.sample(OPTIONS, chance.randint(1, len(OPTIONS))))


def responder(site):
    """Chance depends on the page and its attempt alone, so both crawls meet the same failures."""
    limiter = LIMITERS[site.limiter](site.rate) if site.limiter else lambda hit: None
    attempts = Counter()

    def page(path):
        if path == "/captcha":
            return FAILURES["captcha"]
        if path.endswith("?moved"):
            return redirect(path.removesuffix("?moved"))
        if int(path.rpartition("/")[2]) in site.bad_pages:
            return FAILURES[site.bad_reply]
        attempts[path] += 1
        luck = random.Random(f"{site.seed}/{path}/{attempts[path]}").random()
        return FAILURES[site.stray_reply] if luck < site.stray_share else Reply()

    def respond(hit):
        is_limited = hit.path.startswith(site.limited_section)
        reply = as_reply((is_limited and limiter(hit)) or page(hit.path))
        if is_limited and site.limiter == "declared window":
            reply = limiter.declare(hit, reply)
        return replace(reply, delay=reply.delay or site.latency)

    return respond


class Shopper(Recorder):
    def is_blocked(self, response):
        return response.body == b"captcha"


def run(site, options, directory, redis_url=None, network=0):
    """Return the pages that a crawl got, and the seconds that it took."""
    metas = {"account": {"pushback_account": "key"}, "slot": {"download_slot": "lane"}}
    choices = {
        "limit": {"PUSHBACK_LIMITS": {HOST: "100000/day", f"{HOST}/search": "5000/hour"}},
        "state": {"PUSHBACK_STATE": str(directory / "state.sqlite3")},
        "job": {"JOBDIR": str(directory / "job")},
        "cache": {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(directory / "cache")},
        "log": {"PUSHBACK_LOG": str(directory / "log.jsonl")},
        "metrics": {"PUSHBACK_METRICS_PORT": closed_port()},
        "fleet": {"PUSHBACK_REDIS_URL": redis_url},
    }
    meta = {}
    settings = {"AUTOTHROTTLE_MAX_DELAY": 60, "ROBOTSTXT_OBEY": True, "DOWNLOAD_TIMEOUT": 3}
    for option in options:
        meta |= metas.get(option, {})
        settings |= choices.get(option, {})
    requests = [
        Request(
            f"http://{HOST}/{'search' if number % 4 == 3 else 'pages'}/{number}"
            + ("?moved" if site.has_redirects and number % 3 == 0 else ""),
            meta=meta,
        )
        for number in range(site.pages)
    ]
    with Web(site.seed + network) as web:
        robots = f"User-agent: *\nCrawl-delay: {site.crawl_delay}"
        web.serve(responder(site), host=HOST, robots=robots)
        spider = web.run(crawl(requests, Shopper, **settings))
    return set(spider.urls), spider.seconds


@pytest.mark.parametrize("seed", sorted({*range(FIRST_SEED, LAST_SEED + 1), *TELLING_SEEDS}))
def test_options_change_neither_the_pages_nor_the_time(seed, tmp_path, request, monkeypatch):
    site, options = draw_site(seed), draw_options(seed)
    redis_url = None
    if "fleet" in options:
        redis_url = request.getfixturevalue("redis").url
        VirtualLink(monkeypatch)
    pages, seconds = run(site, [], tmp_path)
    pages_with, seconds_with = run(site, options, tmp_path, redis_url)
    assert pages_with == pages, (site, options)
    # A millisecond in transit can decide whether a crawl earns one more ban. Options shift requests
    # by as much, so a crawl that seems slow is also compared with plain ones on other networks.
    others = (run(site, [], tmp_path, network=number)[1] for number in range(1, 8))
    assert any(seconds_with <= 1.2 * each + 5 for each in chain([seconds], others)), (site, options)
