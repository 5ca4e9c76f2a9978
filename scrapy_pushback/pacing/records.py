"""The plain records that go into and come out of a host's pace."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Limits:
    """What the operator allows for one host. Times are in seconds."""

    delay: float = 0.0
    jitter: float = 0.0
    concurrency: int = 8
    start_delay: float = 5.0
    max_delay: float = 60.0
    target_concurrency: float = 1.0
    backoff: bool = True
    max_wait: float = 7200.0
    give_up_after: float = 900.0


class Ticket(NamedTuple):
    """One send, handed back with its answer."""

    sent: float
    in_flight: int = 1
    """The host's open requests at that moment, this one included.

    It is 0 where a host only shares the verdict of a redirect chain that it began.
    """
    at_limit: bool = False
    """The learned rate was what timed this send."""


class Fetch(NamedTuple):
    """What is known of the whole fetch that an answer belongs to."""

    latency: float = 0.0
    hops: int = 0
    was_blocked: bool = False
    page_at_fault: bool = False
    """Its earlier block was put down to the page, not the host."""


class Action(str, Enum):
    BACKOFF = "backoff"
    HOLD = "hold"
    RETRY = "retry"
    DROP = "drop"
    STOP = "stop"
    RESUME = "resume"
    ROTATE = "rotate"


class Step(NamedTuple):
    """Something that a pace decided. It becomes a `Decision`."""

    action: Action
    cause: str
    reason: str
    seconds: float | None = None


@dataclass(slots=True)
class Reaction:
    steps: list[Step] = field(default_factory=list)
    started_pushing_back: bool = False
    page_at_fault: bool = False
    retry_early: bool = False
    """How this block's retry fares will tell a rate limit from a forbidden page."""
