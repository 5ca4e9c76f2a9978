"""What this folder needs of the private parts of Scrapy and scrapy-playwright."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http.cookies import CookieJar
from scrapy.utils.httpobj import urlparse_cached


def proxy_is_from_environment(request: Request) -> bool:
    return bool(request.meta.get("_scheme_proxy"))


def forget_environment_proxy(request: Request) -> None:
    if request.meta.pop("_scheme_proxy", None):
        request.meta.pop("proxy", None)
    request.meta.pop("_auth_proxy", None)


def cookie_domains(jar: CookieJar) -> list[str]:
    return list(jar._cookies)


def browser_handler(crawler: Crawler, request: Request) -> Any:
    """Return scrapy-playwright's handler, if it is the one for this request's scheme."""
    assert crawler.engine
    handler = crawler.engine.downloader.handlers._get_handler(urlparse_cached(request).scheme)
    return handler if hasattr(handler, "context_wrappers") else None


def browser_contexts(handler: Any) -> dict[str, Any]:
    return {name: wrapper.context for name, wrapper in handler.context_wrappers.items()}


async def in_browser_loop(handler: Any, call: Awaitable[Any]) -> Any:
    """On Windows, Playwright has a thread of its own."""
    return await getattr(handler, "_maybe_future_from_coro", lambda call: call)(call)
