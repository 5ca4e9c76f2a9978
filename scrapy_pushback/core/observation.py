"""What stands in for the core while the package only observes, as PUSHBACK_OBSERVE asks.

It has no gate, no queue and no pace, so nothing that is given it can change the crawl.
"""

from __future__ import annotations

import logging

from scrapy.crawler import Crawler

from scrapy_pushback.core.config import Config
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.public.decisions import Decisions

logger = logging.getLogger(__name__)


class Shield:
    """Keeps an error in a `with` block from the crawl, and from the count of ERROR lines."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        self._has_warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        assert self._crawler.stats
        self._crawler.stats.inc_value("pushback/observer_error")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Observing has failed, so its figures may be incomplete. The crawl is not "
                "affected. Further failures are only counted, in the pushback/observer_error stat.",
                exc_info=error,
                extra={"spider": self._crawler.spider},
            )
        return True


class Observation:
    def __init__(self, crawler: Crawler, config: Config) -> None:
        self.crawler = crawler
        self.config = config
        self.decisions = Decisions(crawler)
        self.tally = Tally()
        self.shield = Shield(crawler)
        """Whatever Scrapy or a timer calls must run inside this."""
        self.robots_delays: dict[str, float] = {}
        """The delay that each host's robots.txt asks for, if the project has fetched it."""
