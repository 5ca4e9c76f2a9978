"""Whose fault a failure is taken to be, judged by what whole crawls get and cost."""

import random
from collections import Counter

import pytest
import scrapy

from tests.support.crawling import Recorder, crawl
from tests.support.marks import slow
from tests.support.models import (
    Ban,
    Bucket,
    FixedWindow,
    Flaky,
    Outage,
    SlidingWindow,
    behind,
)
from tests.support.score import BUDGET, World, number_of, pages, score
from tests.support.site import RESET, Reply
from tests.support.virtual import Web

FREE = 4 / 0.3
"""Pages a second with four in flight, where each takes 0.3 s."""
NO_CONTROLS = {"PUSHBACK_CONTROL_REQUESTS": False}


def free(count, **parts):
    return World(pages(count), count / FREE, latency=0.3, **parts)


def broken(numbers, reply, count):
    urls = pages(count)
    return {urls[number]: reply for number in numbers}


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


async def test_forbidden_pages_behind_proxies_cost_no_proxy(web):
    forbidden = broken(range(30, 70), 403, 200)
    proxies = [web.proxy().url() for _ in range(3)]
    result = await score(web, free(200, broken=forbidden), PUSHBACK_PROXIES=proxies)
    assert (result.lost, result.spider.decided("stop")) == (0, [])
    assert result.seconds < 45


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
