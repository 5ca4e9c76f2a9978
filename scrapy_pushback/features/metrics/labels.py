"""Put the tally's counts under a bounded set of labels.

Prometheus keeps every series that it has ever seen. So a scope keeps its label for the whole
crawl, and once the labels are given out, all further scopes are added up by their kind.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from scrapy_pushback.core.ledger.tally import Counts
from scrapy_pushback.core.scopes.names import kind_of

FIRST_SCOPES = 100
"""This many scopes get a label just by being crawled."""
MAX_SCOPES = 200
"""The remaining labels are kept for scopes that refuse a request or name a wait."""
OTHERS = "(others)"


class Labels:
    def __init__(self) -> None:
        self.labelled: dict[str, Counter[str]] = {}
        """The values of each scope that has a label, by the name of the metric."""
        self._others: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def offer(self, scope: str, *, pushes_back: bool) -> None:
        """Give a scope a label, if one is left for it."""
        if len(self.labelled) < (MAX_SCOPES if pushes_back else FIRST_SCOPES):
            self.labelled.setdefault(scope, Counter())

    def add(self, scope: str, counts: Counts) -> None:
        if not (counts.downloads or counts.refused or counts.bad_pages or counts.lost):
            return  # It has only waited.
        self.offer(scope, pushes_back=counts.refused > 0)
        values = self.labelled[scope] if scope in self.labelled else self._others[kind_of(scope)]
        values.update(
            downloads=counts.downloads,
            refusals=counts.refused,
            bad_page_refusals=counts.bad_pages,
            lost=counts.lost,
        )
        # A page can be recounted as a refusal, but Prometheus takes any fall for a restart.
        values["true_pages"] += counts.pages
        values["pages"] = max(values["pages"], values["true_pages"])

    def rows(self) -> Iterator[tuple[str, str, Counter[str]]]:
        """Yield each label with its kind of scope and its values."""
        yield from ((name, kind_of(name), values) for name, values in self.labelled.items())
        yield from ((OTHERS, kind, values) for kind, values in self._others.items())
