"""Say at start-up where a project's own choices keep the package from doing its job."""

from __future__ import annotations

import re
from collections.abc import Iterator

from scrapy.settings import BaseSettings

from scrapy_pushback.adapter.components import MIDDLEWARES, position
from scrapy_pushback.core.config import Config, is_chosen, read_flag
from scrapy_pushback.core.gate.middleware import PushbackMiddleware
from scrapy_pushback.core.retries.middlewares import RecoveryMiddleware
from scrapy_pushback.core.robots.middleware import RobotsMiddleware

# Middlewares with such names fetch pages themselves, in `process_request`.
_FETCHES_PAGES = re.compile(r"selenium|p[uy]ppeteer|nodriver|drission|cloudscraper", re.IGNORECASE)


def notices(settings: BaseSettings, config: Config, *, has_our_queue: bool) -> Iterator[str]:
    """Yield a line for each thing that can't be honoured, with its fix."""
    if not has_our_queue:
        yield (
            "This crawl has its own SCHEDULER or SCHEDULER_PRIORITY_QUEUE. Every host's pace "
            "still holds, but waiting requests use up CONCURRENT_REQUESTS, so one slow host can "
            "stall the others. To avoid that, remove the setting or raise CONCURRENT_REQUESTS."
        )
    if is_chosen(settings, "AUTOTHROTTLE_ENABLED") and not read_flag(
        settings, "AUTOTHROTTLE_ENABLED"
    ):
        yield (
            "AUTOTHROTTLE_ENABLED is False, but a host that pushes back is still slowed down. "
            "For a pace that never adapts, set PUSHBACK_ENABLED = False."
        )
    if position(settings, MIDDLEWARES, RecoveryMiddleware) is None:
        yield f"Refused pages are not recovered. Remove RecoveryMiddleware from {MIDDLEWARES}."
    elif not config.retry.enabled:
        yield "RETRY_ENABLED is False, so refused pages are not recovered. Set it to True."
    elif 429 not in config.retry.stock_codes:
        yield (
            "RETRY_HTTP_CODES leaves out 429, so retrying those is left to your own code. "
            "Add it to have them recovered."
        )
    if (
        settings.getbool("ROBOTSTXT_OBEY")
        and position(settings, MIDDLEWARES, RobotsMiddleware) is None
    ):
        yield (
            "The Crawl-delay of robots.txt is not obeyed. To obey it, remove the entry for "
            f"scrapy_pushback.RobotsMiddleware from {MIDDLEWARES}."
        )
    gate = position(settings, MIDDLEWARES, PushbackMiddleware)
    for key, place in settings.getdict(MIDDLEWARES).items():
        name = key if isinstance(key, str) else key.__qualname__
        if place is not None and place < gate and _FETCHES_PAGES.search(name):
            yield (
                f"If {name} fetches pages itself, they are not paced. "
                f"Give it a position above {gate:g} in {MIDDLEWARES}."
            )
