"""What a request remembers of its failed attempts."""

from __future__ import annotations

from typing import TypedDict

from scrapy_pushback.core.request.state import Field, RequestState


class _Judgement(TypedDict, total=False):
    """What the pace made of a failure. It is missing where no pace has judged it."""

    fault: str
    may_pass: bool
    """Chance could well have failed a good page this often."""
    named_wait: float
    """Seconds that this request must wait, although its host need not."""
    objection: str
    """Why it is not retried, once that has been decided."""


class LastFailure(_Judgement):
    verdict: str
    cause: str
    words: str
    """The cause as a sentence would name it."""
    status: int | None
    retry_early: bool
    """The retry should go before other requests, because the pace or the proxies learn from it."""


class RetryState(RequestState):
    __slots__ = ()

    last_failure = Field[LastFailure | None]("setback", None)
    """How the latest attempt failed. It is cleared when that attempt's retry is counted."""
    is_retry = Field("is_retry", False)
    """It has been sent before, whether or not that attempt counts."""
    retries = Field("retries", 0)
    extra_retries = Field("extra_retries", 0)
    """How many of the retries stock Scrapy would not have made."""
    slow_downs = Field("slow_downs", 0)
    """How many of the retries followed a plain "slow down", which is not the page's fault."""
    free_retries = Field("free_retries", 0)
    """How many of the retries followed a failure that was the host's fault."""
    failed_at = Field[float | None]("failed_at", None)
    """When the latest attempt that failed was sent."""
    failed_with = Field("failed_with", "")
    """How that attempt failed, unless a limit or an outage explained it."""
    repeats = Field("repeats", 0)
    """How often it has failed again although other pages were served in between."""
