"""Choose each download's proxy and session, at the moment when it passes the gate.

A request may wait long at the gate, so any earlier choice could be out of date.
"""

from __future__ import annotations

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.adapter.meta_keys import has_own_proxy
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.hooks import StartOver
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.retries.policy import is_repeatable
from scrapy_pushback.core.scopes.route import WEB_SCHEMES
from scrapy_pushback.features.proxies.binding import (
    DIRECT,
    ProxyBinding,
    ProxyState,
    apply_proxy,
    mask_credentials,
    remove_credentials,
)
from scrapy_pushback.features.proxies.outcomes import Outcomes
from scrapy_pushback.features.proxies.pool import Pool
from scrapy_pushback.features.proxies.proxy_settings import read_proxy_settings
from scrapy_pushback.features.proxies.proxy_waits import LoginWait, ProxyWait
from scrapy_pushback.features.proxies.sites import Session, Sites
from scrapy_pushback.features.transport import transport_of
from scrapy_pushback.protocol.proxy_url import Proxy

# A request may find every proxy dead once, and this many more.
_SPARE_FAULTS = 10


class IdentityMiddleware:
    """It sits next to PushbackMiddleware, so that no other sees an attempt that a proxy failed."""

    released_path = "scrapy_pushback.identity.middleware.IdentityMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        core = Core.of(crawler)
        limits, hooks = core.config.limits, core.hooks
        self._retry_config = core.config.retry
        self._retrier = core.retrier
        self._settings = read_proxy_settings(crawler.settings)
        self._pool = Pool(self._settings.tiers, min(limits.give_up_after, limits.max_wait))
        self._sites = Sites(crawler, self._pool)
        self._outcomes = Outcomes(core, self._pool, self._sites)
        self._proxy_wait = ProxyWait(core, self._pool)
        self._login_wait = LoginWait(core)
        self._bindings: dict[Request, ProxyBinding] = {}
        hooks.robots_epoch.append(self._robots_epoch)
        hooks.before_gate.append(self._wait)
        # These go first, since other features act on the proxy and on what it is blamed for.
        hooks.before_send.insert(0, self._assign)
        hooks.judged.insert(0, self._judged)
        hooks.after_send.append(self._undo)
        hooks.finished.append(self._finished)
        hooks.forgotten.append(self._sites.forget)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> IdentityMiddleware:
        return cls(crawler)

    def process_response(self, request: Request, response: Response) -> Request | Response:
        binding = self._bindings.get(request)
        if binding is None:
            return response
        if binding.drops_cookies:
            override_meta(request, dont_merge_cookies=True)
        return self._by_another_proxy(request, binding) or response

    def process_exception(self, request: Request, exception: Exception) -> Request | None:
        binding = self._bindings.get(request)
        return self._by_another_proxy(request, binding) if binding else None

    def _robots_epoch(self, host: str) -> int:
        """Rules that were read in an earlier epoch may have come from a block page."""
        site = self._sites[host]
        proxy = site.robots_refused_on
        if proxy and not self._pool.is_free(site.health, proxy, clock.now()):
            site.discard_robots()
        return site.robots_epoch

    async def _wait(self, download: Download) -> None:
        request = download.request
        binding = self._bindings.get(request) or self._bind(download)
        if binding is None:
            return
        binding.release()  # The request may have passed the gate once, and been sent back.
        await self._login_wait(request, binding.session)
        if binding.is_pooled:
            await self._proxy_wait(request, binding.site)

    def _bind(self, download: Download) -> ProxyBinding | None:
        """Find the request's session, unless both its proxy and its cookies are the spider's."""
        request, browser = download.request, transport_of(download).browser
        request.meta.pop("pushback_proxy", None)
        if (browser and browser.context_has_proxy) or urlparse_cached(
            request
        ).scheme not in WEB_SCHEMES:
            return None
        is_pooled = bool(self._pool.proxies) and not has_own_proxy(request)
        owner = (request.meta.get("cookiejar"), browser.context_name if browser else None)
        is_ours = owner == (None, None) and (is_pooled or self._settings.rotate_sessions)
        if not (is_pooled or is_ours):
            return None
        host = download.route.host
        site = self._sites[host]
        session = site.sessions.setdefault((is_pooled, owner), Session(is_ours))
        cookies_as_of, epoch = (session.generation, session.logins), self._robots_epoch(host)
        binding = ProxyBinding(self._pool, site, session, is_pooled, cookies_as_of, epoch)
        transport_of(download).binding = self._bindings[request] = binding
        download.is_rerouted = True
        return binding

    async def _assign(self, download: Download) -> bool:
        """Return False if the request has something to wait for again."""
        request = download.request
        binding = self._bindings.get(request)
        if binding is None:
            return True
        session, health = binding.session, binding.site.health
        is_stale = binding.robots_epoch != self._robots_epoch(download.route.host)
        if is_stale and not request.meta.get("dont_obey_robotstxt"):
            raise StartOver
        # The middlewares that it has passed gave it the old session's cookies, or its token.
        if binding.cookies_as_of != (session.generation, session.logins) and not download.is_robots:
            raise StartOver
        if self._login_wait.is_due(request, session):
            return False
        proxy = self._choose(request, binding) if binding.is_pooled else DIRECT
        if proxy is None:
            return False
        session.has_cookies |= bool(transport_of(download).browser) or b"Cookie" in request.headers
        binding.assign(proxy, FetchState(request).latency)
        if binding.is_pooled:
            if session.has_cookies:
                session.proxy = proxy
            if health.of(proxy).on_trial and not self._pool.has_proven(health, binding.sent):
                download.go_alone()  # As with a new host, the others wait to see how it fares.
            apply_proxy(download, proxy, self._settings.auth_encoding)
        return True

    def _choose(self, request: Request, binding: ProxyBinding) -> Proxy | None:
        site, now = binding.site, clock.now()
        for proxy in (binding.session.proxy, site.robots_refused_on):
            if proxy and self._pool.is_free(site.health, proxy, now):
                return proxy
        state = ProxyState(request)
        last_try = len(state.blocked_on) >= max(1, self._retry_config.blocked_times)
        tried = {*state.blocked_on, *state.failed_on}
        return self._pool.choose(site.health, now, tried, last_try=last_try)

    def _undo(self, download: Download) -> None:
        binding = self._bindings.get(download.request)
        if binding and binding.proxy is not DIRECT:
            remove_credentials(download.request)

    def _judged(self, download: Download) -> None:
        binding = self._bindings.get(download.request)
        if binding is None or download.answer is None:
            return
        if download.response is not None:
            self._outcomes.answered(download, binding, download.response, download.answer)
        elif error := download.error:
            download.answer = self._outcomes.failed(download, binding, error, download.answer)
            if binding.proxy.user:
                mask_credentials(error)

    def _finished(self, request: Request, error: BaseException | None) -> None:
        if binding := self._bindings.pop(request, None):
            binding.release()

    def _by_another_proxy(self, request: Request, binding: ProxyBinding) -> Request | None:
        state, answer = ProxyState(request), binding.failover_cause
        if answer is None or len(state.failed_on) >= len(self._pool.proxies) + _SPARE_FAULTS:
            return None
        if binding.may_have_arrived and not is_repeatable(request):
            return None
        if self._retrier.policy.is_switched_off(request) and not FetchState(request).is_robots:
            return None
        state.failed_on = [*state.failed_on, binding.proxy.number]
        FetchState(request).latency = binding.earlier_latency
        reason = f"retry after {answer.words} on {binding.proxy}"
        return self._retrier.fail_over(request, answer.cause, reason)
