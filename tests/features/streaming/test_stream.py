"""A stream needs a process with no reactor, so each test runs a script."""

import json
import signal
import textwrap

import pytest

from scrapy_pushback import stream
from scrapy_pushback.adapter.runtime import can_run_without_reactor
from tests.support.crawling import Recorder
from tests.support.forking import Python
from tests.support.process import wait_until
from tests.support.site import slow_down

reactorless = pytest.mark.skipif(not can_run_without_reactor(), reason="Scrapy is too old")

PRELUDE = """
import asyncio, itertools, json, sys
import scrapy
from scrapy_pushback import stream

URLS = sys.argv[1:]
SETTINGS = {
    "REMOTE_CONTROL_ENABLED": False,
    "AUTOTHROTTLE_START_DELAY": 0,
    "AUTOTHROTTLE_MAX_DELAY": 0.3,
    "AUTOTHROTTLE_TARGET_CONCURRENCY": 8,
}
JOB = {**SETTINGS, "JOBDIR": "job"}

class Pages(scrapy.Spider):
    name = "pages"
    start_urls = URLS
    per_page = 1

    def parse(self, response):
        for number in range(self.per_page):
            yield {"id": f"{response.url}#{number}"}

def say(value):
    print(json.dumps(value), flush=True)
"""


class Script:
    def __init__(self, directory, body, urls=(), after=""):
        main = textwrap.indent(textwrap.dedent(body), "    ")
        source = f"{PRELUDE}\nasync def main():{main}\nasyncio.run(main())\n{after}"
        (directory / "script.py").write_text(source)
        self._out, self._log = directory / "out.txt", directory / "log.txt"
        self.process = Python("script.py", *urls, cwd=directory, stdout=self._out, stderr=self._log)

    @property
    def said(self):
        return [json.loads(line) for line in self._out.read_text().splitlines()]

    def finish(self, *, quietly=True):
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        if quietly:
            lines = self._log.read_text().splitlines()
            assert [line for line in lines if "is experimental" not in line] == []
            assert self.process.returncode == 0
        return self.said


def ids(urls, per_page=1):
    return sorted(f"{url}#{number}" for url in urls for number in range(per_page))


def test_where_it_cannot_run_it_says_why():
    words = "has installed one" if can_run_without_reactor() else "Upgrade Scrapy"
    with pytest.raises(RuntimeError, match=words):
        stream(Recorder)


@reactorless
def test_items_come_live_with_stats_and_paces(serve, tmp_path):
    site = serve(lambda hit: slow_down(3600) if hit.number == 3 else None)
    body = """
        crawl = stream(Pages, settings={**SETTINGS, "DOWNLOAD_DELAY": 0.2}, per_page=2)
        say([crawl.stats, crawl.paces])
        async with crawl:
            async for item in crawl:
                while not crawl.stats.get("pushback/hold"):
                    await asyncio.sleep(0.02)
                [(host, pace)] = crawl.paces.items()
                say([host, pace.delay >= 0.2, pace.hold > 3000, crawl.stats["item_scraped_count"]])
                break
        say(crawl.stats["finish_reason"])
    """
    said = Script(tmp_path, body, site.urls(5)).finish()
    assert said == [[{}, {}], [site.host, True, True, 4], "shutdown"]


@reactorless
def test_a_slow_consumer_slows_the_crawl(serve, tmp_path):
    site = serve()
    body = """
        class Endless(Pages):
            async def start(self):
                for number in itertools.count():
                    yield {"id": number}

        for spider in (Pages, Endless):
            crawl, count = stream(spider, settings=SETTINGS), 0
            async for item in crawl:
                count += 1
                if count == 1:
                    await asyncio.sleep(3)
                    say(crawl.stats["item_scraped_count"])
                if count == 300:
                    break
            say(count)
    """
    ahead, count, start_ahead, start_count = Script(tmp_path, body, site.urls(200)).finish()
    assert max(ahead, start_ahead) < 80
    assert (count, start_count) == (200, 300)


@reactorless
def test_leaving_again_and_again_gives_each_item_once(serve, tmp_path):
    site = serve()
    body = """
        for limit in (1, 7, 40, None):
            count = 0
            async for item in stream(Pages, settings=JOB, per_page=5):
                say(item["id"])
                count += 1
                if count == limit:
                    break
    """
    assert sorted(Script(tmp_path, body, site.urls(40)).finish()) == ids(site.urls(40), 5)
    assert len(site.hits) == 40


@reactorless
def test_a_break_at_the_end_of_main_still_closes_the_crawl(serve, tmp_path):
    body = """
        settings = {**SETTINGS, "FEEDS": {"items.json": {"format": "json"}}}
        async for item in stream(Pages, settings=settings):
            break
    """
    after = "say(len(json.load(open('items.json'))))"
    [exported] = Script(tmp_path, body, serve().urls(200), after).finish()
    assert 0 < exported < 200


@reactorless
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_signal_loses_no_item(serve, tmp_path, blow):
    site = serve()
    body = """
        async for item in stream(Pages, settings=JOB, per_page=2):
            say(item["id"])
            await asyncio.sleep(PAUSE)
    """
    first = Script(tmp_path, body.replace("PAUSE", "0.1"), site.urls(60))
    wait_until(lambda: len(first.said) >= 15)
    first.process.send_signal(blow)
    before = first.finish(quietly=False)
    after = Script(tmp_path, body.replace("PAUSE", "0"), site.urls(60)).finish()
    assert sorted({*before, *after}) == ids(site.urls(60), 2)
    assert len(before) < 120


@reactorless
def test_items_that_cannot_be_saved_are_scraped_again(serve, tmp_path):
    site = serve()
    body = """
        class Unsaveable(Pages):
            def parse(self, response):
                return [{**item, "code": lambda: None} for item in super().parse(response)]

        for leaves in (True, False):
            async for item in stream(Unsaveable, settings=JOB, per_page=3):
                say(item["id"])
                if leaves:
                    break
    """
    assert sorted(set(Script(tmp_path, body, site.urls(20)).finish())) == ids(site.urls(20), 3)


@reactorless
def test_a_crawl_that_fails_raises_in_the_consumer(serve, tmp_path):
    body = """
        class BadStart(Pages):
            async def start(self):
                yield {"id": "before"}
                raise KeyError

        class BadCallback(Pages):
            def parse(self, response):
                raise KeyError

        class BadPipeline:
            def open_spider(self):
                raise ConnectionError

        for spider, settings in [
            (Pages, {"PUSHBACK_MAX_WAIT": "soon"}),
            (Pages, {"DOWNLOADER_MIDDLEWARES": {"missing.Middleware": 1}}),
            (Pages, {"ITEM_PIPELINES": {BadPipeline: 1}}),
            (BadStart, {}),
            (BadCallback, {"CLOSESPIDER_ERRORCOUNT": 1}),
        ]:
            try:
                async for item in stream(spider, settings={**JOB, **settings}):
                    say(item["id"])
            except Exception as error:
                say(type(error).__name__)
    """
    said = Script(tmp_path, body, serve().urls(1)).finish(quietly=False)
    start_up = ["ValueError", "ModuleNotFoundError", "ConnectionError"]
    assert said == [*start_up, "before", "KeyError", "CrawlFailed"]
