"""Decision logs as one HTML page that runs no script and loads nothing.

The page is yielded in pieces, since it may list a million URLs. Everything that comes
from the log is escaped, and no URL becomes a link.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from itertools import groupby, islice
from operator import attrgetter

from scrapy_pushback.features.report import comparison
from scrapy_pushback.features.report.chart import Chart
from scrapy_pushback.features.report.history import Event, History
from scrapy_pushback.features.report.runs import Timeline
from scrapy_pushback.features.report.summary import (
    describe_runs,
    describe_skipped,
    how_to_retry,
    spider_name,
)
from scrapy_pushback.features.report.table import (
    HEADINGS,
    TOP_HOSTS,
    HostRow,
    bottlenecks,
    stop_lines,
)
from scrapy_pushback.features.report.words import bound_words, cause_words, counted, duration

MAX_CHARTS = 100
# A browser lays out nothing of a closed <details>, so a long list is split among several.
_ROWS_PER_FOLD = 1000
_ROWS_UNFOLDED = 20
_RUNS_PER_SPIDER = 10


def page(history: History) -> Iterator[str]:
    spiders = len(history.spiders)
    title = escape(counted(spiders, "spider") if spiders > 1 else spider_name(history))
    style = (
        files("scrapy_pushback.features.report").joinpath("page.css").read_text(encoding="utf-8")
    )
    yield (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}: crawl report</title><style>{style}</style></head><body>\n"
        f"<h1>{title}</h1>"
    )
    if spiders > 1:
        yield from _ranking(history)
    else:
        yield from _runs(history)
        yield from _details(history)
    yield "</body></html>\n"


def _ranking(history: History) -> Iterator[str]:
    rows = comparison.ranking(history.spiders)
    runs = [comparison.side_by_side(history.spiders[row.last.spider]) for row in rows]
    yield f'<p class="finding">{comparison.describe_ranking(rows)}{describe_skipped(history)}</p>'
    yield (
        f'<p class="note">{comparison.RANKING} For a spider\'s hosts, charts and lost URLs, '
        "add <code>--spider NAME</code>.</p>"
    )
    yield from _note_on_observing(row for each in runs for row in each)
    yield _open_comparison(comparison.SPIDER_HEADINGS)
    for index, row in enumerate(rows):
        yield _compared(row, row.spider_cells(), f"#spider-{index}" if runs[index][1:] else None)
    yield "</table>"
    if any(each[1:] for each in runs):
        yield "<h2>Spiders with several runs</h2>"
    for index, each in enumerate(runs):
        if each[1:]:
            name = escape(each[0].last.spider or comparison.UNNAMED)
            yield f'<section id="spider-{index}"><h3>{name}</h3>'
            if earlier := len(each[:-_RUNS_PER_SPIDER]):
                yield f'<p class="note">{counted(earlier, "earlier run")} left out.</p>'
            yield from _run_table(each[-_RUNS_PER_SPIDER:])
            yield "</section>\n"


def _runs(history: History) -> Iterator[str]:
    (crawls,) = history.spiders.values()
    rows = comparison.side_by_side(crawls)
    yield from _note_on_observing(rows)
    if len(rows) == 1:
        return
    if earlier := rows[:-_ROWS_UNFOLDED]:
        yield f"<details><summary>{counted(len(earlier), 'earlier run')}</summary>"
        yield from _run_table(earlier)
        yield "</details>"
    yield from _run_table(rows[-_ROWS_UNFOLDED:])
    if len(crawls) > 1:
        yield '<p class="note">For the details of another run, add <code>--run N</code>.</p>'
    yield f"<h2>{comparison.describe_details(history.runs)}</h2>"


def _note_on_observing(rows: Iterable[comparison.Totals]) -> Iterator[str]:
    if any(row.last.is_observed for row in rows):
        yield f'<p class="note">{comparison.OBSERVED}</p>'


def _run_table(rows: Iterable[comparison.Totals]) -> Iterator[str]:
    yield _open_comparison(comparison.RUN_HEADINGS)
    yield from (_compared(row, row.run_cells()) for row in rows)
    yield "</table>"


def _open_comparison(headings: Iterable[str]) -> str:
    return f'<table class="compared"><thead><tr><th>{"<th>".join(headings)}<tbody>'


def _compared(row: comparison.Totals, cells: Iterable[str], link: str | None = None) -> str:
    name, mode, pages, time, refused, lost, bound, last = map(escape, cells)
    name = f'<a href="{link}">{name}</a>' if link else name
    lost = f'<b class="lost">{lost}</b>' if row.lost else lost
    mode = f'<span class="{mode}">{mode}</span>'
    # A narrow window puts the last two cells under the figures, where a dash would mean nothing.
    words = ('<td class="none">-' if cell == "-" else f"<td>{cell}" for cell in (bound, last))
    return f"<tr><td>{'<td>'.join([name, mode, pages, time, refused, lost])}{''.join(words)}\n"


def _details(history: History) -> Iterator[str]:
    yield f'<p class="note">{escape(describe_runs(history))}</p>\n'
    yield from _losses(history)
    yield from _totals(history)
    yield from _findings(history)
    yield from _waiting(history)
    yield from _hosts(history)
    yield from _requests(history, "lost", "Lost requests")
    yield from _requests(history, "skipped", "Not fetched, and not lost")


def _losses(history: History) -> Iterator[str]:
    if not history.lost and not history.stopped:
        return
    yield '<section class="losses">'
    if history.lost:
        yield f'<h2>Lost <a href="#lost">{counted(history.lost, "request")}</a></h2><ul>'
        for cause, count in islice(history.causes("lost"), _ROWS_UNFOLDED):
            yield f"<li><b>{count:,}</b> {escape(cause_words(cause))}"
        yield "</ul>"
    for line in stop_lines(history.stopped, history.stops()):
        yield f"<p>{escape(line)}</p>"
    if history.lost and (advice := how_to_retry(history)):
        yield f'<p class="note">{advice}</p>'
    yield "</section>\n"


def _totals(history: History) -> Iterator[str]:
    totals = {
        "pages": history.pages,
        "refused": history.refused,
        "lost": history.lost,
        "hosts": history.host_count,
    }
    yield '<dl class="totals">'
    for name, count in totals.items():
        yield f"<div><dt>{name}</dt><dd>{count:,}</dd></div>"
    yield "</dl>\n"
    for sentence in bottlenecks(islice(history.hosts(), TOP_HOSTS)):
        yield f'<p class="finding">{escape(sentence)}</p>\n'


def _findings(history: History) -> Iterator[str]:
    index = -1
    for index, (host, findings) in enumerate(groupby(history.findings(), attrgetter("host"))):
        if index == 0:
            yield "<h2>What the crawl found</h2>"
        elif index == TOP_HOSTS:
            yield "<details><summary>More hosts</summary>"
        yield f"<h3>{escape(host)}</h3><ul>"
        for finding in findings:
            text = escape(finding.reason)
            yield f"<li><code>{text}</code>" if finding.cause == "setting" else f"<li>{text}"
        yield "</ul>\n"
    if index >= TOP_HOSTS:
        yield "</details>\n"


def _waiting(history: History) -> Iterator[str]:
    yield "<h2>Where the waiting went</h2>"
    waits = history.waits()
    if not waits:
        yield '<p class="note">No request was seen waiting for its host.</p>\n'
        return
    if history.scope_count > 1:
        yield '<p class="note">Added up over hosts and scopes, which wait side by side.</p>'
    total = sum(seconds for _, seconds in waits)
    yield '<div class="waits">'
    for bound, seconds in waits:
        yield (
            f"<span>{escape(bound_words(bound))}</span>"
            f'<svg aria-hidden="true"><rect width="{seconds / total:.1%}" height="100%"/></svg>'
            f"<span>{duration(seconds)}</span><b>{seconds / total:.0%}</b>"
        )
    yield "</div>\n"


def _hosts(history: History) -> Iterator[str]:
    rows, timeline = history.hosts(), Timeline(history.runs)
    charted = list(islice(rows, MAX_CHARTS))
    if charted:
        yield "<h2>Hosts</h2>"
    if len(charted) > 1:
        yield from _host_table(charted[:TOP_HOSTS], linked=True)
    for index, row in enumerate(charted):
        host, pages, refused, lost, pace, _ = map(escape, row.cells())
        waits = (
            f"{duration(time)} on {bound_words(bound)}" for bound, time in history.waits(row.host)
        )
        stop = f'<p class="stopped">Stopped: {escape(row.stopped)}</p>' if row.stopped else ""
        waited = escape(", ".join(islice(waits, 4)))
        yield (
            f'<section id="host-{index}"><h3>{host}</h3>{stop}<p class="note">Pages {pages} · '
            f"refused {refused} · lost {lost} · final pace {pace}</p>"
        )
        for past in islice(history.events(row.host, "stop"), 0 if row.stopped else 1):
            yield f'<p class="finding">Stopped for a time: {escape(past.reason)}</p>'
        yield Chart(history, timeline, row.host).html()
        yield f'<p class="note">Spent {waited}.</p></section>\n' if waited else "</section>\n"
    if history.scope_count > MAX_CHARTS:
        yield '<p class="note">To chart one of the other hosts, add <code>--host NAME</code>.</p>'
    for first in range(MAX_CHARTS, history.scope_count, _ROWS_PER_FOLD):
        last = min(first + _ROWS_PER_FOLD, history.scope_count)
        yield f"<details><summary>Hosts {first + 1:,} to {last:,}</summary>"
        yield from _host_table(islice(rows, _ROWS_PER_FOLD))
        yield "</details>\n"


def _host_table(rows: Iterable[HostRow], *, linked: bool = False) -> Iterator[str]:
    yield f'<div class="scroll"><table><tr><th>{"<th>".join(HEADINGS)}'
    for index, row in enumerate(rows):
        host, *cells = map(escape, row.cells())
        name = f'<a href="#host-{index}">{host}</a>' if linked else host
        yield (
            "<tr>" if row.stopped is None else f'<tr class="stopped" title="{escape(row.stopped)}">'
        )
        yield f"<td>{name}<td>{'<td>'.join(cells)}\n"
    yield "</table></div>"


def _requests(history: History, action: str, heading: str) -> Iterator[str]:
    requests = history.requests(action)
    for index, (cause, count) in enumerate(history.causes(action)):
        if index == 0:
            yield f'<h2 id="{action}">{heading}</h2>'
        for first in range(0, count, _ROWS_PER_FOLD):
            size = min(_ROWS_PER_FOLD, count - first)
            part = f"{first + 1:,} to {first + size:,} of " if size < count else ""
            yield (
                f"<details{' open' if count <= _ROWS_UNFOLDED else ''}><summary>"
                f"<b>{escape(cause_words(cause))}</b> {part}{counted(count, 'URL')}</summary><ul>"
            )
            yield from map(_request, islice(requests, size))
            yield "</ul></details>\n"


def _request(event: Event) -> str:
    return f"<li><code>{escape(event.url or event.host)}</code> {escape(event.reason)}\n"
