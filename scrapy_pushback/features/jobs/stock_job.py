"""Move a job from stock Scrapy's files into the store, and back.

A job is in one place at a time. Each move completes its copy before it lets go of the original,
so one that fails or is killed can repeat requests, but never lose them.

A crawl without the package runs none of our code, and would silently start the job again. So
while the store has the job, a *guard* stands in the place of Scrapy's queue. It is an index
that names a queue file too long to open, and that name is the message which the user then sees.
"""

from __future__ import annotations

import json
import logging
import pickle
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.pqueues import DownloaderAwarePriorityQueue, ScrapyPriorityQueue
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.misc import load_object

from scrapy_pushback.adapter.engine import slot_directory
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.features.jobs import spider_state
from scrapy_pushback.features.jobs.lost import LostRequests
from scrapy_pushback.features.jobs.plan import Plan
from scrapy_pushback.features.jobs.serialization import claim_start_key, dump_request, load_request
from scrapy_pushback.features.jobs.store import WRITE_ERRORS, JobError, Store
from scrapy_pushback.features.jobs.stored_queue import QueueOrder, read_order

logger = logging.getLogger(__name__)

_QUEUE, _INDEX, _SEEN, _STATE = "requests.queue", "active.json", "requests.seen", "spider.state"
_GUARD_KEY = "kept-by-scrapy-pushback"
# It has to stay longer than the 255 bytes that a file's name may have.
_GUARD_MESSAGE = (
    " This job is kept by scrapy-pushback, in a form that Scrapy alone can not read. To hand it"
    " back to Scrapy, put scrapy_pushback.Addon in ADDONS again and run the crawl once with"
    " -s PUSHBACK_ENABLED=False. After that the add-on can go. To start afresh instead, use an"
    " empty JOBDIR. "
)


def set_guard(directory: Path) -> None:
    if not (directory / _QUEUE).exists():
        with _scratch(directory) as queue:
            # One of Scrapy's priority queues names its files by the values, the other by the keys.
            _write_index(queue, {_GUARD_KEY: [_GUARD_MESSAGE], _GUARD_MESSAGE: []})
            queue.rename(directory / _QUEUE)


def has_guard(directory: Path) -> bool:
    index = directory / _QUEUE / _INDEX
    return index.exists() and index.read_bytes().startswith(f'{{"{_GUARD_KEY}"'.encode())


def has_stock_queue(directory: Path) -> bool:
    """Whether the job is Scrapy's. One of ours has a guard or, up to release 0.2, no queue."""
    return (directory / _QUEUE).exists() and not has_guard(directory)


# From Scrapy


def take_over(crawler: Crawler, plan: Plan, store: Store) -> int:
    """Return the number of requests that were taken over. Scrapy's files are set aside."""
    queue, seen, state = (plan.directory / name for name in (_QUEUE, _SEEN, _STATE))
    # A crawl that the guard stopped leaves these two behind, empty.
    files = [
        path
        for path, is_ours in ((seen, plan.keeps_seen), (state, plan.keeps_state))
        if is_ours and path.exists() and path.stat().st_size
    ]
    if has_stock_queue(plan.directory):
        files.append(queue)
    if not files:
        return 0
    was_killed = queue in files and not (queue / _INDEX).exists()
    try:
        requests = _take_requests(crawler, plan, store) if queue in files and not was_killed else 0
        if seen in files and not was_killed:
            for fingerprint in _read_fingerprints(seen):
                store.see(fingerprint)
        if state in files:
            pickle.loads(data := state.read_bytes())
            store.set_value(spider_state.STORE_KEY, data)
    except WRITE_ERRORS:
        raise
    except Exception as error:
        raise JobError(
            f"The job that Scrapy saved in JOBDIR {plan.directory} can't be read ({error!r}), "
            "and has been left as it is. Resume it with the spider and the SCHEDULER_* "
            "settings that saved it, or start again with an empty JOBDIR."
        ) from error
    store.sync()
    backups = (plan.directory / f"scrapy.backup.{number}" for number in count(1))
    backup = next(path for path in backups if not path.exists())
    backup.mkdir()
    for path in files:
        path.rename(backup / path.name)
    message = "Took over the job that Scrapy saved in %s. Its own files are now in %s."
    logger.info(message, plan.directory, backup)
    if was_killed:
        logger.warning(
            "Scrapy's own job in %s was killed, and its queue is lost. So that no page is "
            "missed, those that it saw will be crawled again.",
            plan.directory,
        )
    return requests


def _take_requests(crawler: Crawler, plan: Plan, store: Store) -> int:
    assert plan.order
    taken = 0
    with _scratch(plan.directory) as copy:
        # Reading a queue empties it, so we read a copy.
        shutil.copytree(plan.directory / _QUEUE, copy, dirs_exist_ok=True)
        for request in _drain(crawler, copy):
            if key := claim_start_key(request, crawler):
                store.record_start(key.current, run=0)
            data, is_start = dump_request(request, crawler.spider), plan.order.is_start(request)
            # They arrive in the order in which they are to leave.
            store.push(route_of(request), request.priority, data, is_start=is_start, is_fifo=True)
            taken += 1
    return taken


def _drain(crawler: Crawler, directory: Path) -> Iterator[Request]:
    index = json.loads((directory / _INDEX).read_text(encoding="utf-8"))
    if isinstance(index, dict):  # DownloaderAwarePriorityQueue has a queue for each slot.
        queues = {directory / slot_directory(slot): index[slot] for slot in index}
    else:
        queues = {directory: index}
    for path, priorities in queues.items():
        with closing(_open_queue(ScrapyPriorityQueue, crawler, path, priorities)) as queue:
            for _ in range(len(queue)):
                request = queue.pop()
                if request is None:
                    raise ValueError("a queue has fewer requests than it claims")
                yield request


def _read_fingerprints(path: Path) -> Iterator[bytes]:
    """Older Scrapy writes lines of hex digits, and newer Scrapy bytes after their length."""
    with path.open("rb") as file:
        is_hex = file.read(1).isalnum()
        file.seek(0)
        if is_hex:
            yield from (bytes.fromhex(line.decode()) for line in file)
        else:
            while length := file.read(2):
                yield file.read(int.from_bytes(length, "big"))


# Back to Scrapy


def hand_back(crawler: Crawler, directory: Path, store: Store) -> int:
    """Return the number of requests that were handed back.

    The store keeps what Scrapy has no place for, such as the paces and the lost requests.
    """
    rows: list[int] = []
    with _scratch(directory) as scratch:
        if store.one("SELECT 1 FROM seen"):
            if (directory / _SEEN).exists():
                shutil.copy(directory / _SEEN, scratch)
            _write_fingerprints(scratch, store.fingerprints())
        if state := store.value(spider_state.STORE_KEY):
            (scratch / _STATE).write_bytes(state)
        _write_queue(crawler, scratch / _QUEUE, _waiting(crawler, store, rows))
        for name in (_SEEN, _STATE):
            if (scratch / name).exists():
                (scratch / name).replace(directory / name)
        if (directory / _QUEUE).exists():
            (directory / _QUEUE).rename(scratch / "guard")
        (scratch / _QUEUE).rename(directory / _QUEUE)
    store.delete(rows)
    store.execute("DELETE FROM seen")
    store.set_value(spider_state.STORE_KEY, b"")
    store.forget_starts()
    store.set_value("phase", "finished")
    store.sync()
    return len(rows)


def _waiting(crawler: Crawler, store: Store, rows: list[int]) -> Iterator[Request]:
    """Yield the requests that the next run would send, and add each one's row to `rows`."""
    lost = LostRequests(store)
    lost.queue(only_lost=False)
    order = read_order(crawler.settings) or QueueOrder(is_fifo=True, start_is_fifo=True)
    for is_start, is_fifo in ((False, order.is_fifo), (True, bool(order.start_is_fifo))):
        for row, data in store.waiting(is_start=is_start, in_reverse=not is_fifo):
            try:
                request = lost.as_new(row, load_request(data, crawler.spider))
            except Exception as error:
                raise JobError(
                    f"The job in JOBDIR {crawler.settings['JOBDIR']} can't be handed back to "
                    f"Scrapy, because a request can't be read ({error!r}). It has been left as it "
                    "is. Run the spider that saved it, or start again with an empty JOBDIR."
                ) from error
            undo_overrides(request)
            rows.append(row)
            yield request


def _write_queue(crawler: Crawler, directory: Path, requests: Iterable[Request]) -> None:
    kind = load_object(crawler.settings["SCHEDULER_PRIORITY_QUEUE"])
    # This kind can't be built before the engine, so we lay out its queue for each slot ourselves.
    has_slots = issubclass(kind, DownloaderAwarePriorityQueue)
    queues: dict[str, Any] = {}
    try:
        for request in requests:
            slot = _slot_of(request) if has_slots else ""
            if slot not in queues:
                path = directory / slot_directory(slot) if has_slots else directory
                queues[slot] = _open_queue(
                    ScrapyPriorityQueue if has_slots else kind, crawler, path
                )
            queues[slot].push(request)
    finally:
        index = {slot: queue.close() for slot, queue in queues.items()}
    directory.mkdir(exist_ok=True)
    _write_index(directory, index if has_slots else index.get("", []))


def _slot_of(request: Request) -> str:
    slot = request.meta.get("download_slot")
    return (urlparse_cached(request).hostname or "") if slot is None else str(slot)


class _Fingerprinted:
    """Stands in for both a request and its fingerprinter, since only the fingerprint is left."""

    value = b""

    def fingerprint(self, request: Request) -> bytes:
        return self.value


def _write_fingerprints(directory: Path, fingerprints: Iterable[bytes]) -> None:
    """Scrapy's own filter writes them, so that they are in the format of the installed version."""
    stand_in: Any = _Fingerprinted()
    dupefilter = RFPDupeFilter(str(directory), fingerprinter=stand_in)
    try:
        for fingerprint in fingerprints:
            stand_in.value = fingerprint
            dupefilter.request_seen(stand_in)
    finally:
        dupefilter.close("finished")


# Scrapy's files


def _open_queue(kind: Any, crawler: Crawler, path: Path, priorities: Iterable[int] = ()) -> Any:
    start = crawler.settings["SCHEDULER_START_DISK_QUEUE"]
    usual = load_object(crawler.settings["SCHEDULER_DISK_QUEUE"])
    return kind.from_crawler(
        crawler, usual, str(path), priorities, start_queue_cls=load_object(start) if start else None
    )


def _write_index(queue: Path, index: object) -> None:
    (queue / _INDEX).write_text(json.dumps(index), encoding="utf-8")


@contextmanager
def _scratch(directory: Path) -> Iterator[Path]:
    path = directory / "pushback.scratch"
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
