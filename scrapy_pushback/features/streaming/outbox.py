"""Items on their way to the consumer. Apart from `PendingItem`, this lives in the crawl's thread.

An item's page stays in progress until the consumer comes back for the next item. So a
crash repeats what was not consumed, and a slow consumer shows as a backlog here.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings

from scrapy_pushback.adapter.components import add_outermost
from scrapy_pushback.adapter.engine import wake_engine
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.hooks import SavedWork

BACKLOG = 32
"""With this many items waiting, no more requests leave the scheduler."""


@dataclass(eq=False)
class PendingItem:
    item: Any
    row: int | None = None
    """Its place in the job's store, if an earlier run left it there."""
    is_received: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class PacedStart:
    """A spider middleware that pauses `start()`, which a paused engine still reads.

    It is also the add-on that installs it, so that the spider's own settings can't drop it.
    """

    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.error: Exception | None = None

    def update_settings(self, settings: BaseSettings) -> None:
        add_outermost(settings, "SPIDER_MIDDLEWARES", PacedStart)

    async def process_start(self, start: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            async for output in start:
                yield output
                if not isinstance(output, Request):
                    await asyncio.sleep(0)
                await self.has_room.wait()
        except Exception as error:
            self.error = error
            raise

    def process_start_requests(self, start: Iterable[Any], spider: Spider) -> Iterable[Any]:
        """Older Scrapy demands this method if a middleware of the user's has no other."""
        return start


class Outbox:
    def __init__(self, crawler: Crawler, send: Callable[[PendingItem], None]) -> None:
        self._crawler = crawler
        self._send = send
        self._waiting: dict[PendingItem, None] = {}
        self.start = PacedStart()
        """Replaced by the crawl's own, once Scrapy has built that."""
        self._is_closed = False
        crawler.signals.connect(self._engine_started, signals.engine_started)

    def settle(self, pending: PendingItem) -> None:
        """Release an item that the consumer is done with, or will never take."""
        if pending not in self._waiting:
            return
        del self._waiting[pending]
        self._update_job(pending)
        pending.settled.set()
        if len(self._waiting) < BACKLOG and not self.start.has_room.is_set():
            self.start.has_room.set()
            assert self._crawler.engine
            self._crawler.engine.unpause()
            wake_engine(self._crawler)

    def close(self) -> None:
        """The consumer has left. JOBDIR keeps its items from now on."""
        self._is_closed = True
        for pending in list(self._waiting):
            self.settle(pending)

    async def _engine_started(self) -> None:
        # This handler is connected last, so that the feeds have each item before the
        # consumer can change it.
        self._crawler.signals.connect(self._item_scraped, signals.item_scraped)
        self.start = self._crawler.get_spider_middleware(PacedStart) or self.start
        if job := saved_job(self._crawler):
            for row, item in job.saved_items():
                await self._offer(PendingItem(item, row))

    async def _item_scraped(self, item: Any) -> None:
        await self._offer(PendingItem(item))

    async def _offer(self, pending: PendingItem) -> None:
        if self._is_closed:
            self._update_job(pending)
            return
        self._waiting[pending] = None
        if len(self._waiting) >= BACKLOG:
            self.start.has_room.clear()
            assert self._crawler.engine
            self._crawler.engine.pause()
        self._send(pending)
        await pending.settled.wait()

    def _update_job(self, pending: PendingItem) -> None:
        job = saved_job(self._crawler)
        if job is None:
            return
        if pending.is_received and pending.row is not None:
            job.forget_item(pending.row)
        elif not pending.is_received and pending.row is None:
            job.save_item(pending.item)


def saved_job(crawler: Crawler) -> SavedWork | None:
    core = Core.find(crawler)
    return core.traits.saved_work if core else None
