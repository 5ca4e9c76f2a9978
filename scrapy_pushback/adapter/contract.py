"""The names that this package needs and that Scrapy does not promise to keep.

A crawl checks them before it starts. Without the check, a renamed attribute would show
only once requests are under way, as an error in every errback.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

import scrapy

WORKING_VERSIONS = "2.14 to 2.19"
# Scrapy tells these cases of IgnoreRequest from the others only by their message.
FORBIDDEN_BY_ROBOTS = "Forbidden by robots.txt"
TOO_MANY_REDIRECTS = "max redirections reached"


class Reliance(NamedTuple):
    module: str
    owner: str
    """The class that has the name, or "" for the module itself."""
    name: str
    """An attribute, or a meta key or a message that the class writes."""

    def __str__(self) -> str:
        return ".".join(filter(None, self))


_ENGINE = "scrapy.core.engine"
_DOWNLOADER = "scrapy.core.downloader"
_MIDDLEWARES = "scrapy.downloadermiddlewares"

RELIANCES = (
    Reliance(_ENGINE, "ExecutionEngine", "_slot"),
    Reliance(_ENGINE, "_Slot", "closing"),
    Reliance(_ENGINE, "_Slot", "nextcall"),
    Reliance(_ENGINE, "_Slot", "remove_request"),
    Reliance(_ENGINE, "_Slot", "scheduler"),
    Reliance("scrapy.core.scraper", "Scraper", "_check_if_closing"),
    Reliance("scrapy.core.scraper", "Scraper", "itemproc"),
    Reliance("scrapy.core.scraper", "Scraper", "slot"),
    Reliance("scrapy.core.scraper", "Scraper", "start_itemproc_async"),
    Reliance("scrapy.core.scraper", "Slot", "closing"),
    Reliance("scrapy.core.scraper", "Slot", "needs_backout"),
    Reliance("scrapy.middleware", "MiddlewareManager", "middlewares"),
    Reliance(_DOWNLOADER, "Downloader", "_get_slot"),
    Reliance(_DOWNLOADER, "Downloader", "active"),
    Reliance(_DOWNLOADER, "Downloader", "get_slot_key"),
    Reliance(_DOWNLOADER, "Downloader", "middleware"),
    Reliance(_DOWNLOADER, "Downloader", "needs_backout"),
    Reliance(_DOWNLOADER, "Downloader", "slots"),
    Reliance(_DOWNLOADER, "Downloader", "total_concurrency"),
    Reliance(_DOWNLOADER, "Slot", "concurrency"),
    Reliance(_DOWNLOADER, "Slot", "delay"),
    Reliance(_DOWNLOADER, "Slot", "download_delay"),
    Reliance(_DOWNLOADER, "Slot", "free_transfer_slots"),
    Reliance(_DOWNLOADER, "Slot", "latercall"),
    Reliance(_DOWNLOADER, "Slot", "queue"),
    Reliance(f"{_DOWNLOADER}.handlers", "DownloadHandlers", "_get_handler"),
    Reliance(f"{_DOWNLOADER}.handlers", "DownloadHandlers", "download_request_async"),
    Reliance(f"{_DOWNLOADER}.middleware", "DownloaderMiddlewareManager", "download_async"),
    Reliance(f"{_MIDDLEWARES}.httpcache", "HttpCacheMiddleware", "_dont_cache"),
    Reliance(f"{_MIDDLEWARES}.httpproxy", "HttpProxyMiddleware", "_auth_proxy"),
    Reliance(f"{_MIDDLEWARES}.httpproxy", "HttpProxyMiddleware", "_scheme_proxy"),
    Reliance(f"{_MIDDLEWARES}.redirect", "RedirectMiddleware", TOO_MANY_REDIRECTS),
    Reliance(f"{_MIDDLEWARES}.robotstxt", "RobotsTxtMiddleware", FORBIDDEN_BY_ROBOTS),
    Reliance("scrapy.extensions.throttle", "AutoThrottle", "_response_downloaded"),
    Reliance("scrapy.extensions.throttle", "AutoThrottle", "_spider_opened"),
    Reliance("scrapy.statscollectors", "StatsCollector", "_cached_"),
    Reliance("scrapy.pipelines.media", "MediaPipeline", "_process_request"),
)


class UnsupportedScrapy(RuntimeError):
    """The installed Scrapy lacks something that this package relies on."""


def check_scrapy() -> None:
    if missing := [str(each) for each in RELIANCES if not _holds(each)]:
        raise UnsupportedScrapy(
            f"scrapy-pushback can't run on Scrapy {scrapy.__version__}, which lacks "
            f"{', '.join(missing)}. It works with Scrapy {WORKING_VERSIONS}. Install one of "
            "those, upgrade scrapy-pushback, or set PUSHBACK_ENABLED = False."
        )


def _holds(reliance: Reliance) -> bool:
    try:
        owner = importlib.import_module(reliance.module)
        if reliance.owner:
            owner = getattr(owner, reliance.owner)
    except (ImportError, AttributeError):
        return False
    # No engine exists yet, so an instance's attribute is looked for in its class's code.
    return hasattr(owner, reliance.name) or any(
        reliance.name in code.co_names or reliance.name in code.co_consts
        for code in _code_of_methods(owner)
    )


def _code_of_methods(owner: object) -> Iterator[CodeType]:
    if isinstance(owner, type):
        for _, method in inspect.getmembers(owner, inspect.isfunction):
            yield inspect.unwrap(method).__code__
