"""The accounts of a crawl that the package runs, which also save the pages that they can.

A page that is redirected to a block page, or to one in the duplicate filter, would otherwise end
in silence. See block_redirects.py and shared_targets.py.
"""

from __future__ import annotations

from collections.abc import Callable

from scrapy import Request, signals
from scrapy.http import Response

from scrapy_pushback.adapter import engine, observers
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.ledger.accounts import Accounts
from scrapy_pushback.core.ledger.block_redirects import BlockRedirects
from scrapy_pushback.core.ledger.endings import (
    NOT_FOLLOWED,
    REDIRECT_LOOP,
    Entry,
    Loss,
    Outcome,
    Result,
    ending_of,
    ending_of_filtered,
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


class Ledger(Accounts):
    def __init__(self, crawl: Crawl, retrier: Retrier, outages: Outages, losses: Losses) -> None:
        super().__init__(crawl.crawler, losses)
        self._hooks = crawl.hooks
        self._losses = losses
        self._outages = outages
        self._traits = crawl.traits
        self.block_redirects = BlockRedirects(crawl, retrier)
        self._targets = SharedTargets(crawl, self.block_redirects.is_block_page)
        self._policy = retrier.policy
        self.lost_files: dict[str, Loss] | None = None
        """With a media pipeline: why each lost URL that never was in the scheduler was lost."""
        crawl.hooks.judged.append(self._judged)

    def open(self) -> None:
        super().open()
        observers.revise_close_reason(self._crawler, self._losses.finish_reason)
        observers.observe_requests(self._crawler, self)
        observers.watch_retries(self._crawler, self.wants_retry)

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
        self._accept(retried, is_queued=is_queued)
        return is_queued

    def dequeued(self, request: Request) -> None:
        super().dequeued(request)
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

    def _count_queued(self) -> int | None:
        saved = self._traits.saved_work
        return None if saved and saved.failure else super()._count_queued()

    def _report(self, unaccounted: int) -> None:
        self._losses.report(unaccounted)

    def _close(self, entry: Entry) -> None:
        self._count(entry)
        for hook in self._hooks.ended:
            hook(entry)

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
        if entry.blocked_original and ending in NOT_FOLLOWED:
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
        if entry.blocked_original and ending in NOT_FOLLOWED:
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
            entry.end(ending_of_filtered(entry.request, successor))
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

    def _is_copy(self, request: Request, entry: Entry) -> bool:
        return has_meta_of(request, entry.request)
