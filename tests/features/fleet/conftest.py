import asyncio
from contextlib import ExitStack

import pytest
from redis import Redis

from tests.features.fleet.virtual_redis import VirtualLink
from tests.support.crawling import Recorder, crawl
from tests.support.process import SPIDER, Run, wait_until
from tests.support.programs import require, running
from tests.support.site import closed_port

PASSWORD = "hunter2-secret"


class RedisServer:
    def __init__(self, directory, stack):
        self.port = closed_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = stack.enter_context(Redis.from_url(self.url, decode_responses=True))
        self._directory, self._stack = directory, stack
        self.start()

    def start(self):
        command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--requirepass", PASSWORD, "--save", "", "--dir", str(self._directory)]
        command += ["--logfile", "redis.log"]
        self.process = self._stack.enter_context(running(command, self.port))
        self._stack.callback(self.process.kill)  # a test may have suspended it

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis(tmp_path):
    with ExitStack() as stack:
        yield RedisServer(tmp_path, stack)


# A process takes seconds to start, so without this the first could finish alone.
_START_TOGETHER = """
import os, pathlib
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred
from scrapy.utils.asyncio import call_later

_start = Pages.start

async def start(self):
    pathlib.Path("ready").touch()
    while not os.path.exists("../go"):
        pause = Deferred()
        call_later(0.02, pause.callback, None)
        await maybe_deferred_to_future(pause)
    async for request in _start(self):
        yield request

Pages.start = start
"""


class Workers:
    """Worker processes. Each is told apart by the first part of its paths: /0/..., /1/..."""

    def __init__(self, directory, redis):
        self._directory, self._redis = directory, redis
        self.runs = []

    def add(self, site, pages, source=SPIDER, skew=0, **settings):
        number = len(self.runs)
        directory = self._directory / str(number)
        directory.mkdir()
        clock = f"import time\n_time = time.time\ntime.time = lambda: _time() + {skew}\n"
        settings = {"PUSHBACK_REDIS_URL": self._redis.url, "ROBOTSTXT_OBEY": True, **settings}
        urls = site.urls(pages, f"/{number}/")
        self.runs.append(Run(directory, urls, clock + source + _START_TOGETHER, **settings))
        return self.runs[-1]

    def go(self):
        for run in self.runs:
            ready = run.feed.with_name("ready")
            wait_until(lambda: ready.exists() or run.process.poll() is not None)  # noqa: B023
            assert ready.exists(), run.log
        (self._directory / "go").touch()

    def wait(self):
        for run in self.runs:
            assert "ERROR" not in run.wait().log, run.log
            assert PASSWORD not in run.log


@pytest.fixture
def workers(tmp_path, redis):
    workers = Workers(tmp_path, redis)
    yield workers
    for run in workers.runs:
        run.process.kill()
        run.process.wait()


def worker_of(hit):
    return int(hit.path.split("/")[1])


@pytest.fixture
def fleet(redis, web, monkeypatch):
    """Workers on the virtual clock. `await fleet(urls, urls)` gives their spiders."""
    link = VirtualLink(monkeypatch)

    async def run(*targets, spider=Recorder, **settings):
        settings = {"PUSHBACK_REDIS_URL": redis.url, "AUTOTHROTTLE_MAX_DELAY": 60, **settings}
        return await asyncio.gather(*(crawl(each, spider, **settings) for each in targets))

    run.link = link
    return run


def portions(site, workers, pages):
    """Return each worker's URLs."""
    return [site.urls(pages, f"/{number}/") for number in range(workers)]
