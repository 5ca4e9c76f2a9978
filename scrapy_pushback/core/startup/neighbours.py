"""Notice crawls that run together in this process, so that they can share their paces.

The core only keeps the list. It asks for a `Company` once there is somebody to share with, or a
state file at which another process may turn up.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import RLock
from typing import Protocol

from scrapy import signals

from scrapy_pushback.adapter.runtime import thread_bridge
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import is_set, read_flag


class Company(Protocol):
    """It lasts until the last of its crawls has ended."""

    def admit(self, newcomer: Neighbour, others: list[Neighbour]) -> None: ...

    async def dismiss(self, crawl: Neighbour) -> None: ...


@dataclass
class Neighbourhood:
    lock: RLock = field(default_factory=RLock)
    crawls: list[Neighbour] = field(default_factory=list)
    company: Company | None = None


_THIS_PROCESS = Neighbourhood()


class Neighbour:
    def __init__(self, core: Core, new_company: Callable[[], Company | None]) -> None:
        self.core = core
        self.has_state_file = is_set(core.crawler.settings, "PUSHBACK_STATE")
        self._new_company = new_company
        self._process = _THIS_PROCESS
        # A crawl that has Redis shares its paces there.
        if read_flag(core.crawler.settings, "PUSHBACK_SHARE") and not core.traits.shares_paces:
            core.crawler.signals.connect(self._spider_opened, signals.spider_opened)
            core.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def call(self, function: Callable[..., object], *arguments: object) -> bool:
        """Have a call made in this crawl's thread. Return False if its event loop is gone."""
        with suppress(RuntimeError):
            self._bridge(function, *arguments)
            return True
        return False

    def _spider_opened(self) -> None:
        self._bridge = thread_bridge()
        process = self._process
        with process.lock:
            # A crawl whose event loop was closed under it never says that it has ended.
            others = [each for each in process.crawls if each.call(lambda: None)]
            process.crawls = [*others, self]
            if not (others and process.company):
                process.company = self._new_company() if others or self.has_state_file else None
            if process.company:
                process.company.admit(self, others)

    async def _spider_closed(self) -> None:
        process = self._process
        with process.lock:
            if self not in process.crawls:
                return
            process.crawls.remove(self)
            company = process.company
            if not process.crawls:
                process.company = None
        if company:
            await company.dismiss(self)
