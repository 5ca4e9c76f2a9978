"""PUSHBACK_METRICS_PORT, scraped over loopback while a crawl runs."""

import asyncio
import json
import logging
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scrapy import Request

from scrapy_pushback.core.ledger.tally import Counts
from scrapy_pushback.features.metrics.labels import FIRST_SCOPES, MAX_SCOPES, OTHERS, Labels
from tests.support.crawling import Crawl, crawl
from tests.support.models import Bucket, behind
from tests.support.process import Run, wait_until
from tests.support.programs import require, running
from tests.support.site import closed_port, slow_down

MANUAL = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
SCRAPE_CONFIG, RULES = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)


def get(port, path="/metrics"):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as response:
        return response.read().decode()


class Scrape:
    def __init__(self, port):
        self.text = get(port)
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples
            if sample.name == f"pushback_{name}" and labels.items() <= sample.labels.items()
        )
        return value


async def scrape_after(seconds, targets, **settings):
    port = closed_port()
    running = Crawl(targets, PUSHBACK_METRICS_PORT=port, **settings)
    await asyncio.sleep(seconds)
    scrape = Scrape(port)
    running.stop()
    await running
    return scrape


async def test_the_figures_agree_with_what_the_sites_saw(web):
    held = web.serve(lambda hit: slow_down(600) if hit.number == 3 else None, host="held.example")
    broken = web.serve(lambda hit: 500 if hit.path == "/1" else None, host="broken.example")
    limited = web.serve(behind(Bucket(2, burst=2)), host="limited.example")
    urls = [*held.urls(10), *broken.urls(5), *limited.urls(250)]
    scrape = await scrape_after(
        101, urls, CONCURRENT_REQUESTS_PER_DOMAIN=1, AUTOTHROTTLE_MAX_DELAY=60
    )

    counters = ("downloads_total", "pages_total", "refusals_total", "lost_total")
    assert [scrape(name, scope=held.host) for name in counters] == [3, 2, 1, 0]
    assert [scrape(name, scope=broken.host) for name in counters] == [len(broken.hits), 4, 0, 1]
    assert scrape("decisions_total", action="lost", cause="http_500") == 1
    assert scrape("hold_seconds", scope=held.host) == pytest.approx(500, abs=3)
    assert scrape("bound", scope=held.host, bound="hold") == 1
    assert scrape("waiting", scope=held.host) == 8
    assert scrape("queued", spider="recorder") == 8 + scrape("waiting", scope=limited.host)
    assert scrape("learned_limit", scope=limited.host) == pytest.approx(2, rel=0.3)
    assert scrape("allowed_rate", scope=limited.host) == pytest.approx(2, rel=0.3)
    documented = set(re.findall(r"^\| `(pushback_\w+)`", MANUAL, re.MULTILINE))
    assert {sample.name for sample in scrape.samples} == documented


async def test_the_refusals_of_a_bad_page_are_counted_apart(web):
    site = web.serve(lambda hit: 403 if hit.path == "/3" else None)
    scrape = await scrape_after(
        30, site.urls(100), DOWNLOAD_DELAY=1, RETRY_PRIORITY_ADJUST=1, AUTOTHROTTLE_MAX_DELAY=2
    )
    refusals = sum(hit.path == "/3" for hit in site.hits)
    assert scrape("refusals_total") == scrape("bad_page_refusals_total") == refusals > 1


async def test_labels_hold_no_secret_and_stay_text(web):
    site, odd = web.serve(host="api.example"), 'a"} 1\nup{b="\\'
    metas = [{"pushback_account": "hunter2"}] * 20
    metas += [{"download_slot": "http://me:hunter2@proxy.example"}, {"download_slot": odd}]
    requests = [Request(site.url(f"/{n}?token=hunter2"), meta=meta) for n, meta in enumerate(metas)]
    scrape = await scrape_after(5, requests, PUSHBACK_LIMITS={"api.example": "6/minute"})
    assert "hunter2" not in scrape.text
    assert scrape("pages_total", scope=odd) == 1
    assert scrape("pages_total", kind="account") == 6


def test_labels_are_bounded_and_a_late_host_that_refuses_still_gets_one():
    labels = Labels()
    for number in range(100_000):
        labels.add(f"host{number}", Counts(pages=1, refused=int(number > 90_000)))
    pages = {name: values["pages"] for name, _, values in labels.rows()}
    assert len(pages) == MAX_SCOPES + 1
    assert (pages[OTHERS], pages["host90001"]) == (100_000 - MAX_SCOPES, 1)
    assert f"host{FIRST_SCOPES}" not in pages


def test_the_count_of_pages_never_falls():
    labels, shown = Labels(), []
    for counts in (Counts(pages=2), Counts(pages=-1, refused=1), Counts(pages=1), Counts(pages=1)):
        labels.add("host", counts)
        shown.append(labels.labelled["host"]["pages"])
    assert shown == [2, 2, 2, 3]


@pytest.mark.parametrize("form", ["{},{}", "{}-{}", "[{}, {}]"])
async def test_a_range_gives_the_first_free_port_and_frees_it(web, caplog, form):
    caplog.set_level(logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        await crawl(PUSHBACK_METRICS_PORT=form.format(first, first + 20))
    port = int(re.search(r"Serving metrics on 127.0.0.1 port (\d+)", caplog.text)[1])
    assert first < port <= first + 20
    socket.create_server(("127.0.0.1", port)).close()


async def test_a_missing_extra_is_named(web, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ValueError, match=r"pip install .scrapy-pushback\[prometheus\]"):
        await crawl(PUSHBACK_METRICS_PORT=closed_port())


async def test_a_busy_port_is_a_clear_error(web):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValueError, match=f"PORT is {port}, but that port is in use.* range"):
            await crawl(PUSHBACK_METRICS_PORT=port)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("PORT", value) for value in (True, "http", 70_000, -1, [9420, 9410], [1, 2, 3], 94.1)),
        *(("HOST", value) for value in ("", 1, "no-such-name.example")),
    ],
)
async def test_a_bad_setting_is_named(web, name, value):
    settings = {"PUSHBACK_METRICS_PORT": closed_port(), f"PUSHBACK_METRICS_{name}": value}
    with pytest.raises(ValueError, match=f"^PUSHBACK_METRICS_{name} is .* Set it to"):
        await crawl(**settings)


def test_each_alert_fires_when_it_should(tmp_path):
    def series(name, spider, values):
        scope = "" if name == "queued" else ',scope="a",kind="host"'
        return {"series": f'pushback_{name}{{spider="{spider}"{scope}}}', "values": values}

    rising, flat = "0+60x40", "0x40"
    counters = ("downloads", "pages", "refusals", "bad_page_refusals", "lost")
    names = (*(f"{name}_total" for name in counters), "queued")
    crawls = {
        "well": (rising, rising, "0+21x40", "0+20x40", flat, "9x40"),
        "CrawlLostRequests": (rising, rising, flat, flat, "3x40", "9x40"),
        "CrawlIsRefused": (rising, "0+40x40", "0+20x40", flat, flat, "9x40"),
        "CrawlIsStalled": (flat, flat, flat, flat, flat, "9x40"),
    }
    firing = {
        "expr": 'count by (alertname, spider) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [
            {"labels": f'{{alertname="{name}",spider="{name}"}}', "value": 1}
            for name in list(crawls)[1:]
        ],
    }
    inputs = [
        series(name, spider, values)
        for spider, row in crawls.items()
        for name, values in zip(names, row, strict=True)
    ]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}]
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    (tmp_path / "config.yml").write_text(f"rule_files: [rules.yml]\n{SCRAPE_CONFIG}")
    for arguments in (["check", "config", "config.yml"], ["test", "rules", "test.yml"]):
        subprocess.run([require("promtool"), *arguments], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_prometheus_scrapes_a_crawl(serve, tmp_path):
    site = serve(lambda hit: slow_down(600) if hit.number == 2 else None)
    port, own_port = closed_port(), closed_port()
    targets = [{"targets": [f"127.0.0.1:{port}"]}]
    job = {"job_name": "scrapy", "scrape_interval": "1s", "static_configs": targets}
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [require("prometheus"), f"--config.file={tmp_path}/config.yml", "--log.level=error"]
    command += [
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{own_port}",
    ]

    def query(expression):
        with suppress(OSError):  # Prometheus answers 503 until it is ready.
            answer = json.loads(get(own_port, f"/api/v1/query?{urlencode({'query': expression})}"))
            return [each["metric"]["scope"] for each in answer["data"]["result"]]

    run = Run(tmp_path, site.urls(3), PUSHBACK_METRICS_PORT=port, CONCURRENT_REQUESTS_PER_DOMAIN=1)
    try:
        with running(command, own_port):
            wait_until(lambda: query("pushback_hold_seconds > 400"))
            assert query('pushback_refusals_total{spider="pages"} == 1') == [site.host]
        lint = [require("promtool"), "check", "metrics"]
        subprocess.run(lint, input=get(port), text=True, check=True)
    finally:
        run.process.terminate()
        run.wait()
    assert "ERROR" not in run.log
