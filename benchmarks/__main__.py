"""Run the benchmarks and print their tables. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from benchmarks import (
    chart,
    costs,
    crawls,
    generated,
    limiter_programs,
    modelled,
    publishing,
    tables,
)
from benchmarks.processes import CRAWLERS, python_for
from benchmarks.results import DIRECTORY, Results
from benchmarks.sites import GROUPS, SITES
from benchmarks.worlds import WORLDS

PARTS = {
    "limits": crawls.measure_limits,
    "five-hosts": crawls.measure_five_hosts,
    "finite": crawls.measure_finite,
    "cpu": costs.measure_cpu,
    "scaling": costs.measure_scaling,
    "exit": costs.measure_exit,
    "scopes": modelled.measure_scopes,
    "virtual": modelled.measure_worlds,
    "generated": generated.measure_generated,
}
PARTS_WITH_PEERS = {"limits", "five-hosts"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    lists = {"parts": PARTS, "crawlers": CRAWLERS, "sites": GROUPS | SITES, "worlds": WORLDS}
    for name, choices in lists.items():
        every = list(choices)
        add(
            f"--{name}",
            nargs="+",
            choices=every,
            default=every,
            metavar="NAME",
            help=", ".join(every),
        )
    add("--duration", type=positive, help="seconds of each timed crawl, in place of its own")
    add("--at-once", type=positive, help="the most timed crawls side by side")
    add("--together", action="store_true", help="run the crawlers side by side, not in turn")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="of the virtual crawls")
    add("--generated", type=positive, default=100, help="sites of each kind to generate")
    add("--first-seed", type=int, default=0, help="of the generated sites")
    add("--processes", type=positive, help="for the virtual crawls; by default one a core")
    add("--repeats", type=positive, default=3, help="runs of each cpu and exit measure")
    add(
        "-s",
        dest="settings",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a Scrapy setting",
    )
    add("--results", type=Path, default=DIRECTORY, help="a directory")
    add("--docs", action="store_true", help="run nothing, and put the kept results in docs/")
    options = parser.parse_args()
    options.settings = dict(options.settings)
    chosen = {name for each in options.sites for name in GROUPS.get(each, [each])}
    options.sites = [name for name in SITES if name in chosen]
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def measure(options: argparse.Namespace, results: Results) -> None:
    # An installation should fail now, not ten minutes in.
    if PARTS_WITH_PEERS.intersection(options.parts):
        for crawler in options.crawlers:
            python_for(crawler)
    if {"limits", "finite"}.intersection(options.parts):
        for program in filter(None, (SITES[name].program for name in options.sites)):
            limiter_programs.install(program)
    for part in options.parts:
        print(f"Measuring {part}", file=sys.stderr)
        began = time.monotonic()
        PARTS[part](options, results)
        print(f"Measured {part} in {time.monotonic() - began:.0f} s", file=sys.stderr)


def main() -> None:
    options = parse_options()
    results = Results(options.results)
    if options.docs:
        publishing.publish(results)
        return
    measure(options, results)
    for make in tables.TABLES.values():
        if text := make(results):
            print(f"\n{text}")
    if drawing := chart.draw(results):
        picture = results.directory / "chart.svg"
        picture.write_text(drawing)
        print(f"\nThe chart is {picture}")


if __name__ == "__main__":
    main()
