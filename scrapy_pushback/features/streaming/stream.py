"""The consumer's side of a stream."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import scrapy
from scrapy import Spider
from scrapy.crawler import AsyncCrawlerRunner
from scrapy.settings import BaseSettings, Settings
from scrapy.utils.misc import load_object
from scrapy.utils.reactor import is_reactor_installed

from scrapy_pushback.adapter.components import add_component, override
from scrapy_pushback.adapter.engine import late_attribute
from scrapy_pushback.adapter.runtime import can_run_without_reactor
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.public.status import Pace
from scrapy_pushback.features.streaming.outbox import PacedStart, PendingItem
from scrapy_pushback.features.streaming.runner import Runner

# The event loop holds its tasks weakly, so they are kept alive here.
_watchers: dict[Runner, asyncio.Task[None]] = {}


def stream(
    spider: type[Spider],
    /,
    settings: Mapping[str, Any] | BaseSettings | None = None,
    **arguments: Any,
) -> Stream:
    """Return a spider's items, for `async for`. Other keywords are the spider's arguments."""
    if not can_run_without_reactor():
        raise RuntimeError(
            f"stream() needs a Scrapy that runs without a Twisted reactor, which "
            f"{scrapy.__version__} can't. Upgrade Scrapy."
        )
    if is_reactor_installed():
        raise RuntimeError(
            "stream() runs without a Twisted reactor, and this process has installed one. "
            "Remove the import of twisted.internet.reactor, or use AsyncCrawlerRunner."
        )
    return Stream(spider, settings, arguments)


class Stream:
    """One crawl. It begins with the first item that is asked for, and can be read once."""

    def __init__(self, spider: type[Spider], settings: Any, arguments: dict[str, Any]) -> None:
        settings = settings.copy() if isinstance(settings, Settings) else Settings(settings)
        self._crawler = AsyncCrawlerRunner(settings).create_crawler(spider)
        override(self._crawler.settings, "TWISTED_REACTOR_ENABLED", False)
        add_component(self._crawler.settings, "ADDONS", load_object("scrapy_pushback.Addon"), 100)
        add_component(self._crawler.settings, "ADDONS", PacedStart, 101)
        self._arguments = arguments
        self._runner: Runner | None = None
        self._inbox: asyncio.Queue[PendingItem | None] = asyncio.Queue()
        self._current: PendingItem | None = None
        self._is_iterated = self._has_left = self._has_raised = False

    @property
    def stats(self) -> dict[str, Any]:
        """A copy of the crawl's stats as they are now."""
        stats = late_attribute(self._crawler, "stats")
        return stats.get_stats().copy() if stats else {}

    @property
    def paces(self) -> dict[str, Pace]:
        """The pace of each host as it is now."""
        core = Core.find(self._crawler)
        while core:
            with suppress(RuntimeError):  # The crawl's thread may change them meanwhile.
                return core.status.paces()
        return {}

    def __aiter__(self) -> AsyncIterator[Any]:
        if self._is_iterated:
            raise RuntimeError("A stream can be read once. Call stream() again for a new crawl.")
        self._is_iterated = True
        iterator = _Iterator(self._next)
        # Python tells an iterator nothing of a `break`, but it does drop its reference to it.
        weakref.finalize(iterator, self._leave)
        return iterator

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the crawl, and wait until it has closed."""
        self._leave()
        if self._runner:
            await asyncio.wrap_future(self._runner.ended)
            self._raise_failure()

    async def _next(self) -> Any:
        if self._has_left:
            raise StopAsyncIteration
        runner = self._runner = self._runner or self._start()
        if self._current:
            runner.settle(self._current)
        pending = self._current = await self._inbox.get()
        if pending is None or self._has_left:
            self._has_left = True
            self._raise_failure()
            raise StopAsyncIteration
        pending.is_received = True
        return pending.item

    def _start(self) -> Runner:
        loop = asyncio.get_running_loop()

        def send(pending: PendingItem) -> None:
            with suppress(RuntimeError):  # The consumer's loop may be closed.
                loop.call_soon_threadsafe(self._inbox.put_nowait, pending)

        runner = Runner(self._crawler, self._arguments, send)
        # A stream that was just left may still have this one's JOBDIR or feed open.
        runner.start(after=[other for other in list(_watchers) if other.is_stopping])
        _watchers[runner] = loop.create_task(self._watch(runner))
        return runner

    async def _watch(self, runner: Runner) -> None:
        """Make `asyncio.run`, which cancels this task and awaits it, wait for a clean stop."""
        try:
            await asyncio.wrap_future(runner.ended)
        except asyncio.CancelledError:
            self._leave()
            await asyncio.wrap_future(runner.ended)
            raise
        finally:
            del _watchers[runner]
            self._inbox.put_nowait(None)

    def _leave(self) -> None:
        self._has_left = True
        if self._runner:
            self._runner.stop()

    def _raise_failure(self) -> None:
        assert self._runner
        ended = self._runner.ended
        if not self._has_raised and ended.done() and (error := ended.result()):
            self._has_raised = True
            raise error


class _Iterator:
    def __init__(self, fetch: Callable[[], Awaitable[Any]]) -> None:
        self._fetch = fetch

    def __aiter__(self) -> _Iterator:
        return self

    def __anext__(self) -> Awaitable[Any]:
        # This is not a coroutine, whose frame in a traceback would keep this object alive.
        return self._fetch()
