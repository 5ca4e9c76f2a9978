"""The parts that are scored from the server's log."""

from __future__ import annotations

import argparse
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.crawlers.job import PER_HOST, Job
from benchmarks.processes import Crawl, crawling
from benchmarks.results import Results
from benchmarks.scoring import score
from benchmarks.servers import Servers, serve
from benchmarks.sites import SITES, Site


def measure_limits(options: argparse.Namespace, results: Results) -> None:
    """Each crawler in turn crawls the sites side by side, for a fixed time."""
    sites = [SITES[name] for name in options.sites]
    for crawler in options.crawlers:
        _timed_crawls(crawler, sites, options, results)


def _timed_crawls(
    crawler: str, sites: Sequence[Site], options: argparse.Namespace, results: Results
) -> None:
    duration, logs = options.duration, results.logs("limits", crawler)
    with serve(sites, duration) as servers:
        jobs = {
            site.name: Job(crawler, [root], _plenty(site, duration), site.captcha, options.settings)
            for site, root in zip(sites, servers.roots, strict=True)
        }
        with crawling(jobs, logs) as crawls:
            _let_run(crawls, servers, duration)
        shutil.copy(servers.log, logs / "access.log")
        rows = {
            site.name: {
                "version": crawl.version,
                "duration": duration,
                "score": asdict(score(site, hits, duration)),
            }
            for site, crawl, hits in zip(sites, crawls, servers.hits(), strict=True)
        }
    results.update("limits", rows, crawler)


def _plenty(site: Site, duration: float) -> int:
    """More pages than even a crawler that ignores the limit gets through."""
    return math.ceil(PER_HOST / site.latency * (duration + 5))


def _let_run(crawls: Sequence[Crawl], servers: Servers, duration: float, hosts: int = 1) -> None:
    """Wait until `duration` after the last crawl's first request. Each has `hosts` addresses."""
    deadline = time.monotonic() + 60
    while True:
        hits = servers.hits()
        firsts = [
            min((found[0].arrival for found in hits[index : index + hosts] if found), default=None)
            for index in range(0, len(hits), hosts)
        ]
        if None not in firsts:
            break
        if time.monotonic() > deadline:
            raise RuntimeError(f"A crawler sent nothing. See {crawls[firsts.index(None)].log}")
        time.sleep(0.5)
    # A request is logged when it ends, hence the extra second.
    time.sleep(max(0, max(firsts) + duration + 1 - time.time()))
    for crawl in crawls:
        if crawl.process.poll() is not None:
            raise RuntimeError(f"A crawler stopped before its time. See {crawl.log}")
