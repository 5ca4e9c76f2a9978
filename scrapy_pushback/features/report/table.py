"""The table of hosts that closes a crawl, and opens the summary of its log."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from scrapy_pushback.core.ledger.tally import TOP_SCOPES, Tally
from scrapy_pushback.features.report.words import bound_words, cause_words, counted, pace_words

TOP_HOSTS = TOP_SCOPES
HEADINGS = ("host", "pages", "refused", "lost", "final pace", "bound by")
_HOSTS_NAMED = 3
_CAUSES_NAMED = 5


class HostRow(NamedTuple):
    host: str
    pages: int
    refused: int
    lost: int
    gap: float
    bound: str | None
    """This is what the host waited for the longest."""
    setting: str | None
    stopped: str | None = None
    """This is why the host was stopped, if it has not served a page since."""

    def cells(self) -> tuple[str, ...]:
        counts = (f"{count:,}" for count in (self.pages, self.refused, self.lost))
        pace = pace_words(self.gap) if self.stopped is None else "STOPPED"
        return (self.host, *counts, pace, bound_words(self.bound))


def loss_lines(lost: int, causes: Iterable[tuple[str, int]]) -> list[str]:
    """Say how many requests were lost and why, given the causes with the commonest first."""
    if not lost:
        return []
    shown = list(islice(causes, _CAUSES_NAMED))
    lines = [f"{count:>8,}  {cause_words(cause)}" for cause, count in shown]
    if others := lost - sum(count for _, count in shown):
        lines.append(f"{others:>8,}  other causes")
    return [f"Lost {counted(lost, 'request')}:", *lines]


def stop_lines(stopped: int, reasons: Iterable[tuple[str, str]]) -> list[str]:
    lines = [f"Stopped {host}: {reason}" for host, reason in islice(reasons, TOP_HOSTS)]
    if stopped > len(lines):
        lines.append(f"Stopped {counted(stopped - len(lines), 'more host')}.")
    return lines


def closing_table(tally: Tally, rows: Sequence[HostRow], stopped: Mapping[str, str]) -> str:
    lines = [
        *loss_lines(tally.losses.total(), tally.losses.most_common()),
        *stop_lines(len(stopped), stopped.items()),
        "Top hosts:",
        *host_table(rows, len(tally.totals) + tally.dropped),
    ]
    return "\n".join(lines)


def host_table(rows: Sequence[HostRow], hosts: int) -> list[str]:
    lines = aligned([HEADINGS, *(row.cells() for row in rows)], figures=range(1, 5))
    if hosts > len(rows):
        lines.append(f"and {counted(hosts - len(rows), 'more host')}")
    return lines + bottlenecks(rows)


def aligned(rows: Sequence[Sequence[str]], figures: range) -> list[str]:
    """Return a table as text, with the columns of `figures` aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[column]) if column in figures else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def bottlenecks(rows: Iterable[HostRow]) -> list[str]:
    """Return a sentence for each setting that was what bound a host."""
    hosts: dict[str, list[str]] = {}
    for row in rows:
        if row.setting:
            hosts.setdefault(row.setting, []).append(row.host)
    return [f"{setting} set the pace of {_list_of(names)}." for setting, names in hosts.items()]


def _list_of(names: list[str]) -> str:
    return ", ".join(names[:_HOSTS_NAMED]) + (" and others" if len(names) > _HOSTS_NAMED else "")
