import logging
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from scrapy import Request, signals
from scrapy.core.scheduler import Scheduler
from scrapy.dupefilters import BaseDupeFilter
from scrapy.pipelines.files import FilesPipeline
from scrapy.utils.request import fingerprint

from scrapy_pushback import HostUnavailable, JobError, is_resuming
from scrapy_pushback.core.assembly import Core
from tests.features.jobs.tree import edit_store, lift_holds
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
ONE_BY_ONE = {"CONCURRENT_REQUESTS": 1}
STOCK_QUEUE = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


class Counter(Recorder):
    async def start(self):
        self.was_resuming = is_resuming(self)
        async for request in super().start():
            yield request

    def parse(self, response):
        super().parse(response)
        self.state["count"] = self.state.get("count", 0) + 1


class Fan(Recorder):
    """The first page leads to twelve, of two priorities."""

    def parse(self, response):
        super().parse(response)
        if response.url.endswith("/0"):
            for number in range(1, 13):
                yield response.follow(f"/{number}", priority=number % 2)


async def pause(job, targets, spider=Counter, after=3, **settings):
    return await crawl(
        targets, spider, JOBDIR=job, CLOSESPIDER_PAGECOUNT=after, **ONE_BY_ONE, **settings
    )


def contents(job):
    return {path: path.read_bytes() for path in job.rglob("*") if path.is_file()}


async def test_the_spider_can_tell_that_it_resumes(serve, job):
    site = serve()
    targets = [Request(url, dont_filter=True) for url in site.urls(10)]
    first = await pause(job, targets)
    second = await crawl(targets, Counter, JOBDIR=job)
    assert sorted(first.urls + second.urls) == site.urls(10)
    assert second.state == {"count": 10}
    # As in Scrapy, a finished job starts over with its unfiltered start requests.
    third = await crawl(targets, Counter, JOBDIR=job)
    assert third.urls == site.urls(10)
    assert [each.was_resuming for each in (first, second, third)] == [False, True, False]


async def test_start_requests_that_share_a_url_are_all_sent(serve, job):
    site = serve()
    same = [Request(site.url(), dont_filter=True, meta={"n": n}) for n in (0, 1, 1, 2)]
    await pause(job, same[:2], after=2)
    second = await crawl(same, Counter, JOBDIR=job)
    assert sorted(response.meta["n"] for response in second.responses) == [1, 2]


async def test_a_start_request_can_ask_to_be_sent_in_every_run(serve, job):
    site = serve()
    login = Request(site.url("/login"), dont_filter=True, meta={"is_start_request": False})
    await pause(job, [login, *site.urls(10)])
    await crawl([login, *site.urls(10)], Counter, JOBDIR=job)
    assert site.paths.count("/login") == 2


@pytest.mark.parametrize("order", ["Lifo", "Fifo"])
async def test_the_order_is_scrapys(serve, tmp_path, order):
    settings = {"SCHEDULER_DISK_QUEUE": f"scrapy.squeues.Pickle{order}DiskQueue", **ONE_BY_ONE}
    stock, ours = serve(), serve()
    await crawl(stock.urls(1), Fan, JOBDIR=tmp_path / "stock", ADDONS={}, **settings)
    await crawl(ours.urls(1), Fan, JOBDIR=tmp_path / "ours", **settings)
    assert [int(path[1:]) % 2 for path in ours.paths[2:]] == [1] * 5 + [0] * 6
    assert ours.paths[-6:] == stock.paths[-6:]


@pytest.mark.parametrize("queue", [{}, STOCK_QUEUE])
async def test_a_job_of_stock_scrapy_is_taken_over_whole(serve, job, queue):
    site = serve()
    first = await pause(job, site.urls(20), ADDONS={}, SCHEDULER_DEBUG=True, **queue)
    second = await crawl(site.urls(20), Counter, JOBDIR=job)
    assert sorted(first.urls + second.urls) == sorted(site.urls(20))
    assert second.was_resuming
    assert second.state == {"count": 20}
    assert not (await crawl(site.urls(20), Counter, JOBDIR=job)).urls


async def test_fingerprints_in_the_hex_format_are_taken_over(serve, job):
    site = serve()
    job.mkdir()
    (job / "requests.seen").write_text(f"{fingerprint(Request(site.url('/0'))).hex()}\n")
    assert (await crawl(site.urls(2), JOBDIR=job)).urls == [site.url("/1")]


async def test_a_failed_takeover_leaves_scrapys_job_as_it_was(serve, job):
    site = serve()
    await pause(job, site.urls(20), ADDONS={})
    before = contents(job)

    class Changed(Counter):
        failed = property()

    with pytest.raises(JobError, match="failed"):
        await crawl([], Changed, JOBDIR=job)
    assert before.items() <= contents(job).items()
    assert (await crawl([], Counter, JOBDIR=job)).state == {"count": 20}


async def test_a_job_of_format_1_opens(job):
    job.mkdir()
    with closing(sqlite3.connect(job / "pushback.sqlite3")) as store:
        store.executescript((Path(__file__).parent / "format_1.sql").read_text())
    targets = [Request(f"data:,{number}", dont_filter=number < 3) for number in range(6)]
    spider = await crawl(targets, Counter, JOBDIR=job, **ONE_BY_ONE)
    assert spider.urls == [f"data:,{number}" for number in range(1, 6)]
    assert spider.state == {"count": 6}
    assert Core.of(spider.crawler).scopes["shop.example"].concurrency == 2


def overwrite(job, start, data):
    with (job / "pushback.sqlite3").open("r+b") as file:
        file.seek(start)
        file.write(data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda job: edit_store(job, "PRAGMA user_version = 3"), "has format 3.*Upgrade"),
        (lambda job: overwrite(job, 0, b"garbage" * 9), "is damaged"),
        (lambda job: overwrite(job, 4096, b"garbage" * 500), "is damaged"),
        (lambda job: (job / "pushback.sqlite3").write_bytes(b""), "is damaged"),
    ],
    ids=["newer", "header", "page", "emptied"],
)
async def test_a_store_that_cannot_be_used_is_left_alone(serve, job, spoil, words):
    site = serve()
    await pause(job, site.urls(10))
    spoil(job)
    before, hits = contents(job), len(site.hits)
    with pytest.raises(JobError, match=words):
        await crawl(site.urls(10), Counter, JOBDIR=job)
    assert (contents(job), len(site.hits)) == (before, hits)


async def test_a_request_whose_callback_is_gone_is_kept(serve, job, caplog):
    class Changed(Counter):
        failed = property()

    site = serve()
    await pause(job, site.urls(10))
    assert not (await crawl([], Changed, JOBDIR=job)).urls
    assert caplog.text.count("can't be read") == 1
    assert (await crawl([], Counter, JOBDIR=job)).state == {"count": 10}


@pytest.mark.parametrize("refusal", [503, 403, Reply(hang_up=True)], ids=["503", "403", "reset"])
async def test_a_host_that_was_given_up_is_crawled_by_the_next_run(serve, job, refusal):
    site, healthy = serve(refusal), serve()
    urls = site.urls(12) + healthy.urls(3)
    first = await crawl(urls, JOBDIR=job, PUSHBACK_GIVE_UP_AFTER=1, RETRY_ENABLED=False)
    assert any(isinstance(error, HostUnavailable) for error in first.errors)
    assert first.stats["pushback/job/kept"] == 12
    site.respond = None
    assert (await crawl(urls, JOBDIR=job)).urls == sorted(site.urls(12))


async def test_a_page_that_fails_on_a_healthy_host_is_done(serve, job):
    site = serve(lambda hit: Reply(hang_up=True) if hit.path == "/1" else None)
    await crawl(site.urls(4), JOBDIR=job, RETRY_ENABLED=False)
    second = await crawl(site.urls(4), Counter, JOBDIR=job)
    assert (second.was_resuming, second.urls, second.failures) == (False, [], [])


async def test_retry_counts_survive(serve, job):
    site = serve(500)
    settings = {"JOBDIR": job, "RETRY_TIMES": 4, "DOWNLOAD_DELAY": 0.5}

    class Impatient(Recorder):
        async def start(self):
            self.crawler.signals.connect(self.downloaded, signals.response_downloaded)
            yield Request(site.url())

        def downloaded(self):
            if len(site.hits) == 2:
                self.crawler.engine.pause()

    await crawl([], Impatient, CLOSESPIDER_TIMEOUT=3, **settings)
    assert len(site.hits) == 2
    await crawl([], **settings)
    assert len(site.hits) == 5


@pytest.mark.parametrize("queue", [{}, STOCK_QUEUE])
async def test_a_hold_survives_a_pause(serve, job, queue, caplog):
    caplog.set_level(logging.INFO)
    site = serve(lambda hit: slow_down(4) if hit.number == 1 else None)
    await crawl(site.urls(2), JOBDIR=job, CLOSESPIDER_TIMEOUT=1, **queue)
    await crawl([], JOBDIR=job, **queue)
    assert len(site.hits) == 3
    assert gaps(site.hits)[0] >= 4


async def test_a_learned_limit_survives(serve, job):
    class Taught(Recorder):
        def parse(self, response):
            self.pace().seed(2.0, "http_429", 0.0)

        def pace(self):
            return Core.of(self.crawler).scopes[site.host]

    site = serve(Reply(delay=0.01))
    await crawl(site.urls(2), Taught, JOBDIR=job, AUTOTHROTTLE_MAX_DELAY=5, **ONE_BY_ONE)
    await crawl(site.urls(3, "/new"), JOBDIR=job, AUTOTHROTTLE_MAX_DELAY=5)
    assert site.hits[-1].time - site.hits[-3].time >= 0.7


async def test_an_item_whose_files_were_cut_short_is_scraped_again(serve, job, tmp_path):
    site, cdn = serve(), serve(slow_down(3600))

    class Gallery(Recorder):
        def parse(self, response):
            yield {"file_urls": [cdn.url("/a.txt")]}

    settings = {"JOBDIR": job, "ITEM_PIPELINES": {FilesPipeline: 1}, "FILES_STORE": tmp_path / "f"}
    await crawl([site.url()], Gallery, CLOSESPIDER_TIMEOUT=1.5, **settings)
    lift_holds(job)
    cdn.respond = None
    second = await crawl([site.url()], Gallery, **settings)
    assert [len(item["files"]) for item in second.items] == [1]


async def test_requests_that_cannot_be_saved_get_one_warning_and_another_chance(serve, job, caplog):
    site = serve()
    targets = [Request(url, meta={"unsaveable": lambda: None}) for url in site.urls(10)]
    first = await pause(job, targets)
    assert caplog.text.count("can't be saved in JOBDIR") == 1
    assert first.stats["scheduler/unserializable"] > 1
    second = await crawl(targets, Counter, JOBDIR=job)
    assert sorted(first.urls + second.urls) == site.urls(10)


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        ({"format": "jsonlines"}, 0),
        ({"format": "json"}, 1),
        ({"format": "csv"}, 1),
        ({"format": "jsonlines", "overwrite": True}, 1),
        ({"format": "jl", "postprocessing": ["scrapy.extensions.postprocessing.GzipPlugin"]}, 1),
    ],
)
async def test_a_feed_that_cannot_survive_is_named(job, tmp_path, caplog, options, warnings):
    await crawl(JOBDIR=job, FEEDS={tmp_path / "feed": options})
    assert caplog.text.count("can't survive a crash") == warnings


class IgnoreQueries:
    def fingerprint(self, request):
        return request.url.partition("?")[0].encode()


class Odd(BaseDupeFilter):
    def request_seen(self, request):
        return request.url[-1] in "13579"

    def log(self, request, spider):
        pass


class Own(Scheduler):
    pass


async def test_the_users_fingerprinter_and_filter_decide(serve, tmp_path):
    urls = serve().urls(4, "/?n=")
    spider = await crawl(urls, JOBDIR=tmp_path / "a", REQUEST_FINGERPRINTER_CLASS=IgnoreQueries)
    assert spider.urls == urls[:1]
    spider = await crawl(urls, JOBDIR=tmp_path / "b", DUPEFILTER_CLASS=Odd)
    assert spider.urls == urls[::2]
    assert "pushback/job/kept" not in spider.stats


class ByHeader:
    def fingerprint(self, request):
        return fingerprint(request, include_headers=["Accept-Language"])


class Variants(Recorder):
    """The first page asks for one URL in many ways, and for each of them twice."""

    def parse(self, response):
        super().parse(response)
        if response.url.endswith("/0"):
            for options in 2 * [
                {},
                {"method": "HEAD"},
                {"body": "a"},
                {"method": "POST", "body": "a"},
                {"meta": {"verbatim_url": True}},
                {"meta": {"colour": "red"}},
                {"headers": {"Accept-Language": "de"}},
            ]:
                yield response.follow("/1?b=1&a=2", **options)
                yield response.follow("/1?a=2&b=1", **options)


@pytest.mark.parametrize("settings", [{}, {"REQUEST_FINGERPRINTER_CLASS": ByHeader}])
async def test_a_job_filters_the_requests_that_scrapy_filters(serve, job, settings):
    site = serve()
    stock = await crawl(site.urls(1), Variants, ADDONS={}, **settings)
    ours = await crawl(site.urls(1), Variants, JOBDIR=job, **settings)
    assert ours.urls == stock.urls
    assert ours.stats["dupefilter/filtered"] == stock.stats["dupefilter/filtered"] >= 14


async def test_the_users_scheduler_keeps_its_own_requests(serve, job, tmp_path):
    site = serve()
    await pause(job, site.urls(10), SCHEDULER=Own)
    assert (job / "requests.queue/active.json").exists()
    assert (await crawl([], Counter, JOBDIR=job, SCHEDULER=Own)).state == {"count": 10}
    await pause(tmp_path / "ours", site.urls(10))
    with pytest.raises(JobError, match="own scheduler"):
        await crawl([], JOBDIR=tmp_path / "ours", SCHEDULER=Own)
