"""What an answer means for the host that gave it."""

from __future__ import annotations

import sys
from collections.abc import Container
from enum import Enum
from typing import NamedTuple

from scrapy_pushback.protocol.quota_headers import (
    QUOTA_HEADERS,
    SHORT_WINDOW,
    Quota,
    declared_quotas,
)
from scrapy_pushback.protocol.waits import Headers, retry_after

_RATE_CODES = frozenset({420, 429})
# Some limiters answer 418, 509, 529 or 999. Any other status can be found out as one, too.
SLOW_DOWN_CODES = _RATE_CODES | {418, 502, 503, 504, 509, 520, 521, 522, 523, 524, 529, 999}
_DEAD_LINK_CODES = frozenset({404, 410})
# A wait that comes with one of these is meant for all of a client's requests.
_CLIENT_WIDE_CODES = _RATE_CODES | {403, 418, 503, 509, 529, 999}
# Seconds by which two headers that name one moment may differ, since each is rounded.
_ROUNDING = 2.0
SCRIPT_REDIRECT = 307
"""Sucuri's challenge has this status and no Location, as its script does the redirecting."""
_CHALLENGE_HEADERS = {
    "cf-mitigated": {"challenge"},
    "x-amzn-waf-action": {"challenge", "captcha"},
    "x-vercel-mitigated": {"challenge"},
}
TELLING_HEADERS = frozenset({"retry-after", *_CHALLENGE_HEADERS, *QUOTA_HEADERS})
"""Without one of these, a response is judged by its status alone."""
_WORDS = {
    "challenge": "a challenge page",
    "is_blocked": "a block page",
    "slow_down": 'a "slow down" in the place of a page',
    "timeout": "a time-out",
    "connection": "a failed connection",
    "dns": "a name that does not resolve",
    "proxy": "a failed proxy",
    "other": "a cancelled download",
}


class Verdict(str, Enum):
    HEALTHY = "healthy"
    HOP = "hop"
    ERROR = "error"
    SLOW_DOWN = "slow_down"
    BLOCKED = "blocked"
    NO_ANSWER = "no_answer"
    UNRESOLVED = "unresolved"
    """The name did not resolve, so no server was troubled."""
    PROXY_FAULT = "proxy_fault"
    UNRELATED = "unrelated"
    """The download ended for a reason of our own, such as DOWNLOAD_MAXSIZE."""


REFUSALS = frozenset({Verdict.SLOW_DOWN, Verdict.BLOCKED})
FAILURES = REFUSALS | {Verdict.NO_ANSWER}
ANSWERS = frozenset({Verdict.HEALTHY, Verdict.HOP, Verdict.ERROR})


class Answer(NamedTuple):
    verdict: Verdict
    cause: str
    """A word from a small set, fit for a stats key: ``http_429``, ``timeout``."""
    status: int | None = None
    retry_after: float | None = None
    quotas: tuple[Quota, ...] = ()

    @property
    def names_the_rate(self) -> bool:
        """Whether it says in so many words that we ask too often, which no page causes."""
        if self.verdict is Verdict.BLOCKED:
            return False
        return (
            self.status in _RATE_CODES
            or self.cause == "slow_down"
            or (self.verdict is Verdict.SLOW_DOWN and self.quota_is_spent)
        )

    @property
    def is_client_wide(self) -> bool:
        """Whether a wait that it names is for every request. Cloudflare's on a 502 is for one."""
        is_block = self.verdict is Verdict.BLOCKED
        return is_block or self.names_the_rate or self.status in _CLIENT_WIDE_CODES

    @property
    def is_about_load(self) -> bool:
        """Whether it speaks of the host's load, and not of who is asking."""
        return self.status in SLOW_DOWN_CODES or self.retry_after is not None

    @property
    def may_be_outage(self) -> bool:
        if self.verdict is Verdict.BLOCKED:
            return False
        return self.status is None or 500 <= self.status < 600

    @property
    def is_dead_link(self) -> bool:
        return self.status in _DEAD_LINK_CODES

    @property
    def quota_is_spent(self) -> bool:
        return _any_spent(self.quotas)

    @property
    def words(self) -> str:
        """The cause as a sentence would name it."""
        return _WORDS.get(self.cause) or f"HTTP {self.status}"

    def blocked(self, cause: str) -> Answer:
        return self._replace(verdict=Verdict.BLOCKED, cause=cause)


def judge(status: int, headers: Headers, block_codes: Container[int], now: float) -> Answer:
    cause = sys.intern(f"http_{status}")  # Every pace keeps the causes that it has met.
    if status == 407:
        return Answer(Verdict.PROXY_FAULT, cause, status)
    quotas = declared_quotas(headers, now, refused=status == 429)
    wait = retry_after(headers, now)
    if wait and _only_repeats_a_reset(status, wait, quotas):
        wait = None

    if _is_challenge(status, headers):
        verdict, cause = Verdict.BLOCKED, "challenge"
    elif wait and "x-database-lag" in headers:  # MediaWiki refuses like this, with a 200.
        verdict, cause = Verdict.SLOW_DOWN, "slow_down"
    elif (wait and status >= 400 and status not in _DEAD_LINK_CODES) or (
        status in {403, 429} and _any_spent(quotas)
    ):
        verdict = Verdict.SLOW_DOWN
    elif status in block_codes:
        verdict = Verdict.BLOCKED
    elif status in SLOW_DOWN_CODES:
        verdict = Verdict.SLOW_DOWN
    elif 200 <= status < 300 or status == 304:
        verdict = Verdict.HEALTHY
    elif 300 <= status < 400:
        verdict = Verdict.HOP
    else:
        verdict = Verdict.ERROR
    return Answer(verdict, cause, status, wait, quotas)


def _any_spent(quotas: tuple[Quota, ...]) -> bool:
    return any(quota.requests < 1 and not quota.is_policy for quota in quotas)


def _only_repeats_a_reset(status: int, wait: float, quotas: tuple[Quota, ...]) -> bool:
    """Flask-Limiter puts its quota's reset in Retry-After on every answer, whatever is left."""
    # An overloaded server's short wait may equal a reset by chance, and costs little to keep.
    if status in _RATE_CODES or (status == 503 and wait <= SHORT_WINDOW) or _any_spent(quotas):
        return False
    return any(abs(quota.seconds - wait) <= _ROUNDING for quota in quotas if not quota.is_policy)


def _is_challenge(status: int, headers: Headers) -> bool:
    if status == SCRIPT_REDIRECT and "location" not in headers:
        return True
    return any(
        value.strip().lower() in telltales
        for name, telltales in _CHALLENGE_HEADERS.items()
        for value in headers.get(name, ())
    )
