"""The parts that measure the crawler's own process: its CPU, its memory and its exit."""

from __future__ import annotations

import argparse
import itertools
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.crawlers.job import Job
from benchmarks.processes import crawling, use_core
from benchmarks.results import Results
from benchmarks.servers import serve, serve_any_host
from benchmarks.sites import closed

CPU_PAGES = 3000
CPU_HOSTS = (1, 500)
SCALING_HOSTS = (1000, 10_000)
SCALING_PAGES_A_HOST = 2


def measure_cpu(options: argparse.Namespace, results: Results) -> None:
    """The two of a pair crawl at the same time, so that the machine's noise meets both."""

    def ratio(crawler: str, hosts: int, placings: list[tuple[int, int]]) -> float:
        crawlers, pages = [crawler, "autothrottle"], CPU_PAGES // hosts
        pairs = [
            _crawl_hosts(crawlers, hosts, pages, options, results, cores)
            for cores in placings * options.repeats
        ]
        return statistics.median(ours["cpu"] / stock["cpu"] for ours, stock in pairs)

    for hosts in CPU_HOSTS:
        row = {
            "ratio": ratio("pushback", hosts, [(0, 0)]),
            "observed": ratio("observed", hosts, [(0, 0)]),
            # The two swap cores, since one core may be slower than the other for minutes.
            "apart": ratio("pushback", hosts, [(0, 1), (1, 0)]),
        }
        results.update("cpu", {str(hosts): row})


def measure_scaling(options: argparse.Namespace, results: Results) -> None:
    def crawl(hosts: int) -> dict[str, Any]:
        return _crawl_hosts(["pushback"], hosts, SCALING_PAGES_A_HOST, options, results)[0]

    few, many = SCALING_HOSTS
    # Short crawls go on for as long as the long one, so that the machine's noise meets both.
    with ThreadPoolExecutor() as executor:
        long_crawl = executor.submit(crawl, many)
        small = [crawl(few)]
        while not long_crawl.done():
            small.append(crawl(few))
    large = long_crawl.result()
    row = {
        "few": statistics.mean(each["cpu_a_request"] for each in small),
        "many": large["cpu_a_request"],
        "pace_bytes": large["pace_bytes"],
    }
    results.update("scaling", row)


def _crawl_hosts(
    crawlers: Sequence[str],
    hosts: int,
    pages: int,
    options: argparse.Namespace,
    results: Results,
    cores: Sequence[int] = (0,),
) -> list[dict[str, Any]]:
    settings = {
        "TWISTED_DNS_RESOLVER": "benchmarks.crawlers.with_scrapy.LoopbackResolver",
        **options.settings,
    }
    # Scrapy keeps a connection to each host, and a process may often open only 1,024 files.
    with serve_any_host(keep_alive=hosts < min(SCALING_HOSTS)) as servers:
        roots = [f"http://host{number}.localhost:{servers.port}" for number in range(hosts)]
        jobs = {
            results.logs("cpu", crawler) / f"{hosts}.log": Job(
                crawler, roots, pages, settings=settings
            )
            for crawler in crawlers
        }
        with crawling(jobs) as crawls:
            for crawl, core in zip(crawls, itertools.cycle(cores)):
                use_core(core, crawl.process.pid)
            reports = [crawl.receive() for crawl in crawls]
    for crawl, report in zip(crawls, reports, strict=True):
        if len(report["delivered"]) != hosts * pages:
            raise RuntimeError(f"A crawl did not fetch every page. See {crawl.log}")
        report["cpu_a_request"] = report["cpu"] / (hosts * (pages + 1))  # with robots.txt
    return reports


def measure_exit(options: argparse.Namespace, results: Results) -> None:
    for name in "memory", "jobdir":
        times = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as directory:
                settings = {"JOBDIR": directory} if name == "jobdir" else {}
                times.append(_interrupt_hold(settings | options.settings, results))
        results.update("exit", {name: max(times)})


def _interrupt_hold(settings: dict[str, str], results: Results) -> float:
    """Return the seconds from Ctrl-C to the end of a process that is in an hour-long hold."""
    with serve([closed(retry_after=3600)]) as servers:
        job = Job("pushback", servers.roots, pages=100, settings=settings)
        with crawling({results.logs("exit") / "crawl.log": job}) as (crawl,):
            while not any(hit.retry_after for hit in servers.hits()[0]):
                crawl.check_running()
                time.sleep(0.1)
            time.sleep(1)
            crawl.check_running()
            interrupted = time.monotonic()
            crawl.process.send_signal(signal.SIGINT)
            crawl.process.wait(timeout=60)
            return time.monotonic() - interrupted
