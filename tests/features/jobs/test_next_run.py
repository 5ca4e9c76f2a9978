"""What the next run makes of a job that was stopped at an awkward moment."""

import asyncio
import logging
import shutil

import pytest
from scrapy import Request
from scrapy.pipelines.files import FilesPipeline

from scrapy_pushback import is_resuming
from tests.support.crawling import Crawl, Recorder, crawl
from tests.support.site import Reply, redirect, slow_down

pytestmark = pytest.mark.virtual


async def kill(running, job, after):
    """Return the job as SIGKILL would leave it, and the items that were out by then."""
    await asyncio.sleep(after)
    copy = shutil.copytree(job, job.with_name(f"{job.name}+"))
    items = list(running.spider.items)
    running.stop()
    await running
    return copy, items


class Slow:
    async def process_item(self, item):
        await asyncio.sleep(1)
        return item


async def test_the_stored_queue_waits_for_the_login(serve, tmp_path):
    def respond(hit):
        if hit.path == "/login":
            return redirect("/session", delay=1) if hit.method == "POST" else Reply(delay=1)
        if hit.path == "/session":
            return Reply(headers={"Set-Cookie": "user=1"}, delay=1)
        return None if "Cookie" in hit.headers else 401

    site = serve(respond)

    class Member(Recorder):
        async def start(self):
            meta = {"is_start_request": False}
            yield Request(site.url("/login"), self.form, dont_filter=True, meta=meta)

        def form(self, response):
            yield Request(response.url, self.logged_in, method="POST", dont_filter=True)

        def logged_in(self, response):
            yield from map(self.request, self.targets)

    first = await crawl(site.urls(100), Member, JOBDIR=tmp_path, DOWNLOAD_DELAY=0.2, stop_after=8)
    second = await crawl(site.urls(100), Member, JOBDIR=tmp_path)
    assert first.urls
    assert sorted(first.urls + second.urls) == sorted(site.urls(100))


async def test_a_files_retry_does_not_wait_for_the_queue_that_waits_for_its_page(serve, tmp_path):
    site = serve(lambda hit: 500 if hit.path == "/logo" and hit.attempt == 1 else None)

    class Member(Recorder):
        async def start(self):
            meta = {"is_start_request": False}
            yield Request(site.url("/login"), self.logged_in, dont_filter=True, meta=meta)

        def logged_in(self, response):
            yield {"file_urls": [site.url("/logo")]}

    job = tmp_path / "job"
    first = await crawl(site.urls(10), JOBDIR=job, DOWNLOAD_DELAY=1, stop_after=3)
    files = {"ITEM_PIPELINES": {FilesPipeline: 1}, "FILES_STORE": tmp_path / "files"}
    second = await crawl([], Member, JOBDIR=job, stop_after=20, **files)
    assert sorted(first.urls + second.urls) == site.urls(10)
    assert site.paths.count("/logo") == 2


async def test_a_start_that_never_yields_holds_the_queue_only_for_a_time(serve, tmp_path):
    class Polling(Recorder):
        async def start(self):
            await asyncio.sleep(3600)
            yield {}

    site = serve()
    await crawl(site.urls(10), JOBDIR=tmp_path, DOWNLOAD_DELAY=1, stop_after=3)
    await crawl([], Polling, JOBDIR=tmp_path, stop_after=60)
    assert len(site.hits) == 10


@pytest.mark.parametrize("after", [0.7, 1.5, 2.2])
async def test_the_state_does_not_run_ahead_of_the_items(serve, tmp_path, after):
    class Skipping(Recorder):
        def parse(self, response):
            if response.url not in self.state:
                self.state[response.url] = True
                yield {"url": response.url}

    urls, job = serve().urls(60), tmp_path / "job"
    settings = {"ITEM_PIPELINES": {Slow: 1}, "DOWNLOAD_DELAY": 0.05}
    job, items = await kill(Crawl(urls, Skipping, JOBDIR=job, **settings), job, after)
    second = await crawl(urls, Skipping, JOBDIR=job, **settings)
    assert {item["url"] for item in items + second.items} == set(second.state) == set(urls)


async def test_a_page_that_kills_the_process_is_set_aside(serve, tmp_path, caplog):
    site, jobs, seen = serve(), [tmp_path / "0"], set()
    settings = {"ITEM_PIPELINES": {Slow: 1}, "DOWNLOAD_DELAY": 0.05}

    class Doomed(Recorder):
        is_dead = False

        def parse(self, response):
            if self.is_dead:
                return
            if response.url == site.url("/0"):
                yield from map(self.request, site.urls(40))
            if response.url == site.url("/30") and self.settings.getbool("DIES", True):
                self.is_dead = True
                jobs.append(shutil.copytree(jobs[-1], tmp_path / str(len(jobs))))
                seen.update(item["url"] for item in self.items)
            yield {"url": response.url}

    while (spider := await crawl(site.urls(1), Doomed, JOBDIR=jobs[-1], **settings)).is_dead:
        assert len(jobs) <= 5
    assert seen | {item["url"] for item in spider.items} == set(site.urls(40)) - {site.url("/30")}
    assert [(d.url, d.cause) for d in spider.decided("lost")] == [(site.url("/30"), "crash")]
    assert f"Setting {site.url('/30')} aside" in caplog.text
    mended = await crawl([], Doomed, JOBDIR=jobs[-1], PUSHBACK_RETRY_LOST=1, DIES=False)
    assert mended.items == [{"url": site.url("/30")}]


@pytest.mark.parametrize("jump", [-3600, 0])
async def test_a_clock_that_is_set_back_makes_no_wait_longer(web, tmp_path, jump):
    site = web.serve(lambda hit: slow_down(20) if hit.number == 3 else None)
    later = Request(site.url("/later"), meta={"pushback_delay": 40})
    await crawl([later, *site.urls(10)], JOBDIR=tmp_path, DOWNLOAD_DELAY=1, stop_after=8)
    web.clock.jump(jump)
    web.clock.restart()
    second = await crawl([], JOBDIR=tmp_path, DOWNLOAD_DELAY=1)
    assert site.hits[3].time - site.hits[2].time >= 20
    assert 39.9 < site.hits[site.paths.index("/later")].elapsed < 45
    assert (len(site.hits), second.seconds < 45) == (12, True)


async def test_a_hold_that_began_after_the_machine_slept_is_kept(web, tmp_path):
    def respond(hit):
        if hit.number == 2:
            web.clock.jump(3600)
        return slow_down(60) if hit.number == 3 else None

    site = web.serve(respond)
    await crawl(site.urls(10), JOBDIR=tmp_path, DOWNLOAD_DELAY=1, stop_after=10)
    web.clock.skip(20)
    web.clock.restart()
    await crawl([], JOBDIR=tmp_path)
    assert 60 <= site.hits[3].time - site.hits[2].time < 65


async def test_a_job_needs_no_stats(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    site = serve(lambda hit: 500 if hit.path == "/1" else None)
    settings = {"JOBDIR": tmp_path, "STATS_CLASS": "scrapy.statscollectors.DummyStatsCollector"}
    first = await crawl(site.urls(10), DOWNLOAD_DELAY=1, stop_after=3, **settings)
    second = await crawl(site.urls(10), **settings)
    assert (is_resuming(first), is_resuming(second)) == (False, True)
    assert len(first.urls + second.urls) == 9
    assert all(record.getMessage() and not record.exc_info for record in caplog.records)
    assert "Lost 1 request" in caplog.text


async def test_a_start_request_with_a_set_in_its_meta_is_not_sent_again(serve, tmp_path):
    site = serve()

    def targets(*tags):  # These two numbers collide, so a set lists them as they were added.
        return [Request(url, dont_filter=True, meta={"tags": set(tags)}) for url in site.urls(10)]

    assert repr(targets(0, 8)[0].meta) != repr(targets(8, 0)[0].meta)
    await crawl(targets(0, 8), JOBDIR=tmp_path, DOWNLOAD_DELAY=1, stop_after=4)
    await crawl(targets(8, 0), JOBDIR=tmp_path)
    assert sorted(map(site.url, site.paths)) == site.urls(10)


async def test_what_a_stated_limit_has_spent_survives(web, tmp_path):
    site = web.serve(host="api.example.com")
    settings = {"JOBDIR": tmp_path, "PUSHBACK_LIMITS": {"api.example.com": "5/minute"}}
    await crawl(site.urls(5), **settings)
    await crawl(site.urls(10), **settings)
    assert len(site.hits) == 10
    assert all(b.time - a.time >= 60 for a, b in zip(site.hits, site.hits[5:], strict=False))


class OldStyle:
    def process_start_requests(self, start, spider):
        return start


@pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
async def test_a_job_resumes_beside_a_middleware_that_lacks_process_start(serve, tmp_path):
    site = serve()

    class Both(Recorder):
        def start_requests(self):
            return map(self.request, self.targets)

    settings = {"JOBDIR": tmp_path, "SPIDER_MIDDLEWARES": {OldStyle: 1}, "DOWNLOAD_DELAY": 0.1}
    first = await crawl(site.urls(30), Both, stop_after=1, **settings)
    second = await crawl(site.urls(30), Both, **settings)
    assert sorted(first.urls + second.urls) == sorted(site.urls(30))
    assert second.seconds < 10
