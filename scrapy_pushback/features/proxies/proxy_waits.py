"""What a request may have to wait for before the gate: a free proxy, and a login."""

from __future__ import annotations

import logging

from scrapy import Request, signals
from scrapy.http import Response
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.public.spider_hooks import SessionRenewed
from scrapy_pushback.core.queue.parking import Closing
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.features.proxies.binding import ProxyState
from scrapy_pushback.features.proxies.pool import Pool
from scrapy_pushback.features.proxies.sites import Session, Site
from scrapy_pushback.pacing.records import Action, Step

# Seconds between two looks at the pool, since a cooldown may be cancelled before its end.
_PROXY_POLL = 1.0
_LOGIN_POLL = 0.05
# Each login that is blocked calls for another.
_LOGINS_IN_A_ROW = 3


class ProxyWait:
    def __init__(self, crawl: Crawl, pool: Pool) -> None:
        self._parking = crawl.parking
        self._decisions = crawl.decisions
        self._limits = crawl.config.limits
        self._pool = pool
        self._stopped: set[str] = set()
        crawl.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    async def __call__(self, request: Request, site: Site) -> None:
        """Return once a proxy is free. Raises `HostUnavailable`, or `Closing`."""
        pool, health = self._pool, site.health
        while not pool.has_free(health, now := clock.now()):
            host = route_of(request).host
            if health.exhausted_since is None:
                health.exhausted_since, site.is_stopped = now, False
                message = "Every proxy is cooling down for %s, so its requests wait"
                self._decisions.say(logging.INFO, message, site.name)
            deadline = health.exhausted_since + pool.failure_budget
            if now >= deadline:
                raise self._stop(host, site)
            until = min(pool.next_free(health), deadline)
            if now >= site.announced_until:
                site.announced_until = until
                reason = (
                    f"every proxy is cooling down, which holds the site for {until - now:.1f} s"
                )
                step = Step(Action.HOLD, "no_proxy", reason, until - now)
                self._decisions.record(host, step, request)
            await self._parking.sleep(request, min(until - now, _PROXY_POLL))

    def _stop(self, host: str, site: Site) -> HostUnavailable:
        failure_budget = self._pool.failure_budget
        is_max_wait = failure_budget < self._limits.give_up_after
        setting = "PUSHBACK_MAX_WAIT" if is_max_wait else "PUSHBACK_GIVE_UP_AFTER"
        reason = f"every proxy has been blocked or dead for {failure_budget:g} s ({setting})"
        if not site.is_stopped:
            site.is_stopped = True
            self._stopped.add(site.name)
            self._decisions.record(host, Step(Action.STOP, "no_proxy", reason))
        return HostUnavailable(host, "no_proxy", reason)

    def _spider_closed(self) -> None:
        if self._stopped:
            message = "Sites that were stopped for want of a working proxy: %d"
            self._decisions.say(logging.WARNING, message, len(self._stopped))


class LoginWait:
    """The first request of a new session runs the spider's hook, and the others wait for it."""

    def __init__(self, crawl: Crawl) -> None:
        self._crawler = crawl.crawler
        self._decisions = crawl.decisions
        self._parking = crawl.parking
        self._hook = SessionRenewed(crawl.crawler, crawl.decisions)
        self._running: set[Deferred[None]] = set()
        crawl.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def is_due(self, request: Request, session: Session) -> bool:
        if session.retired_by is None and not session.is_logging_in:
            return False
        return not (ProxyState(request).is_login or FetchState(request).is_robots)

    async def __call__(self, request: Request, session: Session) -> None:
        while self.is_due(request, session):
            self._parking.check_open(request)
            if session.is_logging_in:
                await self._parking.sleep(request, _LOGIN_POLL)
                continue
            await self._parking.wait(request, self._start(session))

    def _start(self, session: Session) -> Deferred[None]:
        """Run the login apart from its request, which can then leave if the hook never returns."""
        outcome: Deferred[None] = Deferred()

        def ended(result: Failure | None) -> None:
            self._running.discard(login)
            session.is_logging_in = False
            session.logins += 1
            if not outcome.called:  # The crawl's closing may have ended the wait already.
                outcome.errback(result) if result else outcome.callback(None)

        session.is_logging_in = True
        login = deferred_from_coro(self._log_in(session))
        self._running.add(login)
        login.addBoth(ended)
        return outcome

    def _spider_closed(self) -> None:
        if self._running:
            message = "The spider's session_renewed() had not returned when the crawl closed"
            self._decisions.say(logging.WARNING, message)
        for login in list(self._running):
            login.cancel()

    async def _log_in(self, session: Session) -> None:
        for _ in range(_LOGINS_IN_A_ROW):
            block, session.retired_by = session.retired_by, None
            if block is None:
                return
            try:
                await self._hook(block, self._download)
            except HostUnavailable as error:
                session.retired_by = block
                if error.cause == "closing":
                    raise Closing from None
                raise
        session.retired_by = None

    async def _download(self, request: Request) -> Response:
        assert self._crawler.engine
        request = request.replace(callback=NO_CALLBACK, errback=None)
        ProxyState(request).is_login = True
        return await self._crawler.engine.download_async(request)
