"""Several workers on one site, through Redis or a state file. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from redis import Redis

from benchmarks.crawlers.job import PER_HOST, Job
from benchmarks.environments import find
from benchmarks.processes import crawling
from benchmarks.results import DIRECTORY, Results
from benchmarks.scoring import score
from benchmarks.servers import serve
from benchmarks.sites import SITES, Site
from benchmarks.tables import fleet_table

MOST_ROUND_TRIPS = 2
LOGS = DIRECTORY / "fleet"


@dataclass(frozen=True)
class Case:
    site: Site
    workers: int
    part_of_duration: float = 1.0
    has_redis: bool = True


_NGINX = replace(SITES["nginx-10"], least_share=0.85, most_refused=0.03)
CASES = {
    "crawl-delay": Case(Site("delay", "Crawl-delay 0.25", (4,), 0.9, crawl_delay=0.25), 3, 0.5),
    "nginx-10": Case(_NGINX, 4),
    "state-file": Case(_NGINX, 2, 0.5, has_redis=False),
    "quota": Case(replace(SITES["quota"], least_share=0.85), 3, 0.25),
    "open": Case(replace(SITES["open"], least_share=0.8), 4, 0.25),
}


@contextmanager
def redis_server() -> Iterator[tuple[str, Redis]]:
    program = find("redis-server", "redis-server")
    with tempfile.TemporaryDirectory() as directory:
        socket = Path(directory, "redis.sock")
        command = [program, "--port", "0", "--unixsocket", str(socket), "--save", ""]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            try:
                while not socket.exists():
                    if process.poll() is not None:
                        raise RuntimeError("Redis did not start")
                    time.sleep(0.05)
                with Redis(unix_socket_path=str(socket)) as client:
                    yield f"unix://{socket}", client
            finally:
                process.terminate()


def redis_usage(client: Redis) -> tuple[int, float]:
    """Return the script calls that Redis has counted, and the CPU seconds that it has used."""
    calls = client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)
    cpu = client.info("cpu")
    return calls, cpu["used_cpu_user"] + cpu["used_cpu_sys"]


def measure(name: str, case: Case, duration: float) -> list[str]:
    site, pages = case.site, round(max(case.site.rates) * PER_HOST * duration)
    with (
        serve([site]) as servers,
        redis_server() as (url, client),
        tempfile.TemporaryDirectory() as directory,
    ):
        settings = (
            {"PUSHBACK_REDIS_URL": url}
            if case.has_redis
            else {"PUSHBACK_STATE": f"{directory}/state"}
        )
        job = Job("pushback", servers.roots, pages, queue_first=True, settings=settings)
        logs = [LOGS / f"{name}-{number}.log" for number in range(case.workers)]
        with crawling(dict.fromkeys(logs, job)) as crawls:
            calls_before, cpu_before = redis_usage(client)
            time.sleep(duration + 2)
            calls, cpu = redis_usage(client)
            hits = servers.hits()[0]
            for crawl in crawls:
                crawl.check_running()
        shutil.copy(servers.log, LOGS / f"{name}-access.log")
    result = score(site, hits, duration)
    trips = (calls - calls_before) / len(hits)
    is_met = not result.misses(site) and trips <= MOST_ROUND_TRIPS
    return [
        site.title if case.has_redis else f"{site.title}; a state file and no Redis",
        str(case.workers),
        f"{duration:.0f} s",
        f"{result.share:.1%} ({site.least_share:.0%})",
        f"{result.refused_share:.1%} ({site.most_refused:.0%})",
        str(result.early),
        f"{trips:.2f}",
        f"{(cpu - cpu_before) / len(hits) * 1000:.2f} ms",
        "✓" if is_met else "✗",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--duration", type=int, default=120, help="seconds of the longest crawl")
    options = parser.parse_args()
    results = Results(DIRECTORY)
    for name in options.cases:
        case = CASES[name]
        row = measure(name, case, options.duration * case.part_of_duration)
        results.update("fleet", {name: row})
    print(fleet_table(results))


if __name__ == "__main__":
    main()
