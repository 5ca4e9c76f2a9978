import errno
from pathlib import Path

import pytest
from scrapy import Request
from scrapy.pipelines.files import FilesPipeline

from tests.support.crawling import Recorder, crawl
from tests.support.site import redirect

pytestmark = pytest.mark.virtual


class Shelves(Recorder):
    def book(self, response, number):
        self.responses.append(response)
        yield {"number": number, "shelf": response.meta["shelf"]}
        if number == 1:
            yield response.follow("/next")


def books(site, count):
    return [
        Request(url, Shelves.book, cb_kwargs={"number": n}, meta={"shelf": -n}, dont_filter=n > 2)
        for n, url in enumerate(site.urls(count))
    ]


class Bound(Shelves):
    def request(self, target):
        return super().request(target).replace(callback=self.book)


async def test_lost_requests_are_run_again_whole_and_alone(serve, tmp_path):
    faults = {"/1": 500, "/2": redirect("/captcha"), "/3": 403, "/4": 404, "/captcha": 403}
    site = serve(lambda hit: faults.get(hit.path))
    first = await crawl(books(site, 20), Bound, JOBDIR=tmp_path)
    assert first.stats["pushback/lost"] == first.stats["pushback/job/lost"] == 3

    faults.clear()
    faults["/3"] = 500
    del site.hits[:]
    second = await crawl(books(site, 20), Bound, JOBDIR=tmp_path, PUSHBACK_RETRY_LOST=1)
    assert set(site.paths) == {"/1", "/2", "/3", "/next"}
    assert site.paths.count("/3") >= 3  # Its retries have started afresh.
    assert sorted(second.items, key=str) == [{"number": n, "shelf": -n} for n in (1, 2)]
    assert second.stats["pushback/job/lost"] == len(second.failures) == 1

    faults.clear()
    third = await crawl(books(site, 20), Bound, JOBDIR=tmp_path, PUSHBACK_RETRY_LOST=1)
    assert third.urls == [site.url("/3")]
    assert "pushback/job/lost" not in third.stats


async def test_a_paused_job_keeps_its_queue_and_its_losses_apart(serve, tmp_path, caplog):
    site = serve(lambda hit: 500 if hit.number <= 2 else None)
    settings = {"JOBDIR": tmp_path, "RETRY_ENABLED": False, "DOWNLOAD_DELAY": 1}
    await crawl(site.urls(30), stop_after=10, **settings)
    lost = sorted(map(site.url, site.paths[:2]))
    retry = await crawl(site.urls(30), PUSHBACK_RETRY_LOST=1, stop_after=2, **settings)
    rest = await crawl(site.urls(30), PUSHBACK_RETRY_LOST=1, **settings)
    assert sorted(retry.urls + rest.urls) == lost
    await crawl(site.urls(30), **settings)
    assert len(site.hits) == 32


async def test_the_last_run_of_a_job_reports_what_earlier_runs_lost(serve, tmp_path, caplog):
    site = serve(lambda hit: 500 if hit.number == 1 else None)
    settings = {"JOBDIR": tmp_path, "RETRY_ENABLED": False, "PUSHBACK_MAX_LOST": 0}
    await crawl(site.urls(30), stop_after=5, DOWNLOAD_DELAY=1, **settings)
    last = await crawl(site.urls(30), **settings)
    assert last.stats["finish_reason"] == "incomplete"
    assert "Lost 1 request (1 in earlier runs of this job)" in caplog.text


async def test_an_errback_that_yields_again_stores_one_request(serve, tmp_path):
    class Persistent(Recorder):
        def failed(self, failure):
            super().failed(failure)
            if len(self.failures) < 100:
                yield failure.request.replace(dont_filter=True)

    site = serve(503)
    first = await crawl(site.urls(3), Persistent, JOBDIR=tmp_path, PUSHBACK_GIVE_UP_AFTER=1)
    assert first.stats["pushback/job/kept"] == first.stats["pushback/lost"] == 3
    site.respond = None
    assert (await crawl(site.urls(3), Persistent, JOBDIR=tmp_path)).urls == site.urls(3)


@pytest.fixture
def gallery(serve, tmp_path):
    """Crawl six pages. The first four share two files, and the others have none."""
    site, cdn = serve(), serve("x" * 1000)

    class Gallery(Recorder):
        def parse(self, response):
            number = int(response.url[-1])
            yield {"file_urls": [cdn.url(f"/{number % 2}.txt")] if number < 4 else []}

    settings = {"ITEM_PIPELINES": {FilesPipeline: 1}, "FILES_STORE": tmp_path / "files"}

    async def run(**more):
        return await crawl(site.urls(6), Gallery, JOBDIR=tmp_path / "job", **settings, **more)

    run.cdn = cdn
    run.sizes = lambda: [p.stat().st_size for p in (tmp_path / "files").rglob("*") if p.is_file()]
    return run


@pytest.mark.parametrize(
    ("fault", "first", "second"),
    [
        (500, {}, {"PUSHBACK_RETRY_LOST": 1}),
        (redirect("/away"), {}, {"PUSHBACK_RETRY_LOST": 1}),
        (503, {"PUSHBACK_GIVE_UP_AFTER": 1}, {}),
    ],
    ids=["errors", "redirects", "given up"],
)
async def test_items_whose_files_were_lost_are_scraped_again(gallery, fault, first, second):
    gallery.cdn.respond = fault
    assert (await gallery(**first)).stats["pushback/lost"] == 2
    gallery.cdn.respond = "x" * 1000
    assert [len(item["files"]) for item in (await gallery(**second)).items] == [1] * 4


async def test_a_missing_file_is_no_loss(gallery):
    gallery.cdn.respond = 404
    assert not {"pushback/lost", "pushback/job/lost"} & set((await gallery()).stats)


async def test_a_full_disk_leaves_no_half_file(gallery, monkeypatch):
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[:500])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        assert (await gallery()).stats["pushback/lost/storage"] == 2
    assert not gallery.sizes()
    assert [len(item["files"]) for item in (await gallery()).items] == [1] * 4
    assert gallery.sizes() == [1000, 1000]
