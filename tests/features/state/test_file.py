"""The state file under faults."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest

from scrapy_pushback.features.state import state_file
from tests.support.crawling import Crawl, crawl
from tests.support.process import Run, wait_until
from tests.support.site import Reply, slow_down


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def overwrite_a_page(path):
    content = path.read_bytes()
    path.write_bytes(content[:4096] + b"\xff" * 4096 + content[8192:])


def another_database(path):
    path.unlink()
    execute(path, "CREATE TABLE requests (id)")


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "is damaged or is not a state file"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged"),
        (overwrite_a_page, "is damaged"),
        (another_database, "another kind of database"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "has format 2.*Upgrade"),
    ],
)
async def test_a_damaged_or_newer_file_is_refused_and_left_intact(serve, state, damage, complaint):
    site = serve(slow_down(9000))
    await crawl(site.urls(1), PUSHBACK_STATE=state)
    damage(state)
    before = state.read_bytes()
    with pytest.raises(ValueError, match=f"PUSHBACK_STATE .*{complaint}"):
        await crawl(site.urls(1), PUSHBACK_STATE=state)
    assert state.read_bytes() == before


@pytest.mark.virtual
@pytest.mark.parametrize("kind", ["pace", "budget"])
@pytest.mark.parametrize("text", ["{", "[]", '{"version": 9, "windows": 3}'])
async def test_a_damaged_entry_stops_the_crawl_before_it_sends(serve, state, caplog, kind, text):
    site = serve(slow_down(1))
    settings = {"PUSHBACK_STATE": state, "PUSHBACK_LIMITS": {site.host: "9/day"}}
    await crawl(site.urls(1), RETRY_ENABLED=False, **settings)
    execute(state, f"UPDATE entries SET json = '{text}' WHERE kind = '{kind}'")
    spider = await crawl(site.urls(3), **settings)
    assert spider.stats["finish_reason"] == "state_failed"
    assert "is damaged" in caplog.text
    assert len(site.hits) == 1


@pytest.mark.virtual
async def test_a_path_that_cannot_be_used_fails_at_start_up(tmp_path):
    for value in (tmp_path, True):
        with pytest.raises(ValueError, match="PUSHBACK_STATE"):
            await crawl(PUSHBACK_STATE=value)


@pytest.mark.virtual
async def test_a_locked_file_delays_a_budgets_requests_and_nothing_else(serve, state):
    def lock_for_a_while(hit):
        if hit.number == 1:
            other.execute("BEGIN IMMEDIATE")
        elif hit.number == 5:
            other.rollback()

    limited, free = serve(), serve(lock_for_a_while)
    settings = {"PUSHBACK_STATE": state, "PUSHBACK_LIMITS": {limited.host: "99/day"}}
    await crawl(**settings)
    with closing(sqlite3.connect(state)) as other:
        await crawl([*limited.urls(6), *free.urls(6)], DOWNLOAD_DELAY=0.5, **settings)
    assert len(limited.hits) == len(free.hits) == 6
    assert limited.hits[1].time > free.hits[4].time


@pytest.mark.virtual
@pytest.mark.parametrize(("locked_for", "reason"), [(20, "finished"), (1000, "state_failed")])
async def test_a_long_lock_is_reported_and_then_ends_the_crawl(
    serve, state, caplog, locked_for, reason
):
    site = serve()
    await crawl(PUSHBACK_STATE=state)
    with closing(sqlite3.connect(state)) as other:
        other.execute("BEGIN IMMEDIATE")
        running = Crawl(site.urls(3), PUSHBACK_STATE=state, PUSHBACK_LIMITS={site.host: "9/day"})
        await asyncio.sleep(3)
        assert caplog.text.count("is locked by another program") == 1
        await asyncio.sleep(locked_for)
    spider = await running
    assert spider.stats["finish_reason"] == reason
    assert len(site.hits) == (3 if reason == "finished" else 0)
    assert spider.seconds < 65


@pytest.mark.virtual
async def test_a_lock_at_the_end_holds_up_no_other_crawl(serve, state, caplog):
    await crawl(PUSHBACK_STATE=state)
    with closing(sqlite3.connect(state)) as other:
        other.execute("BEGIN IMMEDIATE")
        running = Crawl(serve(slow_down(9000)).urls(1), PUSHBACK_STATE=state)
        assert (await crawl(serve().urls(3))).seconds < 1
        assert 10 < (await running).seconds < 11
    assert "latest changes are lost" in caplog.text


@pytest.mark.virtual
async def test_the_jobs_store_cannot_be_the_state_file(state):
    with pytest.raises(ValueError, match="is the file in which JOBDIR keeps its job"):
        await crawl(PUSHBACK_STATE=state, JOBDIR=state.parent)
    assert not state.exists()


def test_the_file_stays_bounded_and_keeps_what_lasts_longest(state, monkeypatch):
    monkeypatch.setattr(state_file, "MAX_ENTRIES", 2000)
    with closing(state_file.StateFile(state)) as file, file.transaction():
        file.put("pace", "held.example", {}, time.time() + 10**6)
        for number in range(10_000):
            file.put("pace", f"{number}.example", {}, time.time() + 1 + number)
    names = {name for (name,) in execute(state, "SELECT name FROM entries")}
    assert 1500 <= len(names) <= 2000
    assert {"held.example", "9999.example"} <= names


@pytest.mark.slow
def test_processes_that_are_killed_on_one_file_never_overspend(serve, state, tmp_path):
    site = serve()
    settings = {"PUSHBACK_STATE": state, "PUSHBACK_LIMITS": {site.host: "120/day"}}

    def start(name):
        (tmp_path / name).mkdir()
        return Run(tmp_path / name, site.urls(150, f"/{name}/"), DOWNLOAD_DELAY=0.01, **settings)

    pair = [start("a"), start("b")]
    wait_until(lambda: len(site.hits) >= 60)
    for run in pair:
        run.process.kill()
    for run in [*pair, start("c"), start("d")]:
        assert "PUSHBACK_STATE" not in run.wait().log
    assert 116 <= len(site.hits) <= 120
    assert execute(state, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_a_job_that_is_killed_with_requests_open_never_overspends(serve, tmp_path):
    site = serve(lambda hit: Reply(delay=3 if 4 < hit.number < 13 else 0))
    settings = {"JOBDIR": "job", "PUSHBACK_LIMITS": {site.host: "20/hour"}, "PUSHBACK_MAX_WAIT": 60}
    first = Run(tmp_path, site.urls(40), **settings)
    wait_until(lambda: len(site.hits) >= 10)
    first.process.kill()
    first.wait()
    Run(tmp_path, site.urls(40), **settings).wait()
    assert 18 <= len(site.hits) <= 20
