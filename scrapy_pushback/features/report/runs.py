"""The runs in decision logs, which of them belong together, and the time that they took."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

# After a run that closes for one of these reasons, a job has nothing left to resume.
_COMPLETE = ("finished", "incomplete")
# Logged times are rounded, so runs that follow each other at once may seem to overlap.
_LEAST_OVERLAP = 0.1


@dataclass(slots=True, eq=False)
class Run:
    began: float
    ended: float
    spider: str = ""
    reason: str | None = None
    """This is Scrapy's close reason, or None if the run is still going or was killed."""
    logs_lost: bool = False
    """Release 0.1 logged no `lost` decisions, so its drops stand in for them."""
    has_job: bool | None = None
    """This is None if the log doesn't say, as those of release 0.1 don't."""
    job_id: str = ""
    retries_lost: bool = False
    is_observed: bool = False
    """The package only watched the run, and decided nothing."""
    number: int = 0
    """Its place among its spider's runs, from 1."""

    pages: int = 0
    refused: int = 0
    losses: Counter[str] = field(default_factory=Counter)
    """The requests that this run lost, by cause. A later run may have fetched them."""
    waited: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds that its scopes waited, by what they waited for."""


class CrawlRuns:
    """The runs that share one piece of work: those of a resumed job, or a fleet's workers.

    Only these are ever added up. Most crawls are a single run.
    """

    def __init__(self, first: Run) -> None:
        self.runs = [first]
        self._ended = first.ended

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self._ended = max(self._ended, run.ended)

    def goes_on_in(self, run: Run) -> bool:
        last = self.runs[-1]
        may_be_one_job = False not in (last.has_job, run.has_job)
        is_another_job = last.job_id and run.job_id and last.job_id != run.job_id
        was_cut_short = last.reason not in _COMPLETE and not is_another_job
        is_resumed = may_be_one_job and (was_cut_short or run.retries_lost)
        return is_resumed or run.began < self._ended - _LEAST_OVERLAP

    @property
    def runs_with_open_losses(self) -> list[Run]:
        """A run with PUSHBACK_RETRY_LOST sent earlier losses again, and logged what it lost."""
        retry = max((index for index, run in enumerate(self.runs) if run.retries_lost), default=0)
        never_kept = [run for run in self.runs[:retry] if not run.has_job]
        return never_kept + self.runs[retry:]


def crawls_by_spider(runs: Iterable[Run]) -> dict[str, list[CrawlRuns]]:
    """Number each spider's runs and group them. Its crawl with the latest run comes last."""
    spiders: defaultdict[str, list[CrawlRuns]] = defaultdict(list)
    numbers: Counter[str] = Counter()
    latest: dict[tuple[str, bool], CrawlRuns] = {}
    for run in sorted(runs, key=lambda run: run.began):
        numbers[run.spider] += 1
        run.number = numbers[run.spider]
        crawl = latest.get((run.spider, run.is_observed))
        if crawl and crawl.goes_on_in(run):
            crawl.add(run)
        else:
            crawl = latest[run.spider, run.is_observed] = CrawlRuns(run)
            spiders[run.spider].append(crawl)
    for crawls in spiders.values():
        crawls.sort(key=lambda crawl: crawl.runs[-1].number)
    return dict(spiders)


class Timeline:
    """The time in which a crawl was running, without the breaks between its runs."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._starts: list[float] = []
        self._offsets: list[float] = []
        self.length = 0.0
        reached = -1.0
        for run in sorted(runs, key=lambda run: run.began):
            if run.began > reached:  # The runs of a fleet's workers overlap.
                self._starts.append(run.began)
                self._offsets.append(self.length)
                reached = run.began
            self.length += max(run.ended - reached, 0.0)
            reached = max(reached, run.ended)

    @property
    def restarts(self) -> list[float]:
        return self._offsets[1:]

    def elapsed(self, time: float) -> float:
        """Return the running time at a moment. Any moment in a break gives the same."""
        index = bisect_right(self._starts, time) - 1
        if index < 0:
            return 0.0
        end = self._offsets[index + 1] if index + 1 < len(self._offsets) else self.length
        return min(self._offsets[index] + time - self._starts[index], end)
