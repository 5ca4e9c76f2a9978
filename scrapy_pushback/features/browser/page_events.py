"""Pass a page's requests and events on to its `Visit`.

On Windows, Playwright runs in a thread of its own. So whatever happens in the browser's loop is
handed to the crawl's, where all state is kept.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from scrapy.http import HtmlResponse

from scrapy_pushback.core import clock
from scrapy_pushback.core.scopes.route import host_in
from scrapy_pushback.features.browser.visit import Visit

# The attribute in which a page keeps its last visit's listeners, so that they go when it does.
_LISTENERS = "_pushback_listeners"


class PageEvents:
    def __init__(
        self, page: Any, visit: Visit, is_aborted: Callable[[Any], Awaitable[bool]]
    ) -> None:
        self._page = page
        self._visit = visit
        self._is_aborted = is_aborted
        self._post = visit.loop.call_soon_threadsafe
        self._old_latency = visit.download.request.meta.get("download_latency")

    async def listen(self) -> None:
        """Listen until the page closes or is used again, so that a callback's loads count too."""
        page, post, loads = self._page, self._post, self._visit.loads
        listeners: dict[str, Callable[[Any], object]] = {
            "response": lambda seen: post(self._answered, seen, self._is_main(seen.request)),
            "framenavigated": self._navigated,
            "requestfinished": lambda sent: post(loads.ended, sent),
            "requestfailed": lambda sent: post(loads.ended, sent),
            "close": lambda _: post(loads.close),
        }
        for event, listener in getattr(page, _LISTENERS, {}).items():
            page.remove_listener(event, listener)
        for event, listener in listeners.items():
            page.on(event, listener)
        setattr(page, _LISTENERS, listeners)
        await page.route("**", self._hold_up)

    async def _hold_up(self, route: Any, sent: Any) -> None:
        visit, is_main = self._visit, self._is_main(sent)
        if not visit.is_called_off:
            if is_main:
                await visit.in_crawl_loop(visit.wait_to_navigate(sent.method))
            elif host_in(sent.url) in visit.loads.hosts and not await self._is_aborted(sent):
                await visit.in_crawl_loop(visit.loads.wait(sent))
        if not visit.is_called_off:
            await route.fallback()
            return
        with suppress(Exception):  # The page may have closed.
            # An aborted navigation would be logged as a failed download.
            await (route.fulfill(content_type="text/html") if is_main else route.abort())

    def _navigated(self, frame: Any) -> None:
        # scrapy-playwright sets the latency as soon as it has read the page's content.
        latency = self._visit.download.request.meta.get("download_latency")
        if frame is self._page.main_frame and latency is self._old_latency:
            self._post(self._visit.shows_latest)

    def _answered(self, seen: Any, is_main: bool) -> None:
        visit = self._visit
        if not (is_main or host_in(seen.url) in visit.loads.hosts):
            return
        response = HtmlResponse(
            seen.url,
            status=seen.status,
            headers={
                name: text for name, text in seen.headers.items() if name != "content-encoding"
            },
            flags=["playwright"],
            request=visit.download.request,
        )
        answered = visit.navigation_answered if is_main else visit.loads.answered
        answered(seen.request, response, _left_at(seen.request))

    def _is_main(self, sent: Any) -> bool:
        with suppress(Exception):  # The request of a new window has no frame yet.
            return bool(sent.is_navigation_request() and sent.frame is self._page.main_frame)
        return False


def _left_at(sent: Any) -> float | None:
    """Return when a request went on the wire, or None if the browser answered it by itself."""
    timing = sent.timing
    if timing["requestStart"] < 0:
        return None
    return float(clock.now() - time.time() + (timing["startTime"] + timing["requestStart"]) / 1000)
