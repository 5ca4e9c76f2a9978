"""Run each crawl in a process of its own."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.crawlers.job import Job
from benchmarks.environments import ROOT, python_with

CRAWLERS = {
    "pushback": "scrapy-pushback",
    "autothrottle": "AutoThrottle",
    "scrapling": "Scrapling",
    "crawlee": "Crawlee",
}
PEER_REQUIREMENTS = {"scrapling": "scrapling[fetchers]==0.5", "crawlee": "crawlee==1.11.0"}


def python_for(crawler: str) -> Path:
    """Return the crawler's interpreter. A peer is first installed in an environment of its own."""
    requirement = PEER_REQUIREMENTS.get(crawler)
    return python_with(crawler, requirement) if requirement else Path(sys.executable)


def use_core(number: int = 0, pid: int = 0) -> None:
    """Where the system allows it, put the processes whose CPU times are compared on one core.

    On a shared machine each core's speed varies by itself, by far more than what is measured.
    """
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(pid))
        os.sched_setaffinity(pid, {cores[number % len(cores)]})


class Crawl:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self.process = process
        self.log = log
        self.version = ""

    def send(self, message: object) -> None:
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def cpu_wait(self) -> float:
        """The seconds that it has spent waiting for a CPU. Only Linux tells."""
        path = Path(f"/proc/{self.process.pid}/schedstat")
        return int(path.read_text().split()[1]) / 1e9 if path.exists() else math.nan

    def demote(self) -> None:
        """Give it the lowest priority. On Linux each thread has its own."""
        threads = [int(path.name) for path in Path(f"/proc/{self.process.pid}/task").glob("*")]
        for thread in threads or [self.process.pid]:
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread, 19)

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"A crawler stopped before its time. See {self.log}")

    def receive(self) -> dict[str, Any]:
        """Wait for the next report: one when it is ready, and from Scrapy one when it closes."""
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"A crawler ended without a report. See {self.log}")
        return json.loads(line)


@contextmanager
def crawling(jobs: Mapping[Path, Job]) -> Iterator[list[Crawl]]:
    """Start the crawls together, once all are ready. The keys are the files that they log to."""
    with ExitStack() as stack:
        crawls = [stack.enter_context(_spawn(job, log)) for log, job in jobs.items()]
        for crawl, job in zip(crawls, jobs.values(), strict=True):
            crawl.send(asdict(job))
        for crawl in crawls:
            crawl.version = crawl.receive()["version"]
        for crawl in crawls:
            crawl.send("go")
        yield crawls


@contextmanager
def _spawn(job: Job, log: Path) -> Iterator[Crawl]:
    log.parent.mkdir(parents=True, exist_ok=True)
    library = job.crawler if job.crawler in PEER_REQUIREMENTS else "scrapy"
    # Niced, so that a crawler which hammers cannot delay the servers that measure it.
    command = [
        "nice",
        "-n",
        "5",
        python_for(job.crawler),
        "-m",
        f"benchmarks.crawlers.with_{library}",
    ]
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=ROOT, env=direct, stderr=errors, **pipes) as process,
    ):
        try:
            yield Crawl(process, log)
        finally:
            process.kill()
