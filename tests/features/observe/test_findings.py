"""What an observed crawl says at its close, checked against what the server did."""

import asyncio
import gzip
import itertools
import logging

import pytest
from scrapy.downloadermiddlewares.retry import get_retry_request

from scrapy_pushback.features.observe import hosts
from tests.projects.random_projects import ADDONS, crawl_with
from tests.support.crawling import Recorder
from tests.support.models import CAPTCHA, Bucket, Outage, behind
from tests.support.site import Reply, gaps, redirect, slow_down

pytestmark = pytest.mark.virtual


async def observe(targets, spider=Recorder, **settings):
    settings = {"ADDONS": ADDONS, "PUSHBACK_OBSERVE": True, **settings}
    spider = await crawl_with(settings, spider, targets=targets)
    assert "pushback/observer_error" not in spider.stats
    assert "pushback/requests/unaccounted" not in spider.stats
    spider.found = {each.cause: each.reason for each in spider.decided("finding")}
    spider.lost = sorted(each.url for each in spider.decided("lost"))
    return spider


class KnowsCaptchas(Recorder):
    def is_blocked(self, response):
        return b"captcha" in response.body


class KnowsThemSlowly(Recorder):
    async def is_blocked(self, response):
        await asyncio.sleep(0.5)
        return b"captcha" in response.body


class KnowsTheirUrl(Recorder):
    def is_blocked(self, response):
        return "/captcha" in response.url


async def test_a_healthy_site_gives_nothing_to_say(serve, caplog):
    caplog.set_level(logging.INFO)
    spider = await observe(serve().urls(5), ROBOTSTXT_OBEY=True)
    assert (spider.found, spider.stats["pushback/observed"]) == ({}, True)
    assert spider.stats["pushback/requests/delivered"] == 5
    assert "Observing found no refusal, loss or ignored wait." in caplog.text


async def test_refusals_and_losses(serve, caplog):
    caplog.set_level(logging.INFO)
    site = serve(behind(Bucket(2, burst=3)))
    spider = await observe(site.urls(40), DOWNLOAD_DELAY=0.1)
    refused = sum(hit.status == 429 for hit in site.hits)
    assert (
        spider.found["refused"] == f"Refused {refused} of {len(site.hits)}: HTTP 429 ({refused})."
    )
    assert spider.lost == sorted(set(site.urls(40)) - set(spider.urls)) != []
    assert f"{site.host}:\n  {spider.found['refused']}" in caplog.text


@pytest.mark.parametrize("spider", [KnowsCaptchas, KnowsThemSlowly])
@pytest.mark.parametrize(
    "block", [CAPTCHA, Reply(200, gzip.compress(b"captcha"), {"Content-Encoding": "gzip"})]
)
async def test_block_pages_that_were_taken_for_pages(serve, spider, block):
    site = serve(lambda hit: block if hit.path in {"/1", "/2"} else None)
    spider = await observe(site.urls(6), spider, DOWNLOAD_DELAY=1)
    assert len(spider.responses) == 6
    assert spider.lost == [site.url("/1"), site.url("/2")]
    assert spider.found["block_pages"].startswith("Block pages delivered as pages: 2, such as")


async def test_a_block_page_that_the_spider_retries_is_no_loss(serve):
    class Retries(KnowsCaptchas):
        def parse(self, response):
            if b"captcha" in response.body:
                yield get_retry_request(response.request, spider=self)

    spider = await observe(
        serve(lambda hit: CAPTCHA if hit.attempt == 1 else None).urls(3), Retries
    )
    assert (spider.lost, spider.stats["pushback/requests/accepted"]) == ([], 3)
    assert "block_pages" not in spider.found


async def test_a_block_page_that_a_middleware_gets_past_is_no_loss(serve):
    class Solves:
        def process_response(self, request, response):
            return response.replace(body=b"page")

    spider = await observe(
        serve(CAPTCHA).urls(3), KnowsCaptchas, DOWNLOADER_MIDDLEWARES={Solves: 9}
    )
    assert spider.lost == []


@pytest.mark.parametrize("has_job", [False, True])
@pytest.mark.parametrize(
    ("spider", "robots"), [(KnowsCaptchas, 404), (KnowsTheirUrl, "User-agent: *\nDisallow: /c")]
)
async def test_pages_that_vanish_in_redirects_to_one_captcha(
    serve, tmp_path, spider, robots, has_job
):
    def respond(hit):
        if hit.path == "/captcha":
            return CAPTCHA
        return redirect("/captcha") if hit.path != "/0" else None

    site = serve(respond, robots=robots)
    job = str(tmp_path) if has_job else None
    spider = await observe(site.urls(9), spider, ROBOTSTXT_OBEY=True, JOBDIR=job)
    assert spider.lost == site.urls(9)[1:]
    assert spider.found["refused"].startswith("Refused 8 of")


async def test_redirects_to_one_ordinary_page_are_duplicates(serve):
    site = serve(lambda hit: None if hit.path == "/home" else redirect("/home"))
    spider = await observe(site.urls(5), KnowsCaptchas)
    assert (spider.found, spider.stats["pushback/requests/duplicate"]) == ({}, 4)


@pytest.mark.parametrize(("delay", "early"), [(1, 4), (6, 0)])
async def test_ignored_waits(serve, delay, early):
    site = serve(lambda hit: slow_down(5) if hit.number == 2 else None)
    slots = {site.host: {"delay": delay, "jitter": 0, "randomize_delay": False}}
    spider = await observe(site.urls(12), DOWNLOAD_SLOTS=slots)
    said = (
        f"Retry-After waits ignored: 1 of 1, the longest of 5 s. Requests sent too early: {early}."
    )
    assert spider.found.get("retry_after") == (said if early else None)


@pytest.mark.parametrize("is_obeyed", [True, False])
async def test_an_ignored_crawl_delay(serve, is_obeyed):
    robots = "User-agent: other\nCrawl-delay: 9\nUser-agent: *\nCrawl-delay: 2"
    site = serve(robots=robots)
    own = [] if is_obeyed else [site.url("/robots.txt")]
    spider = await observe([*own, *site.urls(20)], ROBOTSTXT_OBEY=is_obeyed, DOWNLOAD_DELAY=2)
    early = sum(gap < 1.99 for gap in gaps(site.hits))
    said = f"The delay of 2 s in robots.txt was ignored. Requests sent too early: {early}."
    assert spider.found["robots_delay"] == said
    assert spider.found.get("setting") == (None if is_obeyed else "ROBOTSTXT_OBEY = True")


@pytest.mark.parametrize(
    ("respond", "bad"),
    [
        (lambda hit: 403 if hit.path in {"/3", "/40"} else None, 2),
        (lambda hit: 503 if hit.path == "/3" else None, 3),
        (behind(Outage(10, 30, reply=403)), 0),
    ],
)
async def test_bad_pages_are_told_from_a_ban(serve, respond, bad):
    spider = await observe(serve(respond).urls(60), DOWNLOAD_DELAY=1)
    assert spider.found["refused"].partition("own: ")[2] == (f"{bad}." if bad else "")


async def test_memory_is_bounded_and_the_troubled_hosts_are_kept(web, monkeypatch):
    monkeypatch.setattr(hosts, "MAX_IDLE_SCOPES", 20)
    web.serve(lambda hit: 403 if hit.host == "0.example.com" else None, host="*.example.com")
    made = itertools.count()
    monkeypatch.setattr(hosts.Host, "__del__", lambda host: next(made), raising=False)
    spider = await observe([f"http://{number}.example.com/" for number in range(100)])
    assert {each.host for each in spider.decided("finding")} == {"0.example.com"}
    assert next(made) >= 100 - 21
