"""Follow a crawl, and keep a copy of its figures for the thread that answers scrapes.

That thread never touches the crawl. The event loop builds each copy and swaps it in whole.
"""

from __future__ import annotations

import logging
from collections import Counter

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector
from scrapy import Spider, signals
from scrapy.utils.asyncio import create_looping_call

from scrapy_pushback.adapter.runtime import run_in_thread
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.decisions import Decision
from scrapy_pushback.features.metrics.families import Families
from scrapy_pushback.features.metrics.labels import Labels
from scrapy_pushback.features.metrics.listener import listen
from scrapy_pushback.pacing.records import Action
from scrapy_pushback.signals import decision_made

REFRESH_INTERVAL = 2.0
# Counting who waits means a look at every queue. In a broad crawl that is done less often, so
# that it stays near 1% of the CPU.
_QUEUES_A_SECOND = 5000


class Exporter(Collector):
    def __init__(self, core: Core | Observation) -> None:
        crawler = core.crawler
        self._say, self._shield = core.decisions.say, core.shield
        self._core = core if isinstance(core, Core) else None
        self._spider_name = ""
        self._labels = Labels()
        self._recent = core.tally.follow()
        self._decisions: Counter[tuple[str, str]] = Counter()
        self._waiting: Counter[str] = Counter()
        self._next_count = 0.0
        self._latest: list[Metric] = []
        self._refreshes = create_looping_call(self._refresh)
        # Each crawl has a registry of its own, since a process may run several.
        registry = CollectorRegistry()
        registry.register(self)
        self._server = listen(crawler.settings, registry)
        crawler.signals.connect(self._count_decision, decision_made)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def collect(self) -> list[Metric]:
        return self._latest

    def _count_decision(self, decision: Decision) -> None:
        self._decisions[decision.action, decision.cause] += 1
        if decision.action == Action.HOLD:
            self._labels.offer(decision.host, pushes_back=True)

    def _refresh(self) -> None:
        with self._shield:
            self._latest = self._build().metrics()

    def _build(self) -> Families:
        for name, counts in self._recent.items():
            self._labels.add(name, counts)
        self._recent.clear()
        core, families = self._core, Families(self._spider_name)
        families.add_crawl(core.status.queued if core else None, self._decisions)
        if core:
            self._count_waiting(core)
        for name, kind, values in self._labels.rows():
            families.add_counts(name, kind, values)
            if core and name in core.scopes.paces:
                pace = core.status.pace(name, self._waiting[name])
                limit = core.status.learned_limit(name)
                is_stopped = name in core.scopes.stopped
                families.add_pace(name, kind, pace, limit, is_stopped=is_stopped)
        return families

    def _count_waiting(self, core: Core) -> None:
        if clock.now() < self._next_count:
            return
        labelled, queues = self._labels.labelled, 0
        self._waiting.clear()
        for route, requests in core.status.routes():
            queues += 1
            if route.extras or route.scope in labelled or route.host in labelled:
                self._waiting.update(dict.fromkeys(labelled.keys() & route.names, requests))
        self._next_count = clock.now() + queues / _QUEUES_A_SECOND

    def _spider_opened(self, spider: Spider) -> None:
        self._spider_name = str(spider.name)
        self._refreshes.start(REFRESH_INTERVAL)
        self._say(logging.INFO, "Serving metrics on %s port %d", *self._server.server_address[:2])

    async def _spider_closed(self) -> None:
        if self._refreshes.running:
            self._refreshes.stop()
        await run_in_thread(self._server.shutdown)
        self._server.server_close()
