"""Text that names a scope may be a secret. It is kept out of all that we show or store."""

import asyncio
import logging
from urllib.request import ProxyHandler, build_opener

import pytest
from scrapy import Request

from scrapy_pushback import PushbackThrottle
from tests.features.fleet.conftest import fleet, redis  # noqa: F401 - fixtures
from tests.features.state.conftest import pushback  # noqa: F401 - a fixture
from tests.support.crawling import Crawl, crawl
from tests.support.models import Bucket, Each, behind
from tests.support.site import HANG, closed_port, gaps, slow_down

pytestmark = pytest.mark.virtual
HOST = "api.example.com"
KEY = "9aa3d95b3bc440fa88ea12eaa4456161"
SLOTS = [KEY, f"proxy.example:8080:ann:{KEY[:8]}", f"http://ann:{KEY[:8]}/x@proxy.example"]


def in_slot(slot, urls):
    return [Request(url, meta={"download_slot": slot}) for url in urls]


@pytest.mark.usefixtures("fleet")
@pytest.mark.parametrize("is_in_a_fleet", [False, True])
async def test_a_key_reaches_no_output(web, tmp_path, caplog, request, is_in_a_fleet):
    caplog.set_level(logging.DEBUG)
    limiter = Each(lambda hit: hit.path.startswith(f"/{KEY}"), {True: Bucket(1, 2)}.get)
    site = web.serve(behind(limiter, latency=0.2), host=HOST)
    held = web.serve(lambda hit: slow_down(5) if hit.attempt == 1 else None, host="held.example")
    broken = web.serve(lambda hit: HANG if hit.path.endswith("0") else 500, host="broken.example")
    targets = [site.url(f"/{KEY if n % 8 == 0 else 'books'}/{n}") for n in range(300)]
    targets += held.urls(2, f"/v3/{KEY}/") + broken.urls(2, f"/{KEY}/")
    targets += [
        each for n, slot in enumerate(SLOTS) for each in in_slot(slot, held.urls(2, f"/{n}"))
    ]
    server, port = request.getfixturevalue("redis"), closed_port()
    running = Crawl(
        targets,
        PUSHBACK_LIMITS={f"held.example/v3/{KEY}": "100/day", f"unused.example/{KEY}": "1/day"},
        DOWNLOAD_SLOTS={KEY: {"dealy": 1}},
        AUTOTHROTTLE_DEBUG=True,
        AUTOTHROTTLE_MAX_DELAY=60,
        DOWNLOAD_TIMEOUT=5,
        PUSHBACK_LOG=tmp_path / "log.jsonl",
        PUSHBACK_STATE=tmp_path / "state.sqlite3",
        PUSHBACK_METRICS_PORT=port,
        PUSHBACK_REDIS_URL=server.url if is_in_a_fleet else None,
    )
    await asyncio.sleep(20)
    throttle = running.crawler.get_extension(PushbackThrottle)
    throttle.set_limit(f"{HOST}/v2/{KEY}", "5/second")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.0.1", port))])
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
            metrics = response.read().decode()
    spider = await running

    client = server.client
    readers = {"hash": client.hgetall, "list": lambda key: client.lrange(key, 0, -1)}
    outputs = {
        "log": [r.getMessage() for r in caplog.records if r.name.startswith("scrapy_pushback")],
        "paces": throttle.paces(),
        "decisions": spider.decisions,
        "stats": spider.stats,
        "metrics": metrics,
        "redis": {key: readers.get(client.type(key), str)(key) for key in client.scan_iter()},
        **{path.name: path.read_bytes() for path in tmp_path.iterdir()},
    }
    assert [name for name, output in outputs.items() if KEY[:8] in str(output)] == []
    assert any("[path /***" in name for name in outputs["paces"])
    assert sum(name.startswith("***") for name in outputs["paces"]) == len(SLOTS)


async def test_a_limit_binds_its_own_key_alone(web):
    site = web.serve(host=HOST)
    urls = site.urls(2, f"/v3/{KEY}.json?n=") + site.urls(5, f"/v3/{KEY[::-1]}/")
    await crawl(urls, PUSHBACK_LIMITS={f"{HOST}/v3/{KEY}": "1/minute"})
    assert [KEY in hit.path for hit in site.hits if hit.elapsed >= 60] == [True]


@pytest.mark.parametrize("slot", SLOTS)
async def test_the_users_own_text_finds_its_slot(web, tmp_path, request, slot):
    site, state = web.serve(host=HOST), tmp_path / "state.sqlite3"
    slots = {slot: {"delay": 2, "jitter": 0}}
    running = Crawl(in_slot(slot, site.urls(3)), DOWNLOAD_SLOTS=slots, PUSHBACK_STATE=state)
    await asyncio.sleep(3)
    running.crawler.get_extension(PushbackThrottle).hold(slot, 100)
    await running
    assert gaps(site.hits) == pytest.approx([2, 101], abs=0.1)

    code, output = request.getfixturevalue("pushback")("forget", slot, PUSHBACK_STATE=state)
    assert code == 0
    assert KEY[:8] not in output


async def test_a_host_whose_name_looks_like_a_key_keeps_its_slot(web):
    site = web.serve(host=KEY)
    await crawl(site.urls(2) + in_slot(KEY, site.urls(2, "/a")), DOWNLOAD_SLOTS={KEY: {"delay": 2}})
    assert min(gaps(site.hits)) >= 2


@pytest.mark.parametrize(
    "settings",
    [
        {"PUSHBACK_LIMITS": {f"{HOST}/{KEY}": "often"}},
        {"PUSHBACK_LIMITS": {f"{HOST}/{KEY}/*": "1/second"}},
        {"PUSHBACK_LIMITS": {f"https://{HOST}/{KEY}": "1/second"}},
        {"PUSHBACK_LIMITS": {f"ann:{KEY[:8]}@{HOST}": "1/second"}},
        {"PUSHBACK_LIMITS": f"{{'{HOST}/{KEY}': '1/second'}}"},
        {"DOWNLOAD_SLOTS": {KEY: 3}},
        {"DOWNLOAD_SLOTS": {KEY: {"delay": "slow"}}},
    ],
)
async def test_an_error_at_start_up_shows_no_key(settings):
    with pytest.raises(ValueError, match=next(iter(settings))) as error:
        await crawl(**settings)
    assert KEY[:8] not in str(error.value)
