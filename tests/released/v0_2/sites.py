"""The sites and the spider behind the fixtures of release 0.2. They use only public names."""

import random

from scrapy import Request, signals
from scrapy.exceptions import DontCloseSpider

from tests.support.crawling import Recorder
from tests.support.models import Bucket, Each, FixedWindow, behind
from tests.support.site import slow_down

RATE = 1
"""The requests a second that each limiter lets through."""
HOLD = 200
SETTINGS = {
    "AUTOTHROTTLE_MAX_DELAY": 60,
    "CONCURRENT_REQUESTS": 64,
    "PUSHBACK_LIMITS": {"stated.example": "30/day", "keys.example/paid": "10/day"},
}
SPENT, SPENT_BY_KEY = 20, 6
HELD_KEY, OTHER_KEY = "sk-held-0123456789", "sk-other-9876543210"
SLOTS = {"lane.example": "slow-lane", "proxied.example": "http://me:secret@proxy.example:8080"}


def urls(place, count):
    return [f"http://{place}/{number}" for number in range(count)]


def subdomain_urls(count, prefix=""):
    return [f"http://s{number % 8}.shop.example/{prefix}{number}" for number in range(count)]


def with_key(key, targets):
    return [Request(url, meta={"pushback_account": key}) for url in targets]


def in_slot(host, targets):
    return [Request(url, meta={"download_slot": SLOTS[host]}) for url in targets]


def scripts():
    """Return how each site answered when the fixtures were made."""
    quota = FixedWindow(12, 3600)
    searches = Each(lambda hit: "search" in hit.path, {True: Bucket(RATE, 2)}.get)
    return {
        "api.example": behind(Bucket(RATE, 2)),
        **{host: behind(Bucket(RATE, 2)) for host in SLOTS},
        "*.shop.example": behind(Bucket(RATE, 2)),
        "books.example": behind(searches, latency=0.2),
        "quota.example": lambda hit: quota.declare(hit, behind(quota)(hit)),
        "stated.example": None,
        "broken.example": lambda hit: 500 if hit.path == "/3" else None,
        "held.example": slow_down(HOLD),
        "keys.example": lambda hit: slow_down(HOLD) if "held" in hit.path else None,
        "refusing.example": lambda hit: 429 if hit.number > 30 else None,
    }


def serve_all(web, responders):
    return {
        host: web.serve(respond, host=host, address=f"192.0.2.{number}")
        for number, (host, respond) in enumerate(responders.items(), 1)
    }


class Learner(Recorder):
    """Meets every limit, and then runs into the waits during which it is killed."""

    has_learned = False

    async def start(self):
        self.crawler.signals.connect(self.idle, signals.spider_idle)
        books = urls("books.example/search", 40) + urls("books.example/book", 300)
        random.Random(1).shuffle(books)
        for target in [
            Request("http://stated.example/start", dont_filter=True),
            *urls("stated.example", SPENT - 1),
            *urls("api.example", 150),
            *(request for host in SLOTS for request in in_slot(host, urls(host, 150))),
            *subdomain_urls(300),
            *books,
            *urls("quota.example", 10),
            *urls("broken.example", 8),
            *with_key(OTHER_KEY, urls("keys.example/paid", SPENT_BY_KEY)),
            *urls("refusing.example", 30),
        ]:
            yield self.request(target)

    def idle(self):
        if self.has_learned:
            return
        self.has_learned, self.state = True, {"pages": len(self.responses)}
        for target in [
            *urls("held.example", 2),
            Request("http://held.example/slot", meta={"download_slot": SLOTS["lane.example"]}),
            *with_key(HELD_KEY, urls("keys.example/held", 2)),
            *urls("refusing.example/late", 4),
            Request("http://broken.example/poll", meta={"pushback_delay": HOLD}),
        ]:
            self.crawler.engine.crawl(self.request(target))
        raise DontCloseSpider
