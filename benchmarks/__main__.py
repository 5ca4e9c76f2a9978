"""Run the benchmarks and print their tables. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from benchmarks import chart, costs, crawls, tables
from benchmarks.processes import CRAWLERS, ROOT, python_for
from benchmarks.results import Results
from benchmarks.sites import SITES

PARTS = {
    "limits": crawls.measure_limits,
    "five-hosts": crawls.measure_five_hosts,
    "finite": crawls.measure_finite,
    "cpu": costs.measure_cpu,
    "scaling": costs.measure_scaling,
    "exit": costs.measure_exit,
}
PARTS_WITH_PEERS = {"limits", "five-hosts"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for name, choices in ("parts", PARTS), ("crawlers", CRAWLERS), ("sites", SITES):
        every = list(choices)
        add(
            f"--{name}",
            nargs="+",
            choices=every,
            default=every,
            metavar="NAME",
            help=", ".join(every),
        )
    add("--duration", type=positive, default=120, help="seconds of each timed crawl")
    add("--at-once", type=positive, default=len(SITES), help="timed crawls side by side")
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
    add("--results", type=Path, default=ROOT / "benchmarks" / "results", help="a directory")
    add("--docs", action="store_true", help="run nothing, and put the kept results in docs/")
    options = parser.parse_args()
    options.settings = dict(options.settings)
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def measure(options: argparse.Namespace, results: Results) -> None:
    if PARTS_WITH_PEERS.intersection(options.parts):
        for crawler in options.crawlers:
            python_for(crawler)  # an installation should fail now, not ten minutes in
    for part in options.parts:
        print(f"Measuring {part}", file=sys.stderr)
        began = time.monotonic()
        PARTS[part](options, results)
        print(f"Measured {part} in {time.monotonic() - began:.0f} s", file=sys.stderr)


def main() -> None:
    options = parse_options()
    results = Results(options.results)
    if options.docs:
        page = ROOT / "docs" / "benchmarks.md"
        page.write_text(tables.fill(page.read_text("utf-8"), results), "utf-8")
        picture = page.with_suffix(".svg")
    else:
        measure(options, results)
        picture = results.directory / "chart.svg"
    for make in tables.TABLES.values():
        if text := make(results):
            print(f"\n{text}")
    if drawing := chart.draw(results):
        picture.write_text(drawing)
        print(f"\nThe chart is {picture}")


if __name__ == "__main__":
    main()
