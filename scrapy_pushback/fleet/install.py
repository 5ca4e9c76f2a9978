"""Share each host's pace between processes. Not built yet."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.throttle import PushbackThrottle


def install_fleet(crawler: Crawler, throttle: PushbackThrottle) -> object:
    return None
