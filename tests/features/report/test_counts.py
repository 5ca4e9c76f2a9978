"""The closing table and the log's summary both agree with what the site answered."""

import logging
from contextlib import closing

import pytest
from scrapy import Request

from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.log_file import read_log
from scrapy_pushback.features.report.summary import summary
from tests.support.crawling import Recorder, crawl
from tests.support.site import redirect, slow_down

pytestmark = pytest.mark.virtual


class Wary(Recorder):
    def is_blocked(self, response):
        return b"captcha" in response.body


async def test_a_captcha_is_refused_and_only_pages_are_pages(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    first_answers = {"/0": "captcha", "/1": 429, "/2": redirect("/moved"), "/3": 404}

    def respond(hit):
        if hit.path == "/4":
            return 403
        return first_answers.get(hit.path) if hit.attempt == 1 else None

    site = serve(respond, robots="User-agent: *\nDisallow: /5")
    log = tmp_path / "decisions.jsonl"
    settings = {"ROBOTSTXT_OBEY": True, "PUSHBACK_MAX_BLOCKED_RETRIES": 1, "PUSHBACK_LOG": log}
    spider = await crawl(site.urls(10), Wary, **settings)

    assert len(spider.responses) == 7
    table = next(line for line in caplog.messages if "Top hosts" in line)
    assert table.splitlines()[:3] == ["Lost 1 request:", "       1  HTTP 403", "Top hosts:"]
    assert table.splitlines()[4].split()[:4] == [site.host, "7", "2", "1"]
    with closing(History(read_log(log))) as history:
        assert next(history.hosts())[:4] == (site.host, 7, 2, 1)
        samples = list(history.samples(site.host))
    assert sum(each.pages + each.refused + each.other for each in samples) == len(site.hits)


async def crawl_and_report(targets, tmp_path, caplog, **settings):
    """Return the closing table and the summary of the log, each as lines with single spaces."""
    caplog.set_level(logging.INFO)
    await crawl(targets, PUSHBACK_LOG=tmp_path / "log", **settings)
    table = next(line for line in caplog.messages if "Top hosts" in line)
    with closing(History(read_log(tmp_path / "log"))) as history:
        texts = table, "\n".join(summary(history))
    return [[" ".join(line.split()) for line in text.splitlines()] for text in texts]


async def test_a_failed_crawl_leads_with_its_losses_and_its_stopped_host(web, tmp_path, caplog):
    shut = web.serve(slow_down(86_400), host="shut.example")
    broken = web.serve(lambda hit: 500 if hit.path == "/1" else None, host="broken.example")
    for lines in await crawl_and_report([*shut.urls(6), *broken.urls(6)], tmp_path, caplog):
        assert lines[:2] == ["Lost 7 requests:", "5 a wait longer than PUSHBACK_MAX_WAIT"]
        assert set(lines[2:4]) == {"1 HTTP 429", "1 HTTP 500"}
        assert lines[4].startswith("Stopped shut.example: ")
        (stopped,) = (line for line in lines if "STOPPED" in line)
        assert stopped.startswith("shut.example 0 1 6 ")


async def test_each_scope_has_a_row_and_a_page_counts_once(web, tmp_path, caplog):
    site = web.serve(host="api.example")
    requests = [Request(url, meta={"pushback_account": "hunter2"}) for url in site.urls(10)]
    limits = {"api.example": "2/second"}
    reports = await crawl_and_report(requests, tmp_path, caplog, PUSHBACK_LIMITS=limits)
    for lines in reports:
        (row,) = (line for line in lines if line.startswith("api.example [limit] [account "))
        assert row.endswith("] 10 0 0 2/s a stated limit")
        assert "hunter2" not in str(lines)
    assert "10 pages from 1 host, 0 refused, 0 lost." in reports[1]


async def test_a_refusal_that_a_middleware_makes_is_no_page(web, tmp_path, caplog):
    class Captchas:
        def process_response(self, request, response):
            return response.replace(status=429) if b"captcha" in response.body else response

    site = web.serve(lambda hit: "captcha" if hit.number == 2 else None, host="shop.example")
    middlewares = {Captchas: 600}
    for lines in await crawl_and_report(
        site.urls(5), tmp_path, caplog, DOWNLOADER_MIDDLEWARES=middlewares
    ):
        assert any(line.startswith("shop.example 5 1 0 ") for line in lines)


def forbids(*pages, status=403):
    return lambda hit: status if int(hit.path[1:]) in pages else None


async def refused_in_both(targets, tmp_path, caplog, **settings):
    """Return the first row's "refused", in the closing table and in the summary of the log."""
    reports = await crawl_and_report(targets, tmp_path, caplog, **settings)
    rows = (next(line for line in lines if line.startswith("shop.example ")) for lines in reports)
    return [int(row.split()[2]) for row in rows]


@pytest.mark.parametrize(
    "respond",
    [
        forbids(0),
        forbids(59),
        forbids(*range(3, 60, 7)),
        forbids(*range(10, 40)),
        forbids(5, 25, status=502),
    ],
    ids=["first", "last", "scattered", "in a row", "gateway"],
)
async def test_bad_pages_are_lost_but_not_refused(web, tmp_path, caplog, respond):
    site = web.serve(respond, host="shop.example")
    settings = {"DOWNLOAD_DELAY": 0.5, "AUTOTHROTTLE_MAX_DELAY": 60}
    assert await refused_in_both(site.urls(60), tmp_path, caplog, **settings) == [0, 0]


async def test_a_bad_page_with_a_body_is_not_refused_either(web, tmp_path, caplog):
    site = web.serve(forbids(5), host="shop.example")
    requests = [Request(url, method="PUT", body="a") for url in site.urls(30)]
    assert await refused_in_both(requests, tmp_path, caplog, DOWNLOAD_DELAY=0.5) == [0, 0]


async def test_a_page_that_seemed_bad_and_was_then_served_was_refused(web, tmp_path, caplog):
    site = web.serve(
        lambda hit: 403 if hit.path == "/5" and hit.attempt < 4 else None, host="shop.example"
    )
    settings = {"DOWNLOAD_DELAY": 0.2, "RETRY_PRIORITY_ADJUST": 1, "AUTOTHROTTLE_MAX_DELAY": 60}
    assert await refused_in_both(site.urls(90), tmp_path, caplog, **settings) == [3, 3]


async def test_the_limiters_refusal_of_a_bad_page_counts_and_keeps_its_time(web, tmp_path, caplog):
    def respond(hit):
        return (429 if hit.attempt == 1 else 403) if hit.path == "/5" else None

    site = web.serve(respond, host="shop.example")
    settings = {"DOWNLOAD_DELAY": 2, "AUTOTHROTTLE_MAX_DELAY": 60}
    assert await refused_in_both(site.urls(30), tmp_path, caplog, **settings) == [1, 1]
    first = next(hit for hit in site.hits if hit.path == "/5")
    with closing(History(read_log(tmp_path / "log"))) as history:
        (sample,) = (each for each in history.samples(site.host) if each.refused)
        assert sample.time - history.runs[0].began == pytest.approx(first.elapsed, abs=1.5)


async def test_a_ban_is_refused(web, tmp_path, caplog):
    site = web.serve(lambda hit: 403 if hit.number > 20 else None, host="shop.example")
    refused = await refused_in_both(site.urls(40), tmp_path, caplog, PUSHBACK_GIVE_UP_AFTER=20)
    assert refused == [len(site.hits) - 20] * 2


@pytest.mark.parametrize("pages", [[5], range(3, 60, 7), range(10, 30)], ids=str)
async def test_a_page_that_is_forbidden_on_every_proxy_is_bad(web, tmp_path, caplog, pages):
    site = web.serve(forbids(*pages), host="shop.example")
    pool = [web.proxy(host=f"proxy{number}.example").url("") for number in range(3)]
    settings = {"DOWNLOAD_DELAY": 0.5, "AUTOTHROTTLE_MAX_DELAY": 60, "PUSHBACK_PROXIES": pool}
    assert await refused_in_both(site.urls(60), tmp_path, caplog, **settings) == [0, 0]
