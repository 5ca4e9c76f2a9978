"""The evidence that sibling hosts, of one registrable domain or at one address, share a limiter.

Each may well have a limit of its own, and hosts that start together meet those together. So
being refused at the same time is not enough. One of two things has to show:

- Refusals that the hosts' own requests can hardly have caused make up half of the latest
  answers. Such a refusal is a host's first answer, or comes after a rest.
- The refusals go on although each host has had time to slow down, as they do while each
  host takes up what the others have given.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field

LEAST_REFUSALS = 3
# All of these are in seconds. Hosts have this long to slow down before their refusals count.
_SETTLING = 3.0
_FULL_MEASUREMENT = 8.0
LONGEST_MEASUREMENT = 60.0
# A host that is finding a limit of its own is refused less often than this.
_USUAL_SHARE = 0.1
# Before a full measurement, the evidence has to be this many times as strong.
_HASTE = 3
# A host that is served this often while its siblings are refused is outside their limit.
_PAGES_OF_AN_OUTSIDER = 20


@dataclass(slots=True)
class Siblings:
    """The answers of one domain's or one address's hosts, since one of them was refused."""

    since: float
    refused: set[str] = field(default_factory=set)
    pages: Counter[str] = field(default_factory=Counter)
    latest: deque[bool] = field(default_factory=lambda: deque(maxlen=2 * LEAST_REFUSALS))
    """True for each refusal that its host can't have caused, and False for each page."""
    late_pages: int = 0
    late_refusals: Counter[str] = field(default_factory=Counter)

    def accept(self, host: str, now: float) -> None:
        self.pages[host] += 1
        self.latest.append(False)
        self.late_pages += now > self.since + _SETTLING

    def refuse(self, host: str, now: float, *, is_unprovoked: bool, is_a_limit: bool) -> None:
        self.refused.add(host)
        if is_unprovoked:
            self.latest.append(True)
        if is_a_limit and now > self.since + _SETTLING:
            self.late_refusals[host] += 1

    def share_a_limiter(self, now: float, mistakes: int) -> bool:
        """Each earlier group of these hosts that was a mistake makes this harder to show."""
        if sum(self.latest) >= LEAST_REFUSALS + mistakes:
            return True
        refusals = self.late_refusals.total()
        haste = _HASTE if now < self.since + _FULL_MEASUREMENT else 1
        return (
            len(self.late_refusals) > haste
            and refusals > haste * LEAST_REFUSALS * 2**mistakes
            and refusals >= haste * _USUAL_SHARE * (refusals + self.late_pages)
        )

    def outsiders(self) -> set[str]:
        served = {host for host, pages in self.pages.items() if pages >= _PAGES_OF_AN_OUTSIDER}
        return served - self.refused

    def rate(self, now: float) -> float:
        """Return the requests a second that the limiter has accepted, or a guess if it is early."""
        outsiders = self.outsiders()
        pages = sum(pages for host, pages in self.pages.items() if host not in outsiders)
        return max(pages, LEAST_REFUSALS) / max(now - self.since, 1.0)
