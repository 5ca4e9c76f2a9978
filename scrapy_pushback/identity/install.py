"""Proxies, cookie sessions and browser contexts. Not built yet."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.throttle import PushbackThrottle


def install_identity(crawler: Crawler, throttle: PushbackThrottle) -> object:
    return None
