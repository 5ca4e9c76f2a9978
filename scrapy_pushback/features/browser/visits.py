"""Give each download in the browser its `Visit`, and each host a queue for its pages' loads."""

from __future__ import annotations

import asyncio
from typing import Any

from scrapy import Request, signals
from scrapy.http import Response
from scrapy.utils.misc import load_object

from scrapy_pushback.adapter.playwright import abort_rule, browser_handler
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.answers import UNRELATED
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.loads import Loads
from scrapy_pushback.core.public.spider_hooks import IsBlocked
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.features.browser.load_queue import LoadQueue
from scrapy_pushback.features.browser.page_events import PageEvents
from scrapy_pushback.features.browser.page_methods import USUAL_TIMEOUT, PageMethods, timeout_in
from scrapy_pushback.features.browser.visit import Visit
from scrapy_pushback.protocol.verdict import REFUSALS


class Visits:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._loads = Loads(core)
        self._is_blocked = IsBlocked(core.crawler, core.decisions)
        setting = core.crawler.settings.get("PLAYWRIGHT_DEFAULT_NAVIGATION_TIMEOUT")
        self._timeout = USUAL_TIMEOUT if setting in {None, ""} else float(setting) / 1000
        self._queues: dict[str, LoadQueue] = {}
        self._visits: dict[Request, Visit] = {}
        """Each is kept from before the gate until its request leaves the middlewares."""
        self._departures: dict[str, float] = {}
        core.hooks.due.append(self._due)
        core.hooks.permitted.append(self._permitted)
        core.hooks.judged.append(self._judged)
        core.hooks.finished.append(self._finished)
        core.hooks.forgotten.append(self._forget)
        # Features are installed before middlewares are built, so this runs before the verdict.
        core.crawler.signals.connect(self._downloaded, signals.response_downloaded)

    def expect(self, download: Download) -> None:
        """Have the gate keep room for the loads of a page that is about to reach it."""
        self._finished(download.request)
        queue = self._queues.get(download.route.host)
        if queue is None:
            queue = self._queues[download.route.host] = LoadQueue(self._loads)
        visit = self._visits[download.request] = Visit(self._core, download, queue)
        queue.next_pages[visit.loads] = visit.patience(self._timeout_of(download.request))

    def watch(self, download: Download) -> None:
        request = download.request
        visit = self._visits[request]
        spiders_own = request.meta.get("playwright_page_init_callback")
        is_aborted = abort_rule(browser_handler(self._core.crawler, request))

        async def page_is_ready(page: Any, request: Request) -> None:
            # Of a page's routes the last runs first, so ours sees only what the spider's let by.
            await PageEvents(page, visit, is_aborted).listen()
            try:
                if spiders_own:
                    await load_object(spiders_own)(page, request)
            finally:
                await visit.in_crawl_loop(self._depart(visit))

        override_meta(
            request,
            playwright_page_init_callback=page_is_ready,
            playwright_page_methods=PageMethods(visit, self._is_a_block).guarded(),
        )

    def unwatch(self, download: Download) -> None:
        if visit := self._visits.get(download.request):
            if download.error and download.response is None:
                download.response = visit.response_behind(download.error)
            visit.end()

    def _timeout_of(self, request: Request) -> float:
        return timeout_in(request.meta.get("playwright_page_goto_kwargs") or {}, self._timeout)

    async def _depart(self, visit: Visit) -> None:
        """Start the navigation, no sooner after the previous one than the floors allow.

        After a request passes the gate, a page has to open, and the first time a whole browser.
        That time is not the site's latency, and it varies enough to bunch up requests.
        """
        await visit.wait_to_depart()
        if visit.is_called_off:
            return
        download, now = visit.download, clock.now()
        floors = {download.route.host: download.host.robots_delay}
        floors[download.route.scope] = max(download.pace.limits.delay, download.pace.robots_delay)
        moment = max(now, *(self._departures.get(name, 0.0) + floors[name] for name in floors))
        self._departures.update(dict.fromkeys(floors, moment))
        download.arrived_by(moment)
        await asyncio.sleep(moment - now)
        download.began = clock.now()
        visit.begin_step(self._timeout_of(download.request))

    async def _is_a_block(self, response: Response) -> bool:
        assert response.request
        request = response.request
        answer = self._core.tracker.judge(request, response)
        if self._core.retrier.policy.is_asked_for(request, response.status):
            return False
        return (await self._is_blocked(request, response, answer, _no_redirect)).verdict in REFUSALS

    # The core's hooks

    def _due(self, route: Route, due: float) -> float:
        queue = self._queues.get(route.host)
        return queue.page_due() if queue else due

    def _permitted(self, download: Download) -> None:
        if visit := self._visits.get(download.request):
            visit.begin()

    def _downloaded(self, request: Request, response: Response) -> None:
        if visit := self._visits.get(request):
            visit.show_last_navigation(response)
            visit.end()
            if visit.is_called_off:
                self._core.tracker.stop(visit.download, UNRELATED)

    def _judged(self, download: Download) -> None:
        visit = self._visits.get(download.request)
        if visit and download.answer and not (download.overruled or visit.is_called_off):
            download.retry = visit.retry(download.answer)

    def _finished(self, request: Request, error: BaseException | None = None) -> None:
        if visit := self._visits.pop(request, None):
            visit.end()

    def _forget(self, name: str) -> None:
        self._departures.pop(name, None)
        self._queues.pop(name, None)


async def _no_redirect(*_: object) -> None:
    """The browser has followed every redirect by itself."""
