"""Complete a crawl's settings, so that listing the extension is all it takes."""

from __future__ import annotations

from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.pqueues import DownloaderAwarePriorityQueue
from scrapy.settings import BaseSettings
from scrapy.spidermiddlewares.httperror import HttpErrorMiddleware
from scrapy.utils.misc import load_object

from scrapy_pushback.adapter.components import (
    MIDDLEWARES,
    add_component,
    enable_component,
    override,
    position,
    remove_component,
)
from scrapy_pushback.core.gate.middleware import PushbackMiddleware
from scrapy_pushback.core.queue.priority_queue import DueHostQueue
from scrapy_pushback.core.retries.middlewares import (
    BlockedMiddleware,
    CooperativeRetryMiddleware,
    RecoveryMiddleware,
)
from scrapy_pushback.core.robots.middleware import RobotsMiddleware

_SPIDER_MIDDLEWARES = "SPIDER_MIDDLEWARES"


def complete_settings(settings: BaseSettings) -> None:
    _add_gate(settings)
    _replace_robots(settings)
    _add_recovery(settings)
    http_errors = position(settings, _SPIDER_MIDDLEWARES, HttpErrorMiddleware)
    add_component(settings, _SPIDER_MIDDLEWARES, BlockedMiddleware, (http_errors or 50) - 0.5)
    if load_object(settings["SCHEDULER_PRIORITY_QUEUE"]) is DownloaderAwarePriorityQueue:
        override(settings, "SCHEDULER_PRIORITY_QUEUE", DueHostQueue)


def restore_stock(settings: BaseSettings) -> None:
    """Put Scrapy's middlewares back where a project has listed ours in their place by hand."""
    for ours, stock in (
        (RobotsMiddleware, RobotsTxtMiddleware),
        (CooperativeRetryMiddleware, RetryMiddleware),
    ):
        place = position(settings, MIDDLEWARES, ours)
        remove_component(settings, MIDDLEWARES, ours)
        if place is not None and position(settings, MIDDLEWARES, stock) is None:
            enable_component(settings, MIDDLEWARES, stock, place)


def _add_gate(settings: BaseSettings) -> None:
    cache = position(settings, MIDDLEWARES, HttpCacheMiddleware) or 0
    suggested = max(950, cache + 1)
    add_component(settings, MIDDLEWARES, PushbackMiddleware, suggested)
    gate = position(settings, MIDDLEWARES, PushbackMiddleware)
    if gate is None:
        raise ValueError(
            f"{MIDDLEWARES} disables scrapy_pushback.PushbackMiddleware, which the extension "
            "needs. Remove that entry, or set PUSHBACK_ENABLED = False."
        )
    if gate <= cache:
        raise ValueError(
            f"{MIDDLEWARES} has scrapy_pushback.PushbackMiddleware at {gate}, but it must "
            f"come after the HTTP cache ({cache}) to see every answer. Set it to {suggested}."
        )


def _replace_robots(settings: BaseSettings) -> None:
    stock = position(settings, MIDDLEWARES, RobotsTxtMiddleware)
    add_component(settings, MIDDLEWARES, RobotsMiddleware, 100 if stock is None else stock)
    if position(settings, MIDDLEWARES, RobotsMiddleware) is not None:
        remove_component(settings, MIDDLEWARES, RobotsTxtMiddleware)


def _add_recovery(settings: BaseSettings) -> None:
    # It goes outermost, so that every other middleware sees a refusal before it is acted on.
    places = [place for place in settings.getdict(MIDDLEWARES).values() if place is not None]
    add_component(settings, MIDDLEWARES, RecoveryMiddleware, min([11, *places]) - 1)
    stock = remove_component(settings, MIDDLEWARES, RetryMiddleware)
    if stock is not None:
        add_component(settings, MIDDLEWARES, CooperativeRetryMiddleware, stock)
