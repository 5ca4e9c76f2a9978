"""Ask Scrapy's engine and downloader what they have no public way of saying."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from scrapy import Request
from scrapy.core.downloader import Downloader
from scrapy.crawler import Crawler
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.misc import load_object


def engine_of(crawler: Crawler) -> Any:
    """Return the engine without its type, since type checkers reject its private names."""
    return crawler.engine


def wake_engine(crawler: Crawler) -> None:
    """Make the engine ask its scheduler again, which it does by itself only every 5 s."""
    slot = engine_of(crawler)._slot
    if slot is not None and slot.closing is None:
        # This must never be given a delay: a pending call swallows all others until it fires.
        slot.nextcall.schedule()


def run_engine(crawler: Crawler) -> None:
    """Wake the engine at once, which spares a turn of the event loop. Only a timer may do this."""
    slot = engine_of(crawler)._slot
    if slot is not None and slot.closing is None:
        slot.nextcall()


def is_closing(crawler: Crawler) -> bool:
    """Whether the spider has begun to close. Scrapy has a signal only for the end of that."""
    slot = engine_of(crawler)._slot
    return slot is None or slot.closing is not None


def late_attribute(crawler: Crawler, name: str) -> Any:
    """Return None for a part of the crawler that isn't built yet, where newer Scrapy raises."""
    try:
        return getattr(crawler, name)
    except RuntimeError:
        return None


def is_running(crawler: Crawler) -> bool:
    engine = late_attribute(crawler, "engine")
    return bool(engine and engine.running)


def would_take_requests(crawler: Crawler) -> bool:
    """Whether the engine would ask its scheduler for more, if the downloader had room."""
    engine = engine_of(crawler)
    return not (is_closing(crawler) or engine.paused or engine.scraper.slot.needs_backout())


def active_requests(crawler: Crawler) -> int:
    """Count the requests that are in the downloader or in its middlewares."""
    return len(engine_of(crawler).downloader.active)


def downloader_load(crawler: Crawler) -> Callable[[], tuple[int, int]]:
    """Return a quick way to count the downloader's requests, and to read CONCURRENT_REQUESTS.

    A spider may change the latter in mid-crawl.
    """
    downloader = engine_of(crawler).downloader
    return lambda: (len(downloader.active), downloader.total_concurrency)


class SlotState(NamedTuple):
    key: str
    request: Request
    """One of the requests that use the slot."""
    delay: float
    has_queue: bool
    is_in_delay: bool
    """Its queue waits for the delay. Otherwise that waits for a download to end."""


def slots_in_use(crawler: Crawler) -> Iterator[SlotState]:
    """Yield each of Scrapy's own slots that has a request. Idle ones cost nothing."""
    downloader = engine_of(crawler).downloader
    requests = {request.meta.get("download_slot"): request for request in downloader.active}
    for key, request in requests.items():
        if slot := downloader.slots.get(key):
            is_in_delay = bool(slot.latercall and slot.free_transfer_slots() > 0)
            yield SlotState(key, request, slot.delay, bool(slot.queue), is_in_delay)


def has_own_downloader_method(crawler: Crawler, name: str) -> bool:
    """Whether the DOWNLOADER setting names a class that overrides a method."""
    own = getattr(load_object(crawler.settings["DOWNLOADER"]), name, None)
    return own is not getattr(Downloader, name)


def close_spider_soon(crawler: Crawler, reason: str) -> None:
    if not is_closing(crawler):
        deferred_from_coro(engine_of(crawler).close_spider_async(reason=reason))


def unstick_closing(crawler: Crawler) -> None:
    """Let closing go on. It waits for the items that `start()` yielded, and misses their end."""
    engine = late_attribute(crawler, "engine")
    slot = engine.scraper.slot if engine else None
    if slot and slot.closing and not slot.closing.called:
        engine.scraper._check_if_closing()


def slot_key(crawler: Crawler, request: Request) -> str:
    return str(engine_of(crawler).downloader.get_slot_key(request))


def slot_directory(name: str) -> str:
    """Return the name of the directory in which Scrapy keeps a slot's queue in JOBDIR.

    Paused jobs depend on this layout, so it changes far less readily than Scrapy's code for it.
    """
    readable = "".join(char if char.isalnum() or char in "-._" else "_" for char in name)
    return f"{readable}-{hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()}"
