"""What every room of the core shares, for one crawl."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from scrapy.crawler import Crawler

from scrapy_pushback.core.config import Config
from scrapy_pushback.core.hooks import Hooks, Traits
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.queue.parking import Parking
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.router import Router
from scrapy_pushback.core.scopes.stated_limits import read_limits


class Crawl:
    def __init__(self, crawler: Crawler, config: Config) -> None:
        self.crawler = crawler
        self.config = config
        self.hooks = Hooks()
        self.traits = Traits()
        self.decisions = Decisions(crawler)
        self.scopes = Scopes(config, read_limits(crawler.settings), self.decisions, self.hooks)
        self.router = Router(crawler, self.scopes, self.hooks)
        self.parking = Parking(crawler, self.hooks)
        self.count_waiting: Callable[[], Counter[str]] = Counter
        """Count each scope's waiting requests. It is set once the queues have been built."""
