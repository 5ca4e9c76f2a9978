"""Count how each request ends, without touching any of them.

The invariant is that every request which the crawl accepted ends in exactly one `Outcome`:

    accepted = delivered + forbidden + duplicate + ignored + unfinished + lost

A request and its redirects and retries count as one. Each time that it leaves the scheduler it
gets an `Entry`, which lasts until the engine is done with it. The entry then has an outcome,
unless the scheduler has taken a *successor*: a redirect, a retry, or the same request again
from the project's own code. So the memory used depends only on the requests in progress.

The two sides are counted apart and compared when the crawl closes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter

from scrapy import Request
from scrapy.crawler import Crawler

from scrapy_pushback.adapter import observers
from scrapy_pushback.core.ledger.endings import Entry, Loss, Outcome
from scrapy_pushback.core.ledger.losses import LossRecord
from scrapy_pushback.protocol.verdict import Verdict

_NOT_RETRIED = Loss(
    "retries", "the project's own code wanted a retry, but had none left or did not yield it"
)


class Accounts(ABC):
    """A subclass gives each entry its result and outcome, and knows a retry when it sees one."""

    def __init__(self, crawler: Crawler, losses: LossRecord) -> None:
        self._crawler = crawler
        self._record_loss = losses.record
        self._accepted = 0
        self._counts: Counter[Outcome] = Counter()
        self._successors: dict[Request, Entry] = {}
        self._failed: dict[Request, Entry] = {}
        """The failed requests that the spider has now, and that it may queue again."""
        self._direct: dict[Request, Entry] = {}
        """The requests that were given to `engine.download_async`, such as items' files."""
        self.entries: dict[Request, Entry] = {}

    def open(self) -> None:
        self._accepted = observers.queued_requests(self._crawler) or 0

    def dequeued(self, request: Request) -> None:
        if earlier := self.entries.get(request):  # The spider has yielded one object twice.
            if earlier.result is None:
                self._accepted -= 1  # The two share one entry, and so count as one.
            else:
                self.ended(request)
        self.entries[request] = self._new_entry(request)

    def ended(self, request: Request) -> None:
        entry = self.entries.get(request)
        if entry is None or entry.result is None:
            return
        if isinstance(entry.result, Request) and entry.result in self._successors:
            del self._successors[entry.result]
            # A `request_scheduled` handler has refused it, as Scrapy's offsite filter does.
            self._refused(entry, entry.result, Outcome.IGNORED)
        del self.entries[request]
        self._failed.pop(request, None)
        if entry.wants_retry and entry.outcome is Outcome.DELIVERED:
            entry.end(_NOT_RETRIED)
        self._close(entry)

    def wants_retry(self, request: Request) -> None:
        """Note that `get_retry_request` was given a request or its copy. Now it is no page."""
        entry = self.entries.get(request)
        if entry is None:
            copies = (each for each in self.entries.values() if self._is_copy(request, each))
            entry = next((each for each in copies if each.outcome), None)
        # In the downloader, a status that is no page is judged by whether it was asked for.
        if entry and (entry.outcome or (entry.answer and entry.answer.verdict is Verdict.HEALTHY)):
            entry.wants_retry = True

    def closing(self) -> None:
        queued, counts = self._count_queued(), self._counts
        stats: dict[str, int] = {}
        if queued is not None:
            counts[Outcome.UNFINISHED] += queued
            stats["accepted"] = self._accepted
            if missing := self._accepted - counts.total():
                stats["unaccounted"] = missing
        self._report(stats.get("unaccounted", 0))
        stats |= {each.value: n for each, n in counts.items() if n and each is not Outcome.LOST}
        assert self._crawler.stats
        for name, count in stats.items():
            self._crawler.stats.set_value(f"pushback/requests/{name}", count)

    def _accept(self, retried: Entry | None, *, is_queued: bool) -> None:
        """Count a request from the spider. If it retries another, the two count as one."""
        if is_queued and retried:
            retried.outcome = retried.loss = None
        else:
            self._accepted += 1
        if not is_queued:
            self._counts[Outcome.DUPLICATE] += 1

    def _count(self, entry: Entry) -> None:
        if entry.outcome:
            self._counts[entry.outcome] += 1
        if entry.outcome is Outcome.LOST and entry.loss:
            self._record_loss(entry.first_url, entry.loss)

    def _count_queued(self) -> int | None:
        """Return None if the scheduler's count can't be trusted."""
        return observers.queued_requests(self._crawler)

    @abstractmethod
    def _new_entry(self, request: Request) -> Entry: ...

    @abstractmethod
    def _is_copy(self, request: Request, entry: Entry) -> bool:
        """Whether the spider has made a request out of the entry's."""

    @abstractmethod
    def _refused(self, entry: Entry, successor: Request, outcome: Outcome) -> None:
        """Deal with a successor that never got into the scheduler."""

    @abstractmethod
    def _close(self, entry: Entry) -> None:
        """Count a scheduled request that the engine is done with."""

    @abstractmethod
    def _report(self, unaccounted: int) -> None:
        """Say what was lost, and whether the two sides differ."""
