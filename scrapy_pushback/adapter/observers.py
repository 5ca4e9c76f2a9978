"""Patches that show how each request ends. Like the others, they change one crawl's objects.

Scrapy's signals can't do this. None is sent when a request fails, when it leaves the scheduler
or when its callback's output has been dealt with, and none can change what happens next.
"""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from scrapy import Request
from scrapy.core.scheduler import Scheduler
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import ScrapyDeprecationWarning
from scrapy.http import Response

from scrapy_pushback.adapter.engine import engine_of

Send = Callable[[Request], Awaitable[Response | Request]]
Handlers = Callable[[Request], Awaitable[Response]]
Middlewares = Callable[[Send, Request], Awaitable[Response | Request]]


class RequestObserver(Protocol):
    """The methods come in the order in which a request meets them."""

    def enqueue(self, request: Request, enqueue: Callable[[Request], bool]) -> bool:
        """Stand in for the scheduler's `enqueue_request`, which is passed in."""

    def dequeued(self, request: Request) -> None: ...

    def ended(self, request: Request) -> None:
        """The engine is done with it, and with all that its callback or errback returned."""

    def closing(self) -> None:
        """No request is in progress any more, and the scheduler is about to close."""


def observe_requests(crawler: Crawler, observer: RequestObserver) -> None:
    engine = engine_of(crawler)
    slot, scheduler = engine._slot, engine._slot.scheduler
    enqueue, dequeue, remove = (
        scheduler.enqueue_request,
        scheduler.next_request,
        slot.remove_request,
    )
    close = getattr(scheduler, "close", lambda reason: None)

    def next_request() -> Request | None:
        request: Request | None = dequeue()
        if request is not None:
            observer.dequeued(request)
        return request

    def remove_request(request: Request) -> None:
        try:
            observer.ended(request)
        finally:
            remove(request)

    def close_scheduler(reason: str) -> Any:
        observer.closing()
        return close(reason)

    scheduler.enqueue_request = lambda request: observer.enqueue(request, enqueue)
    scheduler.next_request = next_request
    scheduler.close = close_scheduler
    slot.remove_request = remove_request


def wrap_middlewares(
    crawler: Crawler, wrapper: Callable[[Middlewares, Send, Request], Awaitable[Response | Request]]
) -> None:
    """Put `wrapper` around the downloader's middlewares. `Send` is what comes after the last."""
    manager = engine_of(crawler).downloader.middleware
    manager.download_async = partial(wrapper, manager.download_async)


def wrap_handlers(
    crawler: Crawler, wrapper: Callable[[Handlers, Request], Awaitable[Response]]
) -> None:
    """Put `wrapper` around the download handlers, which come after the wait in Scrapy's slot."""
    handlers = engine_of(crawler).downloader.handlers
    handlers.download_request_async = partial(wrapper, handlers.download_request_async)


def watch_retries(crawler: Crawler, wants_retry: Callable[[Request], None]) -> None:
    """Call back with each request that `get_retry_request` is given.

    Its logger and its stats' prefix are the caller's choice, so all that it always does is to
    add to a "count" or a "max_reached". The request is then read from its frame.
    """
    stats: Any = crawler.stats
    # Scrapy's own wrapper only warns of the deprecated `spider`, so ours can stand in for it.
    unchecked = getattr(stats.inc_value, "__wrapped__", stats.inc_value)

    def inc_value(key: str, *arguments: Any, **options: Any) -> Any:
        if str(key).endswith(("/count", "/max_reached")):
            for frame, _ in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is get_retry_request.__code__:
                    wants_retry(frame.f_locals["request"])
        if "spider" in options:
            message = "The 'spider' argument of inc_value() is deprecated."
            warnings.warn(message, ScrapyDeprecationWarning, stacklevel=2)
        return unchecked(key, *arguments, **options)

    # Scrapy's collector keeps each method that has been called under a second name.
    stats.inc_value = stats._cached_inc_value = inc_value


def queued_requests(crawler: Crawler) -> int | None:
    """Return None for a scheduler of the user's, which may be shared or may drop requests."""
    scheduler = engine_of(crawler)._slot.scheduler
    is_known = type(scheduler) is Scheduler or type(scheduler).__module__.startswith(
        "scrapy_pushback."
    )
    return len(scheduler) if is_known else None


def revise_close_reason(crawler: Crawler, revise: Callable[[str], str]) -> None:
    """A `spider_idle` handler could give a reason too, but would overrule the spider's own."""
    engine = engine_of(crawler)
    close = engine.close_spider_async
    engine.close_spider_async = lambda *, reason="cancelled": close(reason=revise(reason))
