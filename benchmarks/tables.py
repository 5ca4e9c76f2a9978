"""The results as Markdown. A table with no results is the empty string."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from benchmarks.costs import SCALING_HOSTS
from benchmarks.generated import KINDS
from benchmarks.modelled import PATTERNS, SLOTS, THROTTLES
from benchmarks.processes import CRAWLERS
from benchmarks.results import Results
from benchmarks.scoring import Score
from benchmarks.sites import SITES, Site
from benchmarks.worlds import WORLDS

LEAST_FIVE_HOSTS_SHARE = 0.85
MOST_CPU_RATIO = 1.10
MOST_OBSERVING_RATIO = 1.10
MOST_SCALING_RATIO = 1.2
MOST_SCOPES_RATIO = 1.3
MOST_PACE_BYTES = 2048
MOST_EXIT_SECONDS = 2
MOST_CPU_WAIT = 0.2


def limits_table(results: Results) -> str:
    rows = []
    for site in SITES.values():
        if scores := results.scores(site):
            refused = f"{site.most_refused:.0%}" if site.most_refused else "0"
            cells = [_cell(site, name, results) if name in scores else "" for name in CRAWLERS]
            rows.append([site.title, f"{site.least_share:.0%} / {refused}", *cells])
    return as_markdown(["Site", "Target", *CRAWLERS.values()], rows)


def virtual_table(results: Results) -> str:
    stored, rows = [results.load("virtual", crawler) for crawler in THROTTLES], []
    for name, make in WORLDS.items():
        if any(name in each for each in stored):
            cells = [_virtual_cell(name, each[name]) if name in each else "" for each in stored]
            rows.append([make.__doc__, *cells])
    return as_markdown(["Site", *(CRAWLERS[crawler] for crawler in THROTTLES)], rows)


def _virtual_cell(name: str, row: dict[str, float]) -> str:
    refused = f"{row['refused']:.1%}" if row["refused"] else 0
    cell = f"{row['speed']:.0%} ({row['slowest']:.0%}) / {refused}"
    if row["lost"]:
        cell += f", **{row['lost']:,} of {row['pages']:,} lost**"
    return cell + f", {row['latency']:.2f} s a page" * (name == "small-server")


def generated_table(results: Results) -> str:
    stored, rows = [results.load("generated", crawler) for crawler in THROTTLES], []
    for kind in KINDS:
        if any(kind in each for each in stored):
            rows.append(
                [kind, *(_generated_cell(each[kind]) if kind in each else "" for each in stored)]
            )
    return as_markdown(["Generated sites", *(CRAWLERS[crawler] for crawler in THROTTLES)], rows)


def _generated_cell(row: dict[str, float]) -> str:
    figures = f"{row['speed']:.0%} ({row['tenth']:.0%}) / {row['refused']:.1%}"
    return f"{figures}; {row['losing']} of {row['sites']} lose pages"


def jobs_table(results: Results) -> str:
    return as_markdown(["Measure", "Result"], results.load("jobs").items())


def chaos_table(results: Results) -> str:
    counts = results.load("chaos").get("counts", {})
    return as_markdown(["What", "Count"], ([name, f"{n:,}"] for name, n in counts.items()))


def fleet_table(results: Results) -> str:
    heads = ["Site", "Workers", "Time", "Share of the limit (target)", "Refused (target)", "Early"]
    heads += ["Round trips a request", "Redis CPU a request", "Met"]
    return as_markdown(heads, results.load("fleet").values())


def finite_table(results: Results) -> str:
    stored, rows = results.load("finite"), []
    for site in SITES.values():
        if row := stored.get(site.name):
            counts = [row["fetched"], row["errback"], row["lost"]]
            is_met = row["reason"] == "finished" and not row["lost"] and not row["early"]
            ending = f"{_mark(is_met)} {row['reason']}"
            rows.append([site.title, sum(counts), *counts, row["refused"], row["early"], ending])
    return as_markdown(
        ["Site", "URLs", "Fetched", "Errback", "Lost", "Refused", "Early", "End"], rows
    )


def five_hosts_table(results: Results) -> str:
    rows = []
    for crawler, title in CRAWLERS.items():
        if row := results.load("five-hosts", crawler):
            share = f"{_mark(row['share'] >= LEAST_FIVE_HOSTS_SHARE)} {row['share']:.1%}"
            early = f"{_mark(not row['early'])} {row['early']:,}"
            rows.append([title, share, early, row["peak"]])
    share_head = f"Share of the 12 in flight (target {LEAST_FIVE_HOSTS_SHARE:.0%})"
    return as_markdown(["Crawler", share_head, "Early", "Most in flight on one host"], rows)


def costs_table(results: Results) -> str:
    rows = []

    def add(title: str, value: float, most: float, form: str, detail: str = "") -> None:
        measured = f"{_mark(value <= most)} {form.format(value)}{detail}"
        rows.append([title, form.format(most), measured])

    for hosts, row in results.load("cpu").items():
        title = f"CPU against AutoThrottle's, {hosts} host{'' if hosts == '1' else 's'}"
        add(title, row["ratio"], MOST_CPU_RATIO, "{:.2f} times")
        if "apart" in row:
            add(f"{title}, on separate cores", row["apart"], MOST_CPU_RATIO, "{:.2f} times")
        if "observed" in row:
            add(f"{title}, only observing", row["observed"], MOST_OBSERVING_RATIO, "{:.2f} times")
    if row := results.load("scaling"):
        few, many = SCALING_HOSTS
        title = f"CPU a request, {many:,} hosts against {few:,}"
        detail = _milliseconds(row["many"], row["few"])
        add(title, row["many"] / row["few"], MOST_SCALING_RATIO, "{:.2f} times", detail)
        add(f"A pace, mean of {many:,} hosts", row["pace_bytes"], MOST_PACE_BYTES, "{:,.0f} bytes")
    cases = {
        "slots": f"{SLOTS:,} download slots under one Crawl-delay, against none",
        "patterns": f"{PATTERNS:,} patterns in PUSHBACK_LIMITS, against none",
    }
    for case, row in results.load("scopes").items():
        title, ratio = f"CPU a request, {cases[case]}", row["many"] / row["plain"]
        detail = _milliseconds(row["many"], row["plain"])
        add(title, ratio, MOST_SCOPES_RATIO, "{:.2f} times", detail)
    if finite := results.load("finite"):
        largest = max(row["pace_bytes"] for row in finite.values())
        add("A pace, largest after the finite crawls", largest, MOST_PACE_BYTES, "{:,.0f} bytes")
    for name, seconds in results.load("exit").items():
        title = "Exit after Ctrl-C in an hour-long hold" + (", with JOBDIR" * (name == "jobdir"))
        add(title, seconds, MOST_EXIT_SECONDS, "{:.1f} s")
    return as_markdown(["Measure", "At most", "Measured"], rows)


def setup_line(results: Results) -> str:
    stored = {title: results.load("limits", name).values() for name, title in CRAWLERS.items()}
    rows = [row for some in stored.values() for row in some]
    if not rows:
        return ""
    versions, machines = (
        ", ".join(dict.fromkeys(row[key] for row in rows)) for key in ("version", "machine")
    )
    durations = " and ".join(f"{each:g}" for each in sorted({row["duration"] for row in rows}))
    line = f"Measured with {versions}, in crawls of {durations} s, on {machines}."
    if any(math.isnan(row["cpu_wait"]) for row in rows):
        return line
    waits = ", ".join(
        f"{title} {max(row['cpu_wait'] for row in some):.0%}"
        for title, some in stored.items()
        if some
    )
    return f"{line}\nThe most that a crawl waited for a CPU, as a share of its time: {waits}."


TABLES = {
    "generated": generated_table,
    "limits": limits_table,
    "virtual": virtual_table,
    "finite": finite_table,
    "five-hosts": five_hosts_table,
    "costs": costs_table,
    "jobs": jobs_table,
    "chaos": chaos_table,
    "fleet": fleet_table,
    "setup": setup_line,
}


def _cell(site: Site, crawler: str, results: Results) -> str:
    row = results.load("limits", crawler)[site.name]
    score, starved = Score(**row["score"]), " ‡" * (row["cpu_wait"] > MOST_CPU_WAIT)
    early = f", {score.early:,} early" if score.early else ""
    return f"{_mark(not score.misses(site))} {_figures(score)}{early}{starved}"


def _figures(score: Score) -> str:
    return f"{score.share:.1%} / {f'{score.refused_share:.1%}' if score.refused else 0}"


def _milliseconds(one: float, other: float) -> str:
    return f" ({one * 1000:.2f} ms a request against {other * 1000:.2f})"


def _mark(is_met: bool) -> str:
    return "✓" if is_met else "✗"


def as_markdown(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) if lines[1:] else ""
