"""Write the files in fixtures/ with the code of release 0.1. Nothing else may ever rewrite them.

    git worktree add ../released bad0248
    PYTHONPATH=$(realpath ../released) python tests/released/make_fixtures.py

It needs redis-server. Each later release has a folder of its own, such as v0_2/.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from redis import Redis
from scrapy.crawler import CrawlerProcess
from scrapy.utils.asyncio import call_later

HERE = Path(__file__).resolve().parent
FIXTURES = HERE / "fixtures"
# The released tree has a `tests` package too, and that one lacks shop.py.
sys.path.insert(0, str(HERE))

import shop  # noqa: E402


class Refusing:
    """The sites as they were when the fixtures were made."""

    tokens, filled = 2.0, 0.0

    def site(self, url):
        if url.startswith(shop.API):
            now = time.time()
            self.tokens = min(2.0, self.tokens + (now - self.filled) * shop.API_RATE)
            self.filled = now
            if self.tokens < 1:
                return 429, {}
            self.tokens -= 1
        return {
            "/flaky": (500, {}),
            "/blocked": (403, {}),
            "/moved": (302, {"Location": "/limited"}),
            "/limited": (429, {"Retry-After": str(shop.HOLD)}),
        }.get(url.removeprefix(shop.SHOP), (200, {}))


class Killed(Refusing, shop.Shop):
    def opened(self):
        self.state = getattr(self, "state", {})

    def decided(self, decision):
        if decision.action == "hold":
            # A fleet's worker saves a pace every five seconds.
            call_later(6, os.kill, os.getpid(), signal.SIGKILL)


class Recorded(shop.Pages):
    targets = [f"{shop.SHOP}/{path}" for path in ("a", "flaky", "moved")]

    def site(self, url):
        if url.endswith("/flaky") and [hit for _, hit in self.hits].count(url) == 1:
            return 500, {}
        return (302, {"Location": "/b"}) if url.endswith("/moved") else (200, {})


def crawl(spider, settings):
    settings = {
        **shop.SETTINGS,
        "DOWNLOAD_HANDLERS": {"http": shop.Handler},
        "CONCURRENT_REQUESTS_PER_DOMAIN": 1,
        "RETRY_PRIORITY_ADJUST": -50,
        "LOG_LEVEL": "WARNING",
        **json.loads(settings),
    }
    process = CrawlerProcess(settings)
    process.crawl(globals()[spider])
    process.start()


def run(spider, **settings):
    subprocess.run([sys.executable, HERE / "make_fixtures.py", spider, json.dumps(settings)])


def make_job_and_log():
    run("Killed", JOBDIR="job", PUSHBACK_LOG="decisions.jsonl")
    with closing(sqlite3.connect("job/pushback.sqlite3")) as store:
        (version,) = store.execute("PRAGMA user_version").fetchone()
        lines = [*store.iterdump(), f"PRAGMA user_version = {version};\n"]
    (FIXTURES / "job.sql").write_text("\n".join(lines))
    shutil.copy("decisions.jsonl", FIXTURES)


def make_recording():
    run("Recorded", PUSHBACK_REPLAY="auto", HTTPCACHE_DIR=str(FIXTURES / "httpcache"))


def make_redis_keys():
    path = Path("redis.sock").resolve()
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--logfile", "redis.log"]
    with subprocess.Popen(command) as server:
        try:
            time.sleep(1)
            run("Killed", PUSHBACK_REDIS_URL=f"unix://{path}")
            with Redis(unix_socket_path=str(path), decode_responses=True) as redis:
                keys = {key: redis.hgetall(key) for key in sorted(redis.keys("*:pace:*"))}
        finally:
            server.kill()
    (FIXTURES / "redis.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        crawl(*sys.argv[1:])
    else:
        shutil.rmtree(FIXTURES, ignore_errors=True)
        FIXTURES.mkdir()
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            make_job_and_log()
            make_recording()
            make_redis_keys()
