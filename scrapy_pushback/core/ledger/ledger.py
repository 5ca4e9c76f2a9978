"""Follow each request from the scheduler to its end.

The invariant is that every request which the crawl accepted ends in exactly one `Outcome`:

    accepted = delivered + forbidden + duplicate + ignored + unfinished + lost

A request and its redirects and retries count as one. Each time that it leaves the scheduler it
gets an `Entry`, which lasts until the engine is done with it. The entry then has an outcome,
unless the scheduler has taken a *successor*: a redirect, a retry, or the same request again
from the project's own code. So the memory used depends only on the requests in progress.

The two sides are counted apart and compared when the crawl closes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from scrapy import Request, signals
from scrapy.http import Response

from scrapy_pushback.adapter import engine, observers
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.ledger.block_redirects import BlockRedirects
from scrapy_pushback.core.ledger.endings import (
    REDIRECT_LOOP,
    Entry,
    Loss,
    Outcome,
    Result,
    ending_of,
    ending_of_response,
)
from scrapy_pushback.core.ledger.losses import Losses
from scrapy_pushback.core.ledger.shared_targets import (
    BlockedTarget,
    DuplicateTarget,
    SharedTargets,
)
from scrapy_pushback.core.request.redirects import (
    is_redirect_of,
    remember_origin,
)
from scrapy_pushback.core.request.state import (
    FetchState,
    end_fetch,
    has_meta_of,
    is_counted_as_retry,
    is_our_own,
    resume_fetch,
)
from scrapy_pushback.core.retries.outages import Outages
from scrapy_pushback.core.retries.refusals import clear_refusal_flag
from scrapy_pushback.core.retries.retrier import Retrier
from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.protocol.verdict import Verdict

_NOT_FOLLOWED = (Outcome.FORBIDDEN, Outcome.IGNORED, Outcome.DUPLICATE)
_DROPPED_RETRY = Loss("filtered", "a middleware retried it without dont_filter")
_RAN_OUT = Loss("retries", "the project's own code retried it until no retry was left")


class Ledger:
    def __init__(self, crawl: Crawl, retrier: Retrier, outages: Outages, losses: Losses) -> None:
        self._crawler = crawl.crawler
        self._hooks = crawl.hooks
        self._losses = losses
        self._outages = outages
        self._traits = crawl.traits
        self.block_redirects = BlockRedirects(crawl, retrier)
        self._targets = SharedTargets(crawl, self.block_redirects.is_block_page)
        self._policy = retrier.policy
        self._accepted = 0
        self._counts: Counter[Outcome] = Counter()
        self._successors: dict[Request, Entry] = {}
        self._failed: dict[Request, Entry] = {}
        """The failed requests that the spider has now, and that it may queue again."""
        self._direct: dict[Request, Entry] = {}
        """The requests that were given to `engine.download_async`, such as items' files."""
        self.entries: dict[Request, Entry] = {}
        self.lost_files: dict[str, Loss] | None = None
        """With a media pipeline: why each lost URL that never was in the scheduler was lost."""
        crawl.hooks.judged.append(self._judged)

    def open(self) -> None:
        self._accepted = observers.queued_requests(self._crawler) or 0
        observers.revise_close_reason(self._crawler, self._losses.finish_reason)
        observers.observe_requests(self._crawler, self)
        observers.watch_retries_run_out(self._crawler, self._ran_out)

    def enqueue(self, request: Request, enqueue: Callable[[Request], bool]) -> bool:
        if self._successors and (entry := self._successors.pop(request, None)):
            return self._enqueue_successor(entry, request, enqueue)
        may_be_retry = self._failed or "retry_times" in request.meta
        if retried := self._retried_by(request) if may_be_retry else None:
            resume_fetch(request, retried.state, RetryState)
            RetryState(request).is_retry = True
            if request.url == retried.request.url and "page_url" in retried.state:
                FetchState(request).page_url = retried.state["page_url"]
        is_queued = enqueue(request)
        if is_queued and retried:
            retried.outcome = retried.loss = None
        else:
            self._accepted += 1
        if not is_queued:
            self._counts[Outcome.DUPLICATE] += 1
        return is_queued

    def dequeued(self, request: Request) -> None:
        if earlier := self.entries.get(request):  # The spider has yielded one object twice.
            if earlier.result is None:
                self._accepted -= 1  # The two share one entry, and so count as one.
            else:
                self.ended(request)
        self.entries[request] = self._new_entry(request)
        self._targets.dequeued(request)

    def fetching(self, request: Request) -> None:
        if request not in self.entries and not is_our_own(request):
            self._direct[request] = self._new_entry(request)

    def fetched(self, result: Result, request: Request) -> Result:
        """Pass on what a request leaves the downloader with, or another result in its place."""
        entry = self.entries.get(request)
        if isinstance(result, Request) and is_redirect_of(result, request):
            remember_origin(request, result)
        if entry is None or entry.result is not None:
            return self._fetched_directly(result, request)
        if isinstance(result, Request):
            self._targets.fetched(request, is_delivered=False)
        else:
            result = self._conclude(entry, result)
        if isinstance(result, Request):
            self._successors[result] = entry
        entry.result = result
        return result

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
        if entry.has_run_out and entry.outcome is Outcome.DELIVERED:
            entry.end(_RAN_OUT)
        self._count(entry)
        for hook in self._hooks.ended:
            hook(entry)

    def reason_for(self, refusal: Response) -> str:
        """Say why a refusal that is on its way to the spider was not retried."""
        losses = (entry.loss for entry in self._failed.values() if entry.result is refusal)
        return next((loss.reason for loss in losses if loss), "the request was refused")

    def leave_queued(self) -> None:
        """Count a request that the scheduler holds, but has found that it can't hand out."""
        self._counts[Outcome.UNFINISHED] += 1

    def lose(self, request: Request, loss: Loss, *, was_delivered: bool = False) -> None:
        """Count a loss that no download showed."""
        if was_delivered:
            self._counts[Outcome.DELIVERED] -= 1
        entry = Entry(request)
        entry.end(loss)
        self._count(entry)

    def closing(self) -> None:
        queued, counts = observers.queued_requests(self._crawler), self._counts
        stats: dict[str, int] = {}
        saved = self._traits.saved_work
        if queued is not None and not (saved and saved.failure):
            counts[Outcome.UNFINISHED] += queued
            stats["accepted"] = self._accepted
            if missing := self._accepted - counts.total():
                stats["unaccounted"] = missing
        self._losses.report(stats.get("unaccounted", 0))
        stats |= {each.value: n for each, n in counts.items() if n and each is not Outcome.LOST}
        assert self._crawler.stats
        for name, count in stats.items():
            self._crawler.stats.set_value(f"pushback/requests/{name}", count)

    def _new_entry(self, request: Request) -> Entry:
        entry = Entry(request)
        if "redirect_urls" in request.meta:
            entry.blocked_original = self.block_redirects.original(request)
        return entry

    def _judged(self, download: Download) -> None:
        if entry := self.entries.get(download.request) or self._direct.get(download.request):
            entry.answer = download.answer

    def _conclude(self, entry: Entry, result: Response | BaseException) -> Result:
        """Give the entry its outcome, and return what the engine is to get."""
        request = entry.request
        ending = self._ending(entry, result)
        was_check = self._targets.fetched(request, is_delivered=ending is Outcome.DELIVERED)
        if isinstance(result, BlockedTarget):
            return self.block_redirects.retry_unchecked(result.original, request.url)
        if was_check or isinstance(result, DuplicateTarget):
            ending = Outcome.DUPLICATE
        if entry.blocked_original and ending in _NOT_FOLLOWED:
            return self.block_redirects.retry(entry.blocked_original)
        entry.end(ending)
        if entry.loss or ending is Outcome.UNFINISHED or RetryState(request).last_failure:
            self._failed[request] = entry
        entry.state = end_fetch(request)
        if ending is Outcome.DUPLICATE:
            return self._drop_duplicate(request)
        if isinstance(result, Response):
            for hook in self._hooks.delivering:
                hook(request)
        return result

    def _ending(self, entry: Entry, result: Response | BaseException) -> Outcome | Loss:
        request = entry.request
        if isinstance(result, Response):
            return ending_of_response(request, result, self._policy)
        is_closing = engine.is_closing(self._crawler)
        ending = ending_of(request, result, entry.answer, is_closing=is_closing)
        return self._outages.explain(request, ending) if isinstance(ending, Loss) else ending

    def _drop_duplicate(self, request: Request) -> DuplicateTarget:
        """End a request as the duplicate filter would have: with no callback and no errback."""
        for discard in self._hooks.discarded:
            discard(request, False)
        request.errback = None
        self._crawler.signals.send_catch_log(
            signals.request_dropped, request=request, spider=self._crawler.spider
        )
        return DuplicateTarget()

    def _fetched_directly(self, result: Result, request: Request) -> Result:
        entry = self._direct.pop(request, None)
        if entry is None or isinstance(result, Request):
            return result
        ending = self._ending(entry, result)
        if entry.blocked_original and ending in _NOT_FOLLOWED:
            return self.block_redirects.retry(entry.blocked_original)
        entry.end(ending)
        end_fetch(request)
        if isinstance(result, Response):
            clear_refusal_flag(result)
        self._accepted += 1
        self._count(entry)
        if entry.loss and self.lost_files is not None:
            self.lost_files[entry.first_url] = entry.loss
        return result

    def _enqueue_successor(
        self, entry: Entry, successor: Request, enqueue: Callable[[Request], bool]
    ) -> bool:
        if enqueue(successor):
            return True
        if not is_redirect_of(successor, entry.request):
            is_retry = successor.url == entry.request.url
            entry.end(_DROPPED_RETRY if is_retry else Outcome.DUPLICATE)
        elif self._targets.is_loop(successor):
            entry.end(REDIRECT_LOOP)
        elif (copy := self._targets.past_the_filter(successor)) and enqueue(copy):
            return True
        else:
            self._refused(entry, successor, Outcome.DUPLICATE)
        return False

    def _refused(self, entry: Entry, successor: Request, outcome: Outcome) -> None:
        if original := self.block_redirects.original(successor):
            retry = self.block_redirects.retry(original)
            assert self._crawler.engine
            self._successors[retry] = entry
            self._crawler.engine.crawl(retry)
            if not self._successors.pop(retry, None):
                return
        entry.end(outcome)

    def _retried_by(self, request: Request) -> Entry | None:
        """Return the entry of the request that the spider is retrying with this one, if it is."""
        # Asking for a delivered page again is a retry only if the spider counts it as one.
        entries = self.entries if is_counted_as_retry(request) else self._failed
        for entry in entries.values():
            if (
                entry.outcome
                and not isinstance(entry.result, Request)
                and entry.is_repeated_by(request)
            ):
                return entry
        return None

    def _ran_out(self, request: Request) -> None:
        entry = self.entries.get(request)
        if entry is None:  # The spider has passed a copy of it.
            copies = (each for each in self.entries.values() if has_meta_of(request, each.request))
            entry = next((each for each in copies if each.outcome), None)
        # In the downloader, a status that is no page is judged by whether it was asked for.
        if entry and (entry.outcome or (entry.answer and entry.answer.verdict is Verdict.HEALTHY)):
            entry.has_run_out = True

    def _count(self, entry: Entry) -> None:
        if entry.outcome:
            self._counts[entry.outcome] += 1
        if entry.outcome is Outcome.LOST and entry.loss:
            self._losses.record(entry.first_url, entry.loss)
