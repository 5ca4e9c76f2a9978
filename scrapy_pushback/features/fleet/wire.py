"""The two texts that workers exchange through Redis: a pace's state, and a batch of events.

Both are JSON objects with a `version`. Their times are on Redis's clock, and `offset` is
how far that is ahead of ours. Reading raises ValueError for a text that makes no sense.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from scrapy_pushback.core.storage.entries import clock_offset
from scrapy_pushback.features.fleet import version_1
from scrapy_pushback.features.fleet.script import PACE_TTL, PROTOCOL
from scrapy_pushback.pacing import codec
from scrapy_pushback.pacing.budget import Budget
from scrapy_pushback.pacing.codec import COUNT, FLAG, NUMBER, TEXT, TIME
from scrapy_pushback.pacing.stored import ANSWER, ATTEMPT

PaceEvent = tuple[Any, ...]
"""A kind from `_EVENTS`, followed by its arguments."""


_BUDGET = codec.Codec(Budget.dump, lambda saved, offset: Budget.from_saved(saved, -offset))
_EVENTS = {
    "spent": codec.row(TEXT, _BUDGET),
    "corrected": codec.row(TEXT, TIME, TIME, TIME),
    "waits": codec.row(TEXT, TIME, NUMBER, TIME, TIME),
    "release": codec.row(TEXT, TEXT, ATTEMPT),
    "obey": codec.row(TEXT, ATTEMPT, ANSWER, TIME),
    "answered": codec.row(TEXT, ATTEMPT, ANSWER, TIME),
}


class Handover(NamedTuple):
    """What the next holder of a lease needs to know besides the pace itself."""

    open_requests: dict[str, int]
    """By worker."""
    last_wanted: dict[str, float]
    """When each worker last asked for the lease."""
    robots_delay: float
    robots_expiry: float
    """When that delay stops binding, unless a worker that has read it confirms it."""
    uncertainty: float
    """The seconds by which the writer's reading of Redis's clock may be wrong."""
    budget: Budget | None = None
    """What is spent, if the scope is a stated limit."""
    floors: Mapping[str, tuple[float, bool]] = {}
    """Each worker's fixed delay, and whether it obeys robots.txt."""


_HANDOVER = codec.record(
    Handover,
    {
        "open": ("open_requests", codec.mapping(COUNT)),
        "last_wanted": ("last_wanted", codec.mapping(TIME)),
        "robots_delay": ("robots_delay", NUMBER),
        "robots_expiry": ("robots_expiry", TIME),
        "uncertainty": ("uncertainty", NUMBER),
        "budget": ("budget", codec.optional(_BUDGET)),
        "floors": ("floors", codec.mapping(codec.row(NUMBER, FLAG))),
    },
)


def write_state(pace: dict[str, Any], handover: Handover, now: float, offset: float) -> str:
    return _write({"pace": pace, **_HANDOVER.dump(handover, offset)}, now + offset)


def parse_state(text: str | bytes) -> dict[str, Any]:
    """Return a state in today's version, with its times still on Redis's clock."""
    state: dict[str, Any] = json.loads(text)
    if isinstance(state, dict) and "version" not in state:
        state = version_1.upgrade_state(state)
    _written(state)
    return state


def read_state(
    text: str, now: float, offset: float, uncertainty: float
) -> tuple[Any, Handover, float]:
    """Return the pace's stored form, the handover, and the offset to read that form with."""
    state = parse_state(text)
    written = _written(state)
    margin = uncertainty + NUMBER.load(state.get("uncertainty"), 0)
    offset = clock_offset(written, now + margin, offset)
    pace = state.get("pace")
    if isinstance(pace, dict) and now + offset - written > PACE_TTL:
        # The crawl that wrote it is over, and only what it learned lasts.
        pace.pop("running", None)
    return pace, _HANDOVER.load(state, offset), offset


def write_events(events: list[PaceEvent], now: float, offset: float) -> str:
    rows = [_EVENTS[event[0]].dump(event, offset) for event in events]
    return _write({"events": rows}, now + offset)


def read_events(text: str, now: float, offset: float) -> list[PaceEvent]:
    batch = json.loads(text)
    try:
        if isinstance(batch, list):
            rows = version_1.upgrade_events(batch)
        else:
            offset, rows = clock_offset(_written(batch), now + 1, offset), batch["events"]
        return [_EVENTS[row[0]].load(row, offset) for row in rows if row[0] in _EVENTS]
    except (LookupError, TypeError):
        raise ValueError("a batch of events is damaged") from None


def _write(content: dict[str, Any], written: float) -> str:
    return json.dumps({"version": PROTOCOL, "written": written, **content}, separators=(",", ":"))


def _written(content: Any) -> float:
    version = content.get("version") if isinstance(content, dict) else None
    if version != PROTOCOL:
        raise ValueError(f"it has format {version!r:.20}, and this release reads up to {PROTOCOL}")
    return float(NUMBER.load(content.get("written"), 0))
