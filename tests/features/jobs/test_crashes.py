import signal
import subprocess
import sys

import pytest

from scrapy_pushback.adapter.runtime import can_run_without_reactor
from tests.features.jobs.tree import SPIDER, links, scraped, start
from tests.support.forking import Python
from tests.support.process import wait_until
from tests.support.site import Reply, gaps, slow_down

TWISTED = {
    "TWISTED_REACTOR": "twisted.internet.selectreactor.SelectReactor",
    "FORCE_CRAWLER_PROCESS": 1,
}
REACTORLESS = pytest.param(
    {"TWISTED_REACTOR_ENABLED": False},
    marks=pytest.mark.skipif(not can_run_without_reactor(), reason="Scrapy is too old"),
)
OWN_FILTER = """
from scrapy.dupefilters import RFPDupeFilter

class Filter(RFPDupeFilter):
    def request_seen(self, request):
        is_seen = super().request_seen(request)
        self.file.flush()
        return is_seen

Tree.custom_settings = {"DUPEFILTER_CLASS": Filter}
"""
# The pause stands for a garbage collection that happens to fall into a checkpoint.
ONE_SLOW_SAVE = """
    def __reduce__(self):
        import time
        end = time.thread_time() + vars(self).pop("pause", 0)
        while time.thread_time() < end:
            pass
        return tuple, ()

    def parse(self, response):
        if "spider" not in self.state:
            self.state["spider"], self.pause = self, 0.5
        yield {"url": response.url}
"""
DIES_AT_PAGE_70 = """
    def parse(self, response):
        if response.url.endswith("/70"):
            import os, signal
            os.kill(os.getpid(), signal.SIGKILL)
        yield response.follow(response.text)
        yield {"url": response.url}
"""
# Scrapy 2.14 waits 0.1 s before each callback, so a page that changes `spider.state` is saved some
# 0.3 s after its download. The delay bounds the pages in that time, however fast the machine is.
STEADY = {"DOWNLOAD_DELAY": 0.01}


def kill_at(run, site, hits):
    wait_until(lambda: len(site.hits) >= hits)
    run.process.kill()
    return run.wait()


@pytest.mark.slow
def test_three_kills_lose_nothing_and_repeat_little(serve, tmp_path):
    site = serve(links(1000))
    for hits in (150, 450, 800):
        kill_at(start(tmp_path, site.urls(1), **STEADY), site, hits)
    run = start(tmp_path, site.urls(1)).wait()
    assert scraped(run) == set(site.urls(1000))
    assert len(site.hits) <= 1200
    assert "Resuming the job in job after a crash" in run.log
    assert "state has 1000 pages" in run.log
    assert "WARNING" not in run.log


@pytest.mark.slow
def test_a_fast_crawl_is_saved_every_25_requests(serve, tmp_path):
    site = serve(lambda hit: f"/{min(int(hit.path[1:]) + 1, 79)}")
    start(tmp_path, site.urls(1), SPIDER + DIES_AT_PAGE_70).wait()
    assert site.paths[-1] == "/70"
    assert scraped(start(tmp_path, site.urls(1)).wait()) == set(site.urls(80))
    # The page that led to a checkpoint's next request may not have ended by then.
    assert sum(hit.attempt > 1 for hit in site.hits) <= 25 + 1


@pytest.mark.parametrize("source", [SPIDER, SPIDER + ONE_SLOW_SAVE], ids=["plain", "one slow save"])
def test_start_requests_are_not_repeated(serve, tmp_path, source):
    site = serve("")
    kill_at(start(tmp_path, site.urls(300), source, **STEADY), site, 200)
    before = len(site.hits)
    assert scraped(start(tmp_path, site.urls(300)).wait()) == set(site.urls(300))
    # Only the pages since the last checkpoint come again, and the first ones are long done.
    assert not {hit.path for hit in site.hits[:50]} & {hit.path for hit in site.hits[before:]}


@pytest.mark.slow
def test_a_filter_of_the_users_own_that_outlasts_the_kill_loses_nothing(serve, tmp_path):
    site = serve(links(200))
    kill_at(start(tmp_path, site.urls(1), SPIDER + OWN_FILTER), site, 30)
    run = start(tmp_path, site.urls(1), SPIDER + OWN_FILTER).wait()
    assert scraped(run) == set(site.urls(200))
    assert (tmp_path / "job/requests.seen").stat().st_size


@pytest.mark.parametrize("loop", [{}, TWISTED, REACTORLESS], ids=["asyncio", "twisted", "none"])
def test_ctrl_c_twice_keeps_the_open_downloads(serve, tmp_path, loop):
    tree = links(60)
    site = serve(lambda hit: Reply(body=tree(hit), delay=60 if hit.number in {9, 20} else 0))
    settings = {"RETRY_ENABLED": False, **loop}
    run = start(tmp_path, site.urls(1), **settings)
    wait_until(lambda: len(site.hits) >= 20)
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Closing spider" in run.log)
    run.process.send_signal(signal.SIGINT)
    run.wait(30)
    assert scraped(start(tmp_path, site.urls(1), **settings).wait()) == set(site.urls(60))


@pytest.mark.slow
def test_a_kill_does_not_cut_a_hold_short(serve, tmp_path):
    site = serve(lambda hit: slow_down(8) if hit.number == 1 else "")
    run = start(tmp_path, site.urls(3))
    wait_until(lambda: "is pushing back" in run.log)
    run.process.kill()
    run.wait()
    assert scraped(start(tmp_path, site.urls(3)).wait()) == set(site.urls(3))
    assert gaps(site.hits)[0] >= 8


@pytest.mark.slow
def test_a_torn_line_is_removed_though_the_feed_has_a_new_name(serve, tmp_path):
    site = serve(links(100))
    source = SPIDER + "    custom_settings = {'DOWNLOAD_DELAY': 0.01}"
    run = kill_at(start(tmp_path, site.urls(1), source), site, 50)
    with run.feed.open("a") as feed:
        feed.write('{"url": "' + "x" * 100_000)
    command = "scrapy runspider spider.py -a urls= -s JOBDIR=job -o other.jsonl"
    quiet = "-s TELNETCONSOLE_ENABLED=0 -s REMOTE_CONTROL_ENABLED=0"
    addon = ["-s", 'ADDONS={"scrapy_pushback.Addon": 0}', "-s", "AUTOTHROTTLE_START_DELAY=0"]
    arguments = [sys.executable, "-m", *command.split(), *quiet.split(), *addon]
    subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True)
    first = scraped(run)
    run.feed = tmp_path / "other.jsonl"
    assert first | scraped(run) == set(site.urls(100))


def test_a_second_process_is_turned_away(serve, tmp_path):
    site = serve(lambda hit: slow_down(3600))
    (tmp_path / "second").mkdir()
    first = start(tmp_path, site.urls(3))
    try:
        wait_until(lambda: site.hits)
        second = start(tmp_path / "second", site.urls(3), JOBDIR=tmp_path / "job").wait()
        assert "is in use by another crawl" in second.log
        assert first.process.poll() is None
    finally:
        first.process.kill()
        first.wait()
    assert len(site.hits) == 1


@pytest.mark.parametrize(
    ("padding", "limit"),
    [(300, 400_000), pytest.param(30_000, 2_000_000, marks=pytest.mark.slow)],
    ids=["store", "feed"],
)
def test_a_full_disk_stops_the_crawl_and_loses_nothing(serve, tmp_path, padding, limit):
    site = serve(links(300))
    source = SPIDER.replace("300", str(padding))
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    run = start(tmp_path, site.urls(1), full + source).wait()
    assert run.log.count("can't be saved") == 1
    assert "job_failed" in run.log
    assert len(site.hits) < 300
    assert scraped(start(tmp_path, site.urls(1), source).wait()) == set(site.urls(300))


IN_A_THREAD = """
import sys, threading
from scrapy.utils.reactor import install_reactor
install_reactor("twisted.internet.selectreactor.SelectReactor")
from scrapy.crawler import CrawlerRunner
from twisted.internet import reactor

settings = {
    "ADDONS": {"scrapy_pushback.Addon": 100},
    "JOBDIR": "job",
    "FEEDS": {"items.jsonl": {"format": "jsonlines"}},
    "TWISTED_REACTOR": None,
    "TELNETCONSOLE_ENABLED": False,
    "REMOTE_CONTROL_ENABLED": False,
}
crawl = CrawlerRunner(settings).crawl(Tree, urls=sys.argv[1])
crawl.addBoth(lambda _: reactor.stop())
thread = threading.Thread(target=reactor.run, args=[False])
thread.start()
thread.join()
"""


def test_the_reactor_may_run_in_another_thread(serve, tmp_path):
    site = serve(links(5))
    (tmp_path / "main.py").write_text(SPIDER + IN_A_THREAD)
    process = Python("main.py", site.url("/0"), cwd=tmp_path, stderr=tmp_path / "log")
    try:
        process.wait(60)
    finally:
        process.kill()
    assert len((tmp_path / "items.jsonl").read_text().splitlines()) == 5
    assert "Error" not in (tmp_path / "log").read_text()
