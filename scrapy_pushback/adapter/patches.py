"""The changes that this package makes to Scrapy's objects, besides those in observers.py.

Each one changes the objects of one crawl, never a class or a module.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.extensions.feedexport import FeedExporter
from scrapy.extensions.spiderstate import SpiderState
from scrapy.extensions.throttle import AutoThrottle

from scrapy_pushback.adapter.engine import engine_of, has_own_downloader_method

T = TypeVar("T")


def set_backout(crawler: Crawler, needs_backout: Callable[[], bool]) -> None:
    """Take over the answer to the engine's question, "is the downloader full?"."""
    downloader = engine_of(crawler).downloader
    if has_own_downloader_method(crawler, "needs_backout"):
        users = downloader.needs_backout
        downloader.needs_backout = lambda: users() or needs_backout()
    else:
        downloader.needs_backout = needs_backout


class SlotOpener:
    """Lets requests straight through Scrapy's own slots, whose limits the gate enforces.

    A slot keeps its `delay` and `concurrency` but no longer acts on them. Spiders and
    extensions set them to slow down, so `on_change` is given the slot's key and the new value.
    """

    def __init__(self, crawler: Crawler, on_change: Callable[[str, str, float], None]) -> None:
        self._crawler = crawler
        self._on_change = on_change
        self._open_class: type | None = None

    def open(self, request: Request, key: object = None) -> Any:
        """Open the slot of a request that is about to use it. Return the slot if it is new."""
        downloader = engine_of(self._crawler).downloader
        slot = downloader.slots.get(key) or downloader._get_slot(request)[1]
        if type(slot) is self._open_class:
            return None
        slot.__class__ = self._open_class = self._open_class or self._subclass(type(slot))
        return slot

    def _subclass(self, base: type) -> type:
        def set_attribute(slot: Any, name: str, value: Any) -> None:
            object.__setattr__(slot, name, value)
            if name in {"delay", "concurrency"}:
                slots = engine_of(self._crawler).downloader.slots
                for key in [key for key, each in slots.items() if each is slot]:
                    self._on_change(key, name, value)

        methods = {
            "__slots__": (),
            "__setattr__": set_attribute,
            "download_delay": lambda slot: 0,
            "free_transfer_slots": lambda slot: sys.maxsize,
        }
        return type(base.__name__, (base,), methods)


def silence_autothrottle(crawler: Crawler) -> None:
    """AutoThrottle may be built before our extension, too early for a setting to stop it.

    A subclass is the user's own way of slowing down, so it goes on setting its slots' delays.
    """
    assert crawler.extensions
    stock: Any
    for stock in crawler.extensions.middlewares:
        if type(stock) is AutoThrottle:
            crawler.signals.disconnect(stock._spider_opened, signals.spider_opened)
            crawler.signals.disconnect(stock._response_downloaded, signals.response_downloaded)


def silence_spider_state(crawler: Crawler) -> None:
    """SpiderState may be built before our extension, too early for a setting to stop it."""
    if stock := crawler.get_extension(SpiderState):
        crawler.signals.disconnect(stock.spider_opened, signals.spider_opened)
        crawler.signals.disconnect(stock.spider_closed, signals.spider_closed)


def take_over_feed_writes(
    crawler: Crawler, exporter: FeedExporter, export: Callable[[object, Spider], None]
) -> None:
    """Send items to `export`, which passes them on. A subclass's own handler is left alone."""
    if type(exporter).item_scraped is FeedExporter.item_scraped:
        crawler.signals.disconnect(exporter.item_scraped, signals.item_scraped)
        crawler.signals.connect(export, signals.item_scraped)


def uncounted_decompressor(crawler: Crawler) -> HttpCompressionMiddleware:
    """Return a decompressor that leaves the stats to the one in the middleware chain."""
    decompressor = HttpCompressionMiddleware(crawler=crawler)
    decompressor.stats = None
    return decompressor
