"""Translate Scrapy's responses and exceptions into the answers that a pace understands."""

from __future__ import annotations

from functools import lru_cache

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.adapter.faults import Fault, fault_of
from scrapy_pushback.core import clock
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.protocol.verdict import (
    SCRIPT_REDIRECT,
    TELLING_HEADERS,
    Answer,
    Verdict,
    judge,
)
from scrapy_pushback.protocol.waits import Headers

UNRELATED = Answer(Verdict.UNRELATED, "other")

# Scrapy keeps header names as bytes, in title case.
_TELLING = {name.title().encode() for name in TELLING_HEADERS}
_CACHE_STATUSES = (b"X-Cache", b"Cf-Cache-Status", b"X-Cache-Status", b"Cache-Status")
_CACHE_HEADERS = frozenset({b"Age", *_CACHE_STATUSES})
_FAULTS = {
    Fault.PROXY_UNREACHABLE: Answer(Verdict.PROXY_FAULT, "proxy"),
    Fault.TUNNEL_REFUSED: Answer(Verdict.PROXY_FAULT, "proxy"),
    Fault.UNRESOLVED: Answer(Verdict.UNRESOLVED, "dns"),
    Fault.TIMED_OUT: Answer(Verdict.NO_ANSWER, "timeout"),
    Fault.NOT_CONNECTED: Answer(Verdict.NO_ANSWER, "connection"),
    Fault.BROKEN_OFF: Answer(Verdict.NO_ANSWER, "connection"),
}


def is_robots_file(request: Request) -> bool:
    return FetchState(request).is_robots or urlparse_cached(request).path == "/robots.txt"


def answer_in(request: Request, response: Response, block_codes: frozenset[int]) -> Answer:
    if response.status != SCRIPT_REDIRECT and _TELLING.isdisjoint(response.headers):
        answer = _judge_status(response.status, block_codes)
    else:
        answer = judge(response.status, _decoded(response), block_codes, clock.now())
    if response.status in {401, 407} and request.meta.get("proxy"):
        answer = _whose_challenge(request, response, answer)
    if answer.verdict is Verdict.HEALTHY or not FetchState(request).is_robots:
        return answer
    # A site that challenges every request is up, and no wait would get us its robots.txt.
    if (response.status == 429 or response.status >= 500) and answer.cause != "challenge":
        return answer._replace(verdict=Verdict.SLOW_DOWN)
    return answer._replace(verdict=Verdict.ERROR) if answer.verdict is Verdict.BLOCKED else answer


@lru_cache(maxsize=256)
def _judge_status(status: int, block_codes: frozenset[int]) -> Answer:
    return judge(status, {}, block_codes, 0.0)


def _decoded(response: Response) -> Headers:
    return {
        name.decode("latin-1").lower(): [value.decode("latin-1") for value in values]
        for name, values in response.headers.items()
    }


def is_cdn_copy(response: Response | None) -> bool:
    """Whether a cache in front of the server answered, so that the server saw nothing."""
    if response is None or _CACHE_HEADERS.isdisjoint(headers := response.headers):
        return False
    statuses = [value for name in _CACHE_STATUSES for value in headers.getlist(name)]
    return headers.get(b"Age") not in {None, b"0"} or any(b"HIT" in s.upper() for s in statuses)


def answer_for(request: Request, exception: BaseException) -> Answer:
    fault = fault_of(exception)
    # Behind a proxy, the only name that we look up and connect to is the proxy's.
    if fault in {Fault.UNRESOLVED, Fault.NOT_CONNECTED} and request.meta.get("proxy"):
        fault = Fault.PROXY_UNREACHABLE
    return _FAULTS[fault] if fault else UNRELATED


def _whose_challenge(request: Request, response: Response, answer: Answer) -> Answer:
    """Tell a proxy's demand for credentials from the site's."""
    if urlparse_cached(request).scheme == "https" and not request.meta.get("playwright"):
        # It came out of the tunnel, so from the site.
        return answer._replace(verdict=Verdict.ERROR) if response.status == 407 else answer
    # Tinyproxy answers wrong credentials with a 401.
    is_tinyproxy = (response.headers.get(b"Server") or b"").startswith(b"tinyproxy")
    return answer._replace(verdict=Verdict.PROXY_FAULT) if is_tinyproxy else answer
