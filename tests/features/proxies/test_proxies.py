import base64
import logging
from collections import Counter

import pytest
from scrapy import FormRequest, Request

from scrapy_pushback import Blocked, HostUnavailable
from scrapy_pushback.core.assembly import Core
from tests.support.crawling import Recorder, crawl
from tests.support.process import Run, wait_until
from tests.support.proxies import SecureSite, dead_proxy, header, silent_proxy, via
from tests.support.site import Reply, closed_port, gaps, redirect, slow_down

pytestmark = pytest.mark.virtual
SERIAL = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1}
RULES = "User-agent: *\nDisallow: /private\n"


def banning(*names, otherwise=None):
    return lambda hit: 403 if via(hit) in names else otherwise


def urls(*proxies):
    return [proxy if isinstance(proxy, str) else proxy.url for proxy in proxies]


def causes(spider, action):
    return [decision.cause for decision in spider.decided(action)]


def pace_of(spider, site):
    return Core.of(spider.crawler).scopes[site.host]


@pytest.mark.parametrize("first", range(3))
@pytest.mark.wire
async def test_one_banned_and_one_dead_of_three(serve, proxy, first):
    site = serve(banning("banned"), robots=banning("banned", otherwise=RULES))
    pool = urls(proxy("banned"), dead_proxy(), proxy("good"))
    spider = await crawl(
        [site.url("/private"), *site.urls(60)],
        PUSHBACK_PROXIES=pool[first:] + pool[:first],
        CONCURRENT_REQUESTS_PER_DOMAIN=16,
        ROBOTSTXT_OBEY=True,
    )
    assert spider.urls == sorted(site.urls(60))
    routes = Counter(map(via, site.hits))
    assert set(routes) == {"banned", "good"}
    assert routes["banned"] <= 6
    assert "/private" not in site.paths
    assert not spider.decided("backoff")
    assert pace_of(spider, site).learned_rate == 0


async def test_a_ban_in_mid_crawl_teaches_the_pace_no_limit(serve, proxy):
    def respond(hit):
        return Reply(403 if via(hit) == "a" and hit.number > 20 else 200, delay=0.1)

    site = serve(respond)
    spider = await crawl(site.urls(50), PUSHBACK_PROXIES=[urls(proxy("a")), urls(proxy("b"))])
    assert len(spider.responses) == 50
    assert causes(spider, "rotate") == ["proxy_blocked"]
    pace = pace_of(spider, site)
    assert (pace.learned_rate, pace.controller.attribution.limiter) == (0, "")


async def test_working_proxies_that_are_blocked_in_turn_slow_the_site(serve, proxy):
    site = serve(lambda hit: 403 if 10 <= hit.number <= 14 else None)
    pool = urls(*map(proxy, "abcdef"))
    spider = await crawl(site.urls(25), PUSHBACK_PROXIES=pool, **SERIAL)
    assert len(spider.responses) == 25
    assert "http_403" in causes(spider, "backoff")
    assert pace_of(spider, site).learned_rate > 0


async def test_a_blocked_proxy_rests_for_that_site_only(serve, proxy):
    strict, easy = serve(banning("a")), serve()
    pool = urls(proxy("a"), proxy("b"))
    await crawl(strict.urls(8) + easy.urls(20), PUSHBACK_PROXIES=pool, DOWNLOAD_DELAY=0.03)
    (block,) = [hit for hit in strict.hits if hit.status == 403]
    assert {via(hit) for hit in easy.hits if hit.time > block.time + 0.1} == {"a", "b"}


async def test_tiers_go_up_and_drift_back_down(serve, proxy):
    site = serve(lambda hit: 403 if via(hit) == "cheap" and 3 <= hit.number <= 6 else None)
    tiers = [urls(proxy("cheap")), urls(proxy("dear"))]
    spider = await crawl(
        site.urls(30), PUSHBACK_PROXIES=tiers, PUSHBACK_GIVE_UP_AFTER=6, DOWNLOAD_DELAY=0.08
    )
    routes = [via(hit) for hit in site.hits]
    assert len(spider.responses) == 30
    assert routes[:3] == ["cheap"] * 3
    assert "dear" in routes
    assert routes[-1] == "cheap"


async def test_a_lone_page_reaches_the_next_tier_within_its_retries(serve, proxy):
    site = serve(banning(*"abcde"))
    tiers = [urls(*map(proxy, "abcde")), urls(proxy("dear"))]
    spider = await crawl([site.url()], PUSHBACK_PROXIES=tiers)
    assert spider.urls == [site.url()]
    assert len({via(hit) for hit in site.hits}) == 4


async def test_a_429_changes_no_proxy_and_holds_them_all(serve, proxy):
    site = serve(lambda hit: slow_down(1) if hit.number == 3 else None)
    tiers = [urls(proxy("a"), proxy("b")), urls(proxy("dear"))]
    spider = await crawl(site.urls(8), PUSHBACK_PROXIES=tiers, **SERIAL)
    assert len(spider.responses) == 8
    assert gaps(site.hits)[2] >= 1
    assert {via(hit) for hit in site.hits[3:]} == {"a", "b"}
    assert not spider.decided("rotate")


async def test_a_change_of_proxy_escapes_neither_a_hold_nor_the_crawl_delay(serve, proxy):
    challenge = Reply(403, headers={"cf-mitigated": "challenge", "Retry-After": 2})
    site = serve(
        lambda hit: challenge if hit.number == 2 else None, robots="User-agent: *\nCrawl-delay: 0.2"
    )
    await crawl(site.urls(6), PUSHBACK_PROXIES=urls(*map(proxy, "abc")), ROBOTSTXT_OBEY=True)
    assert min(gaps(site.pages)) >= 0.19
    assert gaps(site.pages)[1] >= 2


@pytest.mark.parametrize("refusal", [403, "<html>captcha</html>"])
async def test_robots_txt_is_read_again_if_its_proxy_turns_out_blocked(serve, proxy, refusal):
    def unless_banned(reply):
        return lambda hit: reply if via(hit) == "good" else refusal

    class Wary(Recorder):
        def is_blocked(self, response):
            return "captcha" in response.text

    site = serve(unless_banned(None), robots=unless_banned(RULES))
    tiers = [urls(*map(proxy, "abcde" if refusal == 403 else "a")), urls(proxy("good"))]
    targets = [*site.urls(2), *site.urls(3, "/private")]
    spider = await crawl(targets, Wary, PUSHBACK_PROXIES=tiers, ROBOTSTXT_OBEY=True)
    assert spider.urls == site.urls(2)
    assert spider.stats["robotstxt/forbidden"] == 3


@pytest.mark.parametrize("names", ["a", "abc"])
async def test_a_forbidden_page_does_not_use_up_the_pool(serve, proxy, names):
    site = serve(lambda hit: 403 if hit.path == "/5" else None)
    pool = urls(*map(proxy, names))
    spider = await crawl(site.urls(40), PUSHBACK_PROXIES=pool, DOWNLOAD_DELAY=0.06, **SERIAL)
    assert len(spider.responses) == 39
    assert [type(error) for error in spider.errors] == [Blocked]
    assert site.paths.count("/5") == 4
    assert len(spider.decided("rotate")) <= 1
    assert not spider.decided("hold")
    last_pages = [hit for hit in site.hits if hit.status == 200][-6:]
    assert {via(hit) for hit in last_pages} == set(names)


@pytest.mark.parametrize("fault", ["banned", "dead"])
async def test_when_every_proxy_rests_the_crawl_waits_then_stops(serve, proxy, fault):
    site = serve(403)
    pool = urls(proxy("a"), proxy("b")) if fault == "banned" else [dead_proxy(), dead_proxy()]
    spider = await crawl(
        site.urls(30), PUSHBACK_PROXIES=pool, PUSHBACK_MAX_WAIT=2, ROBOTSTXT_OBEY=True
    )
    assert len(spider.errors) == 30
    stopped = [error for error in spider.errors if isinstance(error, HostUnavailable)]
    assert {error.cause for error in stopped} == {"no_proxy"}
    assert "PUSHBACK_MAX_WAIT" in stopped[0].reason
    assert "no_proxy" in causes(spider, "hold")
    assert causes(spider, "stop") == ["no_proxy"]
    assert "direct" not in map(via, site.hits)


@pytest.mark.wire
async def test_dead_proxies_cost_a_page_no_retries_and_the_site_no_pace(serve, proxy):
    site = serve()
    locked = proxy("locked", "user", "right")
    pool = [dead_proxy(), locked.address, locked.url.replace("right", "wrong"), dead_proxy()]
    login = FormRequest(site.url(), formdata={"a": "b"})
    spider = await crawl([login], PUSHBACK_PROXIES=[*pool, proxy("good").url], RETRY_TIMES=0)
    assert spider.urls == [site.url()]
    assert [(hit.method, via(hit)) for hit in site.hits] == [("POST", "good")]
    assert causes(spider, "rotate") == ["proxy_dead"] * 4
    assert not spider.decided("backoff")


@pytest.mark.wire
async def test_a_silent_proxy_is_passed_over(serve, proxy):
    site = serve()
    with silent_proxy() as silent:
        pool = [silent, proxy("good").url]
        spider = await crawl(
            [site.url()], PUSHBACK_PROXIES=[pool[:1], pool[1:]], DOWNLOAD_TIMEOUT=2
        )
    assert causes(spider, "rotate") == ["proxy_silent"]
    assert not spider.decided("backoff")
    assert spider.responses[0].meta["pushback_latency"] < 2


@pytest.mark.wire
async def test_a_dead_https_site_does_not_rest_the_proxies_for_others(serve, proxy):
    site = serve()
    targets = [f"https://127.0.0.9:{closed_port()}/", *site.urls(6)]
    spider = await crawl(targets, PUSHBACK_PROXIES=urls(proxy("a"), proxy("b")))
    assert (len(spider.responses), len(spider.errors)) == (6, 1)
    assert "proxy_dead" not in causes(spider, "rotate")


@pytest.mark.wire
async def test_https_goes_through_connect_and_credentials_stay_secret(tmp_path, proxy, caplog):
    caplog.set_level(logging.DEBUG)
    a, b = proxy("a", "ann", "secret-a"), proxy("b", "bob", "secret-b")
    pool = [a.url.replace("secret-a", "secret-wrong"), b.url]
    with SecureSite(tmp_path, lambda hit: redirect("/end") if hit.path == "/0" else None) as site:
        spider = await crawl(site.urls(4), PUSHBACK_PROXIES=pool)
    assert len(spider.responses) == 4
    assert set(b.requests) == {f"CONNECT 127.0.0.1:{site.port}"}
    assert causes(spider, "rotate")[0] == "proxy_dead"
    assert not any(header(hit, "proxy-authorization") for hit in site.hits)
    requests = [(response.meta, response.request.headers) for response in spider.responses]
    everything = f"{caplog.text} {spider.stats} {spider.decisions} {requests}"
    assert "secret-" not in everything
    assert base64.b64encode(b"bob:secret-b").decode() not in everything


@pytest.mark.wire
async def test_one_proxys_credentials_never_go_to_another(serve):
    # A site will do for a plain HTTP proxy, and shows the headers that it was sent.
    locked, free = serve(lambda hit: 403 if hit.number > 1 else redirect("/next")), serve()
    tiers = [[f"{locked.host}:{locked.port}:ann:p@ss:w#rd"], [free.url()]]
    spider = await crawl([serve().url()], PUSHBACK_PROXIES=tiers)
    assert spider.responses[0].meta["pushback_proxy"] == free.url("")
    expected = f"Basic {base64.b64encode(b'ann:p@ss:w#rd').decode()}"
    assert [header(hit, "proxy-authorization") for hit in locked.hits] == [expected] * 2
    assert [header(hit, "proxy-authorization") for hit in free.hits] == [None]


@pytest.mark.wire
async def test_the_spiders_proxy_is_kept_and_the_environments_is_not(serve, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy("environment", "eve", "secret").url)
    monkeypatch.setenv("no_proxy", "")
    site = serve(lambda hit: 403 if hit.path == "/own" and hit.attempt == 1 else None)
    own = Request(site.url("/own"), meta={"proxy": proxy("own", "ann", "secret").url})
    await crawl([own, site.url("/other")], PUSHBACK_PROXIES=proxy("pool").url)
    routes = sorted((hit.path, via(hit)) for hit in site.hits)
    assert routes == [("/other", "pool"), ("/own", "own"), ("/own", "own")]


async def test_requests_at_the_gate_do_not_take_a_proxy_that_has_begun_to_rest(serve, proxy):
    site = serve(banning("a"))
    spider = await crawl(
        site.urls(10),
        PUSHBACK_PROXIES=[urls(proxy("a")), urls(proxy("b"))],
        SCHEDULER_PRIORITY_QUEUE="scrapy.pqueues.ScrapyPriorityQueue",
    )
    assert len(spider.responses) == 10
    assert [via(hit) for hit in site.hits] == ["a"] + ["b"] * 10


@pytest.mark.wire
def test_a_job_paused_while_it_waits_for_a_proxy_keeps_its_pages_and_no_password(
    serve, proxy, tmp_path
):
    site, good, job = serve(), proxy("good"), tmp_path / "job"
    dead = dead_proxy().replace("//", "//ann:secret@")
    run = Run(tmp_path, site.urls(5), PUSHBACK_PROXIES=dead, JOBDIR=job)
    wait_until(lambda: "Every proxy is cooling down" in run.log)
    run.process.terminate()
    saved = run.wait().log.encode() + b"".join(
        file.read_bytes() for file in job.rglob("*") if file.is_file()
    )
    assert b"secret" not in saved
    assert base64.b64encode(b"ann:secret") not in saved
    assert Run(tmp_path, [], PUSHBACK_PROXIES=good.url, JOBDIR=job).wait().urls == site.urls(5)


@pytest.mark.wire
def test_a_proxy_error_that_is_logged_has_no_password(proxy, tmp_path):
    wrong = proxy("a", "ann", "right").url.replace("right", "secret")
    settings = {"RETRY_ENABLED": False, "TWISTED_REACTOR_ENABLED": False}
    with SecureSite(tmp_path) as site:
        log = Run(tmp_path, site.urls(1), PUSHBACK_PROXIES=wrong, **settings).wait().log
    assert "Error downloading" in log
    assert "secret" not in log


@pytest.mark.parametrize(
    "settings",
    [
        {"TWISTED_REACTOR": "twisted.internet.selectreactor.SelectReactor"},
        {"TWISTED_REACTOR_ENABLED": False},
    ],
    ids=["no_asyncio", "no_reactor"],
)
@pytest.mark.wire
def test_a_file_from_the_command_line_on_other_event_loops(proxy, tmp_path, settings):
    a, b = proxy("a", "ann", "secret"), proxy("b", "bob", "secret")
    lines = ["# mine", dead_proxy(), f"127.0.0.1:{a.port}:ann:secret2", "", b.url]
    (tmp_path / "proxies.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    with SecureSite(tmp_path) as site:
        run = Run(
            tmp_path, site.urls(6), PUSHBACK_PROXIES="proxies.txt", ROBOTSTXT_OBEY=True, **settings
        ).wait()
    assert run.urls == site.urls(6)
    assert "pushback/rotate/proxy_silent" not in run.log
    assert "secret" not in run.log
