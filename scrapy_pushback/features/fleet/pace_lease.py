"""One worker's side of the lease on one pace, and when to release it to the next worker."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field

from scrapy.utils.asyncio import CallLaterResult

from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.features.fleet.shared_pace import SharedPace
from scrapy_pushback.pacing.stops import stop_of

# All in seconds.
# A holder may go on sending for this long after its first request. With one request a lease,
# a fast host would be limited by how quickly the lease can go round.
_BURST = 0.01
# A request that is due has this long to get from the scheduler to the gate.
_USE_WITHIN = 0.05
# A lease is kept for about this long while its request waits for a later one. Without a
# bound, two slots that are named after each other's hosts would deadlock.
_KEEP_FOR_OTHER = 5.0
# The first answer is usually robots.txt. This leaves time to parse it, so that its delay
# reaches the next holder.
_ROBOTS_PARSE_TIME = 0.1
# Workers that wait for the same moment ask up to this much later, so that none is always first.
_ASK_JITTER = 0.004


@dataclass(eq=False)
class PaceLease:
    name: str
    pace: SharedPace
    is_extra: bool
    """Its scope is not a host or a slot, so the lease is never kept just to wait for its time."""
    ask_delay: float = 0.0
    waiting_scopes: set[str] = field(default_factory=set)
    """The main scopes of the requests that need this lease."""
    requested_at: float | None = None
    """Set while this worker is queued for the lease."""
    is_contested: bool = False
    """Another worker is queued for it."""
    is_needed: bool = False
    """A request of ours has asked for it since it was granted."""
    is_needed_again: bool = False
    """A request of ours has asked for it after our turn was over."""
    awaits_other: bool = False
    first_send: float | None = None
    download: Download | None = None
    """The last one that was sent under this lease."""
    due_since: float | None = None
    sends: int = 0
    parsed_by: float | None = None
    used_at: float = 0.0
    applied: int = 0
    """How many batches of events the pace has taken in since it was last saved."""
    saved_at: float = 0.0
    saved_waits: tuple[float, float] = (0.0, 0.0)
    timer: CallLaterResult | None = None

    def begin(self, now: float, *, is_contested: bool) -> None:
        self.requested_at = self.first_send = self.download = self.due_since = None
        self.is_contested, self.is_needed, self.awaits_other = is_contested, False, False
        self.is_needed_again = False
        self.used_at = self.saved_at = now
        self.applied = 0
        self.ask_delay = random.uniform(0, _ASK_JITTER)

    def due(self) -> float:
        budget = self.pace.budget()
        return max(self.pace.due(), budget.due()) if budget else self.pace.due()

    def use(self, download: Download) -> None:
        self.download, self.used_at = download, download.sent
        self.first_send = self.first_send or download.sent
        self.sends += 1

    def stop_awaiting(self) -> None:
        """The time that went into waiting for another lease is not time that went unused."""
        if self.awaits_other:
            self.awaits_other, self.due_since = False, None

    def allows_send(self, now: float) -> bool:
        return not self.is_contested or self.first_send is None or now < self.first_send + _BURST

    def ends_at(self, due: float, now: float) -> float:
        """Return when to release a contested lease, or when to ask this again."""
        if self.pace.probe:
            return math.inf
        if self.first_send is None or self.download is None:
            return self._unused_until(due, now)
        if self.is_extra:
            return now if due > self.first_send + _BURST else self.first_send + _BURST
        if self.download.is_open:
            # An answer that comes before the release is part of the saved state, and needs
            # no round trip of its own. Half the gap is left for the handover.
            gap = due - self.first_send if due < math.inf else self.pace.gap
            return self.first_send + max(_BURST, gap / 2)
        if self.sends == 1 and not self.pace.robots_delay and len(self.pace.last_wanted) > 1:
            self.parsed_by = self.parsed_by or now + _ROBOTS_PARSE_TIME
            return self.parsed_by
        return now if due > self.first_send + _BURST else self.first_send + _BURST

    def _unused_until(self, due: float, now: float) -> float:
        if not self.is_needed or stop_of(self.pace, now):
            return now
        if self.is_extra and due > now + _BURST:
            return now
        if due > now:
            self.due_since = None
            return due + _USE_WITHIN
        self.due_since = self.due_since or now
        if self.awaits_other:
            return self.due_since + _KEEP_FOR_OTHER * random.uniform(1, 2)
        return self.due_since + _USE_WITHIN

    @property
    def waits(self) -> tuple[float, float]:
        """What must be saved at once, because it must not be lost if this worker is killed."""
        return self.pace.held_until, self.pace.robots_delay

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = None
