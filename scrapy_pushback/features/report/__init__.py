"""Show why a crawl is slow, and what it gave up: while it runs, at its close and afterwards.

Every crawl installs this feature, for its status line and its closing table. The decision log's
writer is imported only with PUSHBACK_LOG, and its readers only by `scrapy pushback`.
"""

from __future__ import annotations

import logging

from scrapy import Spider, signals
from scrapy.utils.asyncio import CallLaterResult, call_later, create_looping_call

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import is_set
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.features.report.learned import record_findings
from scrapy_pushback.features.report.sampler import INTERVAL, Sampler
from scrapy_pushback.features.report.status_line import Status
from scrapy_pushback.features.report.stock_sampler import StockSampler


def install(core: Core | Observation) -> Reporting:
    return Reporting(core)


class Reporting:
    def __init__(self, core: Core | Observation) -> None:
        crawler = core.crawler
        self._core, self._shield = core, core.shield
        self._sampler: Sampler | StockSampler
        self._status_lines = None
        if isinstance(core, Observation):
            self._sampler = StockSampler(core)
            self._log_table = self._sampler.log_table
        else:
            self._sampler = Sampler(core)
            status = Status(core, self._sampler)
            self._log_table = status.log_table
            self._status_lines = create_looping_call(status.log_line)
        self._status_interval = crawler.settings.getfloat("LOGSTATS_INTERVAL")
        self._recorder = None
        if is_set(crawler.settings, "PUSHBACK_LOG"):
            from scrapy_pushback.features.report.recorder import Recorder  # noqa: PLC0415

            self._recorder = Recorder(core, self._sampler)
        self._timer: CallLaterResult | None = None
        crawler.signals.connect(self._spider_opened, signals.spider_opened)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def _spider_opened(self, spider: Spider) -> None:
        if self._recorder:
            with self._shield:
                self._recorder.start(spider)
        self._tick()
        if self._status_lines and self._status_interval > 0:
            self._status_lines.start(self._status_interval, now=False)

    def _tick(self) -> None:
        # A looping call would correct for lateness, by which the sampler detects a busy loop.
        self._timer = call_later(INTERVAL, self._tick)
        with self._shield:
            self._sampler.tick()
            if self._recorder:
                self._recorder.tick()

    def _spider_closed(self, reason: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self._status_lines and self._status_lines.running:
            self._status_lines.stop()
        with self._shield:
            findings = record_findings(self._core) if isinstance(self._core, Core) else None
            if self._recorder:
                self._recorder.end(reason)
            self._log_table()
            if findings:
                self._core.decisions.say(logging.INFO, "%s", findings)
