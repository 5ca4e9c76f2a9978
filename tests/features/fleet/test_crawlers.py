"""Workers as crawlers of this process, which start much sooner than processes do."""

import sys
import time

import pytest
from redis import ResponseError
from scrapy import Request
from twisted.internet.defer import Deferred, gatherResults

from scrapy_pushback import HostUnavailable
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.features.fleet.connection import Connection
from tests.features.fleet.conftest import PASSWORD, portions
from tests.support.crawling import Recorder, crawl
from tests.support.programs import require, running
from tests.support.site import Reply, closed_port, gaps, slow_down


async def together(redis, *targets, spider=Recorder, **settings):
    crawls = (crawl(each, spider, PUSHBACK_REDIS_URL=redis.url, **settings) for each in targets)
    return await gatherResults([Deferred.fromCoroutine(each) for each in crawls])


async def alone(redis, site):
    return await crawl(site.urls(1), PUSHBACK_REDIS_URL=redis.url)


async def test_the_concurrency_limit_is_the_fleets(serve, redis):
    site = serve(Reply(delay=0.2))
    await together(redis, *portions(site, 3, 8), CONCURRENT_REQUESTS_PER_DOMAIN=3)
    assert len(site.pages) == 24
    assert max(hit.open for hit in site.pages) == 3


async def test_the_watchdog_frees_a_permit_that_holds_up_the_fleet(serve, redis, monkeypatch):
    class Leaking(Recorder):
        """The worker that gets the first page fails to give its next permit back."""

        def parse(self, response):
            super().parse(response)
            if response.url == site.url(site.pages[0].path):
                gate = Core.of(self.crawler).gate
                gate.release = lambda download: delattr(gate, "release")

    monkeypatch.setattr("scrapy_pushback.core.startup.lifecycle.WATCH_INTERVAL", 0.3)
    site = serve()
    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1, "DOWNLOAD_DELAY": 0.05}
    spiders = await together(redis, *portions(site, 2, 6), spider=Leaking, **settings)
    assert len(site.pages) == 12
    assert sorted(spider.stats.get("pushback/watchdog", 0) for spider in spiders) == [0, 1]


async def test_the_watchdog_leaves_another_workers_download_alone(serve, redis, monkeypatch):
    monkeypatch.setattr("scrapy_pushback.core.startup.lifecycle.WATCH_INTERVAL", 0.3)
    site = serve(lambda hit: Reply(delay=1.5 if hit.number == 2 else 0))
    spiders = await together(redis, *portions(site, 2, 3), CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert max(hit.open for hit in site.pages) == 1
    assert not any("pushback/watchdog" in spider.stats for spider in spiders)


async def test_a_request_costs_at_most_two_round_trips(serve, redis):
    site = serve()
    spiders = await together(redis, *portions(site, 3, 15), DOWNLOAD_DELAY=0.08)
    assert len(site.pages) == 45
    assert 45 <= sum(spider.stats["pushback/fleet/round_trips"] for spider in spiders) <= 90


async def test_a_worker_gets_back_in_line_in_the_call_that_releases(serve, redis, monkeypatch):
    calls, send = [], Connection.send

    def record(connection, operations):
        calls.append([operation.verb for operation in operations])
        send(connection, operations)

    monkeypatch.setattr(Connection, "send", record)
    await together(redis, *portions(serve(Reply(delay=0.02)), 3, 10), DOWNLOAD_DELAY=0.1)
    releases = [verbs for verbs in calls if "release" in verbs]
    assert sum("acquire" in verbs for verbs in releases) > len(releases) / 2


async def test_a_worker_alone_on_its_host_keeps_the_lease(serve, redis):
    spiders = await together(redis, serve().urls(100), serve().urls(100))
    assert [len(spider.responses) for spider in spiders] == [100, 100]
    assert all(spider.stats["pushback/fleet/round_trips"] < 30 for spider in spiders)


async def test_a_declared_quota_is_not_overrun(serve, redis):
    def respond(hit):
        headers = {"X-RateLimit-Remaining": max(0, 10 - hit.number), "X-RateLimit-Reset": 9999}
        return Reply(headers=headers, delay=0.1)

    site = serve(respond)
    spiders = await together(redis, *portions(site, 3, 8))
    assert len(site.pages) == 10
    assert [error.cause for spider in spiders for error in spider.errors] == ["max_wait"] * 14


async def test_a_hold_outlives_the_worker_that_was_told(serve, redis):
    site = serve(lambda hit: slow_down(2) if hit.number == 1 else None)
    await together(redis, [site.url("/first")], RETRY_ENABLED=False)
    await together(redis, [site.url("/second")])
    assert gaps(site.pages)[0] >= 2


async def test_a_wait_that_is_too_long_stops_every_worker(serve, redis):
    site = serve(slow_down(100_000))
    spiders = await together(redis, *portions(site, 3, 4))
    assert len(site.pages) == 1
    assert [len(spider.errors) for spider in spiders] == [4, 4, 4]
    assert all(isinstance(error, HostUnavailable) for error in spiders[0].errors[1:])


@pytest.mark.parametrize("slots", ["aaa", "abc"])
async def test_the_hosts_floor_binds_every_workers_slots(serve, redis, slots):
    site = serve(robots="User-agent: *\nCrawl-delay: 0.15\n")
    targets = [
        [Request(url, meta={"download_slot": slot}) for url in urls]
        for slot, urls in zip(slots, portions(site, 3, 4), strict=True)
    ]
    await together(redis, *targets, ROBOTSTXT_OBEY=True)
    assert len(site.pages) == 12
    assert min(gaps(site.pages)) >= 0.12


async def test_many_hosts_are_each_paced(serve, redis):
    sites = [serve() for _ in range(5)]
    targets = [[url for site in sites for url in site.urls(3, f"/{n}/")] for n in range(2)]
    await together(redis, *targets, DOWNLOAD_DELAY=0.3)
    assert [len(site.pages) for site in sites] == [6] * 5
    assert min(gap for site in sites for gap in gaps(site.pages)) >= 0.24


async def test_keys_are_namespaced_versioned_and_expire(serve, redis):
    site = serve(lambda hit: slow_down(100_000) if hit.number == 3 else None)
    await together(redis, *portions(site, 2, 3), PUSHBACK_REDIS_NAMESPACE="shop")
    keys = redis.client.keys()
    assert f"shop:v1:pace:{site.host}" in keys
    assert all(key.startswith("shop:v1:") and redis.client.ttl(key) > 0 for key in keys)
    # Another namespace is another fleet.
    [other] = await together(redis, [site.url("/other")])
    assert len(other.responses) == 1


async def test_a_crawl_survives_an_emptied_redis(serve, redis):
    site = serve(lambda hit: redis.client.flushall() and None if hit.number == 6 else None)
    spiders = await together(redis, *portions(site, 2, 8), DOWNLOAD_DELAY=0.15)
    assert [len(spider.responses) for spider in spiders] == [8, 8]
    assert min(gaps(site.pages)) >= 0.12


@pytest.mark.parametrize(
    "state", ["{", "[]", '{"version": 3}', '{"written": 1, "pace": {"floor": 3}}']
)
async def test_an_unreadable_state_is_replaced(serve, redis, caplog, state):
    site = serve()
    redis.client.hset(f"pushback:v1:pace:{site.host}", "state", state)
    [spider] = await together(redis, site.urls(3))
    assert len(spider.responses) == 3
    assert caplog.text.count("Ignoring what the fleet holds") == 1


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("redis://:{password}@127.0.0.1:{closed}", "127.0.0.1:.* can't be used"),
        ("redis://127.0.0.1:{closed}?password={password}", "can't be used"),
        ("redis://:x{password}@127.0.0.1:{port}", "can't be used .*password"),
        ("redis://:{password}/x@127.0.0.1:{port}", "is not a Redis URL"),
        ("redis://127.0.0.1:{closed}#{password}@127.0.0.1", "is not a Redis URL"),
        ("{password}@127.0.0.1", "is not a Redis URL"),
    ],
)
async def test_an_unusable_redis_fails_at_start_up(redis, caplog, url, complaint):
    url = url.format(password=PASSWORD, port=redis.port, closed=closed_port())
    with pytest.raises(ValueError, match=f"PUSHBACK_REDIS_URL .*{complaint}") as caught:
        await crawl(PUSHBACK_REDIS_URL=url)
    assert PASSWORD not in str(caught.getrepr(style="native")) + caplog.text


async def test_a_bad_namespace_fails_at_start_up(redis):
    with pytest.raises(ValueError, match="PUSHBACK_REDIS_NAMESPACE"):
        await crawl(PUSHBACK_REDIS_URL=redis.url, PUSHBACK_REDIS_NAMESPACE="two words")


async def test_a_missing_package_names_the_extra(redis, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.connection", None)
    with pytest.raises(ValueError, match="redis extra"):
        await crawl(PUSHBACK_REDIS_URL=redis.url)


@pytest.mark.parametrize("url", ["None", ""])
async def test_a_url_of_none_is_no_fleet(serve, url):
    spider = await crawl(serve().urls(1), PUSHBACK_REDIS_URL=url)
    assert len(spider.responses) == 1


@pytest.mark.parametrize("command", ["time", "lpos", "hset"])
async def test_a_command_that_the_acl_forbids_is_named_at_start_up(redis, command):
    rules = f"on >secret ~pushback:* &pushback:* +@all -info -{command}".split()
    redis.client.execute_command("ACL", "SETUSER", "crawler", *rules)
    with pytest.raises(ValueError, match=f"the command {command.upper()} failed: .*can't run"):
        await crawl(PUSHBACK_REDIS_URL=f"redis://crawler:secret@127.0.0.1:{redis.port}")


async def test_a_cluster_node_is_refused_at_start_up(tmp_path):
    port = closed_port()
    command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--cluster-enabled", "yes", "--cluster-port", str(closed_port())]
    command += ["--dir", str(tmp_path), "--logfile", "redis.log"]
    with running(command, port), pytest.raises(ValueError, match="cluster mode"):
        await crawl(PUSHBACK_REDIS_URL=f"redis://127.0.0.1:{port}")


async def test_a_worker_does_not_start_beside_one_of_another_release(serve, redis):
    redis.client.zadd("pushback:v1:workers", {"old": time.time() + 60})
    with pytest.raises(ValueError, match=r"workers of scrapy-pushback 0\.1 are running"):
        await alone(redis, serve())
    redis.client.set("pushback:v1:workers", 3)
    with pytest.raises(ValueError, match="workers of a later release are running"):
        await alone(redis, serve())
    redis.client.delete("pushback:v1:workers")
    redis.client.zadd("pushback:v1:workers", {"killed": time.time() - 1})
    assert (await alone(redis, serve())).responses


async def test_a_worker_of_release_0_1_cannot_join_while_we_run(serve, redis):
    def old_start_up_check():
        try:
            return redis.client.zremrangebyscore("pushback:v1:workers", "-inf", time.time())
        except ResponseError:
            return "refused"

    outcomes = []
    await alone(redis, serve(lambda hit: outcomes.append(old_start_up_check())))
    assert [*outcomes, old_start_up_check()] == ["refused", 0]
