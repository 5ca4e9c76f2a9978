"""A JOBDIR that survives any crash. Not built yet."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.throttle import PushbackThrottle


def install_jobs(crawler: Crawler, throttle: PushbackThrottle) -> object:
    return None
