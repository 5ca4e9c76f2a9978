"""Keep requests while our own network or DNS is down, and fail them fast for one dead name.

A host that can't be reached is waited for in these cases:

- Its name no longer resolves, although the host has answered before, in this run or this job.
- Many hosts have failed, and none has been reached since. A broad crawl may just have come to
  a run of dead names, so after a short time a name that is known to exist is looked up. The wait
  goes on only if that fails too.
- Its name has failed for the first time. It gets one short wait, in which others may fail too.

A request that waits spends none of its retries. PUSHBACK_GIVE_UP_AFTER bounds every wait.
"""

from __future__ import annotations

import logging
import math
import socket
from dataclasses import dataclass

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.adapter.faults import Fault, fault_of
from scrapy_pushback.adapter.runtime import run_in_thread
from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.ledger.endings import Loss
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.core.retries.retrier import Retrier
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.pacing.records import Action, Step

MOST_KNOWN_HOSTS = 20_000
_MANY_HOSTS = 5
# These are all seconds.
_FIRST_WAIT = 1.0
_LONGEST_WAIT = 30.0
# Many failing hosts are waited for this long if a known name still resolves, or if none is known.
_BRIEF_OUTAGE = 15.0
_UNTESTED_OUTAGE = 60.0


@dataclass(slots=True)
class _FailingHost:
    since: float
    is_unresolved: bool
    retry_at: float = 0.0
    ends_at: float = math.inf
    """A failure from this time on is the host's own, and is not waited out."""
    outlasted_wait: bool = False


class Outages:
    def __init__(self, crawl: Crawl, retrier: Retrier) -> None:
        self._longest_outage = crawl.config.limits.give_up_after
        self._decisions = crawl.decisions
        self._parking = crawl.parking
        self._hooks = crawl.hooks
        self._retrier = retrier
        self._failing: dict[str, _FailingHost] = {}
        self._in_a_row: set[str] = set()
        """The hosts that have begun to fail since one was last reached."""
        self._resolved_at = self._answered_at = self._looked_up_at = -math.inf
        self._lookup_failed = self._has_warned = False
        self._known: dict[str, bool] = {}
        """The hosts that have answered, and whether that was in this run."""
        crawl.hooks.judged.append(self._judged)
        crawl.hooks.forgotten.append(lambda name: self._failing.pop(name, None))

    def add_known(self, host: str) -> None:
        """Note a host that answered in an earlier run."""
        self._known.setdefault(host, False)

    async def wait_out(self, request: Request, error: Exception) -> Request | Response | None:
        """Return a failed request to be sent again, after a wait, unless its host is at fault."""
        host, fault = route_of(request).host, fault_of(error)
        if not host or not self._is_safe_to_repeat(request, fault):
            return None
        failing = self._note_failure(host, is_unresolved=fault is Fault.UNRESOLVED)
        if clock.now() >= failing.ends_at or not await self._is_worth_waiting(host, failing):
            return None
        now = clock.now()
        if failing.retry_at <= now:
            wait = _next_wait(now - failing.since)
            failing.retry_at = now + wait
            reason = "it can't be reached, and the fault may be in our own network or DNS"
            self._decisions.record(host, Step(Action.HOLD, "network", reason, wait))
        await self._parking.sleep(request, failing.retry_at - now, alone=True)
        cause = "dns" if failing.is_unresolved else "connection"
        return self._retrier.fail_over(request, cause, "sent again after a wait for the network")

    def explain(self, request: Request, loss: Loss) -> Loss:
        """Name the outage as the cause of a loss, if that is what it was."""
        failing = self._failing.get(route_of(request).host)
        if failing and failing.outlasted_wait:
            reason = f"the network or DNS was down for {self._longest_outage:g} s"
            return Loss("network", reason, was_unreachable=True)
        return loss

    def _is_safe_to_repeat(self, request: Request, fault: Fault | None) -> bool:
        if is_our_own(request) or request.meta.get("proxy"):
            return False
        if fault is Fault.TIMED_OUT:  # The server may have had this one.
            return request.method == "GET" and not self._retrier.policy.is_switched_off(request)
        return fault in {Fault.UNRESOLVED, Fault.NOT_CONNECTED}

    def _note_failure(self, host: str, *, is_unresolved: bool) -> _FailingHost:
        if host not in self._failing:
            self._failing[host] = _FailingHost(clock.now(), is_unresolved)
            if len(self._in_a_row) < _MANY_HOSTS:
                self._in_a_row.add(host)
        self._failing[host].is_unresolved = is_unresolved
        return self._failing[host]

    async def _is_worth_waiting(self, host: str, failing: _FailingHost) -> bool:
        now = clock.now()
        seconds = now - failing.since
        reached_at = self._resolved_at if failing.is_unresolved else self._answered_at
        if failing.is_unresolved and host in self._known:
            is_down = True
        elif reached_at > failing.since:
            # The network works. This attempt may have begun before it did, so there is one more.
            if failing.ends_at == math.inf:
                failing.ends_at = max(failing.retry_at, now + _FIRST_WAIT / 2)
            return failing.retry_at > 0
        elif len(self._in_a_row) < _MANY_HOSTS and not self._known_name_is_failing():
            return failing.is_unresolved and seconds < _FIRST_WAIT
        elif seconds < _BRIEF_OUTAGE:
            return seconds < self._longest_outage
        else:
            lookup_failed = await self._known_name_fails()
            is_down = seconds < _UNTESTED_OUTAGE if lookup_failed is None else lookup_failed
        if is_down and seconds >= self._longest_outage:
            failing.outlasted_wait = True
            return False
        if is_down and seconds >= _FIRST_WAIT and not self._has_warned:
            self._has_warned = True
            message = (
                "%s can't be reached, and our own network or DNS seems to be down. Requests "
                "wait for up to %g s (PUSHBACK_GIVE_UP_AFTER), and spend no retries."
            )
            self._decisions.say(logging.WARNING, message, host, self._longest_outage)
        return is_down

    def _known_name_is_failing(self) -> bool:
        return any(
            host in self._known and host in self._failing and self._failing[host].is_unresolved
            for host in self._in_a_row
        )

    async def _known_name_fails(self) -> bool | None:
        """Ask the system's resolver, since Scrapy's own cache never forgets a name."""
        name = next((host for host in reversed(self._known) if _is_name(host)), None)
        if name is None:
            return None
        if clock.now() - self._looked_up_at >= _FIRST_WAIT:
            # Those who ask during the lookup are told to wait, which is the answer that is safe.
            self._looked_up_at, self._lookup_failed = clock.now(), True
            self._lookup_failed = not await run_in_thread(lambda: _resolves(name))
        return self._lookup_failed

    def _judged(self, download: Download) -> None:
        if download.response is None:
            return
        host, began = download.route.host, download.began
        self._answered_at = max(self._answered_at, began)
        was_failing = self._failing.pop(host, None) if self._failing else None
        if was_failing or not self._known.get(host):
            self._reached(
                host, began, was_unresolved=bool(was_failing and was_failing.is_unresolved)
            )
        if self._in_a_row:
            self._in_a_row = {each for each in self._in_a_row if self._is_unexplained(each)}

    def _reached(self, host: str, began: float, *, was_unresolved: bool) -> None:
        # Scrapy caches names, so only a host's first answer shows that DNS works.
        if was_unresolved or (_is_name(host) and not self._known.get(host)):
            self._resolved_at = max(self._resolved_at, began)
        if host not in self._known:
            for hook in self._hooks.first_answered:
                hook(host)
            if len(self._known) >= MOST_KNOWN_HOSTS:
                del self._known[next(iter(self._known))]
        self._known[host] = True
        if self._has_warned and was_unresolved:
            self._has_warned = False
            self._decisions.say(logging.INFO, "%s can be reached again", host)

    def _is_unexplained(self, host: str) -> bool:
        """Whether a host is failing, and no other has been reached since it began to."""
        failing = self._failing.get(host)
        if failing is None:
            return False
        return failing.since >= (self._resolved_at if failing.is_unresolved else self._answered_at)


def _next_wait(seconds: float) -> float:
    """Wait as long as the host has been failing, but not past the end of a brief outage."""
    longest = _BRIEF_OUTAGE - seconds if seconds < _BRIEF_OUTAGE else _LONGEST_WAIT
    return max(_FIRST_WAIT, min(seconds, longest))


def _is_name(host: str) -> bool:
    """An address, or a name without a dot such as "localhost", needs no DNS server."""
    return "." in host and ":" not in host and not host.replace(".", "").isdigit()


def _resolves(name: str) -> bool:
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):
        return False
    return True
