"""Watch a crawl that stock Scrapy runs, and say at its close what the package would have saved.

watcher.py sees each request pass, and hands what it sees to stock_ledger.py, for how requests
end, and to hosts.py, for how hosts answer. findings.py puts that into words.

Nothing here writes to a request or a response, adds a wait to their way, or draws a random number.
"""

from __future__ import annotations

import logging

from scrapy import signals

from scrapy_pushback.core.config import DEFAULTS, is_set, read_value
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.features.observe.watcher import Watcher

_IN_USE = {
    "PUSHBACK_ENABLED",
    "PUSHBACK_OBSERVE",
    "PUSHBACK_BLOCK_CODES",
    "PUSHBACK_LOG",
    "PUSHBACK_METRICS_HOST",
    "PUSHBACK_METRICS_PORT",
}


def install(observation: Observation) -> Observer:
    return Observer(observation)


class Observer:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        self._watcher = Watcher(observation)
        observation.crawler.signals.connect(self._spider_opened, signals.spider_opened)

    def _spider_opened(self) -> None:
        crawler, say = self._observation.crawler, self._observation.decisions.say
        with self._observation.shield:
            assert crawler.stats
            crawler.stats.set_value("pushback/observed", True)
            self._watcher.open()
            message = "PUSHBACK_OBSERVE is on, so this is stock Scrapy's crawl, and is only watched"
            if idle := self._idle_settings():
                say(logging.WARNING, "%s. These do nothing meanwhile: %s", message, ", ".join(idle))
            else:
                say(logging.INFO, message)

    def _idle_settings(self) -> list[str]:
        """Only their names are logged, since a proxy's or Redis's URL may hold a password."""
        settings = self._observation.crawler.settings
        return [
            name
            for name, default in DEFAULTS.items()
            if name not in _IN_USE and str(read_value(settings, name)) != str(default)
            # A limit of 0 lost requests is a limit, although it looks like a switch that is off.
            if default or is_set(settings, name) or name == "PUSHBACK_MAX_LOST"
        ]
