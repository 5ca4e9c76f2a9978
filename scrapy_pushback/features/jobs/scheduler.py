"""The scheduler of a crawl with a JOBDIR. Its queue and its seen set are in the store."""

from __future__ import annotations

import logging
from typing import Any

from scrapy import Request
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.spiders import Spider
from scrapy.utils.misc import build_from_crawler, load_object
from twisted.internet.defer import Deferred

from scrapy_pushback.adapter import patches
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.ledger.endings import Loss
from scrapy_pushback.core.queue.priority_queue import DueHostQueue
from scrapy_pushback.features.jobs.dupefilter import StoredDupeFilter
from scrapy_pushback.features.jobs.job import Job, job_of
from scrapy_pushback.features.jobs.opening import Opening
from scrapy_pushback.features.jobs.serialization import StartKey, claim_start_key, load_request
from scrapy_pushback.features.jobs.store import WRITE_ERRORS
from scrapy_pushback.features.jobs.stored_queue import Filed, StoredQueue, Unreadable
from scrapy_pushback.protocol.masking import mask_url

# After a crash, the next run repeats at most this many requests, plus those in progress.
_REQUESTS_PER_CHECKPOINT = 25
_CRASH = Loss("crash", "the process died again and again while this page was being handled")


class JobScheduler(BaseScheduler):
    """`df`, `mqs` and `dqs` have the names under which Scrapy's tools look for them."""

    def __init__(self, crawler: Crawler, job: Job) -> None:
        assert crawler.stats
        assert job.plan.order
        self._crawler = crawler
        self._job = job
        self._stats = crawler.stats
        self._since_checkpoint = 0
        self._reported: set[str] = set()
        core, settings = Core.of(crawler), crawler.settings
        self._say = core.decisions.say
        self._seen = StoredDupeFilter(crawler, job.store) if job.plan.keeps_seen else None
        self.df: Any = self._seen or build_from_crawler(
            load_object(settings["DUPEFILTER_CLASS"]), crawler
        )
        self._guilty: list[tuple[int, Request]] = []
        self._opening: Opening | None = None
        if job.is_resumed:
            self._opening = Opening(crawler, job.ledger.entries, self._take_suspects())
        self.dqs = StoredQueue(core, job.store, job.lost, job.plan.order)
        self.dqs.set_withheld(self._opening is not None)
        start_queue = settings["SCHEDULER_START_MEMORY_QUEUE"]
        self.mqs = DueHostQueue(
            crawler,
            load_object(settings["SCHEDULER_MEMORY_QUEUE"]),
            key="",
            start_queue_cls=load_object(start_queue) if start_queue else None,
        )
        job.checkpoints.on_commit.append(self._save_seen)
        if self._seen:
            core.hooks.ended.append(self._seen.end)
        if job.state:
            patches.silence_spider_state(crawler)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> JobScheduler:
        job = job_of(crawler)
        assert job
        return cls(crawler, job)

    def open(self, spider: Spider) -> Deferred[None] | None:
        opening: Deferred[None] | None = self.df.open()
        return opening

    def close(self, reason: str) -> Deferred[None] | None:
        # The feeds are still open here, so a failure to flush them can be noticed.
        self._job.checkpoint()
        closing: Deferred[None] | None = self.df.close(reason)
        return closing

    def __len__(self) -> int:
        return len(self.dqs) + len(self.mqs) + len(self._guilty) + len(self._opening or ())

    def has_pending_requests(self) -> bool:
        return len(self) > 0

    def enqueue_request(self, request: Request) -> bool:
        if not self._job.is_open:
            # The page that yielded it will not be saved as done, so it is yielded again.
            return True
        try:
            return self._enqueue(request)
        except WRITE_ERRORS as error:
            self._job.fail(error)
            return True

    def next_request(self) -> Request | None:
        if self._since_checkpoint >= _REQUESTS_PER_CHECKPOINT:
            self._since_checkpoint = 0
            self._job.checkpoint_if_affordable()
        if not self._job.is_open:
            return None
        try:
            request = self._pop_unsaved() or self._pop_opening() or self._pop_stored()
        except WRITE_ERRORS as error:
            self._job.fail(error)
            return None
        self._since_checkpoint += request is not None
        return request

    def _enqueue(self, request: Request) -> bool:
        store = self._job.store
        if request.dont_filter:
            key = claim_start_key(request, self._crawler)
            if key and self._was_started_before(key):
                self._stats.inc_value("pushback/job/start_skipped")
                return False
            if not (filed := self._store_request(request)) and key:
                store.forget_start(key.current)
        elif self._seen:
            if self._is_duplicate(request):
                return False
            if not (filed := self._store_request(request)):
                self._seen.remember_for_this_run(request)
        else:
            # The user's filter may keep its records through a crash. If the request were not
            # committed first, the next run would drop it as a duplicate of one that is gone.
            filed = self._store_request(request)
            store.commit()
            if self._is_duplicate(request):
                store.delete([filed.row] if filed else [])
                return False
        if filed and self._opening is not None and self._opening.is_login_step(request):
            store.lease(filed.row)
            self._opening.add_login_step(filed.row, request)
        elif filed:
            self.dqs.admit(filed)
        else:
            self.mqs.push(request)
        self._count("enqueued", "disk" if filed else "memory")
        return True

    def _was_started_before(self, key: StartKey) -> bool:
        """Only the first of equal requests in a run is skipped: `start()` may be polling."""
        store = self._job.store
        last_run = store.record_start(key.current, self._job.run)
        if last_run is None and self._job.run > 1:
            last_run = store.last_start(key.format_1)
        return last_run not in {None, self._job.run}

    def _is_duplicate(self, request: Request) -> bool:
        is_duplicate = bool(self.df.request_seen(request))
        if is_duplicate:
            self.df.log(request, self._crawler.spider)
        return is_duplicate

    def _store_request(self, request: Request) -> Filed | None:
        try:
            return self.dqs.file(request)
        except ValueError as error:
            if self._count_first("scheduler/unserializable"):
                self._say(
                    logging.WARNING,
                    "The request for %s can't be saved in JOBDIR (%s). It is crawled, but a crash "
                    "or a pause may lose it. The scheduler/unserializable stat counts all such.",
                    mask_url(request.url),
                    error,
                )
            return None

    def _pop_unsaved(self) -> Request | None:
        request = self.mqs.pop() if self.mqs else None
        if request is not None:
            self._count("dequeued", "memory")
            if self._seen:
                self._seen.track(request)
        return request

    def _take_suspects(self) -> list[tuple[int, Request]]:
        """Take the suspects out of the queue, and return those that are to be run alone."""
        store = self._job.store
        to_run: list[tuple[int, Request]] = []
        for suspect in self._job.suspects.to_run_alone:
            try:
                request = load_request(store.request(suspect.row), self._crawler.spider)
            except Exception:
                continue  # The queue will meet the same fault, and report it.
            store.lease(suspect.row)
            (self._guilty if suspect.is_guilty else to_run).append((suspect.row, request))
        return to_run

    def _set_aside(self, row: int, request: Request) -> None:
        self._job.suspects.set_aside(row)
        self._job.leases.lose(row, _CRASH)
        self._job.ledger.lose(request, _CRASH)
        self._say(logging.WARNING, "Setting %s aside: %s", mask_url(request.url), _CRASH.reason)

    def _pop_opening(self) -> Request | None:
        if self._opening is None:
            return None
        while self._guilty:
            self._set_aside(*self._guilty.pop())
        popped = self._opening.pop()
        if self._opening.is_over:
            self._opening = None
            self.dqs.set_withheld(False)
        return self._lease(*popped) if popped else None

    def _pop_stored(self) -> Request | None:
        while self._opening is None:
            try:
                popped = self.dqs.pop()
            except Unreadable as error:
                self._job.ledger.leave_queued()
                if self._count_first("pushback/job/unreadable"):
                    message = (
                        "A request in JOBDIR can't be read (%s). It is kept for a run with the "
                        "code that saved it. The pushback/job/unreadable stat counts all such."
                    )
                    self._say(logging.ERROR, message, error)
                continue
            return self._lease(*popped) if popped else None
        return None

    def _lease(self, row: int, request: Request) -> Request:
        self._job.leases.rows[request] = row
        self._count("dequeued", "disk")
        return request

    def _save_seen(self) -> None:
        if self._seen:
            self._seen.save_done()
        elif isinstance(self.df, RFPDupeFilter) and self.df.file and not self.df.file.closed:
            self.df.file.flush()

    def _count(self, event: str, place: str) -> None:
        self._stats.inc_value(f"scheduler/{event}/{place}")
        self._stats.inc_value(f"scheduler/{event}")

    def _count_first(self, stat: str) -> bool:
        """Count an event, and return whether it is the first of its kind."""
        self._stats.inc_value(stat)
        is_first = stat not in self._reported
        self._reported.add(stat)
        return is_first
