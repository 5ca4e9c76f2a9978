"""Run the benchmarks and print their tables. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import crawls, tables
from benchmarks.processes import CRAWLERS, ROOT
from benchmarks.results import Results
from benchmarks.sites import SITES

PARTS = {"limits": crawls.measure_limits}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name, choices in ("parts", PARTS), ("crawlers", CRAWLERS), ("sites", SITES):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--duration", type=int, default=120, help="seconds of each timed crawl")
    parser.add_argument("-s", dest="settings", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    options.settings = dict(setting.split("=", 1) for setting in options.settings)
    return options


def main() -> None:
    options = parse_options()
    results = Results(options.results)
    for part in options.parts:
        PARTS[part](options, results)
    print(tables.limits_table(results))


if __name__ == "__main__":
    main()
