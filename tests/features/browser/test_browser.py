import asyncio

import pytest
from scrapy import Request

from scrapy_pushback import Blocked
from scrapy_pushback.adapter.playwright import browser_contexts, browser_handler
from tests.support.crawling import Recorder, crawl
from tests.support.proxies import SecureSite, browser_settings, dead_proxy, header, via
from tests.support.site import Reply, closed_port, gaps, slow_down

PageMethod = pytest.importorskip("scrapy_playwright.page").PageMethod

SCRIPT = "<script>setTimeout(() => document.body.innerHTML = '<h1>drawn</h1>', 400)</script>"


def in_browser(urls, **meta):
    return [Request(url, meta={"playwright": True, **meta}) for url in urls]


def pages(site):
    return [hit for hit in site.pages if hit.path != "/favicon.ico"]


class Inspector(Recorder):
    """Closes the pages that it is given, and notes what is still open at the end."""

    async def parse(self, response):
        self.responses.append(response)
        if page := response.meta.get("playwright_page"):
            await page.close()

    async def closed(self, reason):
        handler = browser_handler(self.crawler, self.responses[0].request)
        for _ in range(50):
            self.open_pages = [len(c.pages) for c in browser_contexts(handler).values()]
            if self.open_pages == [0]:
                break
            await asyncio.sleep(0.1)


async def test_pages_are_paced_with_rendering_in_their_latency(serve):
    site = serve(SCRIPT, robots="User-agent: *\nCrawl-delay: 0.3")
    prepared = []

    async def prepare(page, request):
        prepared.append(request.url)

    targets = in_browser(
        site.urls(5),
        playwright_page_methods=[PageMethod("wait_for_selector", "h1")],
        playwright_page_init_callback=prepare,
    )
    spider = await crawl(targets, ROBOTSTXT_OBEY=True, **browser_settings())
    assert [response.css("h1::text").get() for response in spider.responses] == ["drawn"] * 5
    assert min(response.meta["pushback_latency"] for response in spider.responses) >= 0.3
    assert sum(gaps(pages(site))) >= 3 * 0.3
    assert sorted(prepared) == site.urls(5)


@pytest.mark.slow
async def test_pages_go_through_the_pool_and_what_is_discarded_is_closed(serve, proxy):
    def respond(hit):
        if via(hit) == "banned" or hit.path == "/forbidden":
            return Reply(403, headers={"Set-Cookie": "flagged=1"} if via(hit) == "banned" else {})
        return '<img src="/favicon.ico">'

    site, locked = serve(respond), proxy("locked", "ann", "secret")
    pool = [dead_proxy(), locked.address, proxy("banned").url, proxy("good", "bob", "secret").url]
    spider = await crawl(
        in_browser([*site.urls(4), site.url("/forbidden")], playwright_include_page=True),
        Inspector,
        PUSHBACK_PROXIES=[[url] for url in pool],
        PUSHBACK_MAX_BLOCKED_RETRIES=2,
        PLAYWRIGHT_MAX_CONTEXTS=1,
        PLAYWRIGHT_MAX_PAGES_PER_CONTEXT=1,
        **browser_settings(),
    )
    assert spider.urls == site.urls(4)
    assert [type(error) for error in spider.errors] == [Blocked]
    assert {via(hit) for hit in site.hits} == {"banned", "good"}
    assert not any(header(hit, "cookie") for hit in site.hits if via(hit) == "good")
    assert not any(spider.open_pages)
    assert "secret" not in str([response.meta for response in spider.responses])


async def test_a_blocked_plain_request_moves_to_the_browser(serve, proxy):
    class Escalating(Inspector):
        def retry_blocked_request(self, request, response):
            request.meta["playwright"] = True
            return request

    site = serve(lambda hit: 403 if hit.attempt <= 2 and hit.path == "/" else None)
    pool = [proxy(name).url for name in "abc"]
    spider = await crawl([site.url()], Escalating, PUSHBACK_PROXIES=pool, **browser_settings())
    assert "playwright" in spider.responses[0].flags
    assert [via(hit) for hit in pages(site)] == ["a", "b", "c"]
    assert (spider.stats["playwright/context_count"], spider.open_pages) == (2, [0])


async def test_the_spiders_own_proxy_carries_https_without_telling_the_site(tmp_path, proxy):
    own = proxy("own", "ann", "secret")
    with SecureSite(tmp_path) as site:
        spider = await crawl(
            in_browser([site.url()], proxy=own.url),
            PLAYWRIGHT_CONTEXTS={"default": {"ignore_https_errors": True}},
            **browser_settings(),
        )
    assert spider.urls == [site.url()]
    assert f"CONNECT 127.0.0.1:{site.port}" in own.requests
    assert not any(header(hit, "proxy-authorization") for hit in site.hits)


@pytest.mark.slow
async def test_sites_take_turns_at_one_context_and_keep_their_cookies(serve, proxy):
    reply = Reply(headers={"Set-Cookie": "id=1"})
    one, two = serve(reply), serve(reply)
    await crawl(
        in_browser(one.urls(2) + two.urls(2)),
        PUSHBACK_PROXIES=[proxy("a").url],
        PLAYWRIGHT_MAX_CONTEXTS=1,
        COOKIES_ENABLED=False,
        CONCURRENT_REQUESTS=1,
        **browser_settings(),
    )
    for site in (one, two):
        assert [header(hit, "cookie") for hit in pages(site)] == [None, "id=1"]


@pytest.mark.slow
async def test_a_retry_after_with_no_body_is_obeyed(serve):
    site = serve(lambda hit: slow_down(3, body="") if hit.number == 1 else None)
    spider = await crawl(in_browser([site.url()]), **browser_settings())
    assert spider.urls == [site.url()]
    assert gaps(pages(site))[0] >= 3


async def test_a_page_is_judged_by_its_last_navigation(serve, proxy):
    moves_on = "<script>document.cookie = 'ok=1'; setTimeout(() => location = '{}', 50)</script>"

    def respond(hit):
        if hit.path == "/challenged" and header(hit, "cookie") is None:
            return Reply(202, moves_on.format(hit.path), {"x-amzn-waf-action": "challenge"})
        if hit.path == "/trap":
            return moves_on.format("/denied")
        return Reply(403 if hit.path == "/denied" else 200, "<h1>shown</h1>")

    site = serve(respond)
    spider = await crawl(
        in_browser(
            [site.url("/challenged"), site.url("/trap")],
            playwright_page_methods=[PageMethod("wait_for_selector", "h1")],
        ),
        PUSHBACK_PROXIES=[proxy("a").url],
        PUSHBACK_MAX_BLOCKED_RETRIES=0,
        **browser_settings(),
    )
    assert [(r.url, r.status) for r in spider.responses] == [(site.url("/challenged"), 200)]
    assert [type(error) for error in spider.errors] == [Blocked]


async def test_the_browsers_errors_have_verdicts(serve):
    slow, fine = serve(Reply(delay=3)), serve()
    never = [PageMethod("wait_for_selector", "h1", timeout=100)]
    spider = await crawl(
        in_browser([f"http://127.0.0.9:{closed_port()}/"])
        + in_browser([slow.url()], playwright_page_goto_kwargs={"timeout": 500})
        + in_browser([fine.url()], playwright_page_methods=never),
        **browser_settings(),
    )
    assert len(spider.errors) == 3
    backoffs = {decision.host: decision.cause for decision in spider.decided("backoff")}
    assert backoffs == {"127.0.0.9": "connection", slow.host: "timeout"}
