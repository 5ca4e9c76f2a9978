"""The names, labels and help texts of the metrics. docs/metrics.md lists them for users."""

from __future__ import annotations

import math
from collections.abc import Mapping

from prometheus_client import Metric

from scrapy_pushback.core.public.status import Pace

_COUNTERS = {
    "downloads": "Downloads that ended, retries and redirects included.",
    "pages": "Downloads with a healthy answer.",
    "refusals": "Downloads that were blocked or told to slow down.",
    "bad_page_refusals": "Refusals that turned out to be the fault of their page.",
    "lost": "Requests that failed for good.",
    "decisions": "Decisions, by action and cause.",
}
_GAUGES = {
    "allowed_rate": "The requests a second that the pace allows.",
    "learned_limit": "The requests a second above which the site refused.",
    "concurrency": "The downloads that may be open at once.",
    "in_flight": "The downloads that are open.",
    "waiting": "The requests that wait for the scope.",
    "hold_seconds": "What remains of a hold.",
    "stopped": "1 while the scope's requests fail instead of waiting.",
    "bound": "1 for what sets the pace now.",
    "queued": "The requests that wait in the whole crawl.",
    "observed": "1 if the package only observes the crawl, and 0 if it sets the pace.",
}


class Families:
    """Builds one copy of all metrics."""

    def __init__(self, spider: str) -> None:
        self._spider = spider
        self._families = {
            name: Metric(f"pushback_{name}", documentation, kind)
            for kind, names in (("counter", _COUNTERS), ("gauge", _GAUGES))
            for name, documentation in names.items()
        }

    def add_crawl(self, queued: int | None, decisions: Mapping[tuple[str, str], int]) -> None:
        """A crawl that is only observed has no queue of ours, and so gives None."""
        self._add("observed", queued is None)
        if queued is not None:
            self._add("queued", queued)
        for (action, cause), count in decisions.items():
            self._add("decisions", count, action=action, cause=cause)

    def add_counts(self, scope: str, kind: str, values: Mapping[str, int]) -> None:
        for name in ("downloads", "pages", "refusals", "bad_page_refusals", "lost"):
            self._add(name, values[name], scope=scope, kind=kind)

    def add_pace(
        self, scope: str, kind: str, pace: Pace, limit: float | None, *, is_stopped: bool
    ) -> None:
        labels = {"scope": scope, "kind": kind}
        self._add("allowed_rate", 1 / pace.delay if pace.delay else math.inf, **labels)
        if limit:
            self._add("learned_limit", limit, **labels)
        self._add("concurrency", pace.concurrency, **labels)
        self._add("in_flight", pace.in_flight, **labels)
        self._add("waiting", pace.waiting, **labels)
        self._add("hold_seconds", pace.hold, **labels)
        self._add("stopped", is_stopped, **labels)
        self._add("bound", 1, bound=pace.bound, **labels)

    def metrics(self) -> list[Metric]:
        return list(self._families.values())

    def _add(self, name: str, value: float, **labels: str) -> None:
        family = self._families[name]
        suffix = "_total" if name in _COUNTERS else ""
        family.add_sample(family.name + suffix, {"spider": self._spider, **labels}, float(value))
