"""What it costs when the site is not what it first seemed to be."""

import logging
import random
from itertools import pairwise
from statistics import mean

import pytest
from scrapy import Request
from scrapy.pipelines.files import FilesPipeline

from tests.support.crawling import Recorder, crawl
from tests.support.marks import slow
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
from tests.support.score import BUDGET, CaptchaAware, World, number_of, pages, score
from tests.support.site import RESET, Reply, redirect
from tests.support.virtual import Web
from tests.support.virtual_network import REFUSED

HOST = "shop.example.com"
FREE = 4 / 0.3
"""Pages a second with four in flight, where each takes 0.3 s."""


@pytest.mark.parametrize("reply", [403, REFUSED])
async def test_a_host_that_never_serves_a_page_is_given_up_in_a_minute(web, caplog, reply):
    caplog.set_level(logging.INFO)
    site = web.serve(reply, host=HOST)
    settings = BUDGET | {"ROBOTSTXT_OBEY": False, "LOGSTATS_INTERVAL": 20}
    spider = await crawl(site.urls(200), **settings)
    assert len(spider.errors) == 200
    assert 55 < spider.seconds < 75
    assert "given up in" in caplog.text


async def test_a_host_that_never_serves_a_page_is_waited_for_if_it_names_a_wait(web):
    closed = Outage(0, 300, Reply(503, headers={"Retry-After": 100}))
    site = web.serve(behind(closed), host=HOST, robots="")
    assert len((await crawl(site.urls(20), **BUDGET)).responses) == 20


def seconds_among_random_refusals(share, seed):
    with Web(seed) as web:
        world = World(pages(300), 300 / FREE, faults=[Flaky(share, 429)], latency=0.3)
        result = web.run(score(web, world))
    assert not result.lost
    return result.seconds


@pytest.mark.parametrize("seed", [0, slow(1), slow(2), slow(3)])
def test_refusals_at_any_rate_are_no_limit(seed):
    assert seconds_among_random_refusals(0.3, seed) < 430


@pytest.mark.slow
def test_a_host_that_refuses_most_requests_at_random_is_crawled_to_its_end():
    """Its longest runs of refusals look just like bans, so the time varies widely with the seed."""
    seconds = [seconds_among_random_refusals(0.6, seed) for seed in range(4)]
    assert sum(seconds) / len(seconds) < 750
    assert max(seconds) < 1500


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_gateway_errors_do_not_lower_a_limit(seed):
    # The limiter counts the requests that fail behind it too.
    world = World(pages(200), 200 / 0.75 / 0.33, [Bucket(0.33, 3)], [Flaky(0.25, 504)])
    with Web(seed) as web:
        result = web.run(score(web, world))
    assert not result.lost
    assert result.speed > 0.8


async def test_a_quick_bucket_that_refuses_with_400_is_found(web):
    result = await score(web, World(pages(400), 40, [Bucket(10, 10, 400)], latency=0.05))
    assert not result.lost
    assert result.speed > 0.8


@pytest.mark.parametrize("reply", [429, 403, slow(503)])
async def test_one_bad_night_does_not_slow_the_next(web, tmp_path, reply):
    site = web.serve(behind(Outage(10, 610, reply), latency=0.3), host=HOST)
    for _ in range(2):
        spider = await crawl(site.urls(400), PUSHBACK_STATE=str(tmp_path / "state"), **BUDGET)
        assert len(spider.responses) == 400
        web.clock.skip(86_400)
    assert spider.seconds < 1.2 * 400 / FREE


@pytest.mark.parametrize("refusal", [403, slow(503), slow(RESET), slow(CAPTCHA)])
async def test_a_cdns_copies_say_nothing_of_the_limit_behind_it(web, refusal):
    origin = behind(SlidingWindow(20, 10, refusal=refusal), latency=0.2)
    is_cached = {number: random.random() < 0.5 for number in range(400)}

    site = web.serve(
        lambda hit: Reply(headers={"Age": 99}) if is_cached[number_of(hit)] else origin(hit),
        host=HOST,
    )
    spider = await crawl(site.urls(400), CaptchaAware, **BUDGET)
    assert len(spider.responses) == 400
    assert spider.seconds < 200 / 2 / 0.6


@pytest.mark.parametrize("as_files", [False, True])
async def test_signed_links_are_followed_before_they_expire(web, tmp_path, as_files):
    def download(hit):
        signed = float(hit.path.partition("?at=")[2])
        return Reply(delay=4) if hit.time < signed + 120 else 403

    class Files(Recorder):
        async def start(self):
            yield Request("data:,list")

        def parse(self, response):
            yield from ({"file_urls": [url]} for url in self.targets)

    files = web.serve(download, host="files.example.net", robots="")
    site = web.serve(
        lambda hit: redirect(files.url(f"{hit.path}?at={hit.time}")), host=HOST, robots=""
    )
    media = {
        "ITEM_PIPELINES": {FilesPipeline: 1},
        "FILES_STORE": str(tmp_path),
        "MEDIA_ALLOW_REDIRECTS": True,
    }
    spider = await crawl(
        site.urls(260), Files if as_files else Recorder, **BUDGET, **(media if as_files else {})
    )
    assert len(spider.responses) + sum(len(item["files"]) for item in spider.items) == 260


@pytest.mark.parametrize("meta", [{}, {"pushback_account": "key"}])
async def test_forbidden_pages_are_no_ban_of_an_account(web, meta):
    site = web.serve(
        lambda hit: 403 if 20 <= number_of(hit) < 50 else Reply(delay=0.3), host=HOST, robots=""
    )
    spider = await crawl([Request(url, meta=meta) for url in site.urls(100)], **BUDGET)
    assert len(spider.responses) == 70
    assert spider.seconds < 25  # Each forbidden page is asked for four times.


async def test_a_control_request_spends_no_scarce_limit(web):
    def respond(hit):
        return 403 if hit.path != "/export/0" and number_of(hit) < 30 else Reply(delay=0.1)

    site = web.serve(respond, host=HOST, robots="")
    first = Request(site.url("/export/0"), priority=1)
    limits = {f"{HOST}/export": "1/hour"}
    spider = await crawl([first, *site.urls(100)], PUSHBACK_LIMITS=limits, **BUDGET)
    assert (len(spider.responses), site.paths.count("/export/0")) == (71, 1)
    assert spider.seconds < 60


def draw_trouble(chance):
    """Return a rule, and the seconds for which the site follows it."""
    refusal = chance.choice(
        [429, 429, 403, 503, RESET, 500, Reply(429, headers={"Retry-After": 3})]
    )
    rule = chance.choice(
        [
            lambda hit: refusal,
            Flaky(chance.uniform(0.1, 0.7), refusal),
            Bucket(chance.uniform(0.05, 0.8), chance.choice([0, 5]), refusal),
            SlidingWindow(chance.randint(2, 20), chance.choice([10, 60]), refusal=refusal),
        ]
    )
    return rule, chance.choice([5, 20, 60, 120])


@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 24))])
def test_after_any_trouble_the_pace_comes_back(seed):
    rule, seconds = draw_trouble(random.Random(seed))
    latency, begins, ends = 4.0, 40, 40 + seconds
    bound, watched = ends + 12 * seconds + 150, 60

    class Endless(Recorder):
        def parse(self, response):
            if site.hits[-1].elapsed < bound + watched:
                yield Request(f"{response.url.partition('?')[0]}?{len(site.hits)}")

    def during_trouble(hit):
        return rule(hit) if begins <= hit.elapsed < ends else None

    with Web(seed) as web:
        site = web.serve(behind(during_trouble, latency=latency), host=HOST, robots="")
        web.run(crawl(site.urls(16), Endless, **BUDGET))
    served = sum(bound <= hit.elapsed < bound + watched for hit in site.pages)
    assert served >= 0.9 * watched * 4 / latency


@pytest.mark.parametrize("seed", [*range(2), *map(slow, range(2, 24))])
def test_after_a_bad_spell_a_limited_host_is_crawled_at_its_limit_again(seed):
    chance, rate, watched = random.Random(seed), 2, 60
    limit = chance.choice([Bucket(rate, 5), SlidingWindow(rate, 1), FixedWindow(5 * rate, 5)])
    spell, seconds = Flaky(chance.uniform(0.3, 0.8), 429), chance.choice([10, 20, 40])
    begins, ends = 60, 60 + seconds
    bound = ends + 12 * seconds + 150

    def during_spell(hit):
        return spell(hit) if begins <= hit.elapsed < ends else None

    with Web(seed) as web:
        site = web.serve(behind(during_spell, limit, latency=0.2), host=HOST, robots="")
        web.run(crawl(site.urls(rate * (bound + watched)), stop_after=bound + watched, **BUDGET))
    served = sum(bound <= hit.elapsed and hit.status == 200 for hit in site.pages)
    assert served >= 0.9 * watched * rate


def seconds_with_strays_and_a_limit_at_first(seed):
    window = SlidingWindow(16, 60, refusal=403)
    limits = [lambda hit: window(hit) if hit.elapsed < 60 else None]
    with Web(seed) as web:
        result = web.run(score(web, World(pages(700), 175, limits, [Flaky(0.05, 403)], latency=1)))
    assert not result.lost
    return result.seconds


@pytest.mark.slow
def test_stray_failures_do_not_keep_up_a_limit_that_has_gone():
    """One crawl's time is mostly the luck of its strays, so the mean is judged."""
    assert mean(map(seconds_with_strays_and_a_limit_at_first, range(6))) < 175 + 12 * 60


async def test_the_last_retries_of_forbidden_pages_are_not_waited_out_as_a_ban(web):
    urls, ban = pages(80), Ban(SlidingWindow(6, 1, refusal=403), 60)
    forbidden = {urls[number]: 403 for number in (21, 22, 26, 62, 64, 69)}
    result = await score(web, World(urls, 80 / 6, [ban], broken=forbidden, latency=0.05))
    silences = [later.time - hit.time for hit, later in pairwise(result.site.pages)]
    assert not result.lost
    assert ban.count == 1  # A forbidden page can pass no test of the limit, so it earns no ban.
    assert sum(each for each in silences if each > 5) < 60


async def test_a_page_that_always_refreshes_to_a_captcha_is_given_up(web):
    limited = behind(Bucket(2, 4, CAPTCHA))
    refresh = '<meta http-equiv="refresh" content="0; url=/captcha">'
    replies = {"/11": refresh, "/captcha": CAPTCHA}
    site = web.serve(lambda hit: replies.get(hit.path) or limited(hit), host=HOST)
    spider = await crawl(site.urls(40), CaptchaAware, stop_after=3600)
    assert (len(spider.responses), len(spider.errors)) == (39, 1)
    assert site.paths.count("/11") < 40


@pytest.mark.parametrize("reply", [503, 502, RESET])
async def test_an_outage_teaches_no_limit(web, reply):
    world = World(pages(900), 900 / FREE, faults=[Outage(30, 150, reply)], latency=0.3)
    result = await score(web, world)
    reopened = next(hit.time for hit in result.site.pages if hit.elapsed >= 150)
    assert sum(0 <= hit.time - reopened < 10 for hit in result.site.pages) >= 0.85 * 10 * FREE
    assert not result.spider.decided("finding")


@pytest.mark.parametrize("phase", [0.1, slow(0.5), slow(0.9)])
async def test_a_ban_that_each_request_starts_again_gets_its_silence(web, phase):
    ban = Ban(FixedWindow(8, 1, phase, refusal=403), 10, renews=True)
    site = web.serve(behind(ban), host=HOST)
    await crawl(site.urls(60), **BUDGET)
    first = next(hit for hit in site.pages if hit.status == 403)
    served = next(hit for hit in site.pages if hit.status == 200 and hit.time > first.time + 1)
    assert served.time - first.time < 25


async def test_a_limit_that_has_fallen_is_soon_found_to_be_back(web):
    limit = Bucket(lambda now: 4 if 25 < now < 65 else 12, 5)
    site = web.serve(behind(limit), host=HOST)
    await crawl(site.urls(1500), **BUDGET)
    served = sum(105 <= hit.elapsed < 115 and hit.status == 200 for hit in site.pages)
    assert served > 2 * 4 * 10


@pytest.mark.parametrize(("begins", "strays"), [(330, 0), slow(1300, 0.05)])
async def test_a_closure_of_a_limited_host_is_not_waited_out_as_a_long_window(web, begins, strays):
    faults = [Outage(begins, begins + 70, 429), Flaky(strays, 429)]
    urls = pages(int(0.7 * begins) + 40)
    result = await score(web, World(urls, len(urls) / 0.7, [Bucket(0.7, 3)], faults))
    assert not result.lost
    assert max(later.time - hit.time for hit, later in pairwise(result.site.pages)) < 70
