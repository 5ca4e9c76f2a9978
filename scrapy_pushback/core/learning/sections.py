"""Notice that only one section of a site, such as /search, is refusing requests.

If a host's limiter counted all requests, its refusals would fall on each section as often
as that section is asked for. Several in a row on a section that gets a small share of the
requests therefore point to a limiter of that section's own.

Each account's answers are counted apart. Several slots may each have an address of their own,
and so a limiter, so the count begins again whenever an answer comes from another slot.
"""

from __future__ import annotations

from dataclasses import dataclass

from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.names import account_label_in, scope_name
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.paths import section_of
from scrapy_pushback.protocol.verdict import Answer

# A section gets a scope when chance would explain its refusals less often than this.
_CHANCE = 0.02
_LEAST_REFUSALS = 3
_LEAST_OTHER_PAGES = 8


@dataclass(slots=True)
class RefusedSection:
    """A host's answers since its refusals began to fall on one section alone."""

    section: str
    since: float
    slot: str
    refused: int = 1
    accepted: int = 0
    accepted_elsewhere: int = 0
    control_failed: bool = False
    """One of its pages that had been served was refused as well."""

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


class Sections:
    def __init__(self, crawl: Crawl) -> None:
        self._crawl = crawl
        self._refused: dict[str, RefusedSection] = {}
        crawl.hooks.forgotten.append(lambda name: self._refused.pop(name, None))

    def accepted(self, download: Download) -> None:
        route = download.route
        refused = self._refused.get(route.account or route.host)
        if refused and refused.slot != route.scope:
            del self._refused[route.account or route.host]
        elif refused:
            refused.accept(section_of(urlparse_cached(download.request).path))

    def refused(self, download: Download, answer: Answer, now: float) -> None:
        if download.failed_at is not None or download.is_stand_in:
            return
        route, section = download.route, section_of(urlparse_cached(download.request).path)
        client = route.account or route.host
        refused = self._refused.get(client)
        if refused is None or (refused.section, refused.slot) != (section, route.scope):
            if not download.is_control:
                self._refused[client] = RefusedSection(section, now, route.scope)
            return
        # A control request is chosen from the failing section, so chance had no part in that.
        refused.refused += not download.is_control
        refused.control_failed |= download.is_control
        # A section that has never been served may simply be forbidden or broken.
        was_served = refused.accepted or refused.control_failed
        if refused.has_own_limiter and (was_served or answer.names_the_rate):
            self._limit(download, answer, self._refused.pop(client), now)

    def _limit(
        self, download: Download, answer: Answer, refused: RefusedSection, now: float
    ) -> None:
        crawl, route = self._crawl, download.route
        path = scope_name(route.host, "path", refused.section)
        if crawl.scopes.rules.get(f"path {path}"):
            return
        name = path + account_label_in(route.account)
        for mistaken in filter(None, (route.scope, route.account)):
            crawl.scopes[mistaken].forget_limit()
        crawl.scopes[name].seed(refused.rate(now), answer.cause, now)
        crawl.router.set_rule(f"path {path}", answer.cause)
        reason = "only this path is refused, so it gets a limit of its own"
        crawl.decisions.announce(name, Step(Action.SCOPE, "path_limit", reason), download.request)
