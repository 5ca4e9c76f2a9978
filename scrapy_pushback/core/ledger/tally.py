"""Count each scope's downloads, losses and waiting. Every figure that users see is read here.

A bad page fails through its own fault, so its refusals say nothing of the site's limits. That is
seldom known at its first failure, and a page that was thought bad may still be served. So each
refusal is counted as it comes, and is counted in `bad_pages` too once its page has ended badly.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.redirects import first_url
from scrapy_pushback.core.request.state import is_our_own
from scrapy_pushback.pacing.records import AtFault, Reaction
from scrapy_pushback.protocol.verdict import REFUSALS, Verdict

TOP_SCOPES = 10
"""The counts of this many scopes, the busiest, are kept even once their paces are forgotten."""
# Beyond this many refused pages that have yet to end, the oldest is taken to have ended.
_MAX_OPEN_PAGES = 50_000

Page = tuple[str, int]
"""The first URL of a fetch, and the hash of its body."""


@dataclass(slots=True)
class Counts:
    pages: int = 0
    refused: int = 0
    """This counts every block and "slow down", those of bad pages too."""
    other: int = 0
    """This counts redirects, errors, requests with no answer, and the package's own requests."""
    bad_pages: int = 0
    """How many refusals have turned out to be those of bad pages."""
    bad_page_times: list[float] = field(default_factory=list)
    """When each of those came. The totals, which last for the whole crawl, leave this empty."""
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


class _Refusal(NamedTuple):
    time: float
    scopes: tuple[str, ...]
    cause: str
    is_the_pages_fault: bool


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
        self._open_pages: OrderedDict[Page, list[_Refusal]] = OrderedDict()
        """The refusals of each page that has neither been served nor been lost as a bad page."""

    def follow(self) -> dict[str, Counts]:
        """Return a table that gets all further counts too. Its reader empties it as it reads."""
        self._tables.append(defaultdict(Counts))
        return self._tables[-1]

    def count_download(self, download: Download, reaction: Reaction) -> None:
        """Count a settled download. One that is settled again has its first count taken back."""
        answer, request = download.answer, download.request
        assert answer
        scopes = (download.route.scope, *download.route.extras)
        is_ours = (download.is_robots or download.is_control) and is_our_own(request)
        if download.overruled:
            self.count(scopes, download.overruled.verdict, -1, is_page=not is_ours)
        self.count(scopes, answer.verdict, is_page=not (is_ours or download.retry))
        if answer.verdict in REFUSALS and not is_our_own(request):
            # A page may run out of retries before control requests have cleared its host.
            fails_alone = reaction.repeats > 0 and not reaction.is_refusal
            is_bad_page = reaction.fault is AtFault.PAGE or download.is_bad_page or fails_alone
            self.page_refused(_page_of(download), scopes, answer.cause, is_bad_page=is_bad_page)
        elif self._open_pages and answer.verdict is Verdict.HEALTHY:
            self.page_served(_page_of(download))

    def count(
        self, scopes: Sequence[str], verdict: Verdict, amount: int = 1, *, is_page: bool = True
    ) -> None:
        self.downloads += amount
        for table in self._tables:
            for name in scopes:
                if verdict is Verdict.HEALTHY and is_page:
                    table[name].pages += amount
                elif verdict in REFUSALS:
                    table[name].refused += amount
                else:
                    table[name].other += amount

    def page_refused(
        self, page: Page, scopes: tuple[str, ...], cause: str, *, is_bad_page: bool = False
    ) -> None:
        refusal = _Refusal(clock.now(), scopes, cause, is_bad_page)
        self._open_pages.setdefault(page, []).append(refusal)
        if len(self._open_pages) > _MAX_OPEN_PAGES:
            self._count_if_bad(self._open_pages.popitem(last=False)[1])

    def page_served(self, page: Page) -> None:
        self._open_pages.pop(page, None)

    def blame_pages(self, is_bad_page: Callable[[str, str, list[float]], bool]) -> None:
        """Judge each unserved page in hindsight, by its scope, its last cause and the times."""
        for refusals in self._open_pages.values():
            last = refusals[-1]
            times = [each.time for each in refusals if each.cause == last.cause]
            if is_bad_page(last.scopes[0], last.cause, times):
                refusals[-1] = last._replace(is_the_pages_fault=True)

    def count_loss(self, scope: str, cause: str, url: str) -> None:
        # A URL does not tell requests with bodies apart, so those stay open until the close.
        page = (url, hash(b""))
        if self._count_if_bad(self._open_pages.get(page, [])):
            del self._open_pages[page]
        self.losses[cause] += 1
        for table in self._tables:
            table[scope].lost += 1

    def count_wait(self, scope: str, bound: str, seconds: float) -> None:
        for table in self._tables:
            waited = table[scope].waited
            waited[bound] = waited.get(bound, 0.0) + seconds

    def close(self) -> None:
        """End the pages that were refused and have not been served since."""
        while self._open_pages:
            self._count_if_bad(self._open_pages.popitem()[1])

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

    def _count_if_bad(self, refusals: list[_Refusal]) -> bool:
        """A forbidden page may have met the limiter too, and that 429 stays a refusal."""
        own_causes = {refusal.cause for refusal in refusals if refusal.is_the_pages_fault}
        for refusal in refusals:
            for name in refusal.scopes if refusal.cause in own_causes else ():
                if name in self.totals:  # Otherwise the refusal's own count has been dropped.
                    self.totals[name].bad_pages += 1
                for table in self._tables[1:]:
                    table[name].bad_pages += 1
                    table[name].bad_page_times.append(refusal.time)
        return bool(own_causes)


def _page_of(download: Download) -> Page:
    return first_url(download.request), hash(download.request.body)
