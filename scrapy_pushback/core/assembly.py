"""The core of one crawl: its parts, and how they are put together."""

from __future__ import annotations

from contextlib import nullcontext
from weakref import WeakValueDictionary

from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.settings import BaseSettings

from scrapy_pushback.core.config import Config, read_flag
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.gate.tracker import Tracker
from scrapy_pushback.core.ledger.ledger import Ledger
from scrapy_pushback.core.ledger.losses import Losses
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.public.status import PaceStatus
from scrapy_pushback.core.public.steering import Steering
from scrapy_pushback.core.queue.dispatch import Dispatch
from scrapy_pushback.core.queue.redirect_backlog import RedirectBacklog
from scrapy_pushback.core.retries.cache import HttpCache
from scrapy_pushback.core.retries.outages import Outages
from scrapy_pushback.core.retries.retrier import Retrier

# The keys are the ids of crawlers. A core keeps its crawler alive, so no id is ever reused.
_cores: WeakValueDictionary[int, Core] = WeakValueDictionary()


class Core(Crawl):
    """Only the components that Scrapy builds and each feature's `install` are given this."""

    shield = nullcontext()
    """Unlike an `Observation`, it lets Scrapy log the errors of its handlers."""

    def __init__(self, crawler: Crawler, config: Config) -> None:
        super().__init__(crawler, config)
        self.tally = Tally()
        self.hooks.forgotten.append(self.tally.forget)
        self.gate = Gate(self)
        self.dispatch = Dispatch(self, self.gate)
        RedirectBacklog(self, self.dispatch)
        self.tracker = Tracker(self, self.gate, self.tally)
        self.retrier = Retrier(self, self.tracker)
        self.cache = HttpCache(self, self.retrier.policy)
        self.outages = Outages(self, self.retrier)
        self.losses = Losses(crawler, self.decisions, self.tally)
        self.ledger = Ledger(self, self.retrier, self.outages, self.losses)
        self.status = PaceStatus(self, self.gate, self.dispatch)
        self.count_waiting = self.status.waiting
        self.steering = Steering(self, self.gate)
        _cores[id(crawler)] = self

    @staticmethod
    def find(crawler: Crawler) -> Core | None:
        return _cores.get(id(crawler))

    @staticmethod
    def of(crawler: Crawler) -> Core:
        """Return the crawl's core, for a component that can't work without it."""
        if not is_switched_on(crawler.settings):
            raise NotConfigured
        core = Core.find(crawler)
        if core is None:
            raise ValueError(
                "The scrapy_pushback middlewares need their extension. Add "
                '"scrapy_pushback.PushbackThrottle": 0 to EXTENSIONS, or use '
                'ADDONS = {"scrapy_pushback.Addon": 100}.'
            )
        return core


def is_switched_on(settings: BaseSettings) -> bool:
    """Whether the package runs the crawl, as opposed to observing it or being disabled."""
    return read_flag(settings, "PUSHBACK_ENABLED") and not read_flag(settings, "PUSHBACK_OBSERVE")
