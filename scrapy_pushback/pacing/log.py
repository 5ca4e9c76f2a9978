"""The latest requests that reached a scope's server: when each was sent, and how it fared."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

# A window that holds more requests than this can't be seen whole, and is paced as a plain rate.
LONGEST = 1024
OPEN, ACCEPTED = 0, 1
REPEAT = 128
_FIRST_FAILURE = 2
# A server can invent any number of statuses. Those beyond this many share one code.
_MOST_SIGNATURES = 16
_NO_CODE = 255
# Seconds by which a time may have moved on its way to Redis's clock and back.
_CLOCK_ERROR = 0.05


@dataclass(slots=True)
class Log:
    """Three columns, which take ten bytes a request."""

    times: array[float] = field(default_factory=lambda: array("d"))
    outcomes: bytearray = field(default_factory=bytearray)
    """`OPEN`, `ACCEPTED`, or the code of the signature with which the request failed."""
    levels: bytearray = field(default_factory=bytearray)
    """The open requests, itself included. `REPEAT` is added if its page had failed alike before."""
    signatures: tuple[str, ...] = ()
    changed_at: float = 0.0
    """When the host's limit last fell, or 0 if it never has."""

    @property
    def valid_since(self) -> float:
        """Earlier answers are no evidence of the present limit.

        Those of a run before the machine last started have times below 0.
        """
        return self.changed_at or -math.inf

    def add(self, now: float) -> None:
        if len(self.times) >= LONGEST:
            self._delete(slice(LONGEST // 16))
        # A page's loads are logged when their answers come, which may be out of order.
        index = bisect_right(self.times, now)
        self.times.insert(index, now)
        self.outcomes.insert(index, OPEN)
        self.levels.insert(index, 0)

    def settle(
        self, sent: float, level: int, signature: str | None = None, *, is_repeat: bool = False
    ) -> None:
        """Note that a request was accepted, or else the way in which it failed."""
        if signature and signature not in self.signatures:
            self.signatures = (*self.signatures, signature)[:_MOST_SIGNATURES]
        if (index := self.find(sent)) is not None:
            self.outcomes[index] = self.code(signature) if signature else ACCEPTED
            self.levels[index] = min(level, REPEAT - 1) + REPEAT * is_repeat

    def discard(self, sent: float) -> bool:
        """Leave out an open request whose answer says nothing of a limiter, if it is there."""
        index = self.find(sent)
        if index is None or self.outcomes[index] != OPEN:
            return False
        self._delete(slice(index, index + 1))
        return True

    def excuse(self, since: float, signature: str, *, is_sure: bool = True) -> None:
        """Count such failures since then as accepted, or in doubt leave them out."""
        code = self.code(signature)
        for index in reversed(range(bisect_left(self.times, since), len(self.times))):
            if self.outcomes[index] == code and is_sure:
                self.outcomes[index] = ACCEPTED
            elif self.outcomes[index] == code:
                self._delete(slice(index, index + 1))

    def take_back_fall(self, signature: str, ended: float) -> None:
        """Leave out the refusals of a fall that has ended, and count the earlier answers again."""
        code, first = self.code(signature), bisect_left(self.times, self.changed_at)
        for index in reversed(range(first, bisect_left(self.times, ended))):
            if self.outcomes[index] == code:
                self._delete(slice(index, index + 1))
        self.changed_at = 0.0

    def merge_failures(self, since: float, signature: str) -> None:
        """Put all failures since then down to one cause, as when a ban answers in its own way."""
        for index in range(bisect_left(self.times, since), len(self.times)):
            if self.outcomes[index] > ACCEPTED:
                self.outcomes[index] = self.code(signature)

    def extend(self, other: Log) -> None:
        """Add the answered requests of another log, unless they are in this one."""
        known = set(self.times)
        for sent, outcome, level in zip(other.times, other.outcomes, other.levels, strict=True):
            if outcome not in {OPEN, _NO_CODE} and sent not in known:
                is_failure = outcome >= _FIRST_FAILURE
                self.add(sent)
                signature = other.signatures[outcome - _FIRST_FAILURE] if is_failure else None
                self.settle(sent, level % REPEAT, signature, is_repeat=level >= REPEAT)

    def between(self, since: float, until: float) -> Log:
        """Return the log as it was at `until`, had the limit changed at `since`."""
        end = bisect_left(self.times, until)
        columns = self.times[:end], self.outcomes[:end], self.levels[:end]
        changed_at = since if since > self.valid_since else self.changed_at
        return Log(*columns, self.signatures, changed_at)

    def code(self, signature: str) -> int:
        known = signature in self.signatures
        return _FIRST_FAILURE + self.signatures.index(signature) if known else _NO_CODE

    def find(self, sent: float) -> int | None:
        """Return the index of the request that was sent at that time, if it is still there."""
        times, after = self.times, bisect_left(self.times, sent)
        if after < len(times) and times[after] == sent:
            # Of several that were sent in one tick of the clock, an open one is meant.
            first_open = self.outcomes.find(OPEN, after)
            return first_open if first_open >= 0 and times[first_open] == sent else after
        near = (i for i in (after - 1, after) if 0 <= i < len(times))
        best = min(near, key=lambda index: abs(times[index] - sent), default=None)
        return best if best is not None and abs(times[best] - sent) < _CLOCK_ERROR else None

    def count_since(self, moment: float, refusal: str) -> int:
        """Count the requests since then, except those that failed like `refusal`."""
        first = bisect_left(self.times, moment)
        return len(self.times) - first - self.outcomes.count(self.code(refusal), first)

    def nth_latest(self, number: int, refusal: str) -> float | None:
        """Return when that request was sent, leaving out those that failed like `refusal`."""
        code, skipped = self.code(refusal), 0
        while (index := len(self.times) - number - skipped) >= 0:
            if (found := self.outcomes.count(code, index)) == skipped:
                return self.times[index]
            skipped = found
        return None

    def _delete(self, part: slice) -> None:
        del self.times[part], self.outcomes[part], self.levels[part]
