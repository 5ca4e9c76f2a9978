"""What a request remembers of its redirects.

When a page is redirected to a block page, the one to ask for again is the chain's first.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import urljoin

from scrapy import Request
from scrapy.http import HtmlResponse, Response
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.response import get_meta_refresh

from scrapy_pushback.core.request.state import Field, RequestState, is_our_own

_MOST_REVISITS = 100
_REDIRECT_META = ("redirect_urls", "redirect_reasons", "redirect_times", "redirect_ttl")
# A page that only refreshes says so at its top. Looking further would cost every page a parse.
_HEAD_BYTES = 4096


class RedirectState(RequestState):
    __slots__ = ()

    origin = Field[dict[str, Any]]("origin", {})
    """The first request of the redirect chain, as arguments for `Request.replace`."""
    revisit = Field[list[str]]("revisit", [])
    """URLs that its earlier, blocked attempts left in the duplicate filter."""
    checks = Field("checks", "")
    """A URL in the duplicate filter, which is asked for only to see if it is a block page."""
    is_deferred = Field("deferred", False)
    """That check was queued before anything was known of its URL."""
    block_page = Field("block_page", "")
    """The URL that it is redirected to, if the spider takes that for a block page's."""
    was_turned_back = Field("turned_back", False)
    """It was once redirected to a block page that could not be downloaded."""


def is_redirect_of(successor: Request, request: Request) -> bool:
    return len(successor.meta.get("redirect_urls", ())) > len(request.meta.get("redirect_urls", ()))


def is_file_that_cannot_redirect(request: Request) -> bool:
    """Without MEDIA_ALLOW_REDIRECTS, a media pipeline takes a redirect and fails the file."""
    return request.callback is NO_CALLBACK and bool(request.meta.get("handle_httpstatus_all"))


def first_url(request: Request) -> str:
    if "redirect_urls" not in request.meta:
        return request.url
    url: str = RedirectState(request).origin.get("url", request.url)
    return url


def chain_of(redirect: Request) -> list[str]:
    """Return the URLs that led here, without any that came in another response's meta."""
    urls: list[str] = redirect.meta["redirect_urls"]
    first = first_url(redirect)
    return urls[urls.index(first) :] if first in urls else urls


def remember_origin(request: Request, redirect: Request | None = None) -> None:
    """Keep all that a redirect may change or strip, if `request` is the first of its chain.

    Pass the redirect if it has been made already, and so has a state of its own.
    """
    state = RedirectState(redirect or request)
    if not state.origin:
        # Proxy credentials belong to whichever proxy the request has at the time.
        headers = {k: list(v) for k, v in request.headers.items() if k != b"Proxy-Authorization"}
        state.origin = {
            "url": request.url,
            "method": request.method,
            "body": request.body,
            "headers": headers,
            "cookies": request.cookies,
            "priority": request.priority,
        }


def first_of_chain(request: Request) -> Request:
    """Return a copy of the request that began the redirects, if there were any."""
    visited = request.meta.get("redirect_urls")
    origin = RedirectState(request).origin
    if not visited or not origin:
        return request.copy()
    first: Request = request.replace(**origin)
    if b"Proxy-Authorization" in request.headers:
        first.headers[b"Proxy-Authorization"] = request.headers[b"Proxy-Authorization"]
    for key in _REDIRECT_META:
        first.meta.pop(key, None)
    state = RedirectState(first)
    # A URL that was only checked is in the filter because of another request.
    urls = [url for url in [*visited[1:], request.url] if url != state.checks]
    state.revisit = list(dict.fromkeys([*state.revisit, *urls]))[:_MOST_REVISITS]
    del state.origin, state.checks, state.is_deferred
    return first


def redirect_target(request: Request, response: Response, longest_refresh: int) -> str | None:
    """Return the URL to which Scrapy's middlewares will redirect a request, if they will."""
    if request.meta.get("dont_redirect") and not is_our_own(request):
        return None
    try:
        if 300 <= response.status < 400 and (location := response.headers.get(b"Location")):
            return urljoin(response.url, location.decode(errors="replace"))
        if isinstance(response, HtmlResponse) and b"refresh" in response.body[:_HEAD_BYTES].lower():
            seconds, url = get_meta_refresh(response)
            return url if seconds is not None and seconds < longest_refresh else None
    except ValueError:
        pass  # Scrapy's own middleware will meet the same malformed URL, and report it.
    return None
