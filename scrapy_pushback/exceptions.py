"""What an errback can receive from this package."""

from __future__ import annotations

from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError


class Blocked(HttpError):
    """The site kept refusing the request. `response` is its last answer."""


class HostUnavailable(IgnoreRequest):
    """The request was not sent. The message gives the reason.

    `cause` is ``max_wait``, ``gave_up``, ``robots_unavailable``, ``no_proxy`` or ``closing``.
    """

    def __init__(self, host: str, cause: str, reason: str) -> None:
        super().__init__(host, cause, reason)
        self.host = host
        self.cause = cause
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.host}: {self.reason}"
