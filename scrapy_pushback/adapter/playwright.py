"""What this package needs of scrapy-playwright's download handler."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.adapter.engine import engine_of


def browser_handler(crawler: Crawler, request: Request) -> Any:
    """Return scrapy-playwright's handler, if it is the one for this request's scheme."""
    handlers = engine_of(crawler).downloader.handlers
    handler = handlers._get_handler(urlparse_cached(request).scheme)
    return handler if hasattr(handler, "context_wrappers") else None


def browser_contexts(handler: Any) -> dict[str, Any]:
    return {name: wrapper.context for name, wrapper in handler.context_wrappers.items()}


def abort_rule(handler: Any) -> Callable[[Any], Awaitable[bool]]:
    """Return a test of whether PLAYWRIGHT_ABORT_REQUEST stops a request of the browser's."""

    async def is_aborted(request: Any) -> bool:
        result = handler.abort_request and handler.abort_request(request)
        return bool(await result if isinstance(result, Awaitable) else result)

    return is_aborted


async def in_browser_loop(handler: Any, call: Awaitable[Any]) -> Any:
    """Await a call to Playwright, which on Windows runs in a thread of its own."""
    return await getattr(handler, "_maybe_future_from_coro", lambda call: call)(call)
