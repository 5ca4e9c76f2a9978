"""The parts that run on the virtual clock, so that they need no quiet machine."""

from __future__ import annotations

import argparse
import itertools
import logging
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from scrapy import Request
from scrapy.exceptions import CloseSpider

from benchmarks.processes import use_core
from benchmarks.results import Results
from benchmarks.worlds import WORLDS
from tests.support.crawling import Recorder, crawl
from tests.support.score import BUDGET, STOCK, pages, score
from tests.support.virtual import Web

THROTTLES = {"pushback": {}, "autothrottle": STOCK}
SLOTS = 10_000
PATTERNS = 1000
MOST_CPU_SECONDS = 90
"""A cost is measured on the part of its crawl that was done by then."""


def measure_worlds(options: argparse.Namespace, results: Results) -> None:
    crawlers = [crawler for crawler in options.crawlers if crawler in THROTTLES]
    with ProcessPoolExecutor(options.processes) as pool:
        runs = {
            (name, crawler): [
                pool.submit(rate, name, seed, THROTTLES[crawler] | options.settings)
                for seed in options.seeds
            ]
            for name, crawler in itertools.product(options.worlds, crawlers)
        }
        for (name, crawler), futures in runs.items():
            row = summarise([future.result() for future in futures])
            results.update("virtual", {name: row}, crawler)
            figures = ", ".join(f"{key} {value:.3g}" for key, value in row.items())
            print(f"{name}, {crawler}: {figures}", file=sys.stderr)


def rate(name: str, seed: int, settings: dict) -> dict[str, float]:
    logging.disable()
    with Web(f"{name}/{seed}") as web:
        world = WORLDS[name]()
        result = web.run(score(web, world, **settings))
    return {
        "speed": result.speed,
        "refused": result.refused,
        "lost": result.lost,
        "pages": len(world.urls) - len(world.broken),
        "latency": result.latency,
    }


def summarise(runs: list[dict[str, float]]) -> dict[str, float]:
    medians = "speed", "refused", "latency"
    return {
        **{key: statistics.median(run[key] for run in runs) for key in medians},
        **{key: sum(run[key] for run in runs) for key in ("lost", "pages")},
        "slowest": min(run["speed"] for run in runs),
        "seeds": len(runs),
    }


def measure_scopes(options: argparse.Namespace, results: Results) -> None:
    """Each case runs beside its plain one, so that the machine's noise meets both."""
    for case in _slots, _patterns:
        with ProcessPoolExecutor(2, initializer=use_core) as pool:
            many, plain = pool.map(_cpu_a_page, [case] * 2, [True, False], [options.settings] * 2)
        results.update("scopes", {case.__name__.strip("_"): {"many": many, "plain": plain}})


def _slots(web: Web, is_many: bool) -> tuple[list, dict]:
    web.serve(host="shop.example.com", robots="User-agent: *\nCrawl-delay: 1")
    urls = pages(SLOTS)
    return [Request(url, meta={"download_slot": url} if is_many else {}) for url in urls], {}


def _patterns(web: Web, is_many: bool) -> tuple[list, dict]:
    """Every pattern is in use, and each request matches three."""
    urls, patterns = [], []
    for number in range(PATTERNS // 4):
        host = f"api.site{number}.com"
        web.serve(host=host)
        urls += pages(8, host, "/search/") + pages(8, host, "/items/")
        patterns += [f"*.site{number}.com", host, f"{host}/search", f"{host}/items"]
    return urls, {"PUSHBACK_LIMITS": dict.fromkeys(patterns, "100/second")} if is_many else {}


class _Timed(Recorder):
    pages = 0

    def parse(self, response):
        self.pages += 1
        if time.process_time() > MOST_CPU_SECONDS:
            raise CloseSpider("too_costly")


def _cpu_a_page(case, is_many: bool, settings: dict) -> float:
    logging.disable()
    # The scorer's budget also turns off some of Scrapy's own work, which a real crawl has.
    kept = ("CONCURRENT_REQUESTS", "AUTOTHROTTLE", "ROBOTSTXT")
    usual = {key: value for key, value in BUDGET.items() if key.startswith(kept)}
    with Web() as web:
        targets, own = case(web, is_many)
        web.run(crawl())  # so that imports are not counted
        began = time.process_time()
        spider = web.run(crawl(targets, _Timed, **usual | own | settings))
    if spider.stats["finish_reason"] == "finished" and spider.pages != len(targets):
        raise RuntimeError(f"A crawl fetched {spider.pages} of {len(targets)} pages")
    return (time.process_time() - began) / spider.pages
