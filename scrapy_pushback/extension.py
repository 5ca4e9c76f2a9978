"""The extension: it builds the core, and installs the features that the settings ask for."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.settings import BaseSettings

from scrapy_pushback.adapter.components import http_handler_names
from scrapy_pushback.adapter.contract import check_scrapy
from scrapy_pushback.core.assembly import Core, is_switched_on
from scrapy_pushback.core.config import is_set, read_config, read_flag, read_value
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.public.status import Pace
from scrapy_pushback.core.startup.lifecycle import Lifecycle
from scrapy_pushback.core.startup.neighbours import Company, Neighbour
from scrapy_pushback.core.startup.wiring import complete_settings, restore_stock

logger = logging.getLogger(__name__)

# Each folder under features/, and when a crawl wants it. One that is off is never imported.
# Their hooks are called in this order.
FEATURES: dict[str, Callable[[BaseSettings], bool]] = {
    "proxies": lambda settings: (
        read_value(settings, "PUSHBACK_PROXIES") not in (None, "")
        or read_flag(settings, "PUSHBACK_ROTATE_SESSIONS")
    ),
    "browser": lambda settings: "ScrapyPlaywrightDownloadHandler" in http_handler_names(settings),
    "fleet": lambda settings: is_set(settings, "PUSHBACK_REDIS_URL"),
    "state": lambda settings: is_set(settings, "PUSHBACK_STATE"),
    "jobs": lambda settings: bool(settings.get("JOBDIR")),
    "replay": lambda settings: is_set(settings, "PUSHBACK_REPLAY"),
    "report": lambda settings: True,
    "metrics": lambda settings: is_set(settings, "PUSHBACK_METRICS_PORT"),
}
# No setting of ours turns these on, so a crawl can do without them.
_NOT_ASKED_FOR = {"browser", "report"}
# These change nothing about a crawl, so they also run while the package only observes.
_OBSERVING = ("report", "metrics")


def _hand_back_job(crawler: Crawler) -> None:
    module = "scrapy_pushback.features.jobs"
    if FEATURES["jobs"](crawler.settings) and find_spec(module):
        import_module(module).hand_back(crawler)


def _local_fleet() -> Company | None:
    module = "scrapy_pushback.features.fleet"
    return import_module(f"{module}.local").LocalFleet() if find_spec(module) else None


class PushbackThrottle:
    """Replaces AutoThrottle. Its three methods are public, for the crawl's own thread.

    While the package only observes there are no paces, and the methods do nothing.
    """

    released_path = "scrapy_pushback.throttle.PushbackThrottle"

    def __init__(self, crawler: Crawler) -> None:
        self._core: Core | None = None
        # Scrapy holds signal handlers weakly, so their owners are kept here.
        self._parts: list[object] = []
        if is_switched_on(crawler.settings):
            self._switch_on(crawler)
            return
        _hand_back_job(crawler)
        restore_stock(crawler.settings)
        if not read_flag(crawler.settings, "PUSHBACK_ENABLED"):
            raise NotConfigured
        self._observe(crawler)

    def _switch_on(self, crawler: Crawler) -> None:
        check_scrapy()
        config = read_config(crawler.settings, crawler.spider)
        complete_settings(crawler.settings)
        self._core = Core(crawler, config)
        self._parts.append(Lifecycle(self._core))
        for name, is_wanted in FEATURES.items():
            if is_wanted(crawler.settings):
                self._install(name, self._core)
        self._parts.append(Neighbour(self._core, _local_fleet))

    def _observe(self, crawler: Crawler) -> None:
        """Not even a bad setting may stop a crawl that would have run without the package."""
        try:
            check_scrapy()
            observation = Observation(crawler, read_config(crawler.settings, crawler.spider))
            self._install("observe", observation)
        except Exception as error:
            logger.warning("The crawl goes on, but is not observed: %s", error)
            return
        for name in _OBSERVING:
            try:
                if FEATURES[name](crawler.settings):
                    self._install(name, observation)
            except Exception as error:
                logger.warning("The crawl is observed without its %s: %s", name, error)

    def _install(self, name: str, core: Core | Observation) -> None:
        module = f"scrapy_pushback.features.{name}"
        if find_spec(module):
            self._parts.append(import_module(module).install(core))
        elif name in _NOT_ASKED_FOR:
            logger.warning("%s is not installed, so the crawl goes on without it", module)
        else:
            raise ValueError(
                f"The settings ask for {module}, which this copy of scrapy-pushback lacks. "
                "Install the whole package, or remove the setting that turns that feature on."
            )

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> PushbackThrottle:
        return cls(crawler)

    def paces(self) -> dict[str, Pace]:
        """Return the pace of each host and each other scope, by name."""
        return self._core.status.paces() if self._core else {}

    def hold(self, host: str, seconds: float) -> None:
        """Send nothing to a host for `seconds`. A longer hold that is running stays as it is."""
        if self._core:
            self._core.steering.hold(host, seconds)

    def set_limit(self, pattern: str, limit: str | None) -> None:
        """State a limit as PUSHBACK_LIMITS does, such as "10/minute". None lifts it."""
        if self._core:
            self._core.steering.set_limit(pattern, limit)
