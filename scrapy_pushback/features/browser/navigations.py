"""Watch a browser's navigation, for what scrapy-playwright does not report.

We need to know when it begins. After a request passes the gate, a page has to open, and the
first time a whole browser. That time is not the site's latency, and it varies enough to bunch
up requests that left evenly.

We also need to know what the server said. Chromium turns a 407, or an error status with an
empty body, into an exception, and a Retry-After header would be lost with it. And when a
page navigates again, as a challenge does once it is passed, scrapy-playwright pairs the last
page's body with the first one's status and headers.
"""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass
from typing import Any

from scrapy import Request
from scrapy.http import HtmlResponse, Response
from scrapy.utils.misc import load_object

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.answers import answer_in
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.protocol.verdict import REFUSALS

_HIDES_A_RESPONSE = re.compile("net::ERR_(HTTP_RESPONSE_CODE_FAILURE|INVALID_AUTH_CREDENTIALS)")


@dataclass
class _Navigation:
    request: Request
    old_latency: object
    """The `download_latency` that an earlier attempt left in the request's meta."""
    page: Any = None
    response: Any = None
    """The latest response to a navigation, which the page may not show yet."""
    shown: Any = None
    """The response that the page showed when its content was read."""

    def on_response(self, response: Any) -> None:
        if response.request.is_navigation_request() and response.frame is self.page.main_frame:
            self.response = response

    def on_navigated(self, frame: Any) -> None:
        # scrapy-playwright sets the latency as soon as it has read the page's content.
        is_read = self.request.meta.get("download_latency") is not self.old_latency
        if frame is self.page.main_frame and not is_read:
            self.shown = self.response


class Navigations:
    def __init__(self, block_codes: frozenset[int]) -> None:
        self._block_codes = block_codes
        self._open: dict[Request, _Navigation] = {}
        self._latest: dict[str, float] = {}

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)

    def watch(self, download: Download) -> None:
        request = download.request
        navigation = self._open[request] = _Navigation(
            request, request.meta.get("download_latency")
        )
        spiders_own = request.meta.get("playwright_page_init_callback")

        async def page_is_ready(page: Any, request: Request) -> None:
            navigation.page = page
            page.on("response", navigation.on_response)
            page.on("framenavigated", navigation.on_navigated)
            try:
                if spiders_own:
                    await load_object(spiders_own)(page, request)
            finally:
                await self._depart(download)

        override_meta(request, playwright_page_init_callback=page_is_ready)

    def unwatch(self, request: Request) -> None:
        navigation = self._open.pop(request, None)
        if navigation and navigation.page:  # The spider may use the page again.
            navigation.page.remove_listener("response", navigation.on_response)
            navigation.page.remove_listener("framenavigated", navigation.on_navigated)

    def show_last_navigation(self, request: Request, response: Response) -> None:
        """Give the response its last navigation's status and headers, if a refusal is at stake.

        It is changed in place, since the signal that calls this can't replace it.
        """
        navigation = self._open.get(request)
        if navigation is None or navigation.shown is None:
            return
        last = _as_response(navigation.shown, request)
        if self._is_refusal(request, last) != self._is_refusal(request, response):
            # Playwright leaves the cookies out of the headers that it gives without waiting.
            if cookies := response.headers.getlist(b"Set-Cookie"):
                last.headers.setlist(b"Set-Cookie", cookies)
            response.status, response.headers = last.status, last.headers

    def _is_refusal(self, request: Request, response: Response) -> bool:
        return answer_in(request, response, self._block_codes).verdict in REFUSALS

    def response_behind(self, request: Request, exception: Exception) -> Response | None:
        navigation = self._open.get(request)
        seen = navigation and navigation.response
        if not seen or not _HIDES_A_RESPONSE.search(str(exception)):
            return None
        return _as_response(seen, request)

    async def _depart(self, download: Download) -> None:
        """Start the navigation, no sooner after the previous one than the floors allow."""
        now = clock.now()
        floors = {download.route.host: download.host.robots_delay}
        floors[download.route.scope] = max(download.pace.limits.delay, download.pace.robots_delay)
        moment = max(now, *(self._latest.get(name, 0.0) + floors[name] for name in floors))
        self._latest.update(dict.fromkeys(floors, moment))
        download.arrived_by(moment)
        await asyncio.sleep(moment - now)
        download.began = clock.now()


def _as_response(seen: Any, request: Request) -> Response:
    headers = {name: text for name, text in seen.headers.items() if name != "content-encoding"}
    return HtmlResponse(
        seen.url, status=seen.status, headers=headers, flags=["playwright"], request=request
    )
