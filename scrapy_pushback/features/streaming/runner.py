"""Run one crawl in a thread, on an event loop of its own.

`asyncio.run` cancels every task of its loop as soon as the main one returns. A crawl on
that loop would be torn apart by a `break` just before the end of `main`, with its feeds
and pipelines never closed.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from scrapy import signals
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider

from scrapy_pushback.adapter import engine
from scrapy_pushback.features.streaming.outbox import Outbox, PendingItem, saved_job

_FAILURES = {
    "closespider_errorcount",
    "incomplete",
    "memusage_exceeded",
    "start_error",
    "state_failed",
}
_POLL = 0.1


class CrawlFailed(Exception):
    """The crawl ended before its time. `reason` is Scrapy's finish reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Runner:
    """Its public methods are for the consumer's thread."""

    def __init__(
        self, crawler: Crawler, arguments: dict[str, Any], send: Callable[[PendingItem], None]
    ) -> None:
        self._crawler = crawler
        self._arguments = arguments
        self._outbox = Outbox(crawler, send)
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._finish_reason = ""
        crawler.signals.connect(self._spider_closed, signals.spider_closed)
        self.is_stopping = False
        self.ended: Future[BaseException | None] = Future()
        """The crawl's error, if it had one."""
        self.ended.set_running_or_notify_cancel()

    def start(self, after: list[Runner]) -> None:
        # The thread is a daemon, so that a second Ctrl-C ends the process at once.
        threading.Thread(target=self._run, args=[after], name="crawl", daemon=True).start()

    def settle(self, pending: PendingItem) -> None:
        self._call(self._outbox.settle, pending)

    def stop(self) -> None:
        self.is_stopping = True
        self._call(self._stop.set)

    def _call(self, function: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The crawl may have ended, and closed its loop.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _run(self, after: list[Runner]) -> None:
        while after:
            after.pop().ended.result()
        loop, error = self._loop, None
        asyncio.set_event_loop(loop)
        try:
            loop.run_until_complete(self._crawl())
        except BaseException as raised:
            error = raised
        try:
            loop.run_until_complete(_clear_loop())
            loop.close()
            if job := saved_job(self._crawler):
                job.close_store()  # It is still open only if the crawl failed to start.
        finally:
            self.ended.set_result(error)

    async def _crawl(self) -> None:
        crawl = asyncio.create_task(self._crawler.crawl_async(**self._arguments))
        stop = asyncio.create_task(self._stop_when_asked())
        while not crawl.done():
            await asyncio.wait([crawl], timeout=_POLL)
            engine.unstick_closing(self._crawler)
        stop.cancel()
        await crawl
        self._raise_failure()

    async def _stop_when_asked(self) -> None:
        await self._stop.wait()
        self._outbox.close()
        # Scrapy ignores a stop that comes before the engine runs.
        while not engine.is_running(self._crawler):
            await asyncio.sleep(_POLL)
        if not engine.is_closing(self._crawler):
            await self._crawler.stop_async()

    def _raise_failure(self) -> None:
        if (job := saved_job(self._crawler)) and job.failure:
            raise job.failure
        error = self._outbox.start.error
        if error and not isinstance(error, CloseSpider):
            raise error
        if self._finish_reason in _FAILURES:
            raise CrawlFailed(self._finish_reason)

    def _spider_closed(self, reason: str) -> None:
        self._finish_reason = reason


async def _clear_loop() -> None:
    """Do what `asyncio.run` does at its end."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    loop = asyncio.get_running_loop()
    await loop.shutdown_asyncgens()
    await loop.shutdown_default_executor()
