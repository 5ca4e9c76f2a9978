"""Let one host's loads go as its limits allow, and space its pages by what they cost.

Spacing pages is not enough: a limiter that allows no burst refuses all of a page's loads but the
first. So loads wait too, though never for so long that their page would time out. A page starts
only when the limits have room for its loads within that time.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from scrapy.utils.asyncio import CallLaterResult, call_later

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.loads import Demand, Loads
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.features.browser.endpoints import Endpoint, Endpoints

# A load waits out a hold only if that has no more than these seconds left.
_LONGEST_HOLD = 2.0
# The least seconds for which an open load holds up others, until many have been accepted.
_QUICKEST_ANSWER = 0.1
# Seconds after which an open load is taken for a long poll, which has no turn to wait for.
_LONG_POLL = 2.0
# What a browser opens to one host over HTTP/1.1.
_CONNECTIONS = 6
_PAGES_REMEMBERED = 3
_LOADS_REMEMBERED = 1000


class LoadKind(str, Enum):
    DATA = "data"
    """An XHR or a fetch, without which the page is incomplete."""
    ASSET = "asset"


Need = tuple[Route, LoadKind]


class OpenPage(Protocol):
    deadline: float
    """None of its loads waits beyond this time."""
    cost: Counter[Need]
    """Its loads so far, but for those that a cache has answered."""
    number: int
    """Pages are numbered as they come, and the loads of an earlier one go first."""
    turns_lost: int
    """How many loads of other pages went while its own were waiting."""

    def call_off(self) -> bool:
        """Give up the visit in favour of a later one, if the page can have that."""


@dataclass(eq=False)
class Load:
    download: Download
    page: OpenPage
    kind: LoadKind
    endpoint: Endpoint
    is_urgent: bool
    """The page's content depends on it, so it goes before images."""
    turn: asyncio.Future[None] | None = None
    """It is set if the load has had to wait."""
    is_early: bool = False
    """It went sooner than the limits or a hold allow."""
    is_stale: bool = False
    """It was on its way when another's refusal came."""

    @property
    def is_evidence(self) -> bool:
        """Whether its answer says anything of the pace that is kept now."""
        return not (self.is_early or self.is_stale)

    @property
    def need(self) -> Need:
        return self.download.route, self.kind


@dataclass
class LoadQueue:
    loads: Loads
    endpoints: Endpoints = field(default_factory=Endpoints)
    limited: dict[LoadKind, Endpoint] = field(default_factory=dict)
    """The kinds of load that learned limits bind, each with the endpoint that was first refused."""
    pages: list[OpenPage] = field(default_factory=list)
    """The pages that have their permit, in the order in which they got it."""
    next_pages: dict[OpenPage, float] = field(default_factory=dict)
    """The pages that wait for one, each with the seconds that its loads may wait."""
    accepted: int = 0
    """The loads that were accepted since one was refused."""
    keeps_pages_until: float = 0.0
    """The latest time that the gate has been told. Until then it needs to hear of any change."""
    _answer_time: float = 0.0
    """The running mean of the seconds that a load is open."""
    _last_sent: float = 0.0
    _last_answered: float = 0.0
    """When the latest load was sent that has ended."""
    _has_warned: bool = False
    _unlogged: deque[tuple[LoadKind, Route, float]] = field(
        default_factory=lambda: deque(maxlen=_LOADS_REMEMBERED)
    )
    """When the loads of other kinds were sent. They show where a limit lies, once it is met."""
    _costs: deque[Counter[Need]] = field(default_factory=lambda: deque(maxlen=_PAGES_REMEMBERED))
    _waiting: list[Load] = field(default_factory=list)
    _open: set[Load] = field(default_factory=set)
    _timer: CallLaterResult | None = None

    # Pages

    def page_due(self) -> float:
        """Return when the next request may go, behind all that the open pages will load."""
        usual, ahead = self._usual_cost(), self._still_to_load(self.pages)
        unanswered = self._unanswered(clock.now())
        if not (ahead or unanswered or self.next_pages):
            return 0.0
        # The next request draws on the same limits as a load does, and needs a turn of its own.
        own = Counter(dict.fromkeys([*ahead, *usual][:1], 1))
        due = self._due(ahead + own, unanswered)
        if self.next_pages:
            patience = min(self.next_pages.values())
            due = max(due, self._due(ahead + own + usual, unanswered) - patience / 2)
            due = max([due, *(self.loads.held_until(route) for route, _ in usual)])
        self.keeps_pages_until = max(self.keeps_pages_until, due)
        return due

    def page_began(self, page: OpenPage) -> None:
        self.next_pages.pop(page, None)
        if page not in self.pages:
            self.pages.append(page)

    def departure_due(self, page: OpenPage) -> float:
        """Return when a page that has its permit may navigate. A limit may have shown since."""
        ahead = self._still_to_load(self.pages[: self.pages.index(page)])
        return self._due(ahead, self._unanswered(clock.now()))

    async def wait_to_navigate(self, download: Download) -> None:
        """A page takes a while to open, and another's loads may have used its turn meanwhile."""
        now = clock.now()
        await asyncio.sleep(self.loads.book_turn(download, self._unanswered(now)) - now)

    def page_ended(self, page: OpenPage, *, is_whole: bool) -> None:
        self.next_pages.pop(page, None)
        self.pages = [each for each in self.pages if each is not page]
        if is_whole:
            self._costs.append(+page.cost)
        self.serve()

    def _usual_cost(self) -> Counter[Need]:
        return max(self._costs, key=Counter.total, default=Counter())

    def _still_to_load(self, pages: list[OpenPage]) -> Counter[Need]:
        usual = self._usual_cost()
        waiting = Counter(load.need for load in self._waiting)
        return sum((usual - page.cost for page in pages), waiting)

    # What the answers show

    def log_accepted(self, load: Load) -> None:
        if load.kind in self.limited:
            self.loads.log(load.download)
        else:
            self._unlogged.append((load.kind, load.download.route, load.download.sent))

    def found_limited(self, load: Load) -> None:
        self.accepted = 0
        for other in self._open:
            other.is_stale = True
        # A limiter that counts static files counts the site's API too.
        kinds = {load.kind, LoadKind.DATA} - self.limited.keys()
        self.limited |= dict.fromkeys(kinds, load.endpoint)
        for each in [each for each in self._unlogged if each[0] in kinds]:
            self._unlogged.remove(each)
            self.loads.log_earlier(*each[1:])

    def found_broken(self, load: Load) -> None:
        """Take back what an endpoint has taught, now that it turns out to fail at any pace."""
        was_limited = bool(self.limited)
        self.limited = {kind: each for kind, each in self.limited.items() if not each.is_broken}
        if was_limited and not self.limited:
            load.download.pace.forget_limit()

    def went_early(self, decisions: Decisions, load: Load) -> None:
        decisions.count("loads/early")
        if not self._has_warned:
            self._has_warned = True
            message = (
                "%s: a page's own loads went sooner than a limit or a hold allows, so that it "
                "would not time out. PLAYWRIGHT_ABORT_REQUEST can leave out those you don't need."
            )
            decisions.say(logging.INFO, message, load.download.route.host)

    # Loads

    def add(self, load: Load) -> None:
        """Let a load go, or else give it a `turn` to wait for."""
        self._waiting.append(load)
        self._waiting.sort(key=lambda each: (not each.is_urgent, each.page.number))
        self.serve()
        if load not in self._open:
            load.turn = asyncio.get_running_loop().create_future()

    def remove(self, load: Load) -> None:
        """Follow it with `serve`, once its answer has been counted."""
        if load in self._open:
            self._open.remove(load)
            seconds = min(clock.now() - load.download.sent, _LONG_POLL / 2)
            self._answer_time += (seconds - self._answer_time) / 4
            self._last_answered = max(self._last_answered, load.download.sent)
        if load in self._waiting:
            self._waiting.remove(load)
            _wake(load)

    def serve(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = clock.now()
        for page in {each.page for each in self._waiting if each.page.deadline <= now}:
            self._stop_waiting(page, now)
        while self._waiting:
            load = self._waiting[0]
            due, held_until = self._limits_due(load, now), self.loads.held_until(load.need[0])
            is_held = held_until > now + _LONGEST_HOLD
            is_in_vain = due > load.page.deadline and not self._unanswered(now)
            if is_in_vain and self._yields(load.page):
                continue
            due = max(0.0 if is_in_vain else due, 0.0 if is_held else held_until)
            due = max(due, self._slow_start_due(), self._last_sent + load.endpoint.quiet_needed)
            if due > now:
                deadline = min(each.page.deadline for each in self._waiting)
                wait = min(due, deadline, now + _LONG_POLL) - now
                self._timer = call_later(wait, self._serve_again)
                return
            self._send(load, now, is_early=is_held or is_in_vain)

    def _stop_waiting(self, page: OpenPage, now: float) -> None:
        if not self._yields(page):
            for load in self._waiting_of(page):
                self._send(load, now, is_early=self._limits_due(load, now) > now)

    def _yields(self, page: OpenPage) -> bool:
        """Call off a page that is out of time, if it would have had enough on its own."""
        waiting = self._waiting_of(page)
        if not (self.limited and page.turns_lost >= len(waiting) and page.call_off()):
            return False
        for load in waiting:
            self.remove(load)
        return True

    def _waiting_of(self, page: OpenPage) -> list[Load]:
        return [load for load in self._waiting if load.page is page]

    def _serve_again(self) -> None:
        self._timer = None
        self.serve()

    def _send(self, load: Load, now: float, *, is_early: bool) -> None:
        self._waiting.remove(load)
        self._open.add(load)
        for page in {each.page for each in self._waiting} - {load.page}:
            page.turns_lost += 1
        load.download.sent = self._last_sent = now
        load.download.in_flight, load.is_early = len(self._open), is_early
        _wake(load)

    def _limits_due(self, load: Load, now: float) -> float:
        return self._due({load.need: 1}, self._unanswered(now))

    def _due(self, needs: Mapping[Need, int], unanswered: list[Download]) -> float:
        demands = [
            Demand(route, count, kind in self.limited) for (route, kind), count in needs.items()
        ]
        return self.loads.due(demands, unanswered)

    def _slow_start_due(self) -> float:
        """Let more loads be open as more are accepted, so that few run into a limit together.

        Refusals are quick, so a load that takes far longer than most holds up no other. But while
        no later load has been answered either, a busy browser may be sitting on their refusals.
        """
        most = 1 + math.isqrt(self.accepted)
        times = sorted((load.download.sent for load in self._open), reverse=True)
        not_overtaken = [sent for sent in times if sent >= self._last_answered]
        return max(
            _room_at(times, most, max(2 * self._answer_time, _QUICKEST_ANSWER)),
            _room_at(not_overtaken, max(most, _CONNECTIONS), _LONG_POLL),
        )

    def _unanswered(self, now: float) -> list[Download]:
        return [load.download for load in self._open if load.download.sent > now - _LONG_POLL]


def _room_at(latest_first: list[float], most: int, seconds: float) -> float:
    """Return when fewer than `most` of these times will lie within the last `seconds`."""
    return latest_first[most - 1] + seconds if len(latest_first) >= most else -math.inf


def _wake(load: Load) -> None:
    if load.turn and not load.turn.done():
        load.turn.set_result(None)
