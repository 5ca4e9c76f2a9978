"""Record and replay responses. Not built yet."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.throttle import PushbackThrottle


def install_replay(crawler: Crawler, throttle: PushbackThrottle) -> object:
    return None
