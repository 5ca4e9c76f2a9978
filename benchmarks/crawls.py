"""The parts that are scored from the server's log."""

from __future__ import annotations

import argparse
import math
import os
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.crawlers.job import PER_HOST, Job
from benchmarks.processes import Crawl, crawling
from benchmarks.results import Results
from benchmarks.scoring import (
    account,
    count_early,
    is_refusal,
    mean_in_flight,
    peak_in_flight,
    score,
)
from benchmarks.servers import Servers, serve
from benchmarks.sites import FIVE_HOSTS, SITES, Site

FINITE_TIMEOUT = 300


def measure_limits(options: argparse.Namespace, results: Results) -> None:
    """Each crawler in turn crawls the sites side by side, for a fixed time."""
    sites = [SITES[name] for name in options.sites]
    for crawler in options.crawlers:
        waves = math.ceil(len(sites) / options.at_once)
        for wave in range(waves):
            _timed_crawls(crawler, sites[wave::waves], options, results)


def _timed_crawls(
    crawler: str, sites: Sequence[Site], options: argparse.Namespace, results: Results
) -> None:
    duration, logs = options.duration, results.logs("limits", crawler)
    with serve(sites, duration) as servers:
        jobs = {
            logs / f"{site.name}.log": Job(
                crawler,
                [root],
                _plenty(site, duration),
                site.captcha,
                queue_first=True,
                settings=options.settings,
            )
            for site, root in zip(sites, servers.roots, strict=True)
        }
        with crawling(jobs) as crawls:
            waited = {crawl: -crawl.cpu_wait() for crawl in crawls}
            _demote_hammering(sites, crawls, servers, duration)
            _let_run(crawls, servers, duration)
            for crawl in crawls:
                waited[crawl] += crawl.cpu_wait()
        log_lines = servers.log.read_text().splitlines(keepends=True)
        for site, address in zip(sites, servers.addresses, strict=True):
            own = (line for line in log_lines if line.startswith(f"{address} "))
            (logs / f"{site.name}.access.log").write_text("".join(own))
        rows = {
            site.name: {
                "version": crawl.version,
                "machine": _machine(),
                "duration": duration,
                "cpu_wait": waited[crawl] / duration,
                "score": asdict(score(site, hits, duration)),
            }
            for site, crawl, hits in zip(sites, crawls, servers.hits(), strict=True)
        }
    results.update("limits", rows, crawler)


def measure_five_hosts(options: argparse.Namespace, results: Results) -> None:
    """The crawlers run at the same time, each on five hosts of its own."""
    duration, hosts = options.duration, len(FIVE_HOSTS)
    shares = {
        crawler: slice(number * hosts, (number + 1) * hosts)
        for number, crawler in enumerate(options.crawlers)
    }
    pages = _plenty(SITES["open"], duration)
    with serve(FIVE_HOSTS * len(shares), duration) as servers:
        jobs = {
            results.logs("five-hosts", crawler) / "crawl.log": Job(
                crawler, servers.roots[own], pages, settings=options.settings
            )
            for crawler, own in shares.items()
        }
        with crawling(jobs) as crawls:
            _let_run(crawls, servers, duration, hosts)
        hits = servers.hits()
    for crawler, own in shares.items():
        start = min(found[0].arrival for found in hits[own] if found)
        in_flight = early = 0
        for site, found in zip(FIVE_HOSTS, hits[own], strict=True):
            early += count_early(site, [hit for hit in found if hit.arrival < start + duration])
            if site is SITES["open"]:
                in_flight += mean_in_flight(found, start, duration, most=PER_HOST)
        share = in_flight / (PER_HOST * FIVE_HOSTS.count(SITES["open"]))
        peak = max(map(peak_in_flight, hits[own]))
        results.update("five-hosts", {"share": share, "early": early, "peak": peak}, crawler)


def measure_finite(options: argparse.Namespace, results: Results) -> None:
    """This package crawls a list of URLs to its end on each site."""
    sites, duration = [SITES[name] for name in options.sites], options.duration / 3
    settings = {"CLOSESPIDER_TIMEOUT": FINITE_TIMEOUT, **options.settings}
    with serve(sites, duration) as servers:
        jobs = {
            results.logs("finite") / f"{site.name}.log": Job(
                "pushback",
                [root],
                math.ceil(site.allowed_in(duration)),
                site.captcha,
                settings=settings,
            )
            for site, root in zip(sites, servers.roots, strict=True)
        }
        with crawling(jobs) as crawls:
            reports = [crawl.receive() for crawl in crawls]
        rows = {
            site.name: {
                **account(site, job.paths(), hits, report["delivered"], report["failed"]),
                "refused": sum(is_refusal(site, hit) for hit in hits),
                "early": count_early(site, hits),
                "reason": report["reason"],
                "pace_bytes": report["pace_bytes"],
            }
            for site, job, hits, report in zip(
                sites, jobs.values(), servers.hits(), reports, strict=True
            )
        }
    results.update("finite", rows)


def _plenty(site: Site, duration: float) -> int:
    """More pages than even a crawler that ignores the limit gets through."""
    # nginx refuses at once, however slow the pages are, so a list can be used up much faster.
    seconds_a_page = min(site.latency, 0.03) if site.nginx else site.latency
    return math.ceil(PER_HOST / seconds_a_page * (duration + 5))


def _demote_hammering(
    sites: Sequence[Site], crawls: Sequence[Crawl], servers: Servers, duration: float
) -> None:
    """Let the crawls that send twice their limit have only the CPU that the others leave."""
    watched = min(duration, 8)
    time.sleep(watched)
    for site, crawl, hits in zip(sites, crawls, servers.hits(), strict=True):
        if len(hits) > 2 * max(site.rates) * watched:
            os.setpriority(os.PRIO_PROCESS, crawl.process.pid, 19)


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
        crawl.check_running()


def _machine() -> str:
    system = f"{platform.machine()} {platform.system()}"
    return f"{os.cpu_count()} cores of {system} with Python {platform.python_version()}"
