"""The time, and how much of it our own event loop lost."""

from __future__ import annotations

import secrets
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

from scrapy.utils.asyncio import CallLaterResult, call_later

_EPOCH = time.time() - time.monotonic()
_HAS_BOOT_CLOCK = hasattr(time, "CLOCK_BOOTTIME")
# Seconds between two looks at the event loop, and the lateness that counts as a stall.
_TICK = 0.02
_LEAST_STALL = 0.01


def now() -> float:
    """Return seconds since the epoch, on a clock that never jumps."""
    return time.monotonic() + _EPOCH


def drift() -> float:
    """Return how far the wall clock is ahead of `now()`, as it is after the machine has slept."""
    return time.time() - now()


def uptime() -> tuple[str, float]:
    """Return the name of a clock that nobody can set, and its seconds.

    On Linux all processes have that clock in common until the machine is restarted, and it runs
    on while the machine sleeps. Elsewhere it is this process's own.
    """
    name = _boot_id()
    return name, time.clock_gettime(time.CLOCK_BOOTTIME) if _HAS_BOOT_CLOCK else time.monotonic()


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return secrets.token_hex(8)


class LagMonitor:
    """Notices stalls of the event loop by how late a timer fires."""

    def __init__(self) -> None:
        self._stalls: deque[tuple[float, float]] = deque(maxlen=256)
        self._timer: CallLaterResult | None = None
        self._last_tick = 0.0
        self.open_downloads = 0

    def watch(self) -> None:
        """Call at the start of a download. The timer runs only while one is open."""
        self.open_downloads += 1
        if self._timer is None:
            self._arm(now())

    def unwatch(self, began: float, ended: float) -> float:
        """Call at the end of a download. Return how long a stall may have held it up.

        That is a stall at its start, before the request was written, or at its end,
        with the answer waiting unread. One in between cost nothing.
        """
        self.open_downloads -= 1
        self._note_stall(ended)
        lag = 0.0
        for start, end in reversed(self._stalls):
            if end <= began:
                break
            if start <= began + _TICK or end >= ended - _TICK:
                lag += end - max(start, began)
        return lag

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _arm(self, moment: float) -> None:
        self._last_tick = moment
        self._timer = call_later(_TICK, self._tick)

    def _tick(self) -> None:
        moment = now()
        self._note_stall(moment)
        self._timer = None
        if self.open_downloads:
            self._arm(moment)

    def _note_stall(self, moment: float) -> None:
        start = self._last_tick
        if moment - start < _TICK + _LEAST_STALL:
            return
        if self._stalls and self._stalls[-1][1] >= start:
            start = self._stalls.pop()[0]
        self._stalls.append((start, moment))
