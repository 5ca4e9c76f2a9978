"""Notice that only one section of a site, such as /search, is refusing requests.

If a host's limiter counted all requests, its refusals would fall on each section as often
as that section is asked for. Several in a row on a section that gets a small share of the
requests therefore point to a limiter of that section's own.
"""

from __future__ import annotations

from dataclasses import dataclass

# A section gets a scope when chance would explain its refusals less often than this.
_CHANCE = 0.02
_LEAST_REFUSALS = 3
_LEAST_OTHER_PAGES = 8


@dataclass(slots=True)
class RefusedSection:
    """A host's answers since its refusals began to fall on one section alone."""

    section: str
    since: float
    refused: int = 1
    accepted: int = 0
    accepted_elsewhere: int = 0

    def accept(self, section: str) -> None:
        if section == self.section:
            self.accepted += 1
        else:
            self.accepted_elsewhere += 1

    @property
    def has_own_limiter(self) -> bool:
        if self.refused < _LEAST_REFUSALS or self.accepted_elsewhere < _LEAST_OTHER_PAGES:
            return False
        here = self.refused + self.accepted
        # The first refusal only chose the section, so it is no evidence.
        return (here / (here + self.accepted_elsewhere)) ** (self.refused - 1) < _CHANCE

    def rate(self, now: float) -> float:
        """Return the requests a second that the section has accepted."""
        return max(self.accepted, 1) / max(now - self.since, 1.0)
