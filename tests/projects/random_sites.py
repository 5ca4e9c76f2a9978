"""A shop that is drawn at random, and that treats two crawlers alike.

Whether a request fails by chance depends only on its page and on how often that page has been
asked for. So a crawler that tries a page as often as another gets it if the other does. Only
the limiter looks at the time, and the requests that it refuses count as no attempt.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace

from tests.support.models import Bucket, ConnectionCap, FixedWindow
from tests.support.site import HANG, RESET, Reply, as_reply, redirect, slow_down

HOST = "shop.example.com"
FORBIDDEN_PAGE = 5
ROBOTS = f"User-agent: *\nDisallow: /pages/{FORBIDDEN_PAGE}$"

FAILURES = {
    **{str(status): Reply(status) for status in (400, 403, 404, 408, 429, 500, 502, 503, 504)},
    "429 with a wait": slow_down(3),
    "502 with a wait": Reply(502, headers={"Retry-After": "30"}),
    "reset": RESET,
    "hang": HANG,
    "captcha": Reply(200, "captcha"),
    "challenge": Reply(403, "captcha", {"cf-mitigated": "challenge"}),
    "202 challenge": Reply(202, "captcha", {"x-amzn-waf-action": "challenge"}),
    "redirect to a captcha": redirect("/captcha"),
}
LIMITERS = {
    "bucket": lambda: Bucket(2, burst=3),
    "bucket of 503s": lambda: Bucket(1, burst=5, refusal=503),
    "bucket of 403s": lambda: Bucket(2, burst=5, refusal=403),
    "window": lambda: FixedWindow(6, 10),
    "window with a wait": lambda: FixedWindow(5, 20, retry_after=True),
    "two connections": lambda: ConnectionCap(2),
}


@dataclass(frozen=True)
class Shop:
    """The defaults are a healthy site."""

    seed: int = 0
    pages: int = 12
    latency: float = 0.05
    limiter: str | None = None
    bad_pages: tuple = ()
    """Pairs of a page's number and the failure that it always gives."""
    stray_failures: tuple = ()
    stray_share: float = 0.2
    moved_pages: bool = False
    """Every third page is reached by a redirect."""


def draw_shop(seed):
    chance = random.Random(f"shop/{seed}")
    pages, failures = chance.randint(8, 20), list(FAILURES)
    bad = sorted(chance.sample(range(1, pages), chance.choice([0, 0, 1, 2, 5])))
    kinds = chance.sample(failures, 2)
    return Shop(
        seed=seed,
        pages=pages,
        latency=chance.choice([0.05, 0.3, 1.5]),
        limiter=chance.choice(list(LIMITERS)) if chance.random() < 0.35 else None,
        bad_pages=tuple((number, chance.choice(kinds)) for number in bad),
        stray_failures=tuple(chance.sample(failures, chance.choice([0, 1, 1, 3]))),
        stray_share=chance.choice([0.05, 0.2, 0.4]),
        moved_pages=chance.random() < 0.3,
    )


class Server:
    """Serves a shop for one crawl, and keeps what it answered."""

    def __init__(self, web, shop, run=0):
        self.shop, self._run = shop, run
        self._limiter = LIMITERS[shop.limiter]() if shop.limiter else lambda hit: None
        self._attempts = Counter()
        self.refusals = []
        """Each hit that the limiter refused, with the reply."""
        self.answers = {}
        """For each ("page", number) and ("file", number), the names of its answers in order."""
        self.hits = web.serve(self._respond, host=HOST, robots=ROBOTS).hits

    def _respond(self, hit):
        if hit.path == "/captcha":
            return FAILURES["captcha"]
        section = hit.path.split("/")[1]
        number = int(hit.body if section == "graphql" else hit.path.rpartition("/")[2])
        name, reply = self._answer(hit, section, number)
        key = "file" if section == "files" else "page", number
        self.answers.setdefault(key, []).append(name)
        return replace(reply, delay=reply.delay or self.shop.latency)

    def _answer(self, hit, section, number):
        if refusal := self._limiter(hit):
            self.refusals.append((hit, as_reply(refusal)))
            return "limited", as_reply(refusal)
        if section == "moved":
            return "moved", redirect(f"/pages/{number}", 301 if hit.method == "GET" else 308)
        if failure := self._failure(section, number):
            return failure, FAILURES[failure]
        headers = {"ETag": '"1"', "Cache-Control": "max-age=0"}
        if "If-None-Match" in hit.headers:
            return "served", Reply(304, headers=headers)
        return "served", Reply(body=f"<html><body>product {number}</body></html>", headers=headers)

    def _failure(self, section, number):
        shop = self.shop
        if failure := dict(shop.bad_pages).get(number + (section == "files")):
            return failure
        self._attempts[section, number] += 1
        attempt = self._attempts[section, number]
        chance = random.Random(f"{shop.seed}/{self._run}/{section}/{number}/{attempt}")
        if shop.stray_failures and chance.random() < shop.stray_share:
            return chance.choice(shop.stray_failures)
        return None
