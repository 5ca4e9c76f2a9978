"""Record each decision once, as a stat, a log line and a signal."""

from __future__ import annotations

import logging
from functools import cached_property

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.statscollectors import StatsCollector

from scrapy_pushback import signals
from scrapy_pushback.core import clock
from scrapy_pushback.decisions import Decision
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.masking import mask_url

# Users set the level of this logger by its name.
logger = logging.getLogger("scrapy_pushback.decisions")


class Decisions:
    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler

    def record(self, host: str, step: Step, request: Request | None = None) -> None:
        url = mask_url(request.url) if request else None
        action = step.action.value
        decision = Decision(clock.now(), action, host, step.cause, step.reason, url, step.seconds)
        self.count(action)
        self.count(f"{action}/{step.cause}")
        self._log(decision, step.action)
        self._crawler.signals.send_catch_log(
            signals.decision_made, decision=decision, spider=self._crawler.spider
        )

    def announce(self, host: str, step: Step, request: Request | None = None) -> None:
        """Record a decision that is worth a line at INFO."""
        self.record(host, step, request)
        self.say(logging.INFO, "%s: %s", host, step.reason)

    def count(self, key: str, amount: int = 1) -> None:
        self._stats.inc_value(f"pushback/{key}", amount)

    @cached_property
    def _stats(self) -> StatsCollector:
        assert self._crawler.stats
        return self._crawler.stats

    def say(self, level: int, message: str, *arguments: object) -> None:
        logger.log(level, message, *arguments, extra={"spider": self._crawler.spider})

    def _log(self, decision: Decision, action: Action) -> None:
        host, reason = decision.host, decision.reason
        if action is Action.STOP:
            self.say(logging.WARNING, "Stopped crawling %s: %s", host, reason)
        elif action is Action.RESUME:
            self.say(logging.INFO, "%s has stopped pushing back: %s", host, reason)
        else:
            self.say(logging.DEBUG, "%s %s: %s", decision.action, decision.url or host, reason)
