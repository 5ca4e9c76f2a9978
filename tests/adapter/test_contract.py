"""What we rely on in Scrapy's insides, and what happens on a Scrapy that lacks it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import scrapy
from scrapy import Request, signals
from scrapy.core.engine import ExecutionEngine

import scrapy_pushback
from scrapy_pushback.adapter import contract, engine, meta_keys, observers
from tests.support.crawling import Recorder, crawl
from tests.support.process import SPIDER

PACKAGE = Path(scrapy_pushback.__file__).parent
# An attribute with one leading underscore, of anything but `self`, `cls` or `super()`.
FOREIGN_PRIVATE = re.compile(r"(?<!\bself)(?<!\bcls)(?<!super\(\))\.(_[a-z]\w*)")
NAMED_TUPLE_API = {"_replace", "_make", "_fields", "_asdict"}


def private_names(paths):
    found = {name for path in paths for name in FOREIGN_PRIVATE.findall(path.read_text())}
    return found - NAMED_TUPLE_API


def test_the_installed_scrapy_has_all_that_we_rely_on():
    assert all(map(contract._holds, contract.RELIANCES))


def test_every_private_name_is_used_in_the_adapter_alone_and_is_checked():
    adapter = set((PACKAGE / "adapter").glob("*.py"))
    assert private_names(adapter) <= {
        reliance.name.replace("_cached_", "_cached_inc_value") for reliance in contract.RELIANCES
    }
    assert not private_names(set(PACKAGE.rglob("*.py")) - adapter)


def test_a_tool_that_wraps_the_engine_is_not_taken_for_a_changed_scrapy(monkeypatch):
    build = ExecutionEngine.__init__
    monkeypatch.setattr(ExecutionEngine, "__init__", lambda *parts: build(*parts))
    assert all(map(contract._holds, contract.RELIANCES))


@pytest.mark.virtual
async def test_the_private_names_mean_what_we_take_them_to(serve, monkeypatch):
    site, proxy = serve(), serve()
    monkeypatch.setenv("http_proxy", proxy.url())
    monkeypatch.setenv("no_proxy", "")
    seen = {}

    async def fetch(middlewares, send, request):
        response = await middlewares(send, request)
        seen["fetched"] = (request, response.status)
        return response

    class Curious(Recorder):
        async def start(self):
            crawler = self.crawler
            observers.wrap_middlewares(crawler, fetch)
            crawler.signals.connect(self.downloaded, signals.response_downloaded)
            yield Request(site.url())

        def downloaded(self, request):
            seen["active"] = engine.active_requests(self.crawler)
            seen["slot"] = engine.slot_key(self.crawler, request)

        def parse(self, response):
            request = seen["request"] = response.request
            seen["own proxy"] = meta_keys.has_own_proxy(request)
            seen["closing"] = [engine.is_closing(self.crawler)]

        def closed(self, reason):
            seen["closing"].append(engine.is_closing(self.crawler))

    await crawl(spider=Curious)
    request = seen.pop("request")
    assert request.meta["proxy"]
    assert seen == {
        "fetched": (request, 200),
        "active": 1,
        "slot": site.host,
        "own proxy": False,
        "closing": [False, True],
    }


def test_a_changed_scrapy_stops_the_crawl_with_one_message_and_breaks_nothing_else(tmp_path):
    copy = shutil.copytree(Path(scrapy.__file__).parent, tmp_path / "scrapy")
    for path, name in [("core/engine.py", "_slot"), ("pipelines/media.py", "_process_request")]:
        source = copy / path
        source.write_text(re.sub(rf"\b{name}\b", f"{name}_renamed", source.read_text()))
    (tmp_path / "spider.py").write_text(SPIDER)

    def run(*arguments):
        command = [sys.executable, "-m", "scrapy", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run("version").stdout.startswith("Scrapy ")
    result = run("runspider", "spider.py", "-s", 'ADDONS={"scrapy_pushback.Addon": 100}')
    # Scrapy 2.14 exits with 0 whatever keeps a crawl from starting.
    assert result.returncode or scrapy.version_info < (2, 15)
    assert "can't run on Scrapy" in result.stderr
    assert "_slot, scrapy.pipelines.media.MediaPipeline._process_request" in result.stderr
    assert contract.WORKING_VERSIONS in result.stderr
