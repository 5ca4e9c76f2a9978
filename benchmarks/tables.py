"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benchmarks.processes import CRAWLERS
from benchmarks.results import Results
from benchmarks.scoring import Score
from benchmarks.sites import SITES, Site


def limits_table(results: Results) -> str:
    stored = {name: rows for name in CRAWLERS if (rows := results.load("limits", name))}
    lines = []
    for site in SITES.values():
        scores = {
            crawler: Score(**rows[site.name]["score"])
            for crawler, rows in stored.items()
            if site.name in rows
        }
        if scores:
            refused = f"{site.most_refused:.0%}" if site.most_refused else "0"
            cells = [_cell(site, scores[name]) if name in scores else "" for name in stored]
            lines.append([site.title, f"{site.least_share:.0%} / {refused}", *cells])
    return _table(["Site", "Target", *(CRAWLERS[name] for name in stored)], lines)


def _cell(site: Site, score: Score) -> str:
    refused = f"{score.refused_share:.1%}" if score.refused else "0"
    early = f", {score.early:,} early" if score.early else ""
    return f"{_mark(not score.misses(site))} {score.share:.1%} / {refused}{early}"


def _mark(is_met: bool) -> str:
    return "✓" if is_met else "✗"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) if lines[1:] else ""
