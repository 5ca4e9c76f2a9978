"""Give each session a browser context of its own.

scrapy-playwright ignores `meta["proxy"]`. A proxy belongs to a context, and is fixed when
that is made, so a new proxy or a new session takes a new context.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import NotSupported
from scrapy.utils.asyncio import CallLaterResult, call_later
from scrapy.utils.defer import deferred_from_coro

from scrapy_pushback.adapter.playwright import browser_contexts, in_browser_loop
from scrapy_pushback.core.queue.parking import Parking
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.features.browser.pages import close_quietly, discard_page
from scrapy_pushback.features.transport import CookieSession
from scrapy_pushback.protocol.proxy_url import Proxy

DEFAULT_CONTEXT = "default"
_KEPT_OPEN = 16
_POLL = 0.1
_STATE_TIMEOUT = 30.0


@dataclass(slots=True, eq=False)
class Context:
    name: str
    handler: Any
    key: Hashable
    session: CookieSession | None
    generation: int
    proxy: Proxy | None
    downloads: int = 0
    state: Any = None
    """The cookies and local storage that it starts with."""

    @property
    def live(self) -> Any:
        return browser_contexts(self.handler).get(self.name)

    @property
    def is_idle(self) -> bool:
        return not self.downloads and not (self.live and self.live.pages)

    @property
    def is_retired(self) -> bool:
        return self.session is not None and self.generation != self.session.generation


class Contexts:
    def __init__(self, crawler: Crawler, parking: Parking) -> None:
        self._crawler = crawler
        self._parking = parking
        self._most = crawler.settings.getint("PLAYWRIGHT_MAX_CONTEXTS")
        self._options: dict[str, Any] = crawler.settings.getdict("PLAYWRIGHT_CONTEXTS")
        self._numbers = itertools.count(1)
        self._current: dict[Hashable, Context] = {}
        """The latest context of each session. A closed one stays, since it has the cookies."""
        self._open: dict[Context, None] = {}
        """The open contexts, the longest unused first."""
        self._changing = asyncio.Lock()
        """While this is held no context closes, since Playwright would hang reading its state."""
        self._timer: CallLaterResult | None = None
        crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def options_for(self, request: Request) -> dict[str, Any]:
        """As in scrapy-playwright, the first request to name a context defines it."""
        name = request.meta.setdefault("playwright_context", DEFAULT_CONTEXT)
        given = request.meta.get("playwright_context_kwargs") or {}
        options: dict[str, Any] = self._options.setdefault(name, given)
        return options

    async def enter(
        self,
        request: Request,
        handler: Any,
        session: CookieSession | None,
        proxy: Proxy | None,
        key: Hashable,
    ) -> Context:
        """Point the request at the session's context. Follow it with `leave`."""
        options = dict(self.options_for(request))
        if options.get("user_data_dir"):
            raise NotSupported(
                "A persistent browser context cannot change its proxy or its session. "
                'Give it a "proxy" option of its own, or use "storage_state" instead.'
            )
        while True:
            async with self._changing:
                context = await self._context_for(handler, session, proxy, (handler, key))
            if context:
                break
            await self._parking.sleep(request, _POLL)
        context.downloads += 1
        self._open.pop(context, None)
        self._open[context] = None
        if context.state:
            options["storage_state"] = context.state
        if proxy:
            options["proxy"] = {"server": proxy.url}
            if proxy.user:
                options["proxy"] |= {"username": proxy.user, "password": proxy.password}
        page = request.meta.get("playwright_page")
        if page is not None and page.context is not context.live:
            discard_page(self._crawler, request)  # The page would use its old context's proxy.
        override_meta(request, playwright_context=context.name, playwright_context_kwargs=options)
        return context

    def leave(self, context: Context) -> None:
        context.downloads -= 1
        self.sweep()

    def sweep(self) -> None:
        """Close the contexts that were retired or replaced, once their last page is closed."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for context in list(self._open):
            if context.is_retired or self._current.get(context.key) is not context:
                if context.is_idle and not self._changing.locked():
                    deferred_from_coro(self._close(context))
                    del self._open[context]
                else:
                    self._timer = self._timer or call_later(_POLL, self._poll)

    async def _context_for(
        self, handler: Any, session: CookieSession | None, proxy: Proxy | None, key: Hashable
    ) -> Context | None:
        """Return None if there is no room for a new one yet."""
        old = self._current.get(key)
        if old and old.is_retired:
            old = None
        if old and old.proxy == proxy and old in self._open:
            return old
        if not await self._make_room(handler):
            return None
        name = f"pushback-{next(self._numbers)}"
        context = Context(name, handler, key, session, session.generation if session else 0, proxy)
        if old:
            await self._save_state(old)
            context.state = old.state
        self._current[key] = context
        return context

    async def _make_room(self, handler: Any) -> bool:
        """Close an idle context if need be. At its limit, scrapy-playwright waits for ever."""
        ours = [context for context in self._open if context.handler is handler]
        names = {*browser_contexts(handler), *(context.name for context in ours)}
        if not ours or len(names) < (self._most or _KEPT_OPEN):
            return True
        idle = next((context for context in ours if context.is_idle), None)
        if idle is None:
            return not self._most
        await self._save_state(idle)
        self._open.pop(idle, None)
        await self._close(idle)
        return True

    async def _save_state(self, context: Context) -> None:
        if context in self._open and not context.is_retired and (live := context.live):
            with suppress(Exception):  # The browser may have exited.
                reading = in_browser_loop(context.handler, live.storage_state())
                context.state = await asyncio.wait_for(reading, _STATE_TIMEOUT)

    async def _close(self, context: Context) -> None:
        if live := context.live:
            await close_quietly(context.handler, live)

    def _poll(self) -> None:
        self._timer = None
        self.sweep()

    def _spider_closed(self) -> None:
        self._open.clear()
        self.sweep()
