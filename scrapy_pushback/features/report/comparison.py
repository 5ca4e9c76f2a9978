"""Put runs side by side, and rank spiders by what they lose. Both reports show these rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import NamedTuple

from scrapy_pushback.features.report.runs import CrawlRuns, Run, Timeline
from scrapy_pushback.features.report.words import bound_words, cause_words, counted, duration

RUN_HEADINGS = (
    "run, began (UTC)",
    "mode",
    "pages",
    "time",
    "refused",
    "lost",
    "set the pace",
    "closed",
)
SPIDER_HEADINGS = ("spider", *RUN_HEADINGS[1:-1], "lost mostly to")
FIGURES = range(2, 6)
"""The columns of either table that hold numbers."""
OBSERVED = "In an observed run, scrapy-pushback only watched: its figures are the project's own."
RANKING = "Each spider's latest crawl, with the most lost requests first."
UNNAMED = "(no name)"


class Totals(NamedTuple):
    """What one run, or all runs of one crawl, came to."""

    last: Run
    pages: int
    seconds: float
    refused: int
    losses: Counter[str]
    bound: str | None

    @classmethod
    def of(cls, runs: list[Run], with_losses: list[Run]) -> Totals:
        losses: Counter[str] = Counter()
        waited: defaultdict[str, float] = defaultdict(float)
        for run in with_losses:
            losses.update(run.losses)
        for run in runs:
            for bound, seconds in run.waited.items():
                waited[bound] += seconds
        pages, refused = sum(run.pages for run in runs), sum(run.refused for run in runs)
        longest = max(waited, key=waited.__getitem__, default=None)
        return cls(runs[-1], pages, Timeline(runs).length, refused, losses, longest)

    @property
    def lost(self) -> int:
        return self.losses.total()

    def run_cells(self) -> tuple[str, ...]:
        run = self.last
        closed = "not yet, or killed" if run.reason is None else run.reason
        return (f"{run.number}. {utc(run.began)}", *self._cells(), closed)

    def spider_cells(self) -> tuple[str, ...]:
        cause = cause_words(self.losses.most_common(1)[0][0]) if self.lost else "-"
        name = self.last.spider or UNNAMED
        return (name if self.last.reason else f"{name} (not closed)", *self._cells(), cause)

    def _cells(self) -> tuple[str, ...]:
        return (
            "observed" if self.last.is_observed else "on",
            f"{self.pages:,}",
            duration(self.seconds),
            f"{self.refused:,}",
            f"{self.lost:,} ({_share(self.lost, self.pages)})" if self.lost else "0",
            bound_words(self.bound),
        )


def side_by_side(crawls: Iterable[CrawlRuns]) -> list[Totals]:
    """Return a row for each of a spider's runs, the oldest first."""
    runs = sorted((run for crawl in crawls for run in crawl.runs), key=lambda run: run.number)
    return [Totals.of([run], [run]) for run in runs]


def ranking(spiders: Mapping[str, list[CrawlRuns]]) -> list[Totals]:
    """Only the latest crawl counts, or a spider that runs often would seem to lose the most."""
    latest = (crawls[-1] for crawls in spiders.values())
    rows = (Totals.of(crawl.runs, crawl.runs_with_open_losses) for crawl in latest)
    return sorted(rows, key=lambda row: (-row.lost, -row.refused, row.last.spider))


def describe_ranking(rows: list[Totals]) -> str:
    losers, lost = sum(row.lost > 0 for row in rows), sum(row.lost for row in rows)
    spiders = counted(len(rows), "spider")
    if not lost:
        return f"None of {spiders} lost a request."
    return f"{losers:,} of {spiders} lost requests, {lost:,} in all."


def describe_details(runs: list[Run]) -> str:
    """Say which of the compared runs the rest of a report is about."""
    first, last = runs[0].number, runs[-1].number
    if first == last:
        return f"Run {first}"
    if last - first >= len(runs):  # A run in the other mode came between them.
        return f"Runs {', '.join(str(run.number) for run in runs)} together"
    return f"Runs {first} {'and' if len(runs) == 2 else 'to'} {last} together"


def utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M}"


def _share(lost: int, pages: int) -> str:
    """Rounding must not make a loss look like none, or a part look like all."""
    share = lost / (lost + pages)
    return "<1%" if share < 0.01 else f"{min(share, 0.99) if pages else share:.0%}"
