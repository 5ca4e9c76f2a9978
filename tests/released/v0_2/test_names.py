"""The names that release 0.2.0 added to those in ../test_names.py."""

import asyncio
import json
import logging
import urllib.request
from argparse import ArgumentParser

import pytest
from scrapy import Request
from scrapy.settings import Settings
from scrapy.utils.misc import load_object

import scrapy_pushback
from scrapy_pushback import PushbackThrottle, SlowDown
from tests.released.test_names import assert_only_gained_optional_arguments
from tests.support.crawling import Crawl, Recorder, crawl
from tests.support.site import closed_port, gaps, slow_down

pytestmark = pytest.mark.virtual

SIGNATURES = {
    "Pace": ["delay", "concurrency", "in_flight", "hold", "bound=", "waiting="],
    "PushbackThrottle.hold": ["self", "host", "seconds"],
    "PushbackThrottle.paces": ["self"],
    "PushbackThrottle.set_limit": ["self", "pattern", "limit"],
    "SlowDown": ["seconds="],
}
SETTINGS = {
    "PUSHBACK_CONTROL_REQUESTS": True,
    "PUSHBACK_LIMITS": {},
    "PUSHBACK_QUOTA_HEADERS": ["example.com"],
    "PUSHBACK_STATE": None,
    "PUSHBACK_MAX_LOST": None,
    "PUSHBACK_RETRY_LOST": False,
    "PUSHBACK_METRICS_PORT": None,
    "PUSHBACK_METRICS_HOST": "127.0.0.1",
}
METRICS = """downloads_total pages_total refusals_total lost_total allowed_rate learned_limit
concurrency in_flight waiting hold_seconds stopped bound queued decisions_total"""
LOG_FIELDS = {
    "start": "spider job retry_lost logs_lost",
    "decision": "action host cause reason url seconds",
    "pace": "host span pages refused other gap floor limit waited settings",
    "end": "reason",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_arguments(name):
    assert_only_gained_optional_arguments(name, SIGNATURES[name])


async def test_every_setting_is_known(serve, caplog):
    spider = await crawl(serve().urls(1), **SETTINGS)
    assert len(spider.responses) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_each_way_to_end_keeps_its_stat(serve):
    site = serve(
        lambda hit: 500 if hit.path == "/broken" else None, robots="User-agent: *\nDisallow: /no"
    )
    paths = ["/a", "/a", "/no", "/broken"]
    targets = [*map(site.url, paths), Request(site.url("/later"), meta={"pushback_delay": 500})]
    spider = await crawl(targets, ROBOTSTXT_OBEY=True, stop_after=100)
    expected = {
        "pushback/requests/delivered": 1,
        "pushback/requests/duplicate": 1,
        "pushback/requests/forbidden": 1,
        "pushback/requests/unfinished": 1,
        "pushback/requests/accepted": 5,
        "pushback/lost": 1,
        "pushback/lost/http_500": 1,
    }
    assert {key: spider.stats.get(key) for key in expected} == expected
    assert [(each.cause, each.url) for each in spider.decided("lost")] == [
        ("http_500", site.url("/broken"))
    ]


async def test_too_many_losses_change_the_finish_reason(serve):
    spider = await crawl(serve(500).urls(1), PUSHBACK_MAX_LOST=0)
    assert spider.stats["finish_reason"] == "incomplete"


async def test_slow_down_is_a_hold(serve):
    class Polite(Recorder):
        def is_blocked(self, response):
            return len(site.hits) == 1 and SlowDown(30)

    site = serve()
    assert len((await crawl(site.urls(1), Polite)).responses) == 1
    assert gaps(site.hits)[0] >= 30


async def test_scopes_keep_their_names_and_can_be_steered(web):
    site = web.serve(host="api.example")
    meta = {"pushback_account": "sk-other-9876543210"}
    targets = [Request(url, meta=meta) for url in site.urls(4, "/search/")]
    running = Crawl(targets, DOWNLOAD_DELAY=5, PUSHBACK_LIMITS={"api.example/search": "9/day"})
    await asyncio.sleep(1)
    throttle = running.crawler.get_extension(PushbackThrottle)
    throttle.hold("api.example", 100)
    throttle.set_limit("api.example", "1/minute")
    paces = throttle.paces()
    spider = await running

    account = " [account 23cced475b10]"
    assert {f"api.example{account}", f"api.example/search [limit]{account}"} <= paces.keys()
    assert isinstance(paces["api.example"], scrapy_pushback.Pace)
    assert (paces["api.example"].bound, paces["api.example"].waiting) == ("hold", 3)
    assert gaps(site.hits)[0] >= 100
    assert gaps(site.hits)[-1] >= 60
    assert spider.stats["pushback/hold/operator"] == spider.stats["pushback/scope/operator"] == 1


async def test_the_decision_log_keeps_its_fields(serve, tmp_path):
    site = serve(lambda hit: slow_down(5) if hit.number == 1 else None)
    await crawl(site.urls(3), PUSHBACK_LOG=str(tmp_path / "log"))
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    for kind, fields in LOG_FIELDS.items():
        found = {key for line in lines if line["type"] == kind for key in line}
        assert {"pushback", "time", *fields.split()} <= found, kind


async def test_the_metrics_keep_their_names(serve):
    port = closed_port()
    running = Crawl(serve(slow_down(100)).urls(1), PUSHBACK_METRICS_PORT=port)
    await asyncio.sleep(10)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        text = response.read().decode()
    running.stop()
    await running
    assert [name for name in METRICS.split() if f"# TYPE pushback_{name} " not in text] == []
    assert 'kind="host"' in text


@pytest.mark.parametrize(
    "arguments",
    [
        "report log.jsonl -o page.html --host a.example --host b.example",
        "check https://a.example --spider books",
        "hosts --spider books",
        "forget a.example --spider books",
    ],
)
def test_the_command_keeps_its_arguments(arguments):
    command, parser = load_object("scrapy_pushback.report.command.Command")(), ArgumentParser()
    command.settings = Settings()
    command.add_options(parser)
    options, rest = parser.parse_known_args(arguments.split())
    command.process_options(rest, options)
    assert rest == arguments.partition(" -")[0].split()
