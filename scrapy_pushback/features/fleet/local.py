"""A fleet without Redis: the crawls of this process, and the processes that use its state file.

A crawl becomes a worker only once it has company, so one that runs alone pays nothing. All the
workers of a process meet in one hub. That is in memory until one of them sees another process at
its state file, and from then on in a file beside that one.
"""

from __future__ import annotations

import logging
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from scrapy.utils.asyncio import CallLaterResult, call_later

from scrapy_pushback.core.scopes.stated_limits import Pattern, parse_rates, read_limits
from scrapy_pushback.core.startup.neighbours import Neighbour
from scrapy_pushback.core.storage.database import STORE_ERRORS, NewerFormat, is_locked
from scrapy_pushback.core.storage.paths import state_path
from scrapy_pushback.features.fleet.hub import Hub
from scrapy_pushback.features.fleet.hub_link import HubAccess, HubLink, MachineClock
from scrapy_pushback.features.fleet.link import Venue
from scrapy_pushback.features.fleet.worker import Worker
from scrapy_pushback.pacing.budget import Rate

# All in seconds.
_LOOK_EVERY = 0.5
# A newcomer joins this much later, so that the crawls that were running can first tell the hub
# what they know. One in another process has yet to notice it.
_HEAD_START = 0.05
_OTHER_PROCESSES_HEAD_START = _LOOK_EVERY + 0.1


class LocalFleet:
    """A `Company`. Each crawl calls it from its own thread."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(5)
        self.access = HubAccess()
        self._seats: dict[Neighbour, _Seat] = {}
        self._limits: dict[Pattern, set[Rate]] = {}
        """All that any of the crawls has stated. They bind until the last one has left."""

    def admit(self, newcomer: Neighbour, others: list[Neighbour]) -> None:
        with self.access.lock:
            for crawl in (*others, newcomer):
                if crawl not in self._seats:
                    self._seats[crawl] = _Seat(crawl, self)
                    for pattern, text in read_limits(crawl.core.crawler.settings).items():
                        self._limits.setdefault(pattern, set()).update(parse_rates(pattern, text))
            limits = {pattern: sorted(rates) for pattern, rates in self._limits.items()}
            for crawl in others:
                crawl.call(self._seats[crawl].adopt_limits, limits)
                crawl.call(self._seats[crawl].work)
            seat = self._seats[newcomer]
        seat.adopt_limits(limits)
        if newcomer.has_state_file:
            seat.look(_OTHER_PROCESSES_HEAD_START)
        if others:
            seat.work(_HEAD_START)

    async def dismiss(self, crawl: Neighbour) -> None:
        with self.access.lock:
            seat = self._seats[crawl]
        await seat.leave()
        with self.access.lock:
            del self._seats[crawl]
            if not self._seats:
                self.access.hub.close()

    def meet_at(self, path: Path) -> None:
        with self.access.lock:
            if not self.access.hub.path:
                self.access.move_to(Hub(path))
                for crawl, seat in self._seats.items():
                    crawl.call(seat.work)


class _Seat:
    """One crawl's place in the fleet. Only that crawl's thread calls its methods."""

    def __init__(self, crawl: Neighbour, fleet: LocalFleet) -> None:
        self._core, self._fleet = crawl.core, fleet
        self._id = secrets.token_hex(5)
        self._worker: Worker | None = None
        self._file: Hub | None = None
        self._timer: CallLaterResult | None = None
        self._has_left = False

    def adopt_limits(self, limits: dict[Pattern, list[Rate]]) -> None:
        scopes = self._core.scopes
        for pattern, rates in limits.items():
            own = scopes.stated.rates.get(str(pattern), [])
            # What `set_limit()` said stands above all settings.
            if set(own) != set(rates) and f"limit {pattern}" not in scopes.rules:
                if not own:
                    scopes.used_patterns.add(str(pattern))  # It is no typo of this crawl's.
                scopes.set_limit(pattern, rates)
                self._core.router.reroute()

    def work(self, delay: float = 0.0) -> None:
        if not (self._worker or self._has_left):
            connect = partial(HubLink, self._fleet.access)
            venue = Venue("a hub on this machine", MachineClock(), connect)
            self._worker = Worker(self._core, venue, brings_paces=True)
            self._worker.start(delay)

    def look(self, delay: float = 0.0) -> None:
        """Show the processes that use our state file that we are running, and look for them."""
        state = state_path(self._core.crawler.settings).resolve()
        self._look(state.with_name(f"{state.name}-fleet"), delay)

    def _look(self, path: Path, delay: float = 0.0) -> None:
        self._timer = None
        try:
            self._file = self._file or Hub(path)
            if self._file.attend(self._id, self._fleet.id):
                self._fleet.meet_at(path)
                self.work(delay)
        except (*STORE_ERRORS, NewerFormat) as error:
            if not is_locked(error):
                self._core.decisions.say(
                    logging.WARNING,
                    "%s can't be used (%s), so other processes share only this crawl's budgets. "
                    "Delete that file while no crawl is running.",
                    path,
                    error,
                )
                return
        self._timer = call_later(_LOOK_EVERY, self._look, path)

    async def leave(self) -> None:
        self._has_left = True
        if self._timer:
            self._timer.cancel()
        if self._file:
            with suppress(*STORE_ERRORS):  # It then expires in a few seconds.
                self._file.withdraw(self._id)
            self._file.close()
        if self._worker:
            await self._worker.stop()
