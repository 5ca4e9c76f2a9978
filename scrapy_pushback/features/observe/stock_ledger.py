"""The accounts of a crawl that stock Scrapy runs.

`Ledger` keeps a request's past in its meta, which must stay as it is here. So a retry is known by
its URL and body, and where a redirect began is remembered on the side.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from scrapy import Request
from scrapy.http import Response
from scrapy.http.request import NO_CALLBACK

from scrapy_pushback.adapter import engine
from scrapy_pushback.core.ledger.accounts import Accounts
from scrapy_pushback.core.ledger.endings import (
    NOT_FOLLOWED,
    REDIRECT_LOOP,
    Entry,
    Loss,
    Outcome,
    Result,
    ending_of,
    ending_of_filtered,
    ending_of_status,
)
from scrapy_pushback.core.ledger.losses import UNACCOUNTED, LossRecord
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.request.redirects import is_redirect_of
from scrapy_pushback.core.retries.policy import RetryPolicy
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.features.observe.hosts import Host, Hosts
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

_MOST_REMEMBERED = 20_000
_NOT_FOLLOWED = "it was redirected to a block page, and the redirect was dropped"


@dataclass(slots=True)
class Sent:
    """One download."""

    host: Host
    time: float
    level: int
    """The host's open requests, this one included."""
    answer: Answer | None = None


class Redirection(NamedTuple):
    first_url: str
    hop: Sent | None
    """The download that was answered with the redirect."""


class StockEntry(Entry):
    sent: Sent | None = None
    """Its download. It has none if the cache or a middleware has answered it."""
    response: Response | None = None
    """The one that `answer` is about."""
    origin: Redirection | None = None
    is_robots = False
    """It is the robots.txt middleware's request, and so no page of the spider's."""
    is_counted = False

    @property
    def scope(self) -> str:
        return route_of(self.request).host

    def has_verdict_on(self, response: Response) -> bool:
        """A middleware may have put another response in the place of the one that was judged."""
        if self.answer is None or self.answer.status != response.status:
            return False
        # Only the status tells a copy from a new response, unless a block page had a 2xx too.
        is_block_page = response.status < 300 and self.answer.verdict in REFUSALS
        return response is self.response or not is_block_page


class StockLedger(Accounts):
    def __init__(
        self, observation: Observation, hosts: Hosts, turned_away: Callable[[Sent, Answer], None]
    ) -> None:
        """`turned_away` is told of each redirect that proves to have been a refusal."""
        crawler = observation.crawler
        super().__init__(crawler, LossRecord(observation.decisions, observation.tally))
        self._say = observation.decisions.say
        self._hosts = hosts
        self._turned_away = turned_away
        self._policy = RetryPolicy(crawler, observation.config)
        self._allows_all = crawler.settings.getbool("HTTPERROR_ALLOW_ALL")
        self._origins: OrderedDict[tuple[str, str], Redirection] = OrderedDict()
        """By a redirect's last two URLs, which outlast a retry and a queue on disk."""
        self._block_pages: OrderedDict[str, Answer] = OrderedDict()
        self._dropped: OrderedDict[str, list[tuple[Redirection, Outcome]]] = OrderedDict()
        """The redirects that were dropped, by a target that may yet prove to be a block page."""
        self._count_dropped = 0

    def enqueued(self, request: Request, *, is_queued: bool) -> None:
        entry = self._successors.pop(request, None) if self._successors else None
        if entry is None:
            self._accept(self._retried_by(request), is_queued=is_queued)
        elif not is_queued:
            self._refused(entry, request, Outcome.DUPLICATE)

    def fetching(self, request: Request) -> StockEntry:
        entry = self.entries.get(request)
        if entry is None or entry.result is not None:
            entry = self._direct[request] = self._new_entry(request)
        return cast("StockEntry", entry)

    def in_downloader(self, request: Request) -> StockEntry | None:
        return cast("StockEntry | None", self._direct.get(request) or self.entries.get(request))

    def fetched(self, entry: StockEntry, result: Result) -> None:
        request, entry.result = entry.request, result
        is_direct = self._direct.pop(request, None) is not None
        if isinstance(result, Request):
            if is_redirect_of(result, request):
                origin = Redirection(entry.first_url, entry.sent)
                _remember(self._origins, (request.url, result.url), origin)
            if not is_direct:
                self._successors[result] = entry
        elif not entry.is_robots:
            entry.end(self._ending(entry, result))
            if is_direct:
                self._accepted += 1
                self._close(entry)
            elif entry.outcome is not Outcome.DELIVERED or _is_failure(entry.answer):
                self._failed[request] = entry

    def judged(self, entry: StockEntry, answer: Answer) -> None:
        """Take in a verdict. The spider's hook may give it after the request has ended."""
        entry.answer = answer
        if answer.verdict is Verdict.BLOCKED and entry.origin:
            self.found_block_page(entry.request.url, answer)
        elif answer.verdict is Verdict.HEALTHY and self._block_pages:
            self._block_pages.pop(entry.request.url, None)
        if entry.outcome is Outcome.DELIVERED and isinstance(entry.result, Response):
            entry.end(self._ending(entry, entry.result))
            if entry.loss and entry.is_counted:
                self._counts[Outcome.DELIVERED] -= 1
                self._close(entry)
            elif entry.loss:
                self._failed[entry.request] = entry

    def found_block_page(self, url: str, answer: Answer) -> None:
        _remember(self._block_pages, url, answer)
        for origin, outcome in self._dropped.pop(url, ()):
            self._count_dropped -= 1
            self._counts[outcome] -= 1
            self._lose_redirect(origin, answer)

    def _new_entry(self, request: Request) -> StockEntry:
        entry = StockEntry(request)
        if visited := request.meta.get("redirect_urls"):
            entry.origin = self._origins.get((visited[-1], request.url))
            entry.first_url = entry.origin.first_url if entry.origin else request.url
        if request.callback is NO_CALLBACK:
            entry.is_robots = entry.first_url.endswith("/robots.txt")
        return entry

    def _ending(self, entry: StockEntry, result: Response | BaseException) -> Outcome | Loss:
        request, answer = entry.request, entry.answer
        if not isinstance(result, Response):
            is_closing = engine.is_closing(self._crawler)
            return ending_of(request, result, answer, is_closing=is_closing)
        is_refusal = answer and answer.verdict in REFUSALS
        if answer and is_refusal and not self._policy.is_asked_for(request, result.status):
            fate = "was taken for the page" if self._is_taken(result) else "was the last answer"
            return Loss(answer.cause, f"{answer.words} {fate}")
        return ending_of_status(request, result.status, self._policy)

    def _is_taken(self, response: Response) -> bool:
        return response.status < 300 or self._allows_all

    def _retried_by(self, request: Request) -> Entry | None:
        """Asking for a delivered page again is a retry only if the spider counts it as one."""
        retries = request.meta.get("retry_times", 0)
        for entry in (self.entries if retries else self._failed).values():
            is_counted = retries > entry.request.meta.get("retry_times", 0)
            if (
                entry.outcome
                and (is_counted or entry.request in self._failed)
                and not isinstance(entry.result, Request)
                and self._is_copy(request, entry)
            ):
                return entry
        return None

    def _is_copy(self, request: Request, entry: Entry) -> bool:
        if request.url != entry.request.url:
            return request.url == entry.first_url
        return (request.method, request.body) == (entry.request.method, entry.request.body)

    def _refused(self, entry: Entry, successor: Request, outcome: Outcome) -> None:
        if not is_redirect_of(successor, entry.request):
            is_filtered = outcome is Outcome.DUPLICATE
            entry.end(ending_of_filtered(entry.request, successor) if is_filtered else outcome)
        elif outcome is Outcome.DUPLICATE and successor.url in {entry.first_url, entry.request.url}:
            entry.end(REDIRECT_LOOP)
        else:
            origin = Redirection(entry.first_url, cast("StockEntry", entry).sent)
            self._drop_redirect(successor.url, origin, outcome)

    def _close(self, entry: Entry) -> None:
        assert isinstance(entry, StockEntry)
        entry.is_counted = True
        if entry.origin and entry.outcome in NOT_FOLLOWED and not entry.sent:
            self._drop_redirect(entry.request.url, entry.origin, entry.outcome)
            return
        self._count(entry)
        if entry.loss:
            host = self._hosts[entry.loss.scope]
            host.losses[entry.loss.reason] += 1
            host.lost_url = host.lost_url or entry.first_url
            is_refusal = entry.answer and entry.answer.verdict in REFUSALS
            if is_refusal and isinstance(entry.result, Response) and self._is_taken(entry.result):
                host.block_pages += 1
                host.block_page_url = host.block_page_url or entry.first_url

    def _drop_redirect(self, url: str, origin: Redirection, outcome: Outcome) -> None:
        """The duplicate filter lets one page be redirected to a captcha, and drops the rest."""
        if answer := self._block_pages.get(url):
            self._lose_redirect(origin, answer)
            return
        self._counts[outcome] += 1
        self._dropped.setdefault(url, []).append((origin, outcome))
        self._count_dropped += 1
        if self._count_dropped > _MOST_REMEMBERED:
            self._count_dropped -= len(self._dropped.popitem(last=False)[1])

    def _lose_redirect(self, origin: Redirection, answer: Answer) -> None:
        entry = StockEntry(Request(origin.first_url))
        entry.end(Loss(answer.cause, _NOT_FOLLOWED))
        self._close(entry)
        if origin.hop:
            self._turned_away(origin.hop, answer)

    def _report(self, unaccounted: int) -> None:
        if unaccounted:
            self._say(logging.WARNING, UNACCOUNTED, unaccounted)


def _is_failure(answer: Answer | None) -> bool:
    return answer is not None and answer.verdict is not Verdict.HEALTHY


def _remember(latest: OrderedDict[Any, Any], key: object, value: object) -> None:
    latest[key] = value
    if len(latest) > _MOST_REMEMBERED:
        latest.popitem(last=False)
