"""Keep a limit that the user stated, such as 100 a minute and 5,000 a day.

No window of the stated length, wherever it starts, may hold more requests *as the server
sees them*. A request reaches the server some unknown time after it is sent, so it keeps its
place in the window for a margin longer than the window lasts. The first request on a new
connection can take longer than the margin to arrive, so it counts from its answer.

A window of a few seconds is also spread evenly, since many limiters allow no burst. A longer
one is spent at whatever pace the host otherwise allows, so that it slows no short crawl.

The limit may be edited while the server goes on counting. So a budget also keeps a *history* of
when it sent, from which a window of a new length is filled.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from scrapy_pushback.pacing.codec import COUNT, NUMBER, row, sequence
from scrapy_pushback.pacing.tuning import TUNING

UNCOUNTED = -1e9
"""The arrival that was assumed for a request that nobody knew of. See `Budget.correct`."""

_MARGIN_SHARE = 0.025
# All of these are in seconds.
_LONGEST_MARGIN = 60.0
_LONGEST_SPREAD = 10.0
# A window with more requests than this counts them in so many steps, which bounds its size.
_STEPS = 128
# Seconds by which a time may have moved on its way to Redis's clock and back.
_CLOCK_ERROR = 0.005
# The history may put a request later than it was sent, by up to this share of its age.
_HISTORY_ERROR = 1 / 8
_LEAST_HISTORY = 31 * 86_400
_THIN_EVERY = 16
_SAVED_HISTORY = row(sequence(COUNT), sequence(COUNT))
"""The milliseconds from each time to the next, and the counts."""
_SAVED_WINDOWS = sequence(row(COUNT, NUMBER, sequence(NUMBER), sequence(COUNT)))

_Counts = list[tuple[float, int]]
"""Times in rising order, each with a number of requests."""


class Rate(NamedTuple):
    requests: int
    seconds: float


@dataclass(slots=True)
class _SlidingWindow:
    rate: Rate
    expiries: list[float] = field(default_factory=list)
    """When requests leave the window, the earliest first."""
    counts: list[int] = field(default_factory=list)
    """How many leave at each of those times."""
    used: int = 0

    @property
    def step(self) -> float:
        """The seconds to which expiries are rounded, or 0 while they are kept exactly."""
        return self.rate.seconds / _STEPS if max(self.rate.requests, self.used) > _STEPS else 0.0

    @property
    def margin(self) -> float:
        return min(self.rate.seconds * _MARGIN_SHARE, _LONGEST_MARGIN)

    @property
    def entries(self) -> _Counts:
        return list(zip(self.expiries, self.counts, strict=True))

    def fill(self, entries: _Counts) -> None:
        self.expiries, self.counts = [each[0] for each in entries], [each[1] for each in entries]
        self.used = sum(self.counts)

    def due(self, requests: int = 1) -> float:
        """Return when it has room for that many requests, or is empty if it never has."""
        excess = self.used + min(requests, self.rate.requests) - 1 - self.rate.requests
        for expiry, count in zip(self.expiries, self.counts, strict=True):
            if excess < 0:
                break
            if (excess := excess - count) < 0:
                return expiry
        return 0.0

    def expiry(self, sent: float, arrived_by: float) -> float:
        seconds, step = self.rate.seconds, self.step
        moment = max(arrived_by, sent + self.margin) + seconds
        return math.ceil(moment / step) * step if step else moment

    def add(self, expiry: float, count: int = 1) -> None:
        index = bisect_left(self.expiries, expiry)
        if expiry not in self.expiries[index : index + 1]:
            self.expiries.insert(index, expiry)
            self.counts.insert(index, 0)
        self.counts[index] += count
        self.used += count

    def move(self, old: float, new: float) -> None:
        """Change when one request leaves. In a fleet, it may have been stored and read since."""
        slack = max(self.step, _CLOCK_ERROR)
        near = range(
            bisect_left(self.expiries, old - slack), bisect_right(self.expiries, old + slack)
        )
        if near:
            index = min(near, key=lambda each: abs(self.expiries[each] - old))
            self.used -= 1
            self.counts[index] -= 1
            if not self.counts[index]:
                del self.expiries[index], self.counts[index]
            self.add(new)
        elif new > old:
            self.add(new)

    def drop_expired(self, now: float) -> None:
        while self.expiries and self.expiries[0] <= now:
            del self.expiries[0]
            self.used -= self.counts.pop(0)

    def dump(self, shift: float) -> list[Any]:
        """Each worker of a fleet rounds on its own clock, so steps are merged on the stored one."""
        step = self.step
        steps: dict[float, tuple[float, int]] = {}
        for expiry, count in zip(self.expiries, self.counts, strict=True):
            key = round((expiry + shift) / step) if step else expiry
            steps[key] = (expiry + shift, count + steps.get(key, (0.0, 0))[1])
        return [
            *self.rate,
            [each[0] for each in steps.values()],
            [each[1] for each in steps.values()],
        ]


class Budget:
    def __init__(self, rates: Iterable[Rate]) -> None:
        self.windows = [_SlidingWindow(rate) for rate in rates]
        self.history: _Counts = []
        self.longest_window = max(window.rate.seconds for window in self.windows)
        """In seconds, of this limit or of any that it was edited from."""
        spread = (w.rate for w in self.windows if w.rate.seconds <= _LONGEST_SPREAD)
        self.spacing = max((s * (1 + _MARGIN_SHARE) / n for n, s in spread), default=0.0)
        self.next_send = 0.0

    @property
    def gap(self) -> float:
        """The mean gap that the spread and the spent windows allow."""
        spent = (w.rate.seconds / w.rate.requests for w in self.windows if w.due())
        return max([self.spacing, *spent])

    @property
    def renews_at(self) -> float:
        """When the windows next have room for a request. It is in the past if they have now."""
        return max(window.due() for window in self.windows)

    def due(self) -> float:
        return max(self.next_send, self.renews_at)

    def due_for(self, requests: int, unanswered: int, last_sent: float) -> float:
        """Return when the last of several requests may go, after some that are not counted yet."""
        first = max(self.next_send, last_sent + self.spacing)
        room = (window.due(requests + unanswered) for window in self.windows)
        return max(first + (requests - 1) * self.spacing, *room)

    def usage(self, now: float) -> list[tuple[int, int, float]]:
        """Return the requests in each window, the most that it may hold, and its seconds."""
        return [(sum(w.counts[bisect_right(w.expiries, now) :]), *w.rate) for w in self.windows]

    def is_unused(self, now: float) -> bool:
        return not any(w.expiries and w.expiries[-1] > now for w in self.windows)

    def spend(self, now: float, arrives_by: float = 0.0) -> None:
        """Count a request that is sent now, and that may take until `arrives_by` to arrive."""
        for window in self.windows:
            window.drop_expired(now)
            window.add(window.expiry(now, arrives_by))
        self.history.append((max(now, self.last_send), 1))
        if len(self.history) % _THIN_EVERY == 0:
            self.history = _thinned(self.history, max(self.longest_window, _LEAST_HISTORY))
        # Timers fire a little late. Without making up for it, a fast limit is never reached.
        slack = min(TUNING.timer_slack, self.spacing / 2)
        is_on_time = now - self.next_send <= slack
        self.next_send = (min(now, self.next_send) if is_on_time else now) + self.spacing

    def correct(self, sent: float, assumed: float, arrived_by: float) -> bool:
        """Replace the arrival that was assumed for a request. Return whether that mattered."""
        if assumed < UNCOUNTED / 2:  # Like any time, it may have been moved to another clock.
            next_send = self.next_send
            self.spend(sent, arrived_by)
            self.next_send = max(self.next_send, next_send)
            return True
        moves = [(w, w.expiry(sent, assumed), w.expiry(sent, arrived_by)) for w in self.windows]
        for window, old, new in moves:
            if old != new:
                window.move(old, new)
        return any(old != new for _, old, new in moves)

    def dump(self, shift: float = 0.0) -> dict[str, Any]:
        """Return what is spent, as JSON values with `shift` added to each time. It is stored."""
        times = [0, *(round((sent + shift) * 1000) for sent, _ in self.history)]
        return {
            "next_send": self.next_send + shift,
            "windows": [window.dump(shift) for window in self.windows],
            "history": [[b - a for a, b in pairwise(times)], [n for _, n in self.history]],
            "longest_window": self.longest_window,
        }

    def copy(self) -> Budget:
        copy = Budget(window.rate for window in self.windows)
        copy.merge(self)
        return copy

    @classmethod
    def from_saved(cls, saved: Any, shift: float = 0.0) -> Budget:
        """Return the budget that a `dump` describes. A damaged one raises ValueError."""
        windows = _read_windows(saved, shift)
        budget = cls(window.rate for window in windows)
        budget.windows = windows
        budget.next_send = NUMBER.load(saved.get("next_send"), 0) + shift
        budget.longest_window = NUMBER.load(saved.get("longest_window", budget.longest_window), 0)
        if "history" in saved:
            steps, counts = _SAVED_HISTORY.load(saved["history"], 0)
            times = (milliseconds / 1000 + shift for milliseconds in accumulate(steps))
            budget.history = list(zip(times, counts, strict=True))
        else:
            budget.history = _history_in(windows, budget.next_send)
        return budget

    def load(self, saved: Any, shift: float = 0.0) -> None:
        """Replace what is spent by a `dump`, with `shift` added to each time. ``{}`` empties it.

        A damaged form raises ValueError.
        """
        other = None if saved == {} else Budget.from_saved(saved, shift)
        self.windows = [_SlidingWindow(window.rate) for window in self.windows]
        self.history, self.next_send = [], 0.0
        if other:
            self.merge(other)

    def merge(self, other: Budget) -> None:
        """Take in another copy of the budget, which may know of more and have another limit."""
        by_length = {window.rate.seconds: window for window in other.windows}
        for window in self.windows:
            same = by_length.get(window.rate.seconds)
            entries = same.entries if same else other.entries_for(window.rate)
            window.fill(_fuller(window.entries, entries))
        self.history = _fuller(self.history, other.history)
        self.longest_window = max(self.longest_window, other.longest_window)
        is_alike = other.spacing == self.spacing
        next_send = other.next_send if is_alike else other.last_send + self.spacing
        self.next_send = max(self.next_send, next_send)

    @property
    def last_send(self) -> float:
        return self.history[-1][0] if self.history else 0.0

    def entries_for(self, rate: Rate) -> _Counts:
        """Return what a window of another length would hold."""
        empty = _SlidingWindow(rate)
        entries = ((empty.expiry(sent, 0.0), count) for sent, count in self.history)
        return [entry for entry in entries if entry[0] > self.last_send]


def _fuller(one: _Counts, other: _Counts) -> _Counts:
    """Return counts that have, after any moment, as many requests as the fuller of two has.

    The two are copies that have most of their requests in common, so they can't be added up.
    """
    if not one or one == other:
        return list(other)
    sides = [(*entry, side) for side, entries in enumerate((one, other)) for entry in entries]
    merged: _Counts = []
    totals, counted = [0, 0], 0
    for moment, entries in groupby(sorted(sides, reverse=True), key=lambda each: each[0]):
        for _, count, side in entries:
            totals[side] += count
        if max(totals) > counted:
            merged.append((moment, max(totals) - counted))
            counted = max(totals)
    return merged[::-1]


def _thinned(history: _Counts, longest: float) -> _Counts:
    """Count the requests of each step at the last of them. Steps double in length with age."""
    now = history[-1][0]
    steps: dict[tuple[int, int], tuple[float, int]] = {}
    for sent, count in history:
        if now - sent < longest + _LONGEST_MARGIN:
            power = math.floor(math.log2(max(now - sent, _CLOCK_ERROR) * _HISTORY_ERROR))
            key = power, math.floor(sent / 2.0**power)
            steps[key] = sent, count + steps.get(key, (0.0, 0))[1]
    return list(steps.values())


def _history_in(windows: list[_SlidingWindow], next_send: float) -> _Counts:
    """Release 0.2 kept no history. A rounded expiry can put a request after the last one sent."""
    history: _Counts = []
    for window in windows:
        length = window.rate.seconds + window.margin
        history = _fuller(history, [(min(e - length, next_send), n) for e, n in window.entries])
    return history


def _read_windows(saved: Any, shift: float) -> list[_SlidingWindow]:
    rows = _SAVED_WINDOWS.load(saved.get("windows") if isinstance(saved, dict) else None, 0)
    if not rows or not all(n > 0 and s > 0 and len(e) == len(c) for n, s, e, c in rows):
        raise ValueError("a budget's windows make no sense")
    return [
        _SlidingWindow(Rate(requests, seconds), [e + shift for e in expiries], counts, sum(counts))
        for requests, seconds, expiries, counts in rows
    ]
