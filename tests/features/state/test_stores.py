"""What the state file and a job both promise, since one keeper writes them."""

import asyncio
import shutil

import pytest
from scrapy import Request

from tests.support.crawling import Crawl, crawl
from tests.support.site import Reply, slow_down

pytestmark = pytest.mark.virtual


@pytest.fixture(params=["PUSHBACK_STATE", "JOBDIR"])
def kill_and_run_again(request, tmp_path):
    async def run(targets, after, then, **settings):
        running = Crawl(targets, **{request.param: tmp_path / "live/store"}, **settings)
        await asyncio.sleep(after)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
        running.stop()
        await running
        await crawl(then, **{request.param: tmp_path / "killed/store"}, **settings)

    return run


async def test_requests_that_were_open_at_a_kill_have_been_paid_for(serve, kill_and_run_again):
    site = serve(lambda hit: Reply(delay=5 if hit.number > 4 else 0))
    limits = {"PUSHBACK_LIMITS": {site.host: "20/day"}}
    await kill_and_run_again(site.urls(40), 2, site.urls(40), **limits)
    assert len(site.hits) == 20


async def test_a_hold_that_a_slot_passed_to_its_host_is_saved_at_once(serve, kill_and_run_again):
    site = serve(lambda hit: slow_down(100) if hit.number == 1 else None)
    in_slot = Request(site.url("/a"), meta={"download_slot": "lane"})
    await kill_and_run_again([in_slot], 0.05, [site.url("/b")])
    assert min(hit.elapsed for hit in site.hits[1:]) >= 100
