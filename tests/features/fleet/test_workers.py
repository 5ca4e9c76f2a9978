"""Real worker processes and a real Redis, judged by what the site received."""

import re
import signal
import time

import pytest

from tests.features.fleet.conftest import worker_of
from tests.support.process import SPIDER, wait_until
from tests.support.programs import nginx
from tests.support.site import Reply, gaps, slow_down

DELAY = 0.2
ROBOTS = f"User-agent: *\nCrawl-delay: {DELAY}\n"
# The site's own threads are sometimes late to look at the clock.
LEAST_GAP = DELAY * 0.8


def stat(run, name):
    return int(re.search(rf"'pushback/{name}': (\d+)", run.log)[1])


def test_one_floor_holds_across_skewed_clocks_and_every_reactor(serve, workers):
    site = serve(robots=ROBOTS)
    workers.add(site, 10, skew=3600)
    workers.add(site, 10, skew=-7.3, TWISTED_REACTOR="twisted.internet.epollreactor.EPollReactor")
    workers.add(site, 10, TWISTED_REACTOR_ENABLED=False)
    workers.go()
    workers.wait()
    assert len(site.pages) == 30
    assert min(gaps(site.hits)) >= LEAST_GAP
    assert {worker_of(hit) for hit in site.pages[:9]} == {0, 1, 2}
    assert all(stat(run, "fleet/max_workers") == 3 for run in workers.runs)


@pytest.mark.slow
def test_a_hold_stops_the_worker_that_is_next_in_line(serve, workers):
    # The refusal takes so long that the lease has been released when it comes.
    site = serve(lambda hit: slow_down(2, delay=0.6) if hit.number == 4 else None)
    for skew in (0, 500):
        workers.add(site, 3, skew=skew, DOWNLOAD_DELAY=1, RANDOMIZE_DOWNLOAD_DELAY=False)
    workers.go()
    workers.wait()
    refused, following = site.pages[3:5]
    assert worker_of(following) != worker_of(refused)
    assert following.time - refused.answered >= 2
    assert stat(workers.runs[worker_of(following)], "hold/fleet") == 1


@pytest.mark.slow
def test_the_fleet_learns_one_limit(serve, workers, tmp_path):
    zone = "limit_req_zone $server_port zone=all:1m rate=20r/s"
    limit = "limit_req zone=all burst=5 nodelay; limit_req_status 429"
    with nginx(tmp_path, serve(Reply(delay=0.05)), zone, limit) as (root, statuses):

        class Front:
            def urls(count, prefix):
                return [f"{root}{prefix}{number}" for number in range(count)]

        for _ in range(3):
            workers.add(Front, 70, AUTOTHROTTLE_MAX_DELAY=60, ROBOTSTXT_OBEY=False)
        workers.go()
        workers.wait()
        refused = sum(status != 200 for status in statuses())
    assert [len(run.urls) for run in workers.runs] == [70, 70, 70]
    assert refused <= 21


@pytest.mark.slow
def test_a_stated_limit_holds_across_skewed_clocks(serve, workers):
    site = serve()
    for skew in (0, 3600.3, -7.7):
        workers.add(site, 25, skew=skew, PUSHBACK_LIMITS={site.host: "8/second; 60/day"})
    workers.go()
    for run in workers.runs:
        run.wait()
    times = [hit.time for hit in site.hits]
    assert len(times) == 60
    assert min(later - earlier for earlier, later in zip(times, times[8:], strict=False)) >= 1


@pytest.mark.slow
def test_a_killed_workers_permits_and_lease_come_back(serve, workers):
    site = serve(lambda hit: Reply(delay=60 if hit.path in {"/0/5", "/0/6"} else 0.05))
    victim = workers.add(site, 10, CONCURRENT_REQUESTS_PER_DOMAIN=2)
    survivor = workers.add(site, 40, CONCURRENT_REQUESTS_PER_DOMAIN=2)
    workers.go()
    wait_until(lambda: {"/0/5", "/0/6"} <= set(site.paths))
    time.sleep(1)
    assert site.paths[-1] in {"/0/5", "/0/6"}
    assert max(hit.open for hit in site.hits) == 2
    victim.process.kill()
    assert len(survivor.wait(40).urls) == 40


@pytest.mark.slow
def test_a_suspended_holder_loses_its_lease_and_does_not_use_it_later(serve, workers):
    site = serve(robots=ROBOTS)
    sleeper, other = workers.add(site, 12), workers.add(site, 20)
    workers.go()
    wait_until(lambda: len(site.pages) >= 4 and worker_of(site.pages[-1]) == 1)
    time.sleep(DELAY / 2)
    sleeper.process.send_signal(signal.SIGSTOP)
    seen = len(site.pages)
    wait_until(lambda: len(site.pages) >= seen + 4)
    sleeper.process.send_signal(signal.SIGCONT)
    workers.wait()
    assert (len(sleeper.urls), len(other.urls)) == (12, 20)
    assert min(gaps(site.hits)) >= LEAST_GAP


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.slow
def test_workers_keep_the_floor_without_redis_and_rejoin(serve, workers, redis, fault):
    site = serve(robots=ROBOTS)
    for skew in (0, 0.1, -90):
        workers.add(site, 1000, skew=skew)
    workers.go()
    wait_until(lambda: len(site.pages) >= 7)
    redis.kill() if fault == "killed" else redis.process.send_signal(signal.SIGSTOP)
    seen = len(site.pages) + 1
    wait_until(lambda: all([*map(worker_of, site.pages[seen:])].count(n) >= 3 for n in range(3)))
    redis.start() if fault == "killed" else redis.process.send_signal(signal.SIGCONT)
    wait_until(lambda: all("Rejoined the fleet" in run.log for run in workers.runs))
    seen = len(site.pages)
    wait_until(lambda: len(site.pages) >= seen + 18)
    assert redis.client.zcard("pushback:v1:members") == 3
    for run in workers.runs:
        run.process.terminate()
    workers.wait()
    assert min(gaps(site.hits)) >= LEAST_GAP
    assert [run.log.count("WARNING: Lost Redis") for run in workers.runs] == [1, 1, 1]


SHARED_QUEUE = {
    "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
    "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
    "SCHEDULER_PERSIST": True,
    "CONCURRENT_REQUESTS": 100,
}
# Every worker starts with the same URLs, as copies of one spider do.
SAME_URLS = SPIDER.replace("Request(url)", "Request(url.replace('/1/', '/0/'))")


def test_a_shared_queue_is_not_hoarded_and_gets_its_requests_back(serve, workers, redis):
    site = serve(robots="User-agent: *\nCrawl-delay: 0.1\n")
    quitter, stayer = (
        workers.add(site, 70, SAME_URLS, REDIS_URL=redis.url, **SHARED_QUEUE) for _ in range(2)
    )
    workers.go()
    wait_until(lambda: len(site.pages) >= 10)
    queued = redis.client.zcard("pages:requests")
    assert queued >= 70 - len(site.pages) - 2 * 10
    quitter.process.send_signal(signal.SIGINT)
    for run in (quitter, stayer):
        assert "ERROR" not in run.wait().log, run.log
    assert quitter.urls
    assert sorted(quitter.urls + stayer.urls) == sorted(site.urls(70, "/0/"))
    assert len(site.pages) == 70
