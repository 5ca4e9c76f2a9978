"""Find how far a quota reaches that has no name.

It is taken for the whole host's, which is a guess. Once a page is served without it, it is
*narrow*: it binds only the kinds of request whose answers carry it.
"""

from __future__ import annotations

from collections import Counter

from scrapy_pushback.protocol.paths import templates_of

_MOST_TEMPLATES = 1000
_MOST_STORED = 20
# An unknown path is bound if this many more of its neighbours carry the quota than lack it.
_MAJORITY = 3


class UnnamedQuota:
    def __init__(self) -> None:
        self.is_narrow = False
        self.is_ever_missing = False
        self._carries: dict[tuple[str, str], bool] = {}
        """Whether it came with the answers to each method and template of a path."""
        self._carriers: list[tuple[str, str]] = []
        self._votes: Counter[str] = Counter()
        """For each section, and under "" for the host: the templates with it, less the others."""

    @property
    def carriers(self) -> list[list[str]]:
        """The first methods and templates that carried it, as they are stored."""
        return [list(key) for key in self._carriers]

    @property
    def has_one_carrier(self) -> bool:
        return len({template for _, template in self._carriers}) == 1

    def binds(self, method: str, path: str) -> bool:
        templates = templates_of(path)
        votes = self._votes.get(templates[0], self._votes[""])
        return self._carries.get((method, templates[-1]), votes >= _MAJORITY)

    def learn(self, method: str, path: str, *, carries: bool) -> bool:
        """Return whether this is news.

        A template that has carried the quota keeps it, since a cache may answer for it at times.
        """
        templates = templates_of(path)
        key = method, templates[-1]
        known = self._carries.get(key)
        if known or known == carries:
            return False
        self.is_ever_missing |= not carries
        if known is None and len(self._carries) >= _MOST_TEMPLATES:
            return False
        self._carries[key] = carries
        if carries and len(self._carriers) < _MOST_STORED:
            self._carriers.append(key)
        for place in ("", templates[0]):
            self._votes[place] += (1 if carries else -1) + (known is False)
        return True
