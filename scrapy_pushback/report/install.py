"""Show what a crawl decided. Not built yet."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.throttle import PushbackThrottle


def install_report(crawler: Crawler, throttle: PushbackThrottle) -> object:
    return None
