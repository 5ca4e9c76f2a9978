"""Show why a crawl is slow, and what it gave up: while it runs, at its close and afterwards.

Every crawl installs this feature, for its status line and its closing table. The decision log's
writer is imported only with PUSHBACK_LOG, and its readers only by `scrapy pushback`.
"""

from __future__ import annotations

from scrapy import Spider, signals
from scrapy.utils.asyncio import CallLaterResult, call_later, create_looping_call

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import is_set
from scrapy_pushback.features.report.sampler import INTERVAL, Sampler
from scrapy_pushback.features.report.status_line import Status


def install(core: Core) -> Reporting:
    return Reporting(core)


class Reporting:
    def __init__(self, core: Core) -> None:
        crawler = core.crawler
        self._status_interval = crawler.settings.getfloat("LOGSTATS_INTERVAL")
        self._sampler = Sampler(core)
        self._status = Status(core, self._sampler)
        self._recorder = None
        if is_set(crawler.settings, "PUSHBACK_LOG"):
            from scrapy_pushback.features.report.recorder import Recorder  # noqa: PLC0415

            self._recorder = Recorder(core, self._sampler)
        self._timer: CallLaterResult | None = None
        self._status_lines = create_looping_call(self._status.log_line)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def _spider_opened(self, spider: Spider) -> None:
        if self._recorder:
            self._recorder.start(spider)
        self._tick()
        if self._status_interval > 0:
            self._status_lines.start(self._status_interval, now=False)

    def _tick(self) -> None:
        # A looping call would correct for lateness, by which the sampler detects a busy loop.
        self._timer = call_later(INTERVAL, self._tick)
        self._sampler.tick()
        if self._recorder:
            self._recorder.tick()

    def _spider_closed(self, reason: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self._status_lines.running:
            self._status_lines.stop()
        if self._recorder:
            self._recorder.end(reason)
        self._status.log_table()
