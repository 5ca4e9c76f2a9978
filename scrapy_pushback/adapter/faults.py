"""Say why a download failed, whichever handler ran it.

Each Scrapy version and each download handler has exception classes of its own for the
same faults, so they are recognised by name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto


class Fault(Enum):
    PROXY_UNREACHABLE = auto()
    TUNNEL_REFUSED = auto()
    UNRESOLVED = auto()
    TIMED_OUT = auto()
    NOT_CONNECTED = auto()
    BROKEN_OFF = auto()


# An exception may fit several of these, and then the first one counts.
_CLASS_NAMES = {
    Fault.TUNNEL_REFUSED: {"TunnelError", "ClientHttpProxyError"},
    Fault.PROXY_UNREACHABLE: {"ProxyError"},
    Fault.UNRESOLVED: {"CannotResolveHostError", "DNSLookupError", "DNSError", "gaierror"},
    Fault.TIMED_OUT: {"DownloadTimeoutError", "TimeoutError", "TCPTimedOutError", "Timeout"},
    Fault.NOT_CONNECTED: {
        "DownloadConnectionRefusedError",
        "ConnectionRefusedError",
        "ConnectError",
    },
    Fault.BROKEN_OFF: {
        "DownloadFailedError",
        "ResponseDataLossError",
        "ResponseFailed",
        "IncompleteRead",
        "ConnectionClosed",
        "ConnectionError",
    },
}

# Playwright has one class for all faults, with Chromium's or Firefox's code in the message.
_BROWSER_CODE = re.compile(r"(?:net::ERR|NS_ERROR)_([A-Z0-9_]+)")
_BROWSER_CODES = {
    Fault.PROXY_UNREACHABLE: "PROXY_CONNECTION|UNKNOWN_PROXY|SOCKS_CONNECTION_FAILED",
    Fault.TUNNEL_REFUSED: "TUNNEL|PROXY|SOCKS",
    Fault.UNRESOLVED: "NAME_NOT_RESOLVED|NAME_RESOLUTION|UNKNOWN_HOST",
    Fault.TIMED_OUT: "TIMED_OUT|TIMEOUT",
    Fault.BROKEN_OFF: "CONNECTION_|UNREACHABLE|EMPTY_RESPONSE|NET_RESET|NET_INTERRUPT|HTTP2_|"
    "INCOMPLETE_CHUNKED|LENGTH_MISMATCH",
}
# libcurl's numbers for a broken HTTP/2 or HTTP/3 stream, which curl_cffi calls an HTTPError.
_CURL_STREAM_ERRORS = {16, 92, 95}
_DEEPEST_CAUSE = 5


def fault_of(exception: BaseException) -> Fault | None:
    """Return None for an exception that says nothing about the network."""
    package = type(exception).__module__.partition(".")[0]
    if package == "curl_cffi" and getattr(exception, "code", None) in _CURL_STREAM_ERRORS:
        return Fault.BROKEN_OFF
    if package == "playwright":
        message = str(exception).partition("\n")[0]
        if code := _BROWSER_CODE.search(message):
            found = (fault for fault, codes in _BROWSER_CODES.items() if re.search(codes, code[1]))
            return next(found, None)
        if not message.startswith("Page.goto"):
            return None  # A selector that never appears is no failure of the site.
    names = {cls.__name__ for cause in _causes(exception) for cls in type(cause).__mro__}
    return next((fault for fault, known in _CLASS_NAMES.items() if names & known), None)


def _causes(exception: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_DEEPEST_CAUSE):
        if exception is None:
            return
        yield exception
        exception = exception.__cause__
