"""Whose fault a failure is taken to be, judged by what whole crawls get and cost."""

import random
from collections import Counter

import pytest
import scrapy
from scrapy import Request

from scrapy_pushback import HostUnavailable
from tests.support.crawling import Recorder, crawl
from tests.support.models import (
    CAPTCHA,
    Ban,
    Bucket,
    FixedWindow,
    Flaky,
    Outage,
    SlidingWindow,
    behind,
)
from tests.support.score import BUDGET, CaptchaAware, World, pages, score
from tests.support.site import RESET, Reply, gaps, redirect
from tests.support.virtual import Web

FREE = 4 / 0.3
"""Pages a second with four in flight, where each takes 0.3 s."""
NO_CONTROLS = {"PUSHBACK_CONTROL_REQUESTS": False}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def free(count, **parts):
    return World(pages(count), count / FREE, latency=0.3, **parts)


def broken(numbers, reply, count):
    urls = pages(count)
    return {urls[number]: reply for number in numbers}


def number_of(hit):
    return int(hit.path.rsplit("/", 1)[1])


@pytest.mark.parametrize("reply", [503, RESET, slow(500), slow(403)])
@pytest.mark.parametrize("numbers", [(7, 30, 41), (57, 58, 59)], ids=["scattered", "last"])
async def test_broken_pages_end_the_crawl_within_seconds(web, reply, numbers):
    result = await score(web, free(60, broken=broken(numbers, reply, 60)))
    first_served = {}
    for hit in result.site.pages:
        if hit.status == 200:
            first_served.setdefault(hit.path, hit.time)
    assert result.site.pages[-1].time - max(first_served.values()) < 15
    assert (result.lost, result.spider.decided("stop")) == (0, [])


@pytest.mark.parametrize("reply", [500, slow(403), slow(503)])
@pytest.mark.parametrize("seed", [1, slow(0), slow(2)])
def test_random_errors_do_not_give_a_bad_page_its_retries_again(reply, seed):
    bad, strays = range(5, 200, 12), Flaky(0.1, 500, 502, 504, RESET)
    with Web(seed) as web:
        result = web.run(score(web, free(200, faults=[strays], broken=broken(bad, reply, 200))))
    attempts = Counter(map(number_of, result.site.pages))
    assert max(attempts[number] for number in bad) <= 14
    assert not result.lost


@pytest.mark.parametrize("reply", [503, slow(403)])
@pytest.mark.parametrize("seed", [4, 5, *map(slow, (1, 3, 6, 18, 28))])
def test_random_errors_among_the_last_retries_of_bad_pages_teach_no_limit(reply, seed):
    bad, strays = broken(range(5, 60, 12), reply, 60), Flaky(0.15, 500, 502, 504, RESET)
    with Web(seed) as web:
        result = web.run(score(web, free(60, faults=[strays], broken=bad)))
    assert (result.lost, result.spider.decided("finding")) == (0, [])
    assert result.seconds < 60


@pytest.mark.parametrize("reply", [RESET, 403, slow(503)])
@pytest.mark.parametrize("last_served", [101, slow(99), slow(100)])
async def test_a_page_that_failed_by_chance_is_not_given_up_in_a_ban(web, reply, last_served):
    strays = {10: 502, 20: reply, 30: 502}
    ban = Ban(FixedWindow(last_served, 60, refusal=reply), 45, refusal=reply)
    world = World(
        pages(100), 60, [ban], [lambda hit: strays.pop(number_of(hit), None)], latency=0.05
    )
    assert not (await score(web, world)).lost


@pytest.mark.parametrize("settings", [{}, NO_CONTROLS], ids=["controls", "no controls"])
@pytest.mark.parametrize(("first", "run"), [(20, 12), (0, 12), slow(0, 70), slow(30, 70)])
async def test_a_run_of_forbidden_pages_does_not_stall_the_others(web, settings, first, run):
    count = run + 188
    result = await score(
        web, free(count, broken=broken(range(first, first + run), 403, count)), **settings
    )
    assert (result.lost, result.spider.decided("stop")) == (0, [])
    assert result.seconds < 35 + run
    assert not (settings and result.spider.decided("control"))


SHUFFLED = pytest.mark.xfail(
    scrapy.version_info < (2, 15),
    reason="Its pipeline reorders the files, and scattered 403s at the end pass for a limit.",
)


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=SHUFFLED)])
async def test_missing_files_do_not_stall_a_media_pipeline(web, tmp_path, first):
    class Files(Recorder):
        def parse(self, response):
            yield {"file_urls": files.urls(100)}

    files = web.serve(
        lambda hit: 403 if first <= number_of(hit) < first + 12 else Reply(delay=0.05),
        host="files.example.net",
    )
    pipeline = {"ITEM_PIPELINES": {"scrapy.pipelines.files.FilesPipeline": 1}}
    start = web.serve(host="shop.example.com").url()
    spider = await crawl([start], Files, **BUDGET, **pipeline, FILES_STORE=str(tmp_path))
    assert len(spider.items[0]["files"]) == 88
    assert spider.seconds < 30


@pytest.mark.parametrize("reply", [999, 400, RESET, slow(404), slow(418), slow(500), slow(529)])
async def test_a_limiter_is_learned_however_it_refuses(web, reply):
    result = await score(web, World(pages(300), 300 / 6, [Bucket(6, 4, reply)]))
    assert result.lost == 0
    assert result.speed >= 0.85
    # Dead links are common, so it takes the most refusals to recognise a limiter in them.
    assert result.refused <= (0.12 if reply == 404 else 0.07)


async def test_a_cache_that_names_a_wait_on_every_error_holds_the_host_once(web):
    wait = {"Retry-After": 5}
    errors = broken([5, 15, 25], Reply(404, headers=wait), 100)
    errors |= broken([40], Reply(403, headers=wait), 100)
    result = await score(web, free(100, broken=errors))
    assert len(result.spider.decided("hold")) == 1
    assert result.seconds < 100 / FREE + 5 + 4


@pytest.mark.slow
async def test_random_named_waits_are_kept_and_the_pace_comes_back(web):
    result = await score(
        web, free(700, faults=[Flaky(0.02, Reply(429, headers={"Retry-After": 1}))])
    )
    hits = result.site.pages
    waits = [hit for hit in hits if hit.status == 429]
    assert not [h for wait in waits for h in hits if 0.01 < h.time - wait.answered < 1]
    assert result.seconds < (700 / FREE + len(waits)) / 0.65
    assert result.lost == 0


@pytest.mark.parametrize("share", [0.04, slow(0.15)])
async def test_random_errors_lose_no_page_and_little_speed(web, share):
    result = await score(web, free(400, faults=[Flaky(share, 500, 502, 503, RESET)]))
    assert result.lost == 0
    assert result.speed >= 0.8 - 2.5 * share


@pytest.mark.parametrize("settings", [{}, {"RETRY_TIMES": 1}, slow(NO_CONTROLS)])
@pytest.mark.parametrize("reply", [403, RESET, slow(503), slow(500)])
async def test_requests_wait_out_a_ban_or_an_outage_without_using_retries(web, reply, settings):
    result = await score(web, free(50, faults=[Outage(4, 400, reply)]), **settings)
    assert result.lost == 0
    assert sum(hit.status != 200 for hit in result.site.pages) < 30
    assert result.seconds < 400 * 1.6


async def crawl_a_chain(site, count):
    class Paging(Recorder):
        def parse(self, response):
            super().parse(response)
            if len(self.responses) < count:
                yield self.request(site.url(f"/{len(self.responses)}"))

    return await crawl([site.url("/0")], Paging, **BUDGET)


async def test_a_chain_of_pages_waits_out_an_outage(web):
    site = web.serve(behind(Outage(2, 600, RESET), latency=0.2), host="shop.example.com")
    spider = await crawl_a_chain(site, 30)
    assert (len(spider.responses), spider.errors) == (30, [])


async def test_the_last_retries_of_a_page_get_as_much_rest_as_the_controls_that_passed(web):
    # Somebody else spends the limit just before the one retry that goes between two controls.
    limit, tries = Bucket(1.2, refusal=503), Counter()

    def shared(hit):
        tries[hit.path] += 1
        is_taken = hit.path == "/1" and tries[hit.path] <= 3
        return limit(hit) or (503 if is_taken else None)

    spider = await crawl_a_chain(web.serve(behind(shared, latency=0.1), host="shop.example.com"), 5)
    assert spider.decided("resume")[0].cause == "bad_pages"
    assert any("met a limit" in decision.reason for decision in spider.decided("backoff"))
    assert (len(spider.responses), spider.errors) == (5, [])


@pytest.mark.parametrize("latency", [0.02, 0.04, 0.06])
@pytest.mark.parametrize("seconds", [1, 1.2, 1.5])
async def test_a_window_that_has_room_for_the_controls_alone_loses_no_page(web, seconds, latency):
    window = SlidingWindow(3, seconds, refusal=RESET)
    site = web.serve(behind(window, latency=latency), host="shop.example.com")
    spider = await crawl_a_chain(site, 10)
    assert (len(spider.responses), spider.errors) == (10, [])


@pytest.mark.parametrize(
    ("reply", "settings", "setting", "seconds"),
    [
        (429, {"PUSHBACK_MAX_WAIT": 1500}, "PUSHBACK_MAX_WAIT", 1500),
        (429, {"PUSHBACK_GIVE_UP_AFTER": 300}, "PUSHBACK_GIVE_UP_AFTER", 300),
        (403, {}, "PUSHBACK_GIVE_UP_AFTER", 900),
    ],
)
async def test_a_hopeless_host_ends_the_crawl_with_a_reason(web, reply, settings, setting, seconds):
    site = web.serve(lambda hit: reply if hit.number > 20 else None, host="shop.example.com")
    spider = await crawl(site.urls(60), **BUDGET, **settings)
    (stop,) = spider.decided("stop")
    assert setting in stop.reason
    assert seconds <= spider.seconds <= seconds + 130
    assert len(spider.responses) + len(spider.errors) == 60
    assert any(isinstance(error, HostUnavailable) for error in spider.errors)


async def test_a_control_request_is_a_visible_repeat_that_nobody_else_sees(web, tmp_path):
    site = web.serve(
        lambda hit: 403 if 10 <= number_of(hit) < 25 else None,
        host="shop.example.com",
        robots="User-agent: *\nCrawl-delay: 1",
    )
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    spider = await crawl(site.urls(30), **BUDGET, **cache)
    repeats = [hit for hit in site.pages if hit.status == 200 and hit.attempt > 1]
    assert [site.url(hit.path) for hit in repeats] == [d.url for d in spider.decided("control")]
    assert 0 < len(repeats) < 10
    assert (len(spider.responses), len(spider.errors)) == (15, 15)
    assert min(gaps(site.hits)) >= 1


@pytest.mark.parametrize("unrepeatable", [{"method": "POST"}, {"meta": {"dont_retry": True}}])
async def test_only_a_plain_get_is_repeated(web, unrepeatable):
    site = web.serve(lambda hit: 403 if 10 <= number_of(hit) < 20 else None, host="a.example.com")
    spider = await crawl([Request(url, **unrepeatable) for url in site.urls(80)], **BUDGET)
    assert len(site.pages) == 80
    assert len(spider.responses) == 70
    assert not spider.decided("stop")


async def test_a_control_page_from_a_cdn_does_not_clear_a_host_that_is_down(web):
    def respond(hit):
        if number_of(hit) < 20:
            return Reply(headers={"Age": 9} if hit.attempt > 1 else {})
        return 503 if hit.elapsed < 200 else None

    site = web.serve(respond, host="shop.example.com")
    spider = await crawl(site.urls(100), **BUDGET)
    assert len(spider.responses) == 100
    assert sum(hit.status == 503 for hit in site.pages) < 25


async def test_a_control_page_that_has_gone_does_not_keep_the_host_down(web):
    served = set()

    def respond(hit):
        if hit.path in served or (hit.number > 20 and hit.elapsed < 30):
            return 403
        return served.add(hit.path)

    spider = await crawl(web.serve(respond, host="shop.example.com").urls(60), **BUDGET)
    assert len(spider.responses) == 60
    assert not spider.decided("stop")


@pytest.mark.slow
async def test_a_ban_is_remembered_and_waited_out_at_once(web):
    ban = Ban(FixedWindow(6, 1), seconds=12, renews=True)
    result = await score(web, World(pages(900), 900 / 6, [ban]))
    assert result.lost == 0
    assert ban.count <= 2
    assert result.refused * len(result.site.pages) <= 14
    assert result.speed >= 0.5


@pytest.mark.slow
async def test_an_hourly_limit_that_nothing_declares_loses_no_page(web):
    result = await score(web, World(pages(450), 3 * 3600, [SlidingWindow(150, 3600)]))
    assert (result.lost, result.spider.decided("stop")) == (0, [])
    assert result.speed >= 0.85
    assert result.refused <= 0.06


async def test_the_first_limit_is_near_the_truth_after_a_long_start_delay(web):
    result = await score(web, World(pages(200), 40, [Bucket(5, 5)]), AUTOTHROTTLE_START_DELAY=5)
    refused = next(hit.time for hit in result.site.pages if hit.status == 429)
    served = sum(hit.status == 200 and 0 < hit.time - refused < 10 for hit in result.site.pages)
    assert served >= 0.85 * 5 * 10


async def test_forbidden_pages_behind_proxies_cost_no_proxy(web):
    forbidden = broken(range(30, 70), 403, 200)
    proxies = [web.proxy().url() for _ in range(3)]
    result = await score(web, free(200, broken=forbidden), PUSHBACK_PROXIES=proxies)
    assert (result.lost, result.spider.decided("stop")) == (0, [])
    assert result.seconds < 45


async def test_a_limiter_that_redirects_to_a_captcha_is_learned(web):
    bucket = Bucket(6, 4, redirect("/check"))
    site = web.serve(
        lambda hit: CAPTCHA if hit.path == "/check" else behind(bucket)(hit), host="a.example.com"
    )
    spider = await crawl(site.urls(300), CaptchaAware, **BUDGET)
    assert len(spider.responses) == 300
    assert spider.seconds < 300 / 6 / 0.8
    assert site.paths.count("/check") <= 15


async def test_a_control_request_may_wait_for_a_token_from_the_same_host(web):
    class Token:
        def __init__(self, crawler):
            self.crawler = crawler

        from_crawler = classmethod(lambda cls, crawler: cls(crawler))

        async def process_request(self, request):
            is_control = request.meta.get("needs_token") and request.meta.get("dont_cache")
            if is_control and "/1000" not in site.paths:
                token = Request(site.url("/1000"), meta={"dont_retry": True})
                await self.crawler.engine.download_async(token)

    site = web.serve(lambda hit: 403 if 10 <= number_of(hit) < 25 else None, host="a.example.com")
    requests = [Request(url, meta={"needs_token": True}) for url in site.urls(40)]
    spider = await crawl(requests, **BUDGET, DOWNLOADER_MIDDLEWARES={Token: 500}, stop_after=900)
    assert "/1000" in site.paths
    assert (len(spider.responses), len(spider.errors)) == (25, 15)
    assert not spider.decided("stop")


@pytest.mark.parametrize("share", [0.4, slow(0.15)])
@pytest.mark.slow
async def test_many_scattered_forbidden_pages_are_no_limit(web, share):
    forbidden = broken(random.sample(range(250), round(share * 250)), 403, 250)
    result = await score(web, free(250, broken=forbidden))
    assert result.lost == 0
    assert result.seconds < 30 + 2 * len(result.site.pages) / FREE


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_bad_pages_do_not_excuse_the_refusals_of_a_known_limiter(seed):
    """The last retries are all of bad pages, so each refusal is followed by a forbidden one."""
    bad = broken(range(5, 300, 4), 403, 300)
    world = World(pages(300), 300 / 2, [Bucket(2, 0, RESET)], broken=bad)
    with Web(seed) as web:
        result = web.run(score(web, world))
    assert not result.lost
    assert result.refused < 0.03
    assert len(result.spider.decided("control")) < len(bad)


@pytest.mark.parametrize("reply", [503, 403])
@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_bad_pages_that_pass_for_refusals_do_not_earn_each_other_retries(reply, seed):
    bad, window = range(25 + seed, 200, 14), SlidingWindow(20, 10, refusal=reply)
    world = World(pages(200), 200 / 2, [window], broken=broken(bad, reply, 200))
    with Web(seed) as web:
        result = web.run(score(web, world))
    attempts = Counter(map(number_of, result.site.pages))
    assert sum(attempts[number] for number in bad) <= 6 * len(bad)
    assert not result.lost
