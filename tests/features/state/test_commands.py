"""`scrapy pushback hosts` and `scrapy pushback forget`."""

import asyncio

import pytest
from scrapy.exceptions import UsageError

from tests.support.crawling import Crawl, crawl
from tests.support.models import Bucket, behind
from tests.support.site import slow_down

pytestmark = pytest.mark.virtual


@pytest.fixture(params=["PUSHBACK_STATE", "JOBDIR", "PUSHBACK_REDIS_URL"])
def place(request, tmp_path):
    if request.param != "PUSHBACK_REDIS_URL":
        return {request.param: str(tmp_path / "place")}
    request.getfixturevalue("fleet")
    return {request.param: request.getfixturevalue("redis").url}


async def test_a_host_is_listed_and_forgotten_in_each_place(web, pushback, place):
    limited = web.serve(behind(Bucket(3)), host="api.example")
    held = web.serve(lambda hit: slow_down(9000) if hit.number == 1 else None, host="shop.example")
    await crawl([held.url("/a"), *limited.urls(40)], **place)

    code, listing = pushback("hosts", **place)
    assert code == 0
    assert "api.example limit " in listing
    assert "shop.example on hold for 2:29:" in listing

    assert pushback("forget", "https://SHOP.example./cart", **place)[0] == 0
    assert pushback("forget", "shop.example", **place)[0] == 1
    listing = pushback("hosts", **place)[1]
    assert "api.example" in listing
    assert "shop.example" not in listing
    assert (await crawl([held.url("/b")], **place)).responses


async def test_a_spent_budget_is_listed_and_forgotten(web, pushback, state):
    site = web.serve(host="api.shop.example")
    settings = {"PUSHBACK_STATE": state, "PUSHBACK_LIMITS": {"*.shop.example": "5/day"}}
    await crawl(site.urls(5), **settings)
    assert "*.shop.example [limit] spent 5 of 5/day; renews in" in pushback("hosts", **settings)[1]
    assert pushback("forget", "api.shop.example", **settings)[0] == 1
    assert pushback("forget", "shop.example", **settings)[0] == 0
    assert len((await crawl(site.urls(5), **settings)).responses) == 5


async def test_forgetting_frees_a_running_fleet(serve, fleet, redis, pushback):
    site = serve(lambda hit: slow_down(5000) if hit.number == 1 else None)

    async def forget():
        await asyncio.sleep(10)
        assert pushback("forget", site.host, PUSHBACK_REDIS_URL=redis.url)[0] == 0

    spiders, _ = await asyncio.gather(fleet(site.urls(3, "/a"), site.urls(3, "/b")), forget())
    assert [len(spider.responses) for spider in spiders] == [3, 3]
    assert all(10 < spider.seconds < 30 for spider in spiders)


async def test_a_job_in_use_does_not_keep_the_state_file_from_being_read(
    serve, pushback, state, tmp_path
):
    settings = {"PUSHBACK_STATE": state, "JOBDIR": str(tmp_path / "job")}
    running = Crawl(serve(slow_down(500)).urls(1), **settings)
    await asyncio.sleep(5)
    code, output = pushback("hosts", **settings)
    running.stop()
    await running
    assert code == 2
    assert "on hold for" in output
    assert "in use by another crawl" in output


async def test_listing_creates_nothing_and_needs_a_place(pushback, state, tmp_path):
    code, output = pushback("hosts", PUSHBACK_STATE=state, JOBDIR=str(tmp_path / "job"))
    assert (code, output.count("nothing is remembered")) == (0, 2)
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="PUSHBACK_STATE, JOBDIR or PUSHBACK_REDIS_URL"):
        pushback("hosts")


@pytest.mark.parametrize("option", ["decode_responses=True", "encoding=latin-1"])
async def test_the_commands_work_with_any_url_that_a_crawl_takes(
    web, fleet, redis, pushback, option
):
    site, settings = web.serve(slow_down(9000)), {"PUSHBACK_REDIS_URL": f"{redis.url}?{option}"}
    redis.client.hset("pushback:v1:rules", "path shop.example [path /é]", '"http_429"')
    await fleet(site.urls(1), **settings)
    code, listing = pushback("hosts", **settings)
    assert (code, "on hold for" in listing, "[path /é]" in listing) == (0, True, True)
    assert pushback("forget", "shop.example", **settings)[0] == 0
