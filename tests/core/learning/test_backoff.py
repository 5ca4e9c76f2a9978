import pytest
from scrapy import Request

from scrapy_pushback import Blocked, HostUnavailable
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, closed_port, gaps, redirect, slow_down

pytestmark = pytest.mark.virtual
ROOMY = {"AUTOTHROTTLE_MAX_DELAY": 60}


@pytest.mark.parametrize("reply", [404, 500, 403, 429, "redirect"])
async def test_no_failure_speeds_a_host_up(serve, reply):
    def respond(hit):
        if reply != "redirect":
            return reply
        return 404 if "gone" in hit.path else redirect(f"/gone{hit.path}")

    site = serve(respond)
    await crawl(
        site.urls(5),
        AUTOTHROTTLE_START_DELAY=0.25,
        RETRY_ENABLED=False,
        PUSHBACK_BLOCK_BACKOFF=False,
    )
    assert site.hits[-1].time - site.hits[-4].time >= 3 * 0.25 * 0.8


async def test_dead_links_at_most_double_the_delay(serve):
    spider = await crawl(serve(404).urls(12), AUTOTHROTTLE_START_DELAY=0.1, **ROOMY)
    delays = [decision.seconds for decision in spider.decided("backoff")]
    assert delays == pytest.approx([*(0.1 * 1.1**n for n in range(1, 8)), 0.2])


async def test_refusals_in_flight_together_are_one_step(serve):
    site = serve(lambda hit: Reply(429, delay=1) if 2 <= hit.number <= 9 else None)
    spider = await crawl(site.urls(9), **ROOMY)
    assert len(spider.responses) == 9
    assert len(spider.decided("backoff")) == 1


@pytest.mark.parametrize("reply", [429, 403, Reply(delay=2), Reply(hang_up=True)])
async def test_the_host_backs_off_even_without_retries(serve, reply):
    site = serve(reply)
    spider = await crawl(site.urls(4), RETRY_ENABLED=False, DOWNLOAD_TIMEOUT=0.2, **ROOMY)
    assert len(spider.failures) == len(site.hits) == 4
    assert all(gap >= least for gap, least in zip(gaps(site.hits), [0.25, 0.5, 1], strict=True))


@pytest.mark.parametrize("slot", [None, "own"])
async def test_retry_after_holds_every_queued_request_then_one_probe_goes(serve, slot):
    site = serve(lambda hit: slow_down(1.5) if hit.number == 1 else Reply(delay=0.2))
    requests = [Request(url, meta={"download_slot": slot}) for url in site.urls(6)]
    spider = await crawl(requests, PUSHBACK_BLOCK_BACKOFF=False)
    assert len(spider.responses) == 6
    assert site.hits[1].time - site.hits[0].answered >= 1.5
    assert site.hits[2].time >= site.hits[1].answered


async def test_retry_after_on_a_captcha_that_only_the_spider_knows_holds_the_host(serve):
    class Wary(Recorder):
        def is_blocked(self, response):
            return response.text == "captcha"

    site = serve(lambda hit: Reply(200, "captcha", {"Retry-After": 1}) if hit.number == 1 else None)
    await crawl(site.urls(2), Wary)
    assert gaps(site.hits)[0] >= 1


@pytest.mark.parametrize("wait", ["7201", "9" * 20])
async def test_a_wait_over_the_limit_stops_the_host(serve, wait, caplog):
    site, other = serve(slow_down(wait)), serve()
    spider = await crawl(site.urls(5) + other.urls(2))
    assert len(site.hits) == 1
    assert spider.urls == other.urls(2)
    assert [type(error) for error in spider.errors].count(HostUnavailable) == 4
    assert [type(error) for error in spider.errors].count(Blocked) == 1
    assert all("PUSHBACK_MAX_WAIT" in str(error) for error in spider.errors)
    assert len(spider.decided("stop")) == 1
    assert f"Gave up on {site.host}" in caplog.text


async def test_a_spent_quota_is_waited_out_without_a_refusal(serve):
    def respond(hit):
        left = 2 - (hit.number - 1) % 3
        return Reply(headers={"X-RateLimit-Remaining": left, "X-RateLimit-Reset-After": 1})

    site = serve(respond)
    spider = await crawl(site.urls(4), CONCURRENT_REQUESTS=1)
    assert site.hits[3].time - site.hits[0].time >= 1
    assert len(spider.responses) == 4


@pytest.mark.wire
async def test_a_faulty_proxy_is_not_held_against_the_site(serve):
    site, proxy = serve(), serve(407)
    requests = [
        Request(site.url("/refused"), meta={"proxy": proxy.url()}),
        Request(site.url("/dead"), meta={"proxy": f"http://127.0.0.1:{closed_port()}"}),
        Request(site.url("/tunnel").replace("http", "https"), meta={"proxy": proxy.url()}),
    ]
    spider = await crawl(requests)
    assert len(spider.failures) == 3
    assert not spider.decided("backoff")
    assert not site.hits
