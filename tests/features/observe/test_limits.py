"""The lines that observing suggests, put in the settings of a crawl that is switched on."""

import random
from types import SimpleNamespace

import pytest
from limits import parse

from scrapy_pushback.features.observe.traffic import SURE_ENOUGH, Traffic
from scrapy_pushback.pacing.log import LONGEST
from scrapy_pushback.protocol.verdict import Answer, Verdict
from tests.features.observe.test_findings import KnowsCaptchas, observe
from tests.projects.random_projects import ADDONS, crawl_with
from tests.support.models import (
    CAPTCHA,
    Bucket,
    ConnectionCap,
    FixedWindow,
    Flaky,
    Outage,
    SlidingWindow,
    Uniform,
    behind,
)
from tests.support.site import redirect

pytestmark = pytest.mark.virtual

LATENCY = Uniform(0.2, 0.3)
DELAY = {"DOWNLOAD_DELAY": 0.1}
AUTOTHROTTLE = {"AUTOTHROTTLE_ENABLED": True, "AUTOTHROTTLE_TARGET_CONCURRENCY": 2}


def suggested(spider):
    settings = {}
    for finding in spider.decided("finding"):
        if finding.cause == "setting":
            exec(finding.reason, {}, settings)
    return settings


@pytest.mark.parametrize(
    ("limiter", "rate", "project"),
    [
        (lambda: Bucket(2, burst=3), 2, DELAY),
        (lambda: Bucket(0.5, burst=10, refusal=503), 0.5, AUTOTHROTTLE),
        (lambda: Bucket(5), 5, DELAY),
        (lambda: Bucket(2, burst=5, refusal=CAPTCHA), 2, DELAY),
        (lambda: Bucket(2, burst=5, refusal=redirect("/captcha")), 2, DELAY),
        (lambda: FixedWindow(20, 10), 2, AUTOTHROTTLE),
        (lambda: FixedWindow(50, 10, phase=3, refusal=403), 5, DELAY),
        (lambda: FixedWindow(30, 60, retry_after=True), 0.5, {}),
        (lambda: SlidingWindow(30, 15), 2, DELAY),
        (lambda: ConnectionCap(2), 8, DELAY),
    ],
)
async def test_the_suggested_lines_are_not_refused_and_not_slow(web, limiter, rate, project):
    def serve():
        limited = behind(limiter(), latency=LATENCY)
        return web.serve(
            lambda h: CAPTCHA if h.path == "/captcha" else limited(h), host="a.example"
        )

    observed = await observe(serve().urls(300), KnowsCaptchas, **project)
    assert observed.found["limit"].startswith("The limit behind")
    site = serve()
    settings = {"ADDONS": ADDONS, **suggested(observed)}
    spider = await crawl_with(settings, KnowsCaptchas, targets=site.urls(150))
    assert len(site.hits) == len(spider.responses) == 150
    assert spider.seconds < 150 / rate / 0.8


def limit_after(limiter, gaps):
    """Send requests with about these gaps, and never slow down."""
    traffic, now = Traffic(), 0.0
    for gap in gaps:
        now += gap * random.uniform(0.5, 1.5)
        traffic.add(now)
        is_refused = limiter(SimpleNamespace(elapsed=now + random.uniform(0, 0.001)))
        traffic.log.settle(now, 1, "http_429" if is_refused else None)
    assert len(traffic.log.times) <= LONGEST
    return traffic.limit(Answer(Verdict.SLOW_DOWN, "http_429", 429))


@pytest.mark.parametrize("excess", [1.3, 3, 30])
@pytest.mark.parametrize(
    ("limiter", "rate"),
    [
        (lambda: Bucket(6, burst=20), 6),
        (lambda: FixedWindow(300, 60), 5),
        (lambda: SlidingWindow(20, 10), 2),
    ],
)
def test_a_crawl_that_is_longer_than_the_log(limiter, rate, excess):
    limit = limit_after(limiter(), [1 / rate / excess] * int(2000 * excess))
    stated = parse(limit.stated)
    assert limit.confidence >= SURE_ENOUGH
    assert 0.85 * rate <= stated.amount / stated.get_expiry() <= rate


def test_a_limit_that_was_met_long_before_the_close_is_found():
    assert "2 a second" in limit_after(Bucket(2, burst=9), [0.1] * 300 + [1] * 5000).words


@pytest.mark.parametrize("rule", [lambda: Flaky(0.15, 503), lambda: Outage(3, 8)])
async def test_failures_that_are_no_limit_suggest_none(serve, rule):
    spider = await observe(serve(behind(rule(), latency=LATENCY)).urls(200), **DELAY)
    assert ("refused" in spider.found, suggested(spider)) == (True, {})


@pytest.mark.parametrize("rule", [lambda: Bucket(0.5, 10), lambda: SlidingWindow(70, 10, True)])
async def test_no_rate_is_suggested_if_the_host_never_accepted_again(serve, rule):
    spider = await observe(serve(behind(rule(), latency=LATENCY)).urls(200))
    assert ("don't show its rate" in spider.found["limit"], suggested(spider)) == (True, {})
