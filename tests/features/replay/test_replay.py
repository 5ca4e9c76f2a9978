import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import NotConfigured

from scrapy_pushback import NotRecorded
from scrapy_pushback.core.assembly import Core
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, redirect, slow_down

pytestmark = pytest.mark.virtual


@pytest.fixture
def replay(tmp_path):
    def run(mode, targets, spider=Recorder, **settings):
        return crawl(targets, spider, PUSHBACK_REPLAY=mode, HTTPCACHE_DIR=tmp_path, **settings)

    return run


def public_meta(spider):
    return {
        response.url: {key: value for key, value in response.meta.items() if key != "_pushback"}
        for response in spider.responses
    }


async def test_auto_records_what_is_missing(serve, replay, caplog):
    site = serve(Reply(headers={"Cache-Control": "no-store"}))
    policy = {"HTTPCACHE_POLICY": "scrapy.extensions.httpcache.RFC2616Policy"}
    await replay("auto", site.urls(2), **policy)
    assert caplog.text.count("PUSHBACK_REPLAY is 'auto'") == 1
    assert (await replay("auto", site.urls(4), **policy)).urls == site.urls(4)
    assert sorted(site.paths) == ["/0", "/1", "/2", "/3"]


async def test_offline_sends_nothing_and_explains_each_miss(serve, replay):
    site = serve()
    await replay("auto", site.urls(2))
    uncached = Request(site.url("/1"), meta={"dont_cache": True})
    targets = [site.url("/0"), uncached, site.url("/new?token=secret"), "data:,local"]
    spider = await replay("offline", targets, ROBOTSTXT_OBEY=True, HTTPCACHE_EXPIRATION_SECS=1)
    assert len(site.hits) == 2
    assert spider.urls == ["data:,local", site.url("/0")]
    assert [type(error) for error in spider.errors] == [NotRecorded] * 2
    reasons = " ".join(map(str, spider.errors))
    assert "never recorded" in reasons
    assert "excluded from the cache" in reasons
    assert "secret" not in reasons
    assert spider.stats["pushback/drop/not_recorded"] == 2


@pytest.mark.parametrize("mode", ["auto", "offline"])
async def test_replay_ignores_the_crawl_delay_and_teaches_nothing(serve, replay, mode):
    site = serve(robots="User-agent: *\nCrawl-delay: 600\nDisallow: /0")
    await replay("auto", [*site.urls(10), site.url("/robots.txt")])
    spider = await replay(mode, site.urls(10), ROBOTSTXT_OBEY=True, AUTOTHROTTLE_START_DELAY=0.25)
    assert spider.seconds < 1
    assert spider.urls == site.urls(10)[1:]
    assert len(site.hits) == 11
    pace = Core.of(spider.crawler).scopes[site.host]
    assert pace.gaps()["latency"] == 0.25
    assert not [key for key in spider.stats if key.startswith("pushback/answers")]


@pytest.mark.parametrize("storage", ["FilesystemCacheStorage", "DbmCacheStorage"])
async def test_callbacks_get_the_same_meta_and_headers(serve, replay, storage):
    def respond(hit):
        if hit.path == "/0":
            return redirect("/end")
        return {"/1": 500, "/2": slow_down(0.1)}.get(hit.path) if hit.attempt == 1 else None

    site = serve(respond)
    settings = {"HTTPCACHE_STORAGE": f"scrapy.extensions.httpcache.{storage}"}
    live = await replay("auto", site.urls(4), **settings)
    assert len(live.urls) == 4
    hits = len(site.hits)
    for mode in ("auto", "offline"):
        replayed = await replay(mode, site.urls(4), **settings)
        assert public_meta(replayed) == public_meta(live)
        assert {r.url: r.headers for r in replayed.responses} == {
            r.url: r.headers for r in live.responses
        }
    assert len(site.hits) == hits


@pytest.mark.parametrize(
    "block",
    [403, 429, Reply(200, headers={"cf-mitigated": "challenge"}), redirect("/captcha")],
    ids=["403", "429", "challenge", "redirect"],
)
async def test_a_block_is_never_replayed(serve, replay, block):
    site = serve(lambda hit: 403 if hit.path == "/captcha" else block)
    assert not (await replay("auto", [site.url()], RETRY_ENABLED=False)).urls
    offline = await replay("offline", [site.url()])
    assert [failure.request.url for failure in offline.failures] == [site.url()]
    assert isinstance(offline.errors[0], NotRecorded)
    site.respond = None
    assert (await replay("auto", [site.url()], RETRY_ENABLED=False)).urls == [site.url()]


async def test_the_spiders_own_retry_gets_a_fresh_answer(serve, replay):
    class Picky(Recorder):
        def parse(self, response):
            if response.text == "empty":
                return get_retry_request(response.request, spider=self)
            return super().parse(response)

    site = serve(lambda hit: "empty" if hit.attempt == 1 else "full")
    for _ in range(2):
        assert (await replay("auto", [site.url()], Picky)).urls == [site.url()]
    assert len(site.hits) == 2


async def test_a_plain_http_cache_is_replayed(serve, replay):
    site = serve()
    await replay(None, site.urls(2), HTTPCACHE_ENABLED=True)
    assert (await replay("offline", site.urls(2))).urls == site.urls(2)


async def test_a_bad_mode_names_the_good_ones(replay):
    with pytest.raises(ValueError, match=r"PUSHBACK_REPLAY is True.*auto"):
        await replay(True, [])


async def test_a_project_without_scrapy_cfg_records_in_the_working_directory(
    serve, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRAPY_SETTINGS_MODULE", "scrapy.settings.default_settings")
    site = serve()
    for mode in ("auto", "offline"):
        assert (await crawl(site.urls(2), PUSHBACK_REPLAY=mode)).urls == site.urls(2)
    assert len(site.hits) == 2
    assert (tmp_path / ".scrapy" / "httpcache").is_dir()


async def test_a_storage_that_is_not_configured_stops_the_crawl(replay):
    def storage(settings):
        raise NotConfigured("it has no bucket")

    with pytest.raises(ValueError, match=r"HTTPCACHE_STORAGE.*no bucket"):
        await replay("auto", [], HTTPCACHE_STORAGE=storage)
