"""Carry a verdict from the gate, past the other middlewares, to `RecoveryMiddleware`."""

from __future__ import annotations

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.delays import hold_back
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.core.request.redirects import remember_origin
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.core.retries.state import LastFailure, RetryState
from scrapy_pushback.pacing.records import Reaction
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

_REFUSAL_FLAG = "refused"


def note_response(
    request: Request,
    response: Response,
    answer: Answer,
    reaction: Reaction,
    download: Download | None = None,
) -> None:
    """`download` is None for a response that came from the cache."""
    if answer.verdict is Verdict.HEALTHY:
        return
    if answer.verdict is Verdict.HOP:
        remember_origin(request)
        # By RFC 9110, this is how long to wait before following the redirect.
        if answer.retry_after and download and answer.retry_after <= download.pace.limits.max_wait:
            hold_back(request, clock.now() + answer.retry_after)
        return
    if answer.verdict is Verdict.ERROR and reaction.is_refusal:
        answer = answer._replace(verdict=Verdict.SLOW_DOWN)
    verdict = answer.verdict
    if is_our_own(request):
        return
    _note_failure(request, answer, reaction, download)
    if verdict in REFUSALS:
        flag_refusal(response)
    if verdict is Verdict.BLOCKED:
        override_meta(request, dont_redirect=True)


def note_exception(
    request: Request, answer: Answer, reaction: Reaction, download: Download
) -> None:
    if answer.verdict is not Verdict.UNRELATED and not is_our_own(request):
        _note_failure(request, answer, reaction, download)


def refusal_in(request: Request, response: Response) -> LastFailure | None:
    """Return how a response was refused, unless a middleware has replaced it with another."""
    failure = RetryState(request).last_failure
    if failure is None or failure["status"] != response.status:
        return None
    # A middleware may have built the same error anew. Only a 2xx may be a page in its place.
    if response.status >= 400 and failure["verdict"] in REFUSALS:
        flag_refusal(response)
    return failure if is_refused(response) else None


def why_refused(failure: LastFailure) -> str:
    return f"{failure['words']}, and {failure.get('objection', 'it is not retried')}"


def is_refused(response: Response) -> bool:
    return _REFUSAL_FLAG in response.flags


def flag_refusal(response: Response) -> None:
    if _REFUSAL_FLAG not in response.flags:
        response.flags.append(_REFUSAL_FLAG)


def clear_refusal_flag(response: Response) -> None:
    if _REFUSAL_FLAG in response.flags:
        response.flags.remove(_REFUSAL_FLAG)


def _note_failure(
    request: Request, answer: Answer, reaction: Reaction, download: Download | None
) -> None:
    state = RetryState(request)
    failure: LastFailure = {
        "verdict": answer.verdict.value,
        "cause": answer.cause,
        "words": answer.words,
        "status": answer.status,
        "retry_early": reaction.retry_early or bool(download and download.spares_host),
    }
    if download and reaction.fault:
        state.failed_at, state.repeats = download.sent, reaction.repeats
        failure["fault"] = reaction.fault.value
        state.failed_with, failure["may_pass"] = reaction.failed_with, reaction.may_pass
        if answer.retry_after and answer.verdict in REFUSALS and not answer.names_the_rate:
            failure["named_wait"] = answer.retry_after
    state.last_failure = failure
