"""Which requests a declared quota binds is a guess, and a wrong one costs little."""

from collections import defaultdict
from functools import partial

import pytest
from scrapy import Request

from tests.features.fleet.conftest import fleet, redis  # noqa: F401 - fixtures
from tests.pacing.test_quotas import api, flask_limiter, kong, refusals
from tests.support.crawling import crawl
from tests.support.models import Bucket, FixedWindow
from tests.support.site import Reply, gaps

pytestmark = pytest.mark.virtual


def discord(left, seconds):
    return {
        "X-RateLimit-Bucket": "abcd1234",
        "X-RateLimit-Limit": 5,
        "X-RateLimit-Remaining": left,
        "X-RateLimit-Reset-After": f"{seconds:.3f}",
    }


def messages(site, channels, count):
    path = "/api/v10/channels/{}/messages/{}"
    return [site.url(path.format(100 + c, n)) for n in range(count) for c in range(channels)]


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("order", [list, sorted])
async def test_channels_that_count_apart_are_each_paced_by_their_own(serve, window, order):
    channels = defaultdict(lambda: api(FixedWindow(5, window), discord))
    site = serve(lambda hit: channels[hit.path.split("/")[4]](hit))
    spider = await crawl(order(messages(site, 20, 8)))
    assert (len(spider.responses), refusals(site)) == (160, 0)
    all_at_one_channels_rate = 160 / 5 * window
    assert spider.seconds < all_at_one_channels_rate / 4
    assert [decision.cause for decision in spider.decided("scope")] == ["quota_reach"]


@pytest.mark.parametrize("limiter", [partial(FixedWindow, 5, 5), partial(Bucket, 1, burst=4)])
@pytest.mark.parametrize("order", [list, sorted])
async def test_channels_that_count_together_keep_one_pace(serve, limiter, order):
    site = serve(api(limiter(), discord))
    spider = await crawl(order(messages(site, 10, 5)))
    assert (len(spider.responses), refusals(site)) == (50, 0)


async def test_a_split_that_proves_wrong_is_taken_back(serve):
    shared = api(FixedWindow(50, 50), discord)
    site = serve(lambda hit: shared(hit) if hit.number > 3 else Reply(headers=discord(49, 50)))
    spider = await crawl(messages(site, 20, 10))
    assert len(spider.decided("scope")) == 2
    assert (len(spider.responses), refusals(site)) == (200, 0)


@pytest.mark.parametrize(
    ("headers", "most"),
    [
        ({"x-concurrency-limit": 1, "x-rate-limit-limit": 5, "x-rate-limit-interval": "1s"}, 1),
        ({"x-concurrency-limit": "3, 3"}, 3),
        ({"X-Concurrency-Limit-Limit": 2}, 2),
        ({"RateLimit-Policy": '"open";q=2;qu="concurrent-requests"'}, 2),
        *(({"x-concurrency-limit": junk}, 8) for junk in (0, -1, 0.5, "many", "9" * 400)),
    ],
)
@pytest.mark.parametrize("meta", [{}, {"pushback_account": "key"}])
async def test_a_declared_concurrency_is_obeyed(serve, headers, most, meta):
    site = serve(Reply(headers=headers, delay=1))
    await crawl([Request(url, meta=meta) for url in site.urls(60)])
    assert max(hit.open for hit in site.hits) == most


async def test_a_fleet_shares_a_declared_concurrency(serve, request):
    site = serve(Reply(headers={"x-concurrency-limit": 2}, delay=1))
    await request.getfixturevalue("fleet")(site.urls(15, "/a"), site.urls(15, "/b"))
    assert max(hit.open for hit in site.hits) == 2


def policy(*_):
    return {"RateLimit-Policy": "5;w=60"}


def with_login(declare, size=5, seconds=60):
    login = api(FixedWindow(size, seconds), declare)
    return lambda hit: login(hit) if "/login" in hit.path else None


@pytest.mark.parametrize(
    ("declare", "size", "seconds"),
    [
        *((policy, 5, 60), (kong, 20, 60), (flask_limiter, 5, 60)),
        *((flask_limiter, 5, 3600), (flask_limiter, 1, 3600), (flask_limiter, 1, 86_400)),
    ],
)
@pytest.mark.parametrize("section", ["", "/shop"])
async def test_a_quota_that_only_the_login_sends_binds_no_other_page(
    serve, declare, size, seconds, section
):
    site = serve(with_login(declare, size, seconds))
    pages = [site.url(f"{section}/page-{a}{b}") for a in "abcde" for b in "abcdefghij"]
    spider = await crawl([site.url(f"{section}/login"), *pages])
    assert len(spider.responses) == 51
    assert spider.seconds < 20


@pytest.mark.parametrize("declare", [policy, flask_limiter])
async def test_it_still_binds_the_login(serve, declare):
    site = serve(with_login(declare))
    logins = site.urls(12, "/login?n=")
    spider = await crawl([logins[0], *site.urls(50), *logins[1:]])
    assert (len(spider.responses), refusals(site)) == (62, 0)
    assert max(hit.elapsed for hit in site.hits if "login" not in hit.path) < 20


@pytest.mark.parametrize("store", ["PUSHBACK_STATE", "JOBDIR"])
@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize(("declare", "pause"), [(policy, 80 * 86_400), (flask_limiter, 60)])
async def test_once_stored_it_binds_no_other_page(web, tmp_path, store, is_read, declare, pause):
    site, stored = web.serve(with_login(declare, 5, 3600)), {store: str(tmp_path / "stored")}
    await crawl([site.url("/login")], **stored)
    web.clock.skip(pause)
    spider = await crawl(site.urls(50), PUSHBACK_QUOTA_HEADERS=is_read, **stored)
    assert len(spider.responses) == 50
    assert spider.seconds < 2


async def test_once_stored_it_still_binds_the_login(serve, tmp_path):
    site = serve(with_login(flask_limiter, 1, 3600))
    for number in range(2):
        urls = [site.url(f"/login?n={number}"), *site.urls(5)]
        await crawl(urls, PUSHBACK_STATE=tmp_path / "state.sqlite3")
    assert refusals(site) == 0
    assert max(hit.elapsed for hit in site.hits if "login" not in hit.path) < 30


async def test_testing_a_spent_quota_of_the_whole_host_costs_one_refusal(serve):
    site = serve(api(FixedWindow(20, 3600), flask_limiter))
    spider = await crawl(site.urls(20, "/books/") + site.urls(50, "/authors/"))
    assert (len(spider.responses), refusals(site)) == (70, 1)


@pytest.mark.parametrize("stray", [Reply(502), Reply(), Reply(headers={"Age": 9, **policy()})])
async def test_one_answer_without_the_quota_does_not_lift_it(serve, stray):
    site = serve(lambda hit: stray if hit.number == 3 else Reply(headers=policy()))
    await crawl(site.urls(8))
    assert min(gaps(site.hits)) >= 12


async def test_a_policy_that_is_no_longer_declared_lapses(serve):
    site = serve(lambda hit: Reply(headers=policy()) if hit.number == 1 else None)
    assert (await crawl(site.urls(50))).seconds < 4 * 12
