"""Prepare each download that goes through the browser, and clean up after it."""

from __future__ import annotations

import base64
from contextlib import suppress
from dataclasses import dataclass, replace

from scrapy import Request
from scrapy.exceptions import NotSupported

from scrapy_pushback.adapter.meta_keys import has_own_proxy
from scrapy_pushback.adapter.playwright import browser_handler
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import read_proxy_encoding
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.features.browser.contexts import DEFAULT_CONTEXT, Context, Contexts
from scrapy_pushback.features.browser.pages import close_page, discard_page
from scrapy_pushback.features.browser.visits import Visits
from scrapy_pushback.features.transport import BrowserUse, transport_of
from scrapy_pushback.protocol.domains import load_suffix_list, site_of
from scrapy_pushback.protocol.proxy_url import Proxy, parse_proxy

_AUTHORIZATION = b"Proxy-Authorization"


@dataclass(slots=True)
class _Prepared:
    """What has to be undone after a download that uses one of our contexts."""

    authorization: bytes | None
    context: Context | None = None


class BrowserDownloads:
    def __init__(self, core: Core) -> None:
        self._crawler = core.crawler
        self._encoding = read_proxy_encoding(core.crawler.settings)
        self._contexts = Contexts(core.crawler, core.parking)
        self._visits = Visits(core)
        self._prepared: dict[Request, _Prepared] = {}
        load_suffix_list()
        # This hook goes first, since the proxy pool must know whether a browser will be used.
        core.hooks.before_gate.insert(0, self._describe)
        core.hooks.before_send.append(self._prepare)
        core.hooks.after_send.append(self._undo)
        core.hooks.discarded.append(self._discard)
        core.hooks.finished.append(self._finished)

    async def _describe(self, download: Download) -> None:
        request = download.request
        if request.meta.get("playwright") and browser_handler(self._crawler, request):
            has_proxy = bool(self._contexts.options_for(request).get("proxy"))
            name = request.meta["playwright_context"]
            transport_of(download).browser = BrowserUse(
                None if name == DEFAULT_CONTEXT else name, has_proxy
            )
            self._visits.expect(download)

    async def _prepare(self, download: Download) -> bool:
        browser, binding = transport_of(download).browser, transport_of(download).binding
        if browser is None:
            return True
        has_proxy = has_own_proxy(download.request) and download.request.meta["proxy"]
        if binding or (has_proxy and not browser.context_has_proxy):
            await self._enter_context(download, browser)
            # While we waited for a context, a hold may have begun or the proxy may have failed.
            if download.host.held_until > clock.now() or (binding and not binding.is_usable()):
                return False
        self._visits.watch(download)
        return True

    async def _enter_context(self, download: Download, browser: BrowserUse) -> None:
        request, binding = download.request, transport_of(download).binding
        session, pool_proxy = (binding.session, binding.pool_proxy) if binding else (None, None)
        own_proxy = None if pool_proxy else self._own_proxy(request)
        prepared = self._prepared[request] = _Prepared(request.headers.get(_AUTHORIZATION))
        # The browser would pass this header on to the site.
        request.headers.pop(_AUTHORIZATION, None)
        owner: object = session or (site_of(download.route.host), request.meta.get("cookiejar"))
        prepared.context = await self._contexts.enter(
            request,
            browser_handler(self._crawler, request),
            session,
            pool_proxy or own_proxy,
            key=(owner, browser.context_name, own_proxy),
        )

    def _own_proxy(self, request: Request) -> Proxy | None:
        url = request.meta.get("proxy")
        if not url or not has_own_proxy(request):
            return None
        proxy = parse_proxy(url.lstrip("/"))
        if proxy is None:
            raise NotSupported("The request's proxy meta key is not a URL that a browser can use.")
        # HttpProxyMiddleware has moved the credentials from the URL to the header.
        token = (request.headers.get(_AUTHORIZATION) or b"").removeprefix(b"Basic ")
        with suppress(ValueError):
            user, password = base64.b64decode(token).decode(self._encoding).split(":", 1)
            return replace(proxy, user=user, password=password)
        return proxy

    def _undo(self, download: Download) -> None:
        request = download.request
        self._visits.unwatch(download)
        if prepared := self._prepared.pop(request, None):
            if prepared.authorization:
                request.headers[_AUTHORIZATION] = prepared.authorization
            if prepared.context:
                self._contexts.leave(prepared.context)

    def _discard(self, request: Request, is_retry: bool) -> None:
        (discard_page if is_retry else close_page)(self._crawler, request)

    def _finished(self, request: Request, error: BaseException | None) -> None:
        self._contexts.sweep()  # A block may have ended a session, whose context can now close.
