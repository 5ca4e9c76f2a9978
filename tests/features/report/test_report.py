"""`scrapy pushback report`. Every release must open version-1.jsonl, so never edit it."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.log_file import BadLog, read_log
from scrapy_pushback.features.report.page import MAX_CHARTS, page
from scrapy_pushback.features.report.runs import Run, Timeline
from scrapy_pushback.features.report.summary import summary
from tests.support.programs import require

LOG = Path(__file__).with_name("version-1.jsonl")
RECORDS = list(read_log(LOG))
PACE, DROP = RECORDS[1], RECORDS[6]
SUMMARY = """\
run, began (UTC)     mode  pages  time  refused     lost  set the pace     closed
1. 2023-11-14 22:13  on        9   4 s        2  1 (10%)  the fixed delay  shutdown
2. 2023-11-15 22:13  on       20   4 s        0        0  a learned limit  finished

Runs 1 and 2 together:
Lost 1 request:
       1  HTTP 403
The lost URLs:
  http://blog.example/admin?token=***  HTTP 403, and no retry is left after 4 attempts

books: 2 runs of 8 s in all, from 2023-11-14 22:13 UTC. Closed: finished.
29 pages from 2 hosts, 2 refused, 1 lost.

host          pages  refused  lost  final pace  bound by
shop.example     27        1     0         5/s  a learned limit
blog.example      2        1     1    1 in 2 s  the fixed delay
DOWNLOAD_SLOTS['blog.example']['delay'] = 2 set the pace of blog.example.

Where the waiting went:
   40%  the fixed delay (4 s)
   30%  a learned limit (3 s)
   20%  a hold (2 s)
   10%  robots.txt (1 s)
"""


def render(view, records):
    with closing(History(records)) as history:
        return "".join(f"{piece}\n" for piece in view(history))


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find(self, tag, name):
        return [found for each, found in self.tags if (each, found.get("class")) == (tag, name)]


def test_the_command_prints_a_summary_or_writes_a_page(pushback, tmp_path):
    assert pushback("report", LOG).stdout == SUMMARY
    assert pushback("report", LOG, "-o", "out/r.html", "--host", "blog.example").returncode == 0
    html = (tmp_path / "out/r.html").read_text(encoding="utf-8")
    assert "blog.example" in html
    assert "shop.example" not in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "missing.jsonl"], "Cannot read missing.jsonl"),
        (["report", "log.jsonl", "-o", "log.jsonl"], "would overwrite"),
        (["report"], "report <log>"),
    ],
)
def test_a_mistake_gets_a_message(pushback, tmp_path, arguments, message):
    (tmp_path / "log.jsonl").write_bytes(LOG.read_bytes())
    result = pushback(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "log.jsonl").read_bytes() == LOG.read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"title": "A"}\n' * 100, "not a decision log"),
        (b"\x89PNG\r\n\x1a\n\xff\x00", "not a decision log"),
        (b"[" * 100_000, "not a decision log"),
        (b"\x1f\x8bnot gzip", "Cannot read"),
        (b'{"pushback":2,"type":"start"}\n', "Upgrade scrapy-pushback"),
    ],
    ids=["empty", "feed", "image", "nested", "broken gzip", "newer"],
)
def test_a_wrong_file_is_named_as_such(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadLog, match=message):
        render(summary, read_log(tmp_path / "file"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace('"time"', '"new":[],"time"').encode(),
    ],
    ids=["windows", "utf-16", "gzip", "later release"],
)
def test_other_forms_of_the_same_log(tmp_path, save):
    (tmp_path / "log").write_bytes(save(LOG.read_text()))
    assert render(summary, read_log(tmp_path / "log")) == SUMMARY


@pytest.mark.parametrize("last", [b'{"pushback":1,"ty', b'{"pushback":1,"type":"new","time":1}'])
def test_a_torn_or_unknown_line_is_skipped_and_mentioned(tmp_path, last):
    (tmp_path / "log").write_bytes(b"\n".join([*LOG.read_bytes().splitlines()[:-1], last]))
    ending = "Still running, or killed. Skipped 1 torn or unknown line."
    expected = SUMMARY.replace("Closed: finished.", ending).replace(
        "  finished", "  not yet, or killed"
    )
    assert render(summary, read_log(tmp_path / "log")) == expected


def test_a_failed_crawl_leads_with_its_losses_and_marks_its_stopped_hosts():
    stop = {**DROP, "action": "stop", "cause": "gave_up", "reason": "no page for 15 min"}
    records = [{**RECORDS[0], "logs_lost": True, "job": True}]
    records.append(PACE)
    records += [stop, DROP, {**DROP, "action": "lost"}, {**DROP, "cause": "robots_forbidden"}]
    records += [{**DROP, "action": "lost", "cause": "gave_up"}] * 7
    text = render(summary, records)
    assert text.splitlines()[:4] == [
        "Lost 8 requests:",
        "       7  the host kept failing",
        "       1  HTTP 403",
        "Stopped blog.example: no page for 15 min",
    ]
    assert re.search(r"\nblog.example +0 +0 +8 +STOPPED", text)
    assert "run the job with -s PUSHBACK_RETRY_LOST=1" in text
    assert text.endswith("Not fetched, and not lost:\n     1  forbidden by robots.txt\n")
    html = render(page, records)
    assert html.index("the host kept failing") < html.index("Stopped blog") < html.index("<dl")
    assert len(Parsed(html).find("tr", "stopped")) == len(Parsed(html).find("p", "stopped")) == 1


@pytest.mark.parametrize(("retry_lost", "lost"), [(True, 1), (False, 4)])
def test_a_later_run_can_mend_what_an_earlier_one_lost(retry_lost, lost):
    start, loss = {**RECORDS[0], "logs_lost": True, "job": True}, {**DROP, "action": "lost"}
    later = {"time": start["time"] + 600}
    records = [start, {**DROP, "action": "stop"}, loss, loss, loss]
    records += [{**start, **later, "retry_lost": retry_lost}, {**loss, **later}]
    records.append({**PACE, "time": later["time"] + 5, "host": DROP["host"]})
    with closing(History(records)) as history:
        assert (history.lost, history.stopped) == (lost, 0)


def test_the_chart_puts_things_where_they_happened():
    shop = Parsed(render(page, RECORDS).split("<h3>")[1])
    (hold,) = shop.find("rect", "hold")
    assert (hold["x"], hold["width"]) == ("12.5%", "25%")
    assert [mark["cx"] for mark in shop.find("circle", "refusal")] == ["6.25%"]
    assert [line["x1"] for line in shop.find("line", "restart")] == ["50%"]

    def last_height(name):
        return 100 - float(re.findall(r"([\d.]+)H", shop.find("path", name)[0]["d"])[-1])

    assert last_height("rate") == last_height("limit")
    assert last_height("floor") == pytest.approx(2 * last_height("limit"), abs=0.2)


def test_a_brief_host_in_a_long_crawl_fills_its_chart():
    began = RECORDS[0]["time"]
    brief = {**PACE, "time": began + 3620, "span": 20}
    parsed = Parsed(render(page, [RECORDS[0], brief, {**RECORDS[-1], "time": began + 9000}]))
    assert [mark["cx"] for mark in parsed.find("circle", "refusal")] == ["50%"]
    assert "1:00:001:00:05" in parsed.text


def test_text_from_the_log_stays_text():
    text = "\"'><script>alert(1)</script><img src=x>"
    fields = dict.fromkeys(["host", "cause", "reason", "url", "spider"], f"{text}\x1b[2J\ud800")
    records = [{**record, **fields} for record in RECORDS]
    records.append({**PACE, "waited": {text: 9}, "settings": {text: text}})
    records.append({**DROP, **fields, "action": "stop"})
    parsed = Parsed(render(page, records))
    assert not {tag for tag, _ in parsed.tags} & {"script", "img", "link"}
    assert all(found["href"].startswith("#") for tag, found in parsed.tags if tag == "a")
    assert f"{text}\\x1b[2J\\ud800" in parsed.text
    assert "\x1b" not in render(summary, records)


@given(
    st.sampled_from([(n, key) for n, record in enumerate(RECORDS) for key in record]),
    st.none() | st.floats() | st.integers() | st.text() | st.just([1]) | st.just({"a": "b"}),
)
def test_no_value_in_any_field_breaks_a_report(place, value):
    number, key = place
    records = [*RECORDS[:number], {**RECORDS[number], key: value}, *RECORDS[number + 1 :]]
    # Another name makes a second spider, and so a ranking.
    assert ("books" if key == "spider" else "shop.example") in render(summary, records)
    assert render(page, records).rstrip().endswith("</html>")


@pytest.mark.slow
def test_a_long_log_lists_every_url_and_host_in_little_memory(tmp_path):
    count = 15_000
    with (tmp_path / "log").open("w") as log:
        for n in range(count):
            print(json.dumps({**PACE, "host": f"h{n}.example"}), file=log)
            drop = {"host": f"h{n}.example", "url": f"http://h/{n}", "cause": f"cause{n % 7}"}
            print(json.dumps({**DROP, **drop}), file=log)
    tracemalloc.start()
    try:
        with closing(History(read_log(tmp_path / "log"))) as history:
            with (tmp_path / "page").open("w", encoding="utf-8") as file:
                file.writelines(page(history))
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000
    html = (tmp_path / "page").read_text(encoding="utf-8")
    assert sorted(map(int, re.findall(r"<code>http://h/(\d+)", html))) == list(range(count))
    assert len(set(re.findall(r"h\d+\.example", html))) == count
    assert html.count("<figure>") == MAX_CHARTS
    assert re.search(r"<b>cause3</b> 1 to 1,000 of [^/]*/summary><ul><li><code>http://h/3<", html)


def test_breaks_between_runs_are_left_out_and_overlaps_count_once():
    timeline = Timeline([Run(100, 110), Run(500, 520), Run(105, 115)])
    assert (timeline.length, timeline.restarts) == (35, [15])
    assert [timeline.elapsed(time) for time in (0, 112, 300, 505, 900)] == [0, 12, 15, 20, 35]


@pytest.mark.slow
def test_the_page_fits_a_phone_and_a_desktop(tmp_path):
    long_names = {**DROP, "host": "x" * 200, "url": "http://h/" + "y" * 500}
    (tmp_path / "r.html").write_text(render(page, [*RECORDS, long_names]), encoding="utf-8")
    script = """
import sys
from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=sys.argv[1]).new_page()
    tab.goto(sys.argv[2])
    for width in (360, 1400):
        tab.set_viewport_size({"width": width, "height": 800})
        print(tab.evaluate("document.documentElement.scrollWidth"))
        print(tab.locator("path.rate").first.bounding_box()["width"])
"""
    # Playwright wants an event loop of its own.
    command = [sys.executable, "-c", script, require("chromium"), (tmp_path / "r.html").as_uri()]
    phone, narrow_chart, desktop, wide_chart = map(float, subprocess.check_output(command).split())
    assert (phone, desktop) == (360, 1400)
    assert 200 < narrow_chart < 360 < 800 < wide_chart
