import logging

import pytest
from scrapy import Request

from tests.core.scopes.test_stated_limits import HOST, fullest
from tests.support.crawling import crawl
from tests.support.models import Bucket, Each, behind
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
KEYS = ("sk-live-alpha", "sk-live-beta")


def with_keys(site, count):
    return [
        Request(site.url(f"/{key[-4:]}/{n}"), meta={"pushback_account": key})
        for n in range(count)
        for key in KEYS
    ]


def is_alpha(hit):
    return hit.path.startswith("/lpha")


def split(site):
    return [h for h in site.pages if is_alpha(h)], [h for h in site.pages if not is_alpha(h)]


SPENT = Reply(headers={"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 600})


@pytest.mark.parametrize("reply", [slow_down(600), SPENT])
async def test_a_spent_key_stops_no_other_and_is_never_shown(web, caplog, tmp_path, reply):
    caplog.set_level(logging.DEBUG)
    site = web.serve(lambda hit: reply if hit.number == 1 else None, host=HOST)
    log = tmp_path / "log.jsonl"
    spider = await crawl(with_keys(site, 5), PUSHBACK_LOG=log)
    alpha, beta = split(site)
    assert len(spider.responses) == 10
    assert gaps(alpha)[0] >= 600
    assert beta[-1].elapsed < 5
    assert "[account " in spider.decided("hold")[0].host
    assert "sk-live" not in f"{caplog.text}{spider.stats}{spider.decisions}{log.read_text()}"


async def test_each_key_has_the_stated_limit_to_itself(web):
    site = web.serve(host=HOST)
    spider = await crawl(with_keys(site, 6), PUSHBACK_LIMITS={HOST: "3/minute"})
    assert [fullest(hits, 60) for hits in split(site)] == [3, 3]
    assert spider.seconds < 70


async def test_each_key_learns_its_own_limit(web):
    limiter = Each(is_alpha, lambda alpha: Bucket(1, burst=2) if alpha else None)
    site = web.serve(behind(limiter), host=HOST)
    spider = await crawl(with_keys(site, 100), AUTOTHROTTLE_MAX_DELAY=60)
    alpha, beta = split(site)
    assert len(spider.responses) == 200
    assert beta[-1].elapsed < 10
    assert len(alpha) < 125


@pytest.mark.parametrize("way", [{"DOWNLOAD_DELAY": 0.5}, {"ROBOTSTXT_OBEY": True}])
async def test_the_delay_and_robots_txt_bind_all_keys_together(web, way):
    site = web.serve(host=HOST, robots="User-agent: *\nCrawl-delay: 0.5")
    await crawl(with_keys(site, 5), **way)
    assert min(gaps(site.hits)) >= 0.5


async def test_a_revoked_key_is_given_up_alone(web):
    site = web.serve(lambda hit: 403 if is_alpha(hit) else None, host=HOST)
    spider = await crawl(with_keys(site, 20), PUSHBACK_GIVE_UP_AFTER=30, AUTOTHROTTLE_MAX_DELAY=60)
    assert (len(spider.responses), len(spider.failures)) == (20, 20)
    assert split(site)[1][-1].elapsed < 5


def named(resource, remaining):
    quota = {"x-ratelimit-resource": resource, "x-ratelimit-reset": 50}
    return Reply(headers={**quota, "x-ratelimit-remaining": remaining})


async def test_a_named_quota_binds_only_the_requests_that_draw_on_it(web):
    def respond(hit):
        return named("search", 0) if "/search" in hit.path else named("core", 5000)

    site = web.serve(respond, host=HOST)
    await crawl(site.urls(3, "/api/v3/search/") + site.urls(10, "/api/v3/repos/"))
    assert min(gaps([hit for hit in site.hits if "/search" in hit.path])) >= 50
    assert max(hit.elapsed for hit in site.hits if "/repos" in hit.path) < 5


@pytest.mark.parametrize(("value", "is_held"), [(False, False), (HOST, False), ("a.example", True)])
async def test_header_quotas_can_be_switched_off(web, value, is_held):
    spider = await crawl(web.serve(SPENT, host=HOST).urls(2), PUSHBACK_QUOTA_HEADERS=value)
    assert (spider.seconds >= 600) == is_held


@pytest.mark.parametrize("controls", [True, False])
async def test_forbidden_pages_look_no_more_like_a_ban_with_an_account(serve, controls):
    site = serve(lambda hit: 403 if 40 <= int(hit.path[1:]) < 70 else Reply(delay=0.1))
    settings = {"AUTOTHROTTLE_MAX_DELAY": 60, "PUSHBACK_CONTROL_REQUESTS": controls}
    plain, with_account = [
        await crawl([Request(url, meta=meta) for url in site.urls(100)], **settings)
        for meta in ({}, {"pushback_account": "key"})
    ]
    assert len(plain.responses) == len(with_account.responses) == 70
    assert with_account.seconds <= 1.2 * plain.seconds + 5


@pytest.mark.parametrize("meta", [{"pushback_account": "key"}, {"download_slot": "lane"}])
async def test_a_limited_section_is_found_with_an_account_or_a_slot(serve, meta):
    limiter = Each(lambda hit: "search" in hit.path, {True: Bucket(0.5, 2)}.get)
    site = serve(behind(limiter, latency=0.2))
    urls = [site.url(f"/{'pages' if number % 8 else 'search'}/{number}") for number in range(240)]
    spider = await crawl([Request(url, meta=meta) for url in urls], AUTOTHROTTLE_MAX_DELAY=60)
    assert len(spider.responses) == 240
    assert [decision.cause for decision in spider.decided("scope")] == ["path_limit"]
