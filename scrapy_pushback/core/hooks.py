"""The one place where features plug into the core, and where its rooms listen to each other.

A feature's `install(core)` adds its callbacks to `core.hooks`, and says in `core.traits` what it
changes about the crawl. The core calls callbacks in the order in which they were added, and knows
nothing else of any feature.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from scrapy import Request

from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.ledger.endings import Entry
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace


class StartOver(BaseException):
    """Raise this to send a request back to the scheduler, at no cost in retries.

    Like a cancellation it is no `Exception`, so no middleware takes it for a failed download.
    """


@dataclass
class Hooks:
    # One request's path, in order.

    robots_epoch: list[Callable[[str], int]] = field(default_factory=list)
    """Given a host, returns a number. When that rises, the host's robots.txt is read again."""

    before_gate: list[Callable[[Download], Awaitable[None]]] = field(default_factory=list)
    """Waits for whatever the request needs besides its pace. It holds no permit meanwhile."""

    turn_ended: list[Callable[[Request], None]] = field(default_factory=list)
    """Sees a request reach the gate or begin a wait of its own, so that the next may follow it."""

    due: list[Callable[[Route, float], float]] = field(default_factory=list)
    """Returns when a request may go that this crawl alone would send at the given time."""

    claim: list[Callable[[Route, float, float], float]] = field(default_factory=list)
    """Has the last word on a route that is due. Returns 0, or the time at which to ask again.

    It is given the route, the time, and the `arrives_by` that its stated limits will spend.
    """

    permitted: list[Callable[[Download], None]] = field(default_factory=list)
    """Sees the gate let a request through. It must not call the gate."""

    before_send: list[Callable[[Download], Awaitable[bool]]] = field(default_factory=list)
    """Prepares a request that has its permit. False sends it back to `before_gate`."""

    after_send: list[Callable[[Download], None]] = field(default_factory=list)
    """Undoes `before_send`, once the download has ended or has been called off.

    It may be called more than once. For a download that has an `error`, it may set the
    `response` that the error hid.
    """

    judged: list[Callable[[Download], None]] = field(default_factory=list)
    """Sees each download's `answer` just before its pace does, and may correct it."""

    discarded: list[Callable[[Request, bool], None]] = field(default_factory=list)
    """Frees what a request holds for a callback that won't get it. The flag marks a retry."""

    delivering: list[Callable[[Request], None]] = field(default_factory=list)
    """Sees a scheduled request just before its response goes to the spider."""

    finished: list[Callable[[Request, BaseException | None], None]] = field(default_factory=list)
    """Sees each request leave the downloader's middlewares, by any way, with its error."""

    ended: list[Callable[[Entry], None]] = field(default_factory=list)
    """Sees the engine be done with a scheduled request, and with all that its callback yielded."""

    # The life of a scope.

    wrap_pace: list[Callable[[str, HostPace], HostPace]] = field(default_factory=list)
    """Returns the pace to use in place of a new scope's own."""

    created: list[Callable[[str, HostPace], None]] = field(default_factory=list)
    """Is given each new scope's name and pace, before any request has used it."""

    first_answered: list[Callable[[str], None]] = field(default_factory=list)
    """Is given each host that answers for the first time."""

    reviewed: list[Callable[[str], None]] = field(default_factory=list)
    """Is given a scope whose pace has changed, once the gate has acted on the change."""

    corrected: list[Callable[[str, float, float, float], None]] = field(default_factory=list)
    """Is given a stated limit's name, and the arguments of a change by `Budget.correct`."""

    forgotten: list[Callable[[str], object]] = field(default_factory=list)
    """Is given the name of each idle pace that is dropped to bound the crawl's memory."""

    # The whole crawl.

    rule_changed: list[Callable[[str, Any], None]] = field(default_factory=list)
    """Is given the key and value of each rule that this crawl makes. See scopes/router.py."""

    routes_changed: list[Callable[[], None]] = field(default_factory=list)
    """Is called when every waiting request has to be looked at again."""

    polled: list[Callable[[], None]] = field(default_factory=list)
    """Is called a few times a second, for as long as any request is parked."""


class SavedWork(Protocol):
    """Keeps a crawl's unfinished work for its next run."""

    failure: Exception | None
    """The error that made it stop the crawl, if one did."""

    def saved_items(self) -> Iterable[tuple[int, Any]]:
        """Return the items that an earlier run could not deliver, each with its key."""

    def save_item(self, item: Any) -> None: ...

    def forget_item(self, key: int) -> None: ...

    def close_store(self) -> None: ...


@dataclass
class Traits:
    """How a crawl differs from a plain one, whichever feature makes it so."""

    shares_paces: bool = False
    """Its paces also count the requests of other crawls."""
    spare_requests: int | None = None
    """If other crawls share its queue: how many requests may wait here, besides one a route."""
    is_offline: bool = False
    """The HTTP cache answers everything, so no request has to wait for its host."""
    cache_knows_retries: bool = False
    """A retry is never given the copy that an earlier attempt got, so it may use the cache."""
    saved_work: SavedWork | None = None
