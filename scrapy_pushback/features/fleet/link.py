"""What a worker needs of the place where its fleet meets. That is Redis, or a local hub."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from scrapy_pushback.features.fleet.script import Operation

MEMBER_TTL = 5.0
"""Seconds of silence after which a worker counts as dead, and loses its leases."""
CONFIRMED_FOR = MEMBER_TTL - 0.5
"""A worker stops sending sooner than that, because its last request still has to leave."""


class Link(Protocol):
    """One worker's connection, from joining under a new ID until the first fault.

    Besides the messages of script.py it delivers ``joined``, ``renewed`` (our membership was
    confirmed late), ``expired``, ``excluded`` (by workers of another release) and ``failed``.
    """

    id: str
    valid_until: float
    round_trips: int

    def start(self, former_id: str) -> None: ...

    def send(self, operations: list[Operation]) -> None:
        """Queue operations. An empty list is a heartbeat."""

    def end(self) -> None:
        """Stop, once what is queued has been sent."""

    async def wait(self) -> None:
        """Return once it has stopped."""


Deliver = Callable[[Link, list[Any]], object]
"""Hands a link's message to its worker's event loop. Any thread may call it."""


class FleetClock(Protocol):
    @property
    def offset(self) -> float:
        """How far the clock of the times that workers exchange is ahead of ours."""

    @property
    def uncertainty(self) -> float:
        """The seconds by which `offset` may be wrong, either way."""


class Venue(NamedTuple):
    title: str
    clock: FleetClock
    connect: Callable[[Deliver], Link]
