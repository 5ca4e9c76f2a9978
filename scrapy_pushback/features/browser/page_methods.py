"""Run a request's page methods, but stop waiting for a page that was refused.

A refusal may pass while a method waits, as a challenge does. So a method is cut short at once only
if nothing can move the page on. A "slow down" or a refused XHR gets a few seconds for a script to
try again, and twice as long at each retry. A block that has a script gets all of the method's time.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from scrapy.http import Response

from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.features.browser.visit import Visit, VisitState
from scrapy_pushback.protocol.verdict import Verdict

_MOVES_ON = re.compile(r"<(script|iframe)|\son[a-z]+=|http-equiv=.?refresh", re.IGNORECASE)
# Both in seconds.
_FIRST_GRACE = 2.0
_LONGEST_READ = 2.0
USUAL_TIMEOUT = 30.0
"""Playwright's, in seconds."""
_FOR_NO_TIMEOUT = 600.0


def timeout_in(options: dict[str, Any], default: float) -> float:
    """Return the seconds that a call to Playwright with these options may take."""
    given = options.get("timeout")
    seconds = given / 1000 if isinstance(given, (int, float)) else default
    return seconds or _FOR_NO_TIMEOUT


class PageMethods:
    def __init__(self, visit: Visit, is_blocked: Callable[[Response], Awaitable[bool]]) -> None:
        self._visit = visit
        self._is_blocked = is_blocked
        given = visit.download.request.meta.get("playwright_page_methods") or ()
        self._methods = list(given.values() if isinstance(given, dict) else given)

    def guarded(self) -> list[Any]:
        """Return the methods for scrapy-playwright to run in the place of the spider's."""
        # Only a project that uses the browser has these packages.
        from playwright.async_api import Page  # noqa: PLC0415
        from scrapy_playwright.page import PageMethod  # type: ignore[import-untyped]  # noqa: PLC0415

        def guard(method: Any) -> Any:
            if not isinstance(method, PageMethod):
                return method  # scrapy-playwright warns of it, as of a name that it can't find.
            is_known = callable(method.method) or hasattr(Page, method.method)
            return PageMethod(self._run, method) if is_known else method

        return [*map(guard, self._methods), PageMethod(self._run)]

    async def _run(self, page: Any, method: Any = None) -> None:
        visit = self._visit
        if visit.was_cut_short or visit.is_called_off:
            return
        await visit.in_crawl_loop(self._begin(method))
        if method is None:
            return
        running = asyncio.ensure_future(_call(page, method))
        watching = asyncio.ensure_future(self._until_hopeless(page))
        try:
            await asyncio.wait((running, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            visit.was_cut_short = running.cancel()
        if visit.was_cut_short:
            return
        if running.exception() and await self._explains_failure(page):
            visit.was_cut_short = True
        else:
            method.result = running.result()

    async def _begin(self, method: Any) -> None:
        self._visit.begin_step(USUAL_TIMEOUT)
        await self._visit.loads.catch_up()
        if method and method.method != "wait_for_timeout":
            self._visit.begin_step(timeout_in(method.kwargs, USUAL_TIMEOUT))

    async def _until_hopeless(self, page: Any) -> None:
        visit = self._visit
        while True:
            await visit.in_crawl_loop(self._until_refused())
            if visit.is_called_off:
                return
            content = await _content_of(page) if visit.refusal else None
            may_move_on = content is None or bool(_MOVES_ON.search(content))
            if await visit.in_crawl_loop(self._stays_refused(may_move_on=may_move_on)):
                return

    async def _until_refused(self) -> None:
        visit = self._visit
        visit.changed.clear()
        while not (visit.refusal or visit.refused_data or visit.is_called_off):
            await visit.changed.wait()
            visit.changed.clear()

    async def _stays_refused(self, *, may_move_on: bool) -> bool:
        visit, grace = self._visit, self._grace(may_move_on=may_move_on)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(visit.changed.wait(), None if grace == math.inf else grace)
        return not visit.changed.is_set() and bool(visit.refusal or visit.refused_data)

    def _grace(self, *, may_move_on: bool) -> float:
        """Return the seconds that the refusal is given to pass."""
        visit = self._visit
        request, refusal = visit.download.request, visit.refusal
        is_block = refusal is not None and refusal.verdict is Verdict.BLOCKED
        if is_block and (may_move_on or not all(map(_only_waits, self._methods))):
            return math.inf  # The spider's own methods may get past it, as by a click.
        if not may_move_on:
            return 0.0
        if not visit.may_be_retried:
            return math.inf
        retries = RetryState(request).retries + VisitState(request).revisits
        grace = _FIRST_GRACE * 2.0 ** min(retries, 10)
        # The retry could not go before a named wait is over, so that time is free.
        return max(grace, refusal.retry_after or 0.0) if refusal else grace

    async def _explains_failure(self, page: Any) -> bool:
        """Whether a method has failed for a refusal, which then takes the place of its error."""
        visit = self._visit
        content = await _content_of(page)
        if content is None:
            return False
        if visit.refusal or visit.refused_data:
            return True
        return await visit.in_crawl_loop(self._shows_a_block(page.url, content))

    async def _shows_a_block(self, url: str, content: str) -> bool:
        return await self._is_blocked(self._visit.with_content(url, content))


async def _call(page: Any, method: Any) -> Any:
    call = partial(method.method, page) if callable(method.method) else getattr(page, method.method)
    result = call(*method.args, **method.kwargs)
    return await result if isinstance(result, Awaitable) else result


async def _content_of(page: Any) -> str | None:
    """Return None if the page is navigating, has closed or hangs."""
    with suppress(Exception):
        await page.wait_for_load_state("domcontentloaded", timeout=_LONGEST_READ * 1000)
        return str(await asyncio.wait_for(page.content(), _LONGEST_READ))
    return None


def _only_waits(method: Any) -> bool:
    return str(getattr(method, "method", "")).startswith("wait_for_")
