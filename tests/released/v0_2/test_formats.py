"""What release 0.2.0 stored still opens, whole, and still binds.

Each crawl here begins a second after the kill, on sites that now accept everything. So whatever
it waits for, it has from the fixture.
"""

import json
import logging
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis
from scrapy import Request

from scrapy_pushback import is_resuming
from tests.released.v0_2 import sites
from tests.released.v0_2.sites import HELD_KEY, OTHER_KEY, RATE, in_slot, urls, with_key
from tests.support.crawling import Recorder, crawl
from tests.support.models import behind

FIXTURES = Path(__file__).parent / "fixtures"
TIMES = json.loads((FIXTURES / "times.json").read_text())


def restore_database(path, dump):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.executescript((FIXTURES / dump).read_text())


def restore_redis(client):
    for key, value in json.loads((FIXTURES / "redis.json").read_text()).items():
        client.rpush(key, *value) if isinstance(value, list) else client.hset(key, mapping=value)


class NextRun:
    def __init__(self, web, setting, value):
        self.settings, self.times = {**sites.SETTINGS, setting: value}, TIMES[setting]
        web.clock.skip(self.times["killed"] + 1 - time.time())
        self.sites = sites.serve_all(web, dict.fromkeys(sites.scripts(), behind()))

    async def crawl(self, targets, spider=Recorder, **settings):
        return await crawl(targets, spider, **{**self.settings, **settings})

    def arrivals(self, host, part="/new/"):
        """Return the times of day at which a site was asked for paths that contain `part`."""
        to_wall = time.time() - time.monotonic()
        return [hit.time + to_wall for hit in self.sites[host].hits if part in hit.path]

    def rate(self, host, part="/new/"):
        times = self.arrivals(host, part)
        return (len(times) - 1) / (times[-1] - times[0])


@pytest.fixture(params=list(TIMES))
def run(request, web, tmp_path, caplog):
    path = tmp_path / "stored" / "pushback.sqlite3"
    if request.param == "JOBDIR":
        restore_database(path, "job.sql")
        (path.parent / "pushback.created").touch()
        yield NextRun(web, request.param, str(path.parent))
    elif request.param == "PUSHBACK_STATE":
        restore_database(path, "state.sql")
        yield NextRun(web, request.param, str(path))
    else:
        request.getfixturevalue("fleet")
        redis = request.getfixturevalue("redis")
        restore_redis(redis.client)
        yield NextRun(web, request.param, redis.url)
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert not [line for line in logged if "can't be read" in line or "Ignoring" in line]


in_the_job = pytest.mark.parametrize("run", ["JOBDIR"], indirect=True)


async def test_learned_limits_bind_hosts_slots_groups_and_paths(run):
    targets = [
        *urls("api.example/new", 15),
        *(request for host in sites.SLOTS for request in in_slot(host, urls(f"{host}/new", 15))),
        *sites.subdomain_urls(24, "new/"),
        *urls("books.example/search/new", 15),
        *urls("books.example/book/new", 30),
    ]
    spider = await run.crawl(targets)
    assert not spider.failures
    for host in ("api.example", *sites.SLOTS):
        assert RATE / 4 < run.rate(host) < 2 * RATE, host
    assert RATE / 4 < run.rate("*.shop.example") < 4 * RATE
    assert RATE / 4 < run.rate("books.example", "/search/") < 2 * RATE
    assert run.rate("books.example", "/book/") > 5 * RATE


async def test_holds_bind_their_host_and_their_account_alone(run):
    held = with_key(HELD_KEY, urls("keys.example/held/new", 1))
    free = with_key(OTHER_KEY, urls("keys.example/free/new", 1))
    await run.crawl([*urls("held.example/new", 1), *held, *free])
    ends = run.times["hold_ends"]
    assert ends <= run.arrivals("held.example", "/")[0] < ends + 30
    assert ends <= run.arrivals("keys.example", "/held/")[0] < ends + 30
    assert run.arrivals("keys.example", "/free/")[0] < ends - 100


async def test_spent_budgets_count(run):
    paid = with_key(OTHER_KEY, urls("keys.example/paid/new", 10))
    await run.crawl([*urls("stated.example/new", 30), *paid])
    # A request may be charged for a sender that was killed.
    assert 30 - sites.SPENT - len(run.arrivals("stated.example")) in {0, 1}
    assert 10 - sites.SPENT_BY_KEY - len(run.arrivals("keys.example")) in {0, 1}


async def test_a_declared_quota_stays_spent(run):
    # A page that came without the quota would show that it has ended. A 404 shows nothing.
    run.sites["quota.example"].respond = 404
    await run.crawl(urls("quota.example/new", 5), stop_after=300)
    assert 1 <= len(run.arrivals("quota.example")) <= 2


async def test_a_host_that_was_refusing_is_crawled_again(run):
    spider = await run.crawl(urls("refusing.example/new", 20))
    assert not spider.failures
    assert len(run.arrivals("refusing.example")) == 20
    assert run.arrivals("refusing.example")[-1] < run.times["killed"] + 300


async def test_hosts_lists_what_is_stored(run, pushback):
    code, listing = pushback("hosts", **run.settings)
    assert code == 0
    assert "unreadable" not in listing
    for words in ("api.example limit ", "held.example on hold for 0:02:", "spent 20 of 30/day"):
        assert words in listing
    assert pushback("forget", "held.example", **run.settings)[0] == 0
    assert "held.example" not in pushback("hosts", **run.settings)[1]


@in_the_job
async def test_a_killed_job_resumes(run, caplog):
    caplog.set_level(logging.ERROR)
    start = Request("http://stated.example/start", dont_filter=True)
    spider = await run.crawl([start, *urls("api.example", 3)])
    pages = {response.url.removeprefix("http://"): response.meta for response in spider.responses}

    assert is_resuming(spider)
    assert spider.state["pages"] > 1000
    assert sorted(pages) == [
        "broken.example/poll",
        *("held.example/0", "held.example/1", "held.example/slot"),
        *("keys.example/held/0", "keys.example/held/1"),
        *(f"refusing.example/late/{number}" for number in range(4)),
    ]
    assert pages["keys.example/held/0"]["pushback_account"] == HELD_KEY
    assert pages["held.example/slot"]["download_slot"] == "slow-lane"
    assert run.arrivals("broken.example", "/poll")[0] >= run.times["hold_ends"] - 1
    assert spider.stats["pushback/job/resumed"] == 10
    assert spider.stats["pushback/job/start_skipped"] == 1
    assert spider.stats["pushback/job/lost"] == 1
    assert spider.stats["dupefilter/filtered"] == 3
    assert "Lost 1 request" in caplog.text


@in_the_job
async def test_a_jobs_lost_request_is_fetched_again(run):
    spider = await run.crawl([], PUSHBACK_RETRY_LOST=True)
    assert spider.urls == ["http://broken.example/3"]
    assert spider.stats["pushback/job/kept"] == 10


@in_the_job
async def test_a_killed_job_is_handed_back_to_stock_scrapy(run):
    spider = await run.crawl(urls("api.example", 3), PUSHBACK_ENABLED=False)
    assert len(spider.responses) == 10
    assert spider.state["pages"] > 1000
    assert spider.stats["dupefilter/filtered"] == 3


def test_a_decision_log_is_reported(tmp_path):
    command = [sys.executable, "-m", "scrapy", "pushback", "report", FIXTURES / "decisions.jsonl"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    lines = [" ".join(line.split()) for line in report.stdout.splitlines()]
    assert any(line.startswith("1,163 pages from 18 hosts, ") for line in lines)
    assert any(line.startswith("http://broken.example/3 HTTP 500") for line in lines)
    assert "api.example 150 8 0 1 in 1 s a learned limit" in lines
    assert "skipped" not in report.stdout.lower()


KEY = "9aa3d95b3bc440fa88ea12eaa4456161"


@pytest.fixture
def with_keys_in_names(tmp_path, monkeypatch):
    """The fixtures as 0.2 would have left them, had a slot and two paths been keys."""
    directory = tmp_path / "fixtures"
    directory.mkdir()
    for name in ("job.sql", "state.sql", "redis.json"):
        text = (FIXTURES / name).read_text()
        for plain, secret in {"slow-lane": KEY, "/paid": f"/{KEY}", "/search": f"/{KEY}"}.items():
            text = text.replace(plain, secret)
        (directory / name).write_text(text)
    monkeypatch.setitem(globals(), "FIXTURES", directory)
    monkeypatch.setitem(sites.SLOTS, "lane.example", KEY)
    monkeypatch.setitem(sites.SETTINGS, "PUSHBACK_LIMITS", {f"keys.example/{KEY}": "10/day"})


async def test_names_that_hold_a_key_are_found_and_hidden(with_keys_in_names, run, pushback):
    assert KEY not in pushback("hosts", **run.settings)[1]
    spider = await run.crawl(
        [
            *in_slot("lane.example", urls("lane.example/new", 15)),
            *urls(f"books.example/{KEY}/new", 15),
            *with_key(OTHER_KEY, urls(f"keys.example/{KEY}/new", 10)),
        ]
    )
    assert RATE / 4 < run.rate("lane.example") < 2 * RATE
    assert RATE / 4 < run.rate("books.example") < 2 * RATE
    assert 10 - sites.SPENT_BY_KEY - len(run.arrivals("keys.example")) in {0, 1}
    assert KEY not in str(spider.decisions)
    assert pushback("forget", KEY, **run.settings)[0] == 0
    if "PUSHBACK_STATE" in run.settings:
        assert KEY.encode() not in Path(run.settings["PUSHBACK_STATE"]).read_bytes()
    if url := run.settings.get("PUSHBACK_REDIS_URL"):
        with Redis.from_url(url) as client:
            assert not client.keys(f"*{KEY}*")
