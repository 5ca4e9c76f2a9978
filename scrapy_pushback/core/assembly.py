"""The core of one crawl: its parts, and how they are put together."""

from __future__ import annotations

from weakref import WeakValueDictionary

from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured

from scrapy_pushback.core.config import Config, read_flag
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.gate.tracker import Downloads
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.learning.controls import Controls
from scrapy_pushback.core.learning.owner import Ownership
from scrapy_pushback.core.learning.teacher import Feedback
from scrapy_pushback.core.ledger.accounting import Accounting
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.public.status import PaceStatus
from scrapy_pushback.core.public.steering import Steering
from scrapy_pushback.core.queue.dispatch import Dispatch
from scrapy_pushback.core.queue.parking import Parking
from scrapy_pushback.core.retries.cache import HttpCache
from scrapy_pushback.core.retries.retrier import Retrier
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.router import Router
from scrapy_pushback.core.scopes.spending import Spending
from scrapy_pushback.core.scopes.stated_limits import read_limits

# The keys are the ids of crawlers. A core keeps its crawler alive, so no id is ever reused.
_cores: WeakValueDictionary[int, Core] = WeakValueDictionary()


class Core:
    """Only the components that Scrapy builds and each feature's `install` are given this.

    They pass on the parts that are needed, so that every other class names what it uses.
    """

    def __init__(self, crawler: Crawler, config: Config) -> None:
        self.crawler = crawler
        self.config = config
        self.hooks = hooks = Hooks()
        self.decisions = decisions = Decisions(crawler)
        self.tally = tally = Tally()
        hooks.forgotten.append(tally.forget)
        self.scopes = scopes = Scopes(config, read_limits(crawler.settings), decisions, hooks)
        self.router = router = Router(crawler, scopes, hooks)
        self.parking = parking = Parking(crawler)
        spending, concurrency = Spending(scopes, decisions, hooks), config.total_concurrency
        self.gate = gate = Gate(scopes, router, spending, parking, hooks, concurrency)
        self.dispatch = Dispatch(crawler, scopes, router, gate, parking, hooks, concurrency)
        controls = Controls(crawler, scopes, parking, decisions, hooks, enabled=config.controls)
        feedback = Feedback(scopes, gate, decisions, controls)
        ownership = Ownership(config, scopes, router, feedback, decisions, hooks)
        self.downloads = Downloads(
            config, gate, feedback, ownership, spending, decisions, hooks, tally
        )
        self.retrier = Retrier(crawler, config, scopes, self.downloads, decisions, hooks)
        self.cache = HttpCache(crawler, self.retrier.policy, hooks)
        self.status = PaceStatus(scopes, router, gate, self.dispatch, concurrency)
        self.steering = Steering(scopes, router, gate, decisions)
        self.accounting = Accounting(
            crawler, config, decisions, hooks, parking, self.dispatch, self.retrier, tally
        )
        _cores[id(crawler)] = self

    @staticmethod
    def find(crawler: Crawler) -> Core | None:
        return _cores.get(id(crawler))

    def others(self) -> list[Core]:
        """Return the cores of this process's other crawls."""
        cores = (reference() for reference in _cores.valuerefs())
        return [core for core in cores if core and core is not self]

    @staticmethod
    def of(crawler: Crawler) -> Core:
        """Return the crawl's core, for a component that can't work without it."""
        require_enabled(crawler)
        core = Core.find(crawler)
        if core is None:
            raise ValueError(
                "The scrapy_pushback middlewares need their extension. Add "
                '"scrapy_pushback.PushbackThrottle": 0 to EXTENSIONS, or use '
                'ADDONS = {"scrapy_pushback.Addon": 100}.'
            )
        return core


def require_enabled(crawler: Crawler) -> None:
    if not read_flag(crawler.settings, "PUSHBACK_ENABLED"):
        raise NotConfigured
