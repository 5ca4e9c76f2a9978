"""Writing PUSHBACK_LOG."""

import json
import re
from dataclasses import asdict

import pytest

from scrapy_pushback.features.report.log_file import LogWriter, read_log
from tests.support.crawling import crawl
from tests.support.process import Run, wait_until
from tests.support.site import slow_down


def records(log, kind):
    return [each for each in read_log(log) if each and each["type"] == kind]


@pytest.mark.virtual
async def test_it_holds_every_decision_and_no_secret(serve, tmp_path):
    site = serve(lambda hit: slow_down(1) if hit.number == 1 else 403)
    log = tmp_path / "new" / "decisions.jsonl"
    spider = await crawl(
        [site.url("/?token=hunter2")], PUSHBACK_LOG=log, PUSHBACK_MAX_BLOCKED_RETRIES=1
    )
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert {line["pushback"] for line in lines} == {1}
    assert (lines[0]["spider"], lines[-1]["reason"]) == ("recorder", "finished")
    assert spider.decisions
    for record, decision in zip(records(log, "decision"), spider.decisions, strict=True):
        expected = {"pushback": 1, "type": "decision", **asdict(decision)}
        assert record == pytest.approx(expected, abs=0.001)
    assert any("hold" in sample["waited"] for sample in records(log, "pace"))
    assert "hunter2" not in log.read_text()


@pytest.mark.parametrize(
    "loop",
    [
        {
            "TWISTED_REACTOR": "twisted.internet.selectreactor.SelectReactor",
            "FORCE_CRAWLER_PROCESS": 1,
        },
        {"TWISTED_REACTOR_ENABLED": False},
    ],
    ids=["twisted", "reactorless"],
)
def test_a_killed_crawl_leaves_a_log_that_the_next_one_continues(serve, tmp_path, loop):
    site = serve(lambda hit: slow_down(600) if hit.number == 1 else None)
    log = tmp_path / "decisions.jsonl"
    run = Run(tmp_path, site.urls(1), PUSHBACK_LOG=log.name, **loop)
    try:
        wait_until(lambda: log.exists() and '"waited":{"hold"' in log.read_text())
    finally:
        run.process.kill()
        run.wait()
    with log.open("a") as file:
        file.write('{"pushback":1,"type":"deci')

    assert "ERROR" not in Run(tmp_path, site.urls(1), PUSHBACK_LOG=log.name, **loop).wait().log
    assert list(read_log(log)).count(None) == 1
    assert (len(records(log, "start")), len(records(log, "end"))) == (2, 1)
    assert records(log, "decision")[0]["seconds"] == 600


@pytest.mark.parametrize("value", [True, "True", 3, ".", "items.jsonl", "items.jsonl/log"])
async def test_a_bad_path_stops_the_crawl_and_harms_no_file(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    items = tmp_path / "items.jsonl"
    items.write_text('{"title": "A"}\n')
    with pytest.raises(ValueError, match=r"^PUSHBACK_LOG is .* Set it to the path"):
        await crawl(PUSHBACK_LOG=value)
    assert (list(tmp_path.iterdir()), items.read_text()) == ([items], '{"title": "A"}\n')


@pytest.mark.virtual
async def test_the_name_is_expanded_as_a_feeds_is(tmp_path):
    await crawl(PUSHBACK_LOG=tmp_path / "100%" / "%(name)s-%(time)s.jsonl")
    (log,) = (tmp_path / "100%").iterdir()
    assert re.fullmatch(r"recorder-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\+00-00\.jsonl", log.name)
    with pytest.raises(ValueError, match=r"^PUSHBACK_LOG is .* no attribute 'nmae'"):
        await crawl(PUSHBACK_LOG=tmp_path / "%(nmae)s.jsonl")


@pytest.mark.virtual
@pytest.mark.parametrize("feed", ["recorder.jsonl", "./%(name)s.jsonl", "file://{}/recorder.jsonl"])
async def test_a_feeds_file_is_refused(tmp_path, monkeypatch, feed):
    monkeypatch.chdir(tmp_path)
    feeds = {name: {"format": "jsonl"} for name in ("%(batch_id)d.jsonl", feed.format(tmp_path))}
    with pytest.raises(ValueError, match=r"^PUSHBACK_LOG is .*FEEDS names the same file"):
        await crawl(PUSHBACK_LOG="recorder.jsonl", FEEDS=feeds)
    assert not list(tmp_path.iterdir())


def test_a_failing_disk_is_reported_once_and_writing_resumes(tmp_path, caplog):
    path = tmp_path / "log"
    writer = LogWriter(path)
    path.unlink()
    path.mkdir()
    for moment in range(3):
        if moment == 2:
            path.rmdir()
        writer.add("start", moment)
        writer.flush()
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert [each["time"] for each in read_log(path)] == [2]
