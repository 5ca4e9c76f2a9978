"""Crawl as fast as each site allows, and no faster.

The names in `__all__` are the public API. Everything else is private.

Scrapy imports this package for every command, through the entry point of `scrapy pushback`.
So each name is imported only when it is first used: a crawl then loads no feature that is
off, and nothing here can break a command that doesn't use the package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from scrapy_pushback import signals

if TYPE_CHECKING:
    from scrapy_pushback.addon import Addon
    from scrapy_pushback.core.gate.middleware import PushbackMiddleware
    from scrapy_pushback.core.public.spider_hooks import SlowDown
    from scrapy_pushback.core.public.status import Pace
    from scrapy_pushback.core.robots.middleware import RobotsMiddleware
    from scrapy_pushback.decisions import Decision
    from scrapy_pushback.exceptions import Blocked, HostUnavailable
    from scrapy_pushback.extension import PushbackThrottle
    from scrapy_pushback.features.jobs.job import is_resuming
    from scrapy_pushback.features.jobs.store import JobError
    from scrapy_pushback.features.replay.recordings import NotRecorded
    from scrapy_pushback.features.streaming.runner import CrawlFailed
    from scrapy_pushback.features.streaming.stream import Stream, stream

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
    "SlowDown",
    "Stream",
    "is_resuming",
    "signals",
    "stream",
]

_MODULES = {
    "Addon": "addon",
    "Blocked": "exceptions",
    "CrawlFailed": "features.streaming.runner",
    "Decision": "decisions",
    "HostUnavailable": "exceptions",
    "JobError": "features.jobs.store",
    "NotRecorded": "features.replay.recordings",
    "Pace": "core.public.status",
    "PushbackMiddleware": "core.gate.middleware",
    "PushbackThrottle": "extension",
    "RobotsMiddleware": "core.robots.middleware",
    "SlowDown": "core.public.spider_hooks",
    "Stream": "features.streaming.stream",
    "is_resuming": "features.jobs.job",
    "stream": "features.streaming.stream",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
