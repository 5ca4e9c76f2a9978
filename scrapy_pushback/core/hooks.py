"""The places where features plug into the core.

A feature's `install(core)` adds its callbacks to `core.hooks`. The core calls them in the
order in which they were added, and knows nothing else of any feature.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from scrapy import Request

from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace


class StartOver(Exception):
    """Raised by a hook to send its request back to the scheduler, at no cost in retries."""


class PaceSharing(Protocol):
    """Shares each pace with other processes."""

    spare_requests: int | None
    """If they also share the queue: how many requests may wait here, besides one a route."""

    def share(self, name: str, pace: HostPace) -> HostPace:
        """Return the pace to use in place of a new one."""

    def due(self, route: Route, due: float) -> float:
        """Return when a request may go that this process alone would send at `due`."""

    def sent(self, download: Download) -> None:
        """Note a request that the gate is letting through. It must not call the gate."""

    def reviewed(self, name: str) -> None:
        """Note that a pace has changed, and that the gate has acted on the change."""


class SavedJob(Protocol):
    """Keeps a crawl's unfinished work for its next run."""

    failure: Exception | None
    """The error that made it stop the crawl, if one did."""

    def saved_items(self) -> Iterable[tuple[int, Any]]:
        """Return the items that an earlier run could not deliver, each with its key."""

    def save_item(self, item: Any) -> None: ...

    def forget_item(self, key: int) -> None: ...

    def close_store(self) -> None: ...


@dataclass(frozen=True)
class CacheTraits:
    """What a feature that manages the HTTP cache guarantees."""

    answers_everything: bool = False
    """No request reaches the network, so none has to wait for its host."""
    knows_retries: bool = False
    """A retry is never given the copy that an earlier attempt got, so it may use the cache."""


@dataclass
class Hooks:
    """First come the hooks that a request meets, in that order, and then those about scopes."""

    robots_epoch: list[Callable[[str], int]] = field(default_factory=list)
    """Given a host, returns a number. When that rises, the host's robots.txt is read again."""

    before_gate: list[Callable[[Download], Awaitable[None]]] = field(default_factory=list)
    """Waits for whatever the request needs besides its pace. It holds no permit meanwhile."""

    claim: list[Callable[[Route, float, float], float]] = field(default_factory=list)
    """Has the last word on a route that is due. Returns 0, or the time at which to ask again.

    It is given the route, the time, and the `arrives_by` that its stated limits will spend.
    """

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

    finished: list[Callable[[Request, BaseException | None], None]] = field(default_factory=list)
    """Sees each request leave the downloader's middlewares, by any way, with its error."""

    created: list[Callable[[str, HostPace], None]] = field(default_factory=list)
    """Is given each new scope's name and pace, before any request has used it."""

    corrected: list[Callable[[str, float, float, float], None]] = field(default_factory=list)
    """Is given a stated limit's name, and the arguments of a change by `Budget.correct`."""

    rule_changed: list[Callable[[str, Any], None]] = field(default_factory=list)
    """Is given the key and value of each rule that this crawl makes. See scopes/router.py."""

    forgotten: list[Callable[[str], object]] = field(default_factory=list)
    """Is given the name of each idle pace that is dropped to bound the crawl's memory."""

    sharing: PaceSharing | None = None
    job: SavedJob | None = None
    cache: CacheTraits = field(default_factory=CacheTraits)
