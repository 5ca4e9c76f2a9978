"""Decision logs in a screenful of text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter

from scrapy_pushback.features.report import comparison
from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.runs import Timeline
from scrapy_pushback.features.report.table import (
    TOP_HOSTS,
    aligned,
    host_table,
    loss_lines,
    stop_lines,
)
from scrapy_pushback.features.report.words import bound_words, cause_words, counted, duration

_URLS_SHOWN = 5
_ROWS_SHOWN = 20


def summary(history: History) -> Iterator[str]:
    if len(history.spiders) > 1:
        yield from _ranking(history)
        return
    (crawls,) = history.spiders.values()
    if len(rows := comparison.side_by_side(crawls)) > 1:
        if earlier := len(rows[:-_ROWS_SHOWN]):
            yield f"{counted(earlier, 'earlier run')} left out; -o report.html lists all."
        cells = [row.run_cells() for row in rows[-_ROWS_SHOWN:]]
        yield from aligned([comparison.RUN_HEADINGS, *cells], comparison.FIGURES)
        others = " (--run N shows another)" if len(crawls) > 1 else ""
        yield f"\n{comparison.describe_details(history.runs)}{others}:"
    yield from _details(history)


def _ranking(history: History) -> Iterator[str]:
    rows = comparison.ranking(history.spiders)
    yield f"{comparison.describe_ranking(rows)}{describe_skipped(history)}"
    yield f"{comparison.RANKING}\n"
    cells = [row.spider_cells() for row in rows[:_ROWS_SHOWN]]
    yield from aligned([comparison.SPIDER_HEADINGS, *cells], comparison.FIGURES)
    if more := len(rows) - len(cells):
        yield f"and {counted(more, 'more spider')}; -o report.html lists all"
    yield "\nFor a spider's runs, hosts and lost URLs, add --spider NAME."


def _details(history: History) -> Iterator[str]:
    if history.lost or history.stopped:
        yield from _losses(history)
        yield ""
    yield f"{spider_name(history)}: {describe_runs(history)}"
    yield (
        f"{counted(history.pages, 'page')} from {counted(history.host_count, 'host')}, "
        f"{history.refused:,} refused, {history.lost:,} lost."
    )
    if history.scope_count:
        yield ""
        yield from host_table(list(islice(history.hosts(), TOP_HOSTS)), history.scope_count)
    yield from _findings(history)
    if waits := history.waits():
        yield "\nWhere the waiting went:"
        total = sum(seconds for _, seconds in waits)
        for bound, seconds in waits:
            yield f"{seconds / total:6.0%}  {bound_words(bound)} ({duration(seconds)})"
    if skipped := list(history.causes("skipped")):
        yield "\nNot fetched, and not lost:"
        yield from (f"{count:>6,}  {cause_words(cause)}" for cause, count in skipped)


def _findings(history: History) -> Iterator[str]:
    for index, (host, findings) in enumerate(groupby(history.findings(), attrgetter("host"))):
        if index == TOP_HOSTS:
            yield "and more hosts; -o report.html lists all"
            break
        yield f"\n{host}:"
        yield from (f"  {finding.reason}" for finding in findings)


def _losses(history: History) -> Iterator[str]:
    yield from loss_lines(history.lost, history.causes("lost"))
    yield from stop_lines(history.stopped, history.stops())
    if not history.lost:
        return
    is_cut = history.lost > _URLS_SHOWN
    yield "Some of the lost URLs (-o report.html lists all):" if is_cut else "The lost URLs:"
    for lost in islice(history.requests("lost"), _URLS_SHOWN):
        yield f"  {lost.url or lost.host}  {lost.reason}"
    if advice := how_to_retry(history):
        yield advice


def how_to_retry(history: History) -> str | None:
    run = history.runs[-1]
    if run.is_observed or not run.logs_lost:
        return None
    if run.has_job:
        return "To fetch them again, run the job with -s PUSHBACK_RETRY_LOST=1."
    return "With JOBDIR set, a crawl keeps what it loses, and -s PUSHBACK_RETRY_LOST=1 fetches it."


def spider_name(history: History) -> str:
    return history.runs[0].spider or "A crawl"


def describe_runs(history: History) -> str:
    runs = history.runs
    length, reason = duration(Timeline(runs).length), runs[-1].reason
    return (
        f"{counted(len(runs), 'observed run' if runs[0].is_observed else 'run')} of {length}"
        f"{' in all' if len(runs) > 1 else ''}, from {comparison.utc(runs[0].began)} UTC. "
        f"{'Still running, or killed.' if reason is None else f'Closed: {reason}.'}"
        f"{describe_skipped(history)}"
    )


def describe_skipped(history: History) -> str:
    lines = history.skipped
    return f" Skipped {counted(lines, 'torn or unknown line')}." if lines else ""
