"""What real servers and CDNs send is read by what it comes with."""

import time

import pytest

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, redirect

pytestmark = pytest.mark.virtual
USUAL = {"AUTOTHROTTLE_MAX_DELAY": 60}


@pytest.mark.parametrize("status", [301, 400, 403, 500, 503])
async def test_a_retry_after_that_repeats_an_unspent_quotas_reset_is_no_wait(serve, status):
    reset = int(time.time()) + 86_400

    def flask_limiter(hit):
        headers = {
            "X-RateLimit-Limit": 5000,
            "X-RateLimit-Remaining": 5000 - hit.number,
            "X-RateLimit-Reset": reset,
            "Retry-After": int(reset - time.time()),
            "Location": "/moved",
        }
        return Reply(status if hit.path == "/7" else 200, headers=headers)

    site = serve(flask_limiter)
    spider = await crawl(site.urls(40), **USUAL)
    assert len(spider.responses) == (40 if status == 301 else 39)
    assert spider.seconds < 20


async def test_a_wait_on_a_redirect_delays_that_request_alone(serve):
    moved = Reply(302, headers={"Location": "/ready", "Retry-After": 30})
    site = serve(lambda hit: moved if hit.path == "/7" else None)
    await crawl(site.urls(20), **USUAL)
    assert site.paths[-1] == "/ready"
    assert site.hits[-2].elapsed < 1 < 30 <= site.hits[-1].elapsed


@pytest.mark.parametrize("status", [500, 502, 520])
async def test_a_lone_gateway_error_waits_alone(serve, status):
    error = Reply(status, headers={"Retry-After": 60})
    site = serve(lambda hit: error if hit.number % 50 == 25 else Reply(delay=0.2))
    spider = await crawl(site.urls(200), **USUAL)
    assert len(spider.responses) == 200
    assert max(hit.elapsed for hit in site.hits if hit.attempt == 1) < 8
    assert min(hit.elapsed for hit in site.hits if hit.attempt == 2) >= 60


@pytest.mark.parametrize(("status", "failures"), [(429, 1), (503, 1), (502, 6)])
async def test_a_refusal_or_a_run_of_gateway_errors_holds_the_host(serve, status, failures):
    error = Reply(status, headers={"Retry-After": 60})
    site = serve(lambda hit: error if 20 < hit.number <= 20 + failures else None)
    spider = await crawl(site.urls(60), CONCURRENT_REQUESTS=1, **USUAL)
    assert len(spider.responses) == 60
    assert max(gaps(site.hits[: 21 + failures])) >= 60


async def test_mediawikis_lag_is_a_slow_down(serve):
    lagged = Reply(200, '{"error": {"code": "maxlag"}}', {"Retry-After": 5, "X-Database-Lag": 7})
    site = serve(lambda hit: lagged if hit.number > 5 and hit.elapsed < 12 else None)
    spider = await crawl(site.urls(30), CONCURRENT_REQUESTS=1, **USUAL)
    assert [response.text for response in spider.responses] == [Reply().body] * 30
    assert len(site.hits) == 33


@pytest.mark.parametrize("status", [403, 429, 503])
async def test_a_challenge_on_robots_txt_leaves_the_pages_to_the_retry_hook(serve, status):
    class Passing(Recorder):
        def retry_blocked_request(self, request, response):
            return request.replace(headers={"Pass": "1"})

    challenge = Reply(status, headers={"x-vercel-mitigated": "challenge"})
    site = serve(lambda hit: None if "Pass" in hit.headers else challenge, robots=challenge)
    spider = await crawl(site.urls(3), Passing, ROBOTSTXT_OBEY=True, **USUAL)
    assert spider.urls == site.urls(3)


async def test_a_307_that_leads_nowhere_is_a_block(serve):
    replies = {"/0": Reply(307), "/1": redirect("/2", 307)}
    site = serve(lambda hit: replies.get(hit.path))
    spider = await crawl(site.urls(2), **USUAL)
    assert spider.urls == [site.url("/2")]
    assert site.paths.count("/0") == 4
    assert spider.stats["pushback/lost/challenge"] == 1
