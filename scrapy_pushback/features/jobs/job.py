"""One run of a job: load it, checkpoint it, and record how the run ended."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.utils.asyncio import create_looping_call

from scrapy_pushback.adapter.engine import close_spider_soon, is_closing
from scrapy_pushback.adapter.media import write_files_atomically
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.ledger.endings import Entry, Outcome, ending_of
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.core.retries.outages import MOST_KNOWN_HOSTS
from scrapy_pushback.core.storage.keeper import Keeper
from scrapy_pushback.decisions import Decision
from scrapy_pushback.features.jobs import stock_job
from scrapy_pushback.features.jobs.checkpoints import Checkpoints
from scrapy_pushback.features.jobs.feeds import Feeds
from scrapy_pushback.features.jobs.job_scopes import JobScopes
from scrapy_pushback.features.jobs.lost import LostRequests
from scrapy_pushback.features.jobs.plan import Plan
from scrapy_pushback.features.jobs.serialization import dump
from scrapy_pushback.features.jobs.spider_state import StoredState
from scrapy_pushback.features.jobs.store import WRITE_ERRORS, JobError, Store, explain
from scrapy_pushback.features.jobs.suspects import Suspects
from scrapy_pushback.signals import decision_made

CHECKPOINT_INTERVAL = 0.2
# Checkpoints are spaced so that saving a large `spider.state` takes at most this share of time.
_STATE_SHARE = 0.1


def job_of(crawler: Crawler) -> Job | None:
    core = Core.find(crawler)
    return core.traits.saved_work if core and isinstance(core.traits.saved_work, Job) else None


def is_resuming(spider: Spider) -> bool:
    """Whether this crawl continues an unfinished job in JOBDIR."""
    job = job_of(spider.crawler)
    return job is not None and job.is_resumed


class Job:
    def __init__(self, core: Core, plan: Plan, store: Store) -> None:
        crawler = core.crawler
        self.crawler = crawler
        self.plan = plan
        self.store = store
        self.ledger = core.ledger
        self.lost = LostRequests(store)
        self.failure: Exception | None = None
        self.is_open = True
        self.is_resumed = False
        self._say = core.decisions.say
        self._feeds = Feeds(crawler, store, self.fail)
        self._timer = create_looping_call(self.checkpoint_if_affordable)
        self._last_checkpoint = 0.0
        self._has_started = False
        self.run: int = (store.value("run") or 0) + 1
        after_crash = store.value("phase") == "running"
        self._scopes = JobScopes(store, after_crash=after_crash)
        self._keeper = Keeper(core, self._scopes, self.fail)
        self._load(core, after_crash=after_crash)
        self.suspects = Suspects(store, after_crash=after_crash)
        self.state = StoredState(crawler, store) if plan.keeps_state else None
        self.checkpoints = Checkpoints(store, self.ledger, self.lost, self._feeds, self.state)
        self.leases = self.checkpoints.leases
        self.checkpoints.on_commit.append(self._scopes.save_clock)
        core.hooks.ended.append(self._ended)
        if after_crash or self.suspects.to_run_alone:
            core.hooks.delivering.append(self._record_suspect)
        core.hooks.first_answered.append(self._host_answered)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)
        core.hooks.finished.append(self._fetched)

    def checkpoint_if_affordable(self) -> None:
        cost = self.state.cost if self.state else 0.0
        if time.monotonic() - self._last_checkpoint >= cost / _STATE_SHARE:
            self.checkpoint()

    def checkpoint(self) -> None:
        if not (self.is_open and self._has_started):
            return
        with self.writing():
            self.checkpoints.begin()
        self._keeper.save()
        self._last_checkpoint = time.monotonic()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except WRITE_ERRORS as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Stop the crawl, and leave the store at its last commit."""
        if self.is_open:
            self.failure = explain(self.plan.directory, error)
            self.close_store()
            self._say(logging.ERROR, "%s", self.failure)
            close_spider_soon(self.crawler, "job_failed")

    def saved_items(self) -> Iterator[tuple[int, Any]]:
        for row, data in self.store.items():
            try:
                item = pickle.loads(data)
            except Exception as error:
                message = "An item in JOBDIR can't be read (%r), and stays there"
                self._say(logging.ERROR, message, error)
            else:
                yield row, item

    def save_item(self, item: Any) -> None:
        with self.writing():
            try:
                self.store.add_item(dump(item))
            except ValueError:
                self.leases.keep_unfinished()  # The next run scrapes the item's page again.

    def forget_item(self, key: int) -> None:
        with self.writing():
            self.store.delete_item(key)

    def _load(self, core: Core, *, after_crash: bool) -> None:
        store, plan = self.store, self.plan
        self._take_charge()
        phase = store.value("phase")
        self._feeds.remove_partial_lines()
        for host in store.answered_hosts(MOST_KNOWN_HOSTS):
            core.outages.add_known(host)
        again = self.lost.queue(only_lost=plan.only_lost)
        self._keeper.open()
        self._scopes.adopt_our_clock(self.crawler.spider)
        store.set_value("run", self.run)
        store.commit()
        core.losses.are_kept = plan.order is not None
        self.is_resumed = plan.only_lost or phase in {"running", "paused"}
        if plan.only_lost:
            self._say(logging.INFO, "Retrying the %d lost requests in %s", again, plan.directory)
        elif self.is_resumed:
            core.losses.earlier = self.lost.causes_not_due()
            self._log_resume(again, after_crash=after_crash)

    def _take_charge(self) -> None:
        """Move the job into the store, or out of it for a scheduler of the user's."""
        store, plan = self.store, self.plan
        if plan.only_lost and self.run == 1:
            raise JobError(
                f"PUSHBACK_RETRY_LOST is on, but JOBDIR {plan.directory} holds no earlier run, so "
                "there is nothing to retry. Name the JOBDIR of the run that lost the requests. "
                "Some hosts, such as Scrapy Cloud, give every run an empty one."
            )
        if plan.order:
            if stock_job.take_over(self.crawler, plan, store):
                store.set_value("phase", "paused")
            stock_job.set_guard(plan.directory)
        elif store.count_requests():
            raise JobError(
                f"JOBDIR {plan.directory} holds requests that this crawl's own scheduler or queue "
                "can't read. Finish the job without those SCHEDULER* settings, or use an empty "
                "JOBDIR."
            )
        elif stock_job.has_guard(plan.directory):
            stock_job.hand_back(self.crawler, plan.directory, store)

    def _log_resume(self, unfinished: int, *, after_crash: bool) -> None:
        requests = self._count_kept()
        assert self.crawler.stats
        self.crawler.stats.set_value("pushback/job/resumed", requests)
        parts = [f"the paces of {len(self._scopes.names('pace'))} hosts"]
        if self.plan.order:
            parts.insert(0, f"{requests} requests ({unfinished} to try again)")
        if self.plan.keeps_state:
            parts.append("spider.state")
        ending = "a crash" if after_crash else "a pause"
        message = "Resuming the job in %s after %s: %s"
        self._say(logging.INFO, message, self.plan.directory, ending, ", ".join(parts))

    def _spider_opened(self) -> None:
        self.crawler.signals.connect(self._decided, decision_made)
        self._feeds.watch_writes()
        write_files_atomically(self.crawler)
        # The feeds also open on `spider_opened`, perhaps after us, so we wait for the next signal.
        self.crawler.signals.connect(self._engine_started, signals.engine_started)
        self._timer.start(CHECKPOINT_INTERVAL, now=False)
        self._has_started = True
        with self.writing():
            self.store.set_value("phase", "running")
            self.store.commit()

    def _engine_started(self) -> None:
        self.crawler.signals.connect(self._feed_batch_closed, signals.feed_slot_closed)
        with self.writing():
            self._feeds.open()
            self.store.commit()

    def _feed_batch_closed(self) -> None:
        with self.writing():
            self._feeds.record_files()
            self.store.commit()

    def _fetched(self, request: Request, error: BaseException | None) -> None:
        if (
            error
            and request not in self.leases.rows
            and _is_cut_short(self.crawler, request, error)
        ):
            # We can't tell which page wanted this download, so all open pages are kept.
            self.leases.keep_unfinished()

    def _record_suspect(self, request: Request) -> None:
        if self.is_open and (row := self.leases.rows.get(request)):
            with self.writing():
                self.suspects.record(row)

    def _ended(self, entry: Entry) -> None:
        row = self.leases.rows.get(entry.request)
        self.leases.end(entry)
        try:
            if row:
                self.suspects.clear(row)
            if self.checkpoints.was_last_awaited(entry):
                self.checkpoints.commit()
        except WRITE_ERRORS as error:
            self.fail(error)

    def _host_answered(self, host: str) -> None:
        with self.writing():
            self.store.add_answered_host(host)

    def _decided(self, decision: Decision) -> None:
        if decision.action == "stop":
            with self.writing():
                self.lost.host_stopped(decision.host)

    def _spider_closed(self, reason: str) -> None:
        if self._timer.running:
            self._timer.stop()
        self.checkpoint()
        self._keeper.save_all()
        if self.is_open and self._has_started:
            with self.writing():
                self._record_ending(reason)
        self.close_store()

    def _record_ending(self, reason: str) -> None:
        left, ran_out = self._count_kept(), reason in {"finished", "incomplete"}
        # Items are left if a stream's consumer went away just as the requests ran out.
        is_finished = ran_out and not left and not any(self.store.items())
        if is_finished:
            self.store.forget_starts()
        if ran_out:
            self.lost.end_retrying()
        self._scopes.save_clock(has_new_times=True)
        self._feeds.forget_files()
        self.store.set_value("phase", "finished" if is_finished else "paused")
        self.store.commit()
        assert self.crawler.stats
        if lost := self.lost.count():
            self.crawler.stats.set_value("pushback/job/lost", lost)
        if left:
            self.crawler.stats.set_value("pushback/job/kept", left)
            how = "without PUSHBACK_RETRY_LOST" if self.plan.only_lost else "again"
            message = "Kept %d requests in %s. Run the same command %s to resume."
            self._say(logging.INFO, message, left, self.plan.directory, how)

    def _count_kept(self) -> int:
        """Count the requests that the next run sends, unless it is told to retry the lost ones."""
        return self.store.count_requests() - self.lost.causes_not_due().total()

    def close_store(self) -> None:
        self.is_open = self._keeper.is_open = False
        self.store.close()


def _is_cut_short(crawler: Crawler, request: Request, error: BaseException) -> bool:
    if not is_closing(crawler) or is_our_own(request):
        return False
    return ending_of(request, error, None, is_closing=True) is Outcome.UNFINISHED
