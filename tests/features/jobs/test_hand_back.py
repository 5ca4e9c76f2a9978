"""A job goes from stock Scrapy to the package and back, and nothing is lost on the way."""

import asyncio
import shutil

import pytest
from scrapy import Request

from scrapy_pushback import JobError
from tests.features.jobs.test_resume import (
    ONE_BY_ONE,
    STOCK_QUEUE,
    Counter,
    Fan,
    Own,
    contents,
    pause,
)
from tests.support.crawling import Crawl, crawl
from tests.support.site import Reply

pytestmark = pytest.mark.virtual
OFF, REMOVED = {"PUSHBACK_ENABLED": False}, {"ADDONS": {}}


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


@pytest.mark.parametrize("queue", [{}, STOCK_QUEUE])
async def test_a_paused_job_goes_on_with_the_package_switched_off(serve, job, queue):
    sites = serve(), serve()
    slotted = Request(sites[0].url("/slot"), meta={"download_slot": "a b/c"}, priority=-1)
    targets = [slotted, *sites[0].urls(10), *sites[1].urls(10)]
    await pause(job, targets)
    await pause(job, [], **OFF, **queue)
    last = await crawl(targets, Counter, JOBDIR=job, **REMOVED, **queue)
    assert last.state == {"count": 21}
    assert len(sites[0].hits + sites[1].hits) == 21


async def test_a_job_goes_to_and_fro(serve, job):
    site = serve()
    for settings in (REMOVED, {}, OFF, {}, OFF, REMOVED, {}):
        await pause(job, site.urls(40), **settings)
    assert (await crawl(site.urls(40), Counter, JOBDIR=job)).state == {"count": 40}
    assert len(site.hits) == 40


async def test_a_killed_job_is_handed_back_with_the_requests_that_were_open(serve, job, tmp_path):
    site = serve(Reply(delay=1))
    running = Crawl(site.urls(30), Counter, JOBDIR=tmp_path / "running")
    await asyncio.sleep(2.5)
    shutil.copytree(tmp_path / "running", job)
    done = running.spider.urls
    await running
    rest = await crawl([], Counter, JOBDIR=job, **OFF)
    assert 0 < len(done) < 30
    assert {*done, *rest.urls} == set(site.urls(30))
    assert len(rest.urls) < 30


@pytest.mark.parametrize("order", ["Lifo", "Fifo"])
async def test_the_order_is_kept(serve, tmp_path, order):
    settings = {"SCHEDULER_DISK_QUEUE": f"scrapy.squeues.Pickle{order}DiskQueue"}
    whole, parted = serve(), serve()
    await crawl(whole.urls(1), Fan, JOBDIR=tmp_path / "a", **ONE_BY_ONE, **settings)
    await pause(tmp_path / "b", parted.urls(1), Fan, **settings)
    await crawl([], Fan, JOBDIR=tmp_path / "b", **OFF, **ONE_BY_ONE, **settings)
    assert parted.paths == whole.paths


@pytest.mark.parametrize("queue", [{}, STOCK_QUEUE])
@pytest.mark.parametrize("then", [{}, OFF])
async def test_without_the_add_on_scrapy_stops_and_names_the_way_back(serve, job, queue, then):
    site = serve()
    await pause(job, site.urls(10))
    sent = len(site.hits)
    with pytest.raises(OSError, match="run the crawl once with -s PUSHBACK_ENABLED=False"):
        await crawl(site.urls(10), Counter, JOBDIR=job, **REMOVED, **queue)
    assert len(site.hits) == sent
    assert (await crawl(site.urls(10), Counter, JOBDIR=job, **then)).state == {"count": 10}


async def test_a_take_over_keeps_scrapys_own_files(serve, job):
    site = serve()
    await pause(job, site.urls(10), **REMOVED)
    before = {path.relative_to(job): data for path, data in contents(job).items()}
    await crawl([], Counter, JOBDIR=job)
    backup = job / "scrapy.backup.1"
    assert {path.relative_to(backup): data for path, data in contents(backup).items()} == before


async def test_lost_requests_wait_in_the_store_while_scrapy_has_the_job(serve, job, caplog):
    site = serve(lambda hit: 500 if hit.path == "/1" else None)
    await crawl(site.urls(4), JOBDIR=job)
    site.respond = None
    assert (await crawl(site.urls(5), JOBDIR=job, **OFF)).urls == [site.url("/4")]
    assert "with 0 requests" in caplog.text
    assert "1 lost requests stay" in caplog.text
    assert (await crawl([], JOBDIR=job, PUSHBACK_RETRY_LOST=True)).urls == [site.url("/1")]


async def test_a_hand_back_that_fails_leaves_the_job_as_it_was(serve, job):
    class Changed(Counter):
        failed = property()

    site = serve()
    await pause(job, site.urls(10))
    with pytest.raises(JobError, match="can't be handed back"):
        await crawl([], Changed, JOBDIR=job, **OFF)
    assert (await crawl(site.urls(10), Counter, JOBDIR=job)).state == {"count": 10}


async def test_a_finished_job_goes_on_with_the_users_scheduler(serve, job):
    site = serve()
    await crawl(site.urls(3), Counter, JOBDIR=job)
    assert (await crawl(site.urls(5), Counter, JOBDIR=job, SCHEDULER=Own)).state == {"count": 5}


async def test_retrying_the_lost_requests_of_an_empty_job_is_an_error(serve, job):
    site = serve()
    for _ in range(2):
        with pytest.raises(JobError, match="holds no earlier run"):
            await crawl(site.urls(2), JOBDIR=job, PUSHBACK_RETRY_LOST=True)
    assert not site.hits
