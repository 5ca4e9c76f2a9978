"""Write the files in fixtures/ with the code of release 0.2. Nothing else may ever rewrite them.

    git worktree add ../released afe92bc
    PYTHONPATH=$(realpath ../released) python tests/released/v0_2/make_fixtures.py

It needs redis-server. The crawls run on that release's virtual clock, and each fixture is what a
SIGKILL would have left. times.json says when that was, and when the sites' waits end.
"""

import asyncio
import json
import shutil
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import sites

from tests.features.fleet.conftest import RedisServer
from tests.features.fleet.virtual_redis import VirtualLink
from tests.support.crawling import Crawl
from tests.support.virtual import Web

FIXTURES = Path(__file__).resolve().parent / "fixtures"


def kill_a_crawl(save, **settings):
    async def run():
        served = sites.serve_all(web, sites.scripts())
        running = Crawl([], sites.Learner, **sites.SETTINGS, **settings)
        while not (running.spider and running.spider.has_learned):
            await asyncio.sleep(0.1)
        await asyncio.sleep(40)
        save()
        to_wall = time.time() - time.monotonic()
        times = {
            "killed": time.time(),
            "hold_ends": served["held.example"].hits[0].time + to_wall + sites.HOLD,
            "quota_ends": served["quota.example"].hits[0].time + to_wall + 3600,
        }
        running.stop()
        await running
        return times

    with Web() as web:
        return web.run(run())


def dump_database(path, name):
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copytree(path.parent, Path(directory, "copy")) / path.name
        with closing(sqlite3.connect(copy)) as database:
            lines = list(database.iterdump())
            for pragma in ("application_id", "user_version"):
                (value,) = database.execute(f"PRAGMA {pragma}").fetchone()
                lines.append(f"PRAGMA {pragma} = {value};")
    (FIXTURES / name).write_text("\n".join(lines) + "\n")


def make_job_and_log(directory):
    log = directory / "decisions.jsonl"

    def save():
        dump_database(directory / "job/pushback.sqlite3", "job.sql")
        shutil.copy(log, FIXTURES)

    return kill_a_crawl(save, JOBDIR=directory / "job", PUSHBACK_LOG=str(log))


def make_state_file(directory):
    path = directory / "state/pushback.sqlite3"
    return kill_a_crawl(lambda: dump_database(path, "state.sql"), PUSHBACK_STATE=path)


def make_redis_keys(directory):
    def save():
        read = {"hash": redis.client.hgetall, "list": lambda key: redis.client.lrange(key, 0, -1)}
        kinds = {key: redis.client.type(key) for key in sorted(redis.client.keys())}
        keys = {key: read[kind](key) for key, kind in kinds.items() if kind in read}
        (FIXTURES / "redis.json").write_text(json.dumps(keys, indent=1) + "\n")

    with ExitStack() as stack:
        redis = RedisServer(directory, stack)
        VirtualLink(stack.enter_context(pytest.MonkeyPatch.context()))
        return kill_a_crawl(save, PUSHBACK_REDIS_URL=redis.url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        times = {
            "JOBDIR": make_job_and_log(Path(temporary)),
            "PUSHBACK_STATE": make_state_file(Path(temporary)),
            "PUSHBACK_REDIS_URL": make_redis_keys(Path(temporary)),
        }
    (FIXTURES / "times.json").write_text(json.dumps(times, indent=1) + "\n")
