"""Count each scope's downloads, losses and waiting. Every figure that users see is read here."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

TOP_SCOPES = 10
"""The counts of this many scopes, the busiest, are kept even once their paces are forgotten."""


@dataclass(slots=True)
class Counts:
    pages: int = 0
    refused: int = 0
    other: int = 0
    """This counts redirects, errors, requests with no answer, and the package's own requests."""
    lost: int = 0
    waited: dict[str, float] = field(default_factory=dict)
    """The seconds in which the scope had a request waiting, by what it waited for."""

    @property
    def downloads(self) -> int:
        return self.pages + self.refused + self.other

    @property
    def weight(self) -> float:
        """How busy the scope was. A second of waiting counts as much as a request."""
        return self.downloads + self.lost + sum(self.waited.values())

    @property
    def bound(self) -> str | None:
        """What the scope waited for the longest."""
        return max(self.waited, key=self.waited.__getitem__, default=None)


class Tally:
    def __init__(self) -> None:
        self.totals: defaultdict[str, Counts] = defaultdict(Counts)
        self.downloads = 0
        self.losses: Counter[str] = Counter()
        """The lost requests, by cause."""
        self.dropped = 0
        """How many scopes have been dropped from `totals`, to bound the crawl's memory."""
        self._tables = [self.totals]
        self._idle_weights: dict[str, float] = {}

    def follow(self) -> dict[str, Counts]:
        """Return a table that gets all further counts too. Its reader empties it as it reads."""
        self._tables.append(defaultdict(Counts))
        return self._tables[-1]

    def count_download(self, download: Download) -> None:
        """Count a settled download. One that is settled again has its first count taken back."""
        assert download.answer
        if download.overruled:
            self._add(download, download.overruled, -1)
        self._add(download, download.answer, 1)

    def count_loss(self, scope: str, cause: str) -> None:
        self.losses[cause] += 1
        for table in self._tables:
            table[scope].lost += 1

    def count_wait(self, scope: str, bound: str, seconds: float) -> None:
        for table in self._tables:
            waited = table[scope].waited
            waited[bound] = waited.get(bound, 0.0) + seconds

    def busiest(self) -> list[str]:
        return heapq.nlargest(TOP_SCOPES, self.totals, key=lambda name: self.totals[name].weight)

    def forget(self, scope: str) -> None:
        """Drop an idle scope's counts, unless it may still be among the busiest."""
        if scope not in self.totals:
            return
        idle = self._idle_weights
        idle[scope] = self.totals[scope].weight
        if len(idle) > TOP_SCOPES:
            lightest = min(idle, key=idle.__getitem__)
            # A scope whose weight has changed since it was forgotten is in use again.
            if idle.pop(lightest) == self.totals[lightest].weight:
                del self.totals[lightest]
                self.dropped += 1

    def _add(self, download: Download, answer: Answer, amount: int) -> None:
        route, verdict = download.route, answer.verdict
        is_ours = (download.is_robots or download.is_control) and is_our_own(download.request)
        self.downloads += amount
        for table in self._tables:
            for name in (route.scope, *route.extras):
                if verdict is Verdict.HEALTHY and not is_ours:
                    table[name].pages += amount
                elif verdict in REFUSALS:
                    table[name].refused += amount
                else:
                    table[name].other += amount
