"""What the core does when the spider opens, from time to time, and when it closes."""

from __future__ import annotations

import logging
from itertools import islice

from scrapy import signals
from scrapy.utils.asyncio import create_looping_call

from scrapy_pushback.adapter import media, observers, patches
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.ledger.files import FailedFiles
from scrapy_pushback.core.queue.watchdog import WATCH_INTERVAL, Watchdog
from scrapy_pushback.core.startup.notices import notices
from scrapy_pushback.core.trip import Trips

_SWEEP_INTERVAL = 30.0
_HOSTS_NAMED_AT_CLOSE = 20


class Lifecycle:
    def __init__(self, core: Core) -> None:
        self._core = core
        watchdog = Watchdog(core, core.gate, core.dispatch)
        self._timers = {
            WATCH_INTERVAL: create_looping_call(watchdog.check),
            _SWEEP_INTERVAL: create_looping_call(self._forget_idle_scopes),
        }
        core.hooks.polled.append(core.tracker.free_idle_permits)
        core.crawler.signals.connect(self._spider_opened, signals.spider_opened)
        core.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def _spider_opened(self) -> None:
        core, say = self._core, self._core.decisions.say
        core.ledger.open()
        if media.has_media_pipeline(core.crawler):
            media.watch_files(core.crawler, FailedFiles(core.ledger))
        patches.set_backout(core.crawler, core.dispatch.needs_backout)
        observers.wrap_middlewares(core.crawler, Trips(core).run)
        for interval, timer in self._timers.items():
            timer.start(interval, now=False)
        obeyed = core.crawler.settings.getbool("ROBOTSTXT_OBEY")
        robots = "obeyed" if obeyed else "not read (ROBOTSTXT_OBEY is off)"
        say(logging.INFO, "Pace: %s; robots.txt is %s", core.config.describe(), robots)
        has_our_queue = bool(core.dispatch.queues)
        for line in notices(core.crawler.settings, core.config, has_our_queue=has_our_queue):
            say(logging.INFO, "%s", line)

    def _forget_idle_scopes(self) -> None:
        self._core.scopes.forget_idle(clock.now(), self._core.dispatch.wanted_scopes)

    def _spider_closed(self) -> None:
        core, say = self._core, self._core.decisions.say
        for timer in self._timers.values():
            if timer.running:
                timer.stop()
        core.gate.waiting.close()
        core.dispatch.close()
        core.parking.close()
        core.tracker.close()
        stopped = core.scopes.stopped
        for host, reason in islice(stopped.items(), _HOSTS_NAMED_AT_CLOSE):
            say(logging.WARNING, "Gave up on %s: %s", host, reason)
        if (more := len(stopped) - _HOSTS_NAMED_AT_CLOSE) > 0:
            say(logging.WARNING, "Gave up on %d more hosts", more)
        if unused := sorted(core.scopes.stated.rates.keys() - core.scopes.used_patterns):
            names = ", ".join(unused[:_HOSTS_NAMED_AT_CLOSE])
            message = "%d of the patterns in PUSHBACK_LIMITS matched no request: %s"
            say(logging.WARNING, message, len(unused), names)
