"""Translate Scrapy's responses and exceptions into the answers that a pace understands."""

from __future__ import annotations

from collections.abc import Container

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback import compat
from scrapy_pushback.pacing.verdict import Answer, Verdict, judge
from scrapy_pushback.trail import trail_of

UNRELATED = Answer(Verdict.UNRELATED, "other")

_FAILED_TUNNEL = {"TunnelError", "ClientHttpProxyError", "ProxyError"}
_UNRESOLVED = {"CannotResolveHostError", "DNSLookupError", "gaierror"}
_NOT_CONNECTED = {"DownloadConnectionRefusedError", "ConnectionRefusedError", "ConnectError"}
_TIMED_OUT = {"DownloadTimeoutError", "TimeoutError", "TCPTimedOutError"}
_BROKEN_OFF = {
    "DownloadFailedError",
    "ResponseDataLossError",
    "ResponseFailed",
    "ConnectionClosed",
    "ConnectionError",
}


def is_robots_file(request: Request) -> bool:
    return trail_of(request).get("is_robots") or urlparse_cached(request).path == "/robots.txt"


def answer_in(
    request: Request, response: Response, block_codes: Container[int], now: float
) -> Answer:
    headers = {
        name.decode("latin-1").lower(): [value.decode("latin-1") for value in values]
        for name, values in response.headers.items()
    }
    answer = judge(response.status, headers, block_codes, now)
    if not is_robots_file(request):
        return answer
    if response.status == 429 or response.status >= 500:
        return answer._replace(verdict=Verdict.SLOW_DOWN)
    return answer._replace(verdict=Verdict.ERROR) if answer.verdict is Verdict.BLOCKED else answer


def answer_for(request: Request, exception: BaseException) -> Answer:
    names = compat.exception_names(exception)
    timed_out = bool(names & _TIMED_OUT)
    # Behind a proxy, the only name that we look up and connect to is the proxy's.
    never_connected = names & _UNRESOLVED or (names & _NOT_CONNECTED and not timed_out)
    if names & _FAILED_TUNNEL or (never_connected and request.meta.get("proxy")):
        return Answer(Verdict.PROXY_FAULT, "proxy")
    if names & _UNRESOLVED:
        return Answer(Verdict.UNRESOLVED, "dns")
    if timed_out:
        return Answer(Verdict.NO_ANSWER, "timeout")
    if names & (_NOT_CONNECTED | _BROKEN_OFF):
        return Answer(Verdict.NO_ANSWER, "connection")
    return UNRELATED
