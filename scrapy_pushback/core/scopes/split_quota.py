"""Notice that one quota's name stands for a separate count for each resource.

Discord gives all channels the same bucket name, and counts each apart. It shows in the
remainders: one channel's answer reports a full quota, inside a window that another has drawn on.
A remainder that then falls by more than a resource's own requests shows that the guess was wrong.
"""

from __future__ import annotations

from typing import NamedTuple

from scrapy_pushback.protocol.quota_headers import Quota

# So many signs in a row change the guess. Each wrong split makes the next take more.
_SIGNS = 2
_CAUTION = 4
_MOST_RESOURCES = 1000


class Remainder(NamedTuple):
    account: str
    resource: str
    quota: Quota
    sent: float
    answered: float

    @property
    def lasts_until(self) -> float:
        """The earliest end of its window, allowing for a reset that was rounded up."""
        return self.sent + max(self.quota.seconds - 1, self.quota.seconds / 2)


class SplitQuota:
    def __init__(self) -> None:
        self.is_split = False
        self._fullest = 0.0
        self._latest: dict[tuple[str, str], Remainder] = {}
        """The last reading of each account and resource."""
        self._previous: Remainder | None = None
        self._signs = 0
        self._signs_to_split = _SIGNS

    def read(self, reading: Remainder, others_open: int) -> bool:
        """Return whether the guess has changed. The open requests may have been counted already."""
        key = reading.account, reading.resource
        last = self._latest.get(key)
        if last and reading.sent <= last.sent:
            return False
        if len(self._latest) >= _MOST_RESOURCES:
            del self._latest[next(iter(self._latest))]
        self._latest[key] = reading
        previous, self._previous = self._previous, reading
        left = reading.quota.requests
        self._fullest = max(self._fullest, left)
        if self.is_split:
            before = last.quota.requests if last else self._fullest + 1
            self._signs = self._signs + 1 if left < before - 1 - others_open else 0
        elif previous and _are_comparable(previous, reading):
            self._signs = self._signs + 1 if left == self._fullest > 0 else 0
        if self._signs < (_SIGNS if self.is_split else self._signs_to_split):
            return False
        if self.is_split:
            self._signs_to_split *= _CAUTION
        self.is_split, self._signs = not self.is_split, 0
        return True


def _are_comparable(first: Remainder, second: Remainder) -> bool:
    """Whether one shared count would have had to fall from the first to the second."""
    is_in_window = first.answered <= second.sent and second.answered < first.lasts_until
    return is_in_window and first.account == second.account and first.resource != second.resource
