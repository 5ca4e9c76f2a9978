"""The decision log, the report and the metrics of an observed crawl."""

import asyncio

from tests.features.metrics.test_metrics import Scrape
from tests.features.report.conftest import pushback  # noqa: F401
from tests.projects.random_projects import ADDONS, crawl_with
from tests.support.crawling import Crawl, Recorder
from tests.support.models import Bucket, behind
from tests.support.site import closed_port
from tests.support.virtual import Web


def test_an_observed_run_beside_one_that_is_switched_on(pushback, tmp_path):  # noqa: F811
    log = tmp_path / "log.jsonl"
    settings = {"ADDONS": ADDONS, "PUSHBACK_LOG": log, "AUTOTHROTTLE_ENABLED": True}
    with Web() as web:
        site = web.serve(behind(Bucket(0.5, burst=3), latency=0.2), host="shop.example.com")
        for is_observed in (True, False):
            settings["PUSHBACK_OBSERVE"] = is_observed
            spider = web.run(crawl_with(settings, Recorder, targets=site.urls(100)))
            if is_observed:
                pages, refused = len(spider.responses), len(site.hits) - len(spider.responses)
            web.clock.skip(3600)
    _, observed, on, *_ = pushback("report", log).stdout.splitlines()
    assert observed.split()[3:5] == ["observed", str(pages)]
    assert f" {refused}  {100 - pages} ({100 - pages}%)  AutoThrottle" in observed
    assert on.split()[3:5] == ["on", "100"]

    finding = f"Refused {refused} of {pages + refused}: HTTP 429"
    assert f"shop.example.com:\n  {finding}" in pushback("report", log, "--run", "1").stdout
    pushback("report", log, "--run", "1", "-o", "report.html")
    assert f"<li>{finding}" in (tmp_path / "report.html").read_text()


async def test_the_metrics_are_marked_as_observed(serve, web):
    port, site = closed_port(), serve(lambda hit: 403 if hit.number <= 2 else None)
    settings = {"PUSHBACK_OBSERVE": True, "PUSHBACK_METRICS_PORT": port, "DOWNLOAD_DELAY": 1}
    running = Crawl(site.urls(30), **settings)
    await asyncio.sleep(15)
    scrape = Scrape(port)
    await running
    assert [scrape(name) for name in ("observed", "refusals_total", "lost_total")] == [1, 2, 2]
