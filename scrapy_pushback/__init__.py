"""Crawl as fast as each site allows, and no faster.

The names in `__all__` are the public API. Everything else is private.
"""

from scrapy_pushback import signals
from scrapy_pushback.addon import Addon
from scrapy_pushback.decisions import Decision
from scrapy_pushback.exceptions import Blocked, HostUnavailable
from scrapy_pushback.jobs.job import is_resuming
from scrapy_pushback.jobs.store import JobError
from scrapy_pushback.middlewares.pushback import PushbackMiddleware
from scrapy_pushback.middlewares.robots import RobotsMiddleware
from scrapy_pushback.replay import NotRecorded
from scrapy_pushback.streaming.runner import CrawlFailed
from scrapy_pushback.streaming.stream import Pace, Stream, stream
from scrapy_pushback.throttle import PushbackThrottle

__all__ = [
    "Addon",
    "Blocked",
    "CrawlFailed",
    "Decision",
    "HostUnavailable",
    "JobError",
    "NotRecorded",
    "Pace",
    "PushbackMiddleware",
    "PushbackThrottle",
    "RobotsMiddleware",
    "Stream",
    "is_resuming",
    "signals",
    "stream",
]
