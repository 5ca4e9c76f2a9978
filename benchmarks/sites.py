"""The sites that are crawled, and the targets on each."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.crawlers.job import PER_HOST
from benchmarks.limiters import Ban, Closed, Limiter, MovingBucket, Window


@dataclass(frozen=True)
class Site:
    name: str
    title: str
    rates: tuple[float, ...]
    """The requests a second that it allows, in each equal part of the crawl."""
    least_share: float = 0.0
    most_refused: float = 0.0
    latency: float = 0.03
    nginx: str = ""
    """Directives for its pages. ZONE is a zone of its own, and @over_rate is the origin."""
    limiter: Callable[[Site, float], Limiter] = lambda site, duration: Limiter()
    crawl_delay: float = 0.0
    captcha: bool = False
    forbidden: float = 0.0
    dead: float = 0.0
    moved: float = 0.0

    def rate_at(self, moment: float, duration: float) -> float:
        return self.rates[min(int(moment / duration * len(self.rates)), len(self.rates) - 1)]

    def allowed_in(self, duration: float) -> float:
        return sum(self.rates) / len(self.rates) * duration

    def status_of(self, path: str) -> int:
        """What a page answers when no limit is in the way. It is the same in every run."""
        number = path.removeprefix("/page/")
        if number.isdigit() and (self.forbidden or self.dead or self.moved):
            draw = random.Random(int(number)).random()
            for status, share in (403, self.forbidden), (404, self.dead), (301, self.moved):
                if draw < share:
                    return status
                draw -= share
        return 200


def _unlimited(name: str, title: str, least_share: float, **faults: float) -> Site:
    return Site(name, title, (PER_HOST / 0.3,), least_share, latency=0.3, **faults)


_SITES = (
    Site(
        "nginx-10",
        "nginx 10 r/s, burst 5, 429, no hints",
        rates=(10,),
        least_share=0.9,
        most_refused=0.02,
        nginx="limit_req zone=ZONE burst=5 nodelay; limit_req_status 429;",
    ),
    Site(
        "nginx-3",
        "nginx 3 r/s, no burst, 503",
        rates=(3,),
        least_share=0.8,
        most_refused=0.02,
        nginx="limit_req zone=ZONE;",
    ),
    Site(
        "connections",
        "nginx limit_conn 2, 300 ms pages",
        rates=(2 / 0.3,),
        least_share=0.8,
        most_refused=0.02,
        latency=0.3,
        nginx="limit_conn connections 2;",
    ),
    Site(
        "captcha",
        "nginx 8 r/s, burst 4, a captcha with status 200",
        rates=(8,),
        least_share=0.9,
        most_refused=0.02,
        nginx="limit_req zone=ZONE burst=4 nodelay; error_page 503 = @over_rate;",
        captcha=True,
    ),
    Site(
        "ban",
        "nginx 10 r/s, burst 5; 8 refusals in 10 s earn a 20 s ban",
        rates=(10,),
        least_share=0.9,
        most_refused=0.02,
        nginx="limit_req zone=ZONE burst=5 nodelay; error_page 503 = @over_rate;",
        limiter=lambda site, duration: Ban(strikes=8, within=10, seconds=20),
    ),
    Site(
        "window",
        "40 per 5 s window, Retry-After",
        rates=(8,),
        least_share=0.9,
        most_refused=0.01,
        limiter=lambda site, duration: Window(40, 5),
    ),
    Site(
        "quota",
        "40 per 5 s window, X-RateLimit headers too",
        rates=(8,),
        least_share=0.95,
        limiter=lambda site, duration: Window(40, 5, declared=True),
    ),
    Site(
        "moving",
        "15 r/s, then 5, then 15",
        rates=(15, 5, 15),
        least_share=0.8,
        most_refused=0.02,
        limiter=lambda site, duration: MovingBucket(lambda now: site.rate_at(now, duration), 5),
    ),
    Site("crawl-delay", "Crawl-delay 1", rates=(1,), least_share=0.95, crawl_delay=1),
    _unlimited("open", "No limit, 300 ms pages", 0.9),
    _unlimited("forbidden", "No limit, 5% of pages always 403", 0.8, forbidden=0.05),
    _unlimited("dead-links", "No limit, 20% dead links, 20% redirects", 0.8, dead=0.2, moved=0.2),
)
SITES = {site.name: site for site in _SITES}


def closed(retry_after: int) -> Site:
    title = f"Always 429, Retry-After {retry_after}"
    return Site("closed", title, (0,), limiter=lambda site, duration: Closed(retry_after))


FIVE_HOSTS = (
    Site("slow", "Crawl-delay 10", rates=(0.1,), crawl_delay=10),
    closed(30),
    *[SITES["open"]] * 3,
)
