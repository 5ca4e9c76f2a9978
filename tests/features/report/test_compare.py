"""`scrapy pushback report` on several runs, and on several spiders."""

import gzip
import json
import re
import subprocess
import sys
from contextlib import closing

import pytest

from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.log_file import read_log
from scrapy_pushback.features.report.page import page
from scrapy_pushback.features.report.summary import summary
from tests.features.report.test_report import Parsed, render
from tests.support.crawling import crawl
from tests.support.programs import require


def run(spider="books", day=0, *, pages=90, refused=0, lost=0, reason="finished", **start):
    """Return the records of a run that takes a minute."""
    began = 1_700_000_000 + day * 86_400
    pace = {"host": "shop.example", "span": 30, "pages": pages, "refused": refused}
    loss = {"host": "shop.example", "action": "lost", "cause": "http_429", "url": f"http://h/{day}"}
    waited = {} if start.get("observed") else {"learned_limit": 20, "hold": 5}
    records = [
        ("start", 0, {"spider": spider, "logs_lost": True, "job": False, **start}),
        ("pace", 30, {**pace, "waited": waited}),
        *[("decision", 40, loss)] * lost,
        ("end", 60, {"reason": reason}),
    ]
    return [{"pushback": 1, "type": kind, "time": began + at, **rest} for kind, at, rest in records]


def save(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


OBSERVED, ON = run(refused=40, lost=10, observed=True), run(day=1, pages=100, refused=2)


def test_an_observed_run_stands_beside_a_switched_on_one(pushback, tmp_path):
    logs = save(tmp_path / "on.jsonl", ON), save(tmp_path / "trial.jsonl", OBSERVED)
    result = pushback("report", *logs, logs[0].name)
    assert lines_of(result.stdout)[:7] == [
        "run, began (UTC) mode pages time refused lost set the pace closed",
        "1. 2023-11-14 22:13 observed 90 60 s 40 10 (10%) - finished",
        "2. 2023-11-15 22:13 on 100 60 s 2 0 a learned limit finished",
        "",
        "Run 2 (--run N shows another):",
        "books: 1 run of 60 s, from 2023-11-15 22:13 UTC. Closed: finished.",
        "100 pages from 1 host, 2 refused, 0 lost.",
    ]
    assert result.stdout == render(summary, OBSERVED + ON)

    trial = pushback("report", *logs, "--run", "1").stdout
    assert "1 observed run of 60 s" in trial
    assert "90 pages from 1 host, 40 refused, 10 lost." in trial
    assert "PUSHBACK_RETRY_LOST" not in trial


JOB = {"job": True, "job_id": "a"}


@pytest.mark.parametrize(
    ("first", "second", "totals"),
    [
        ({}, {}, (90, 1)),
        ({"reason": "shutdown"}, {}, (90, 1)),
        (JOB, JOB, (90, 1)),
        ({**JOB, "reason": "shutdown"}, JOB, (180, 6)),
        ({**JOB, "reason": "shutdown"}, {**JOB, "job_id": "b"}, (90, 1)),
        (JOB, {**JOB, "retry_lost": True}, (180, 1)),
        ({}, {"day": 0.0001}, (180, 6)),
        ({"observed": True}, {"day": 0.0001}, (90, 1)),
    ],
    ids=["again", "no job", "job done", "resumed", "other job", "retried", "fleet", "two modes"],
)
def test_only_runs_that_share_their_work_are_added_up(first, second, totals):
    records = run(lost=5, **first) + run(lost=1, **{"day": 1, **second})
    with closing(History(records)) as history:
        assert (history.pages, history.lost) == totals
    ranked = re.split(r"  +", render(summary, records + run("other")).splitlines()[4])
    assert (ranked[0], int(ranked[2]), int(ranked[5].split()[0])) == ("books", *totals)


@pytest.mark.virtual
async def test_real_runs_are_told_apart_by_their_jobs(web, tmp_path):
    site, log = web.serve(), tmp_path / "log"
    for job in ("a", "b", "b"):
        settings = {"JOBDIR": str(tmp_path / job), "PUSHBACK_LOG": log, "DOWNLOAD_DELAY": 1}
        await crawl(site.urls(30), stop_after=5, **settings)
    with closing(History(read_log(log))) as history:
        crawls = history.spiders["recorder"]
    assert [[each.number for each in crawl.runs] for crawl in crawls] == [[1], [2, 3]]
    assert sum(each.pages for crawl in crawls for each in crawl.runs) == len(site.hits)
    assert str(tmp_path) not in log.read_text()


def test_spiders_are_ranked_by_what_their_latest_crawl_lost(pushback, tmp_path):
    save(tmp_path / "logs/books.jsonl", OBSERVED + ON)
    save(tmp_path / "logs/calm.jsonl", run("calm", observed=True))
    save(tmp_path / "logs/often.jsonl", [r for day in range(9) for r in run("often", day, lost=2)])
    save(tmp_path / "logs/worst.jsonl", run("worst", pages=999, lost=7, observed=True)[:-1])
    lines = lines_of(pushback("report", "logs").stdout)
    assert lines[0] == "2 of 4 spiders lost requests, 9 in all."
    assert lines[4:8] == [
        "worst (not closed) observed 999 40 s 0 7 (<1%) - HTTP 429",
        "often on 90 60 s 0 2 (2%) a learned limit HTTP 429",
        "books on 100 60 s 2 0 a learned limit -",
        "calm observed 90 60 s 0 0 - -",
    ]
    assert pushback("report", "logs", "--spider", "books").stdout == render(summary, OBSERVED + ON)


def test_the_pieces_of_a_rotated_log_are_one_run(pushback, tmp_path):
    records = run(lost=2)
    older = save(tmp_path / "a.jsonl", records[:2]).read_bytes()
    (tmp_path / "a.jsonl.1.gz").write_bytes(gzip.compress(older))
    save(tmp_path / "a.jsonl", records[2:])
    assert pushback("report", "a.jsonl", "a.jsonl.1.gz").stdout == render(summary, records)


def test_a_log_without_its_start_is_not_added_to_another_spiders(pushback, tmp_path):
    logs = save(tmp_path / "a.jsonl", run()), save(tmp_path / "b.jsonl", run("b", 1, lost=1)[1:])
    rows = lines_of(pushback("report", *logs).stdout)[4:6]
    assert [row.partition(" on ")[0] for row in rows] == ["(no name)", "books"]


def test_a_log_that_opens_in_the_middle_of_a_run_is_still_one_spiders():
    assert render(summary, run()[1:] + ON) == render(summary, run() + ON)


def test_a_bad_file_among_many_is_named_and_the_rest_are_reported(pushback, tmp_path):
    result = pushback("report", save(tmp_path / "a", ON), save(tmp_path / "items", [{"a": 1}]))
    assert (result.returncode, result.stdout) == (2, render(summary, ON))
    assert "items is not a decision log" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "a.jsonl", "b.jsonl"], "would overwrite a.jsonl"),
        (["a.jsonl", "--run", "3"], "no run 3. The last is run 2."),
        (["a.jsonl", "b.jsonl", "--run", "1"], "needs --spider"),
        (["a.jsonl", "--spider", "boks"], "no run of a spider named 'boks'"),
        (["a.jsonl", "b.jsonl", "--host", "other.example"], "nothing on other.example"),
        (["a.jsonl", "--hots", "shop.example"], "--hots is not an option"),
        (["empty"], "no .jsonl file"),
    ],
)
def test_a_mistake_gets_a_message(pushback, tmp_path, arguments, message):
    before = save(tmp_path / "a.jsonl", OBSERVED + ON).read_text()
    save(tmp_path / "b.jsonl", run("b"))
    (tmp_path / "empty").mkdir()
    result = pushback("report", *arguments)
    assert (result.returncode, (tmp_path / "a.jsonl").read_text()) == (2, before)
    assert message in result.stderr


def test_names_stay_text_in_a_ranking():
    text = "\"'><script>alert(1)</script>"
    records = run(text, reason=text) + run(text, 1, lost=1) + run()
    records = [{**record, "cause": text, "waited": {text: 1}} for record in records]
    parsed = Parsed(render(page, records))
    assert "script" not in {tag for tag, _ in parsed.tags}
    assert parsed.text.count(text) == 8


def many_spiders():
    for number in range(500):
        name = f"spider{number}" + "_with_a_long_name" * (number % 9)
        yield from run(
            name, pages=number**2 * 9, refused=number * 99, lost=number % 30, observed=True
        )
        yield from run(name, 1, reason="closespider_pagecount_no_item") if number % 5 == 0 else ()


def test_the_page_lists_every_spider_and_the_summary_the_worst():
    html = render(page, many_spiders())
    assert html.partition("</table>")[0].count("<tr><td>") == 500
    assert html.count("<section id=") == html.count('<a href="#spider-') == 100
    assert "and 480 more spiders" in render(summary, many_spiders())


@pytest.mark.slow
def test_no_figure_is_hidden_or_cut_off_at_any_width(tmp_path):
    pages = {"runs.html": OBSERVED + ON, "spiders.html": many_spiders()}
    for name, records in pages.items():
        (tmp_path / name).write_text(render(page, records), encoding="utf-8")
    script = """
import sys
from playwright.sync_api import sync_playwright

BAD_CELLS = '''[...document.querySelectorAll(".compared td:not(.none)")]
    .filter(cell => !cell.clientWidth || cell.scrollWidth > cell.clientWidth + 1).length'''
with sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=sys.argv[1]).new_page()
    for url in sys.argv[2:]:
        tab.goto(url)
        for width in (360, 870, 1000, 1400):
            tab.set_viewport_size({"width": width, "height": 800})
            print(tab.evaluate("document.documentElement.scrollWidth") - width)
            print(tab.evaluate(BAD_CELLS))
"""
    urls = [(tmp_path / name).as_uri() for name in pages]
    output = subprocess.check_output([sys.executable, "-c", script, require("chromium"), *urls])
    assert output.split() == [b"0"] * 16
