"""The ways in which a request can end, and which of them a download's result is."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response

from scrapy_pushback.adapter.contract import FORBIDDEN_BY_ROBOTS, TOO_MANY_REDIRECTS
from scrapy_pushback.core.gate.answers import answer_for
from scrapy_pushback.core.request.redirects import first_url, is_file_that_cannot_redirect
from scrapy_pushback.core.request.state import has_meta_of, is_counted_as_retry
from scrapy_pushback.core.retries.policy import RetryPolicy
from scrapy_pushback.core.retries.refusals import refusal_in, why_refused
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.exceptions import Blocked, HostUnavailable
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

# These follow from the user's own wishes, such as DOWNLOAD_MAXSIZE, or from a URL like mailto:.
# They go by name, because each Scrapy version and event loop has classes of its own.
_UNWANTED = {
    "CancelledError",
    "DownloadCancelledError",
    "StopDownload",
    "NotSupported",
    "UnsupportedURLSchemeError",
}
_REDIRECTS = {301, 302, 303, 307, 308}


class Outcome(str, Enum):
    DELIVERED = "delivered"
    """It got an answer that asking again would not change, be it a page or a 404."""
    FORBIDDEN = "forbidden"
    DUPLICATE = "duplicate"
    IGNORED = "ignored"
    """The crawl's own rules refused it, or its caller cancelled it."""
    UNFINISHED = "unfinished"
    """The crawl closed first. A job keeps it for the next run."""
    LOST = "lost"


class Loss(NamedTuple):
    """Why a request failed for good, although it might have been fetched."""

    cause: str
    reason: str
    scope: str = ""
    """The scope that failed. For an item's file, that may not be the scope of its page."""
    was_unreachable: bool = False
    """The whole host, our network or the disk was at fault, and not this request."""


REDIRECT_LOOP = Loss("redirect_loop", "its redirects never led to a page")
_DROPPED_RETRY = Loss("filtered", "a middleware retried it without dont_filter")
NOT_FOLLOWED = (Outcome.FORBIDDEN, Outcome.IGNORED, Outcome.DUPLICATE)
"""How a redirect can end without being downloaded."""

Result = Response | Request | BaseException


class Entry:
    """What is known of one request in progress."""

    blocked_original: Request | None = None
    """The request that was redirected to this one, if this one's URL is a block page's."""
    answer: Answer | None = None
    result: Result | None = None
    """What it left the downloader with."""
    state: dict[str, Any]
    """What the request remembered until then, in case the spider retries it."""
    wants_retry = False
    """It was given to `get_retry_request`, so it is lost unless that retry is queued."""
    outcome: Outcome | None = None
    loss: Loss | None = None
    """A delivered page has one too, if a file of one of its items was lost."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.first_url = first_url(request)

    @property
    def scope(self) -> str:
        return route_of(self.request).scope

    def end(self, ending: Outcome | Loss) -> None:
        if isinstance(ending, Loss):
            self.outcome = Outcome.LOST
            self.loss = ending._replace(scope=self.scope)
        else:
            self.outcome = ending

    def is_repeated_by(self, other: Request) -> bool:
        """Whether a request that the spider has made asks for the same again."""
        request, origin = self.request, self.state.get("origin", {})
        if is_counted_as_retry(other) and has_meta_of(other, request):
            return True
        return (other.method, other.url, other.body) in {
            (request.method, request.url, request.body),
            (origin.get("method"), origin.get("url"), origin.get("body")),
        }


def ending_of_response(request: Request, response: Response, policy: RetryPolicy) -> Outcome | Loss:
    if response.flags and (failure := refusal_in(request, response)):
        return Loss(failure["cause"], why_refused(failure))
    return ending_of_status(request, response.status, policy)


def ending_of_status(request: Request, status: int, policy: RetryPolicy) -> Outcome | Loss:
    """Say whether the same request might have got a better answer."""
    if status < 300:
        return Outcome.DELIVERED
    if status in _REDIRECTS and is_file_that_cannot_redirect(request):
        return Loss(f"http_{status}", "the file is redirected, and MEDIA_ALLOW_REDIRECTS is off")
    if policy.is_loss(request, status):
        return Loss(f"http_{status}", f"HTTP {status}, and no retry is left")
    return Outcome.DELIVERED


def ending_of_filtered(request: Request, successor: Request) -> Outcome | Loss:
    """Say what it means that the duplicate filter has refused a successor that is no redirect."""
    return _DROPPED_RETRY if successor.url == request.url else Outcome.DUPLICATE


def ending_of(
    request: Request, error: BaseException, last_answer: Answer | None, *, is_closing: bool
) -> Outcome | Loss:
    """Say what an exception that goes to the errback means for its request."""
    if isinstance(error, Blocked):
        cause = last_answer.cause if last_answer else f"http_{error.response.status}"
        return Loss(cause, str(error))
    if isinstance(error, HostUnavailable):
        if error.cause == "closing":
            return Outcome.UNFINISHED
        return Loss(error.cause, error.reason, was_unreachable=True)
    if isinstance(error, IgnoreRequest):
        if str(error) == TOO_MANY_REDIRECTS:
            return REDIRECT_LOOP
        return Outcome.FORBIDDEN if str(error) == FORBIDDEN_BY_ROBOTS else Outcome.IGNORED
    if is_closing:  # A forced close breaks the open connections.
        return Outcome.UNFINISHED
    if any(cls.__name__ in _UNWANTED for cls in type(error).__mro__):
        return Outcome.IGNORED
    has_failed = last_answer and (not last_answer.status or last_answer.verdict in REFUSALS)
    answer = last_answer if last_answer and has_failed else answer_for(request, error)
    if answer.verdict is Verdict.UNRELATED:
        # An exception's message may hold a URL with its credentials, so only its class is named.
        return Loss("error", f"its download raised {type(error).__name__}")
    return Loss(answer.cause, f"{answer.words}, and no retry is left")
