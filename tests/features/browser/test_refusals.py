"""A navigation or an XHR is refused while a page method waits."""

import asyncio

import pytest

from scrapy_pushback import Blocked
from tests.features.browser.shop import (
    NO_ICON,
    PageMethod,
    all_prices,
    is_page,
    prices,
    shop,
    visits,
)
from tests.support.crawling import Recorder, crawl
from tests.support.proxies import browser_settings, header
from tests.support.site import Reply, slow_down

# No test may take this long, so a method that is left to time out fails it.
FOR_EVER = 3_600_000


def hits_of(site, path):
    return [hit for hit in site.hits if hit.path == path]


@pytest.mark.parametrize(
    "body", ["Too many requests", pytest.param("<script>1</script>", marks=pytest.mark.slow)]
)
async def test_a_refused_navigation_holds_the_host_and_does_not_wait_for_the_selector(serve, body):
    refusal = slow_down(3, body=NO_ICON + body)
    site = serve(shop(lambda hit: refusal if hit.path == "/1" and hit.attempt == 1 else None))
    spider = await crawl(
        visits(site.urls(4), timeout=FOR_EVER),
        DOWNLOAD_DELAY=1,
        **browser_settings(),
    )
    assert prices(spider) == all_prices(4)
    refused = hits_of(site, "/1")[0].time
    assert not [hit for hit in site.hits if is_page(hit) and 0 < hit.time - refused < 3]
    assert spider.stats["pushback/answers/slow_down"] == len(spider.decided("hold")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("status", [403, 429, 503])
async def test_a_challenge_that_takes_its_time_is_still_passed(serve, status):
    script = (
        "<script>setTimeout(() => {document.cookie = 'ok=1'; location.reload()}, 2500)</script>"
    )
    site = serve(shop(lambda hit: None if header(hit, "cookie") else Reply(status, script)))
    spider = await crawl(visits(site.urls(1)), **browser_settings())
    assert prices(spider) == all_prices(1)
    assert spider.responses[0].status == 200


async def test_the_spiders_methods_get_past_a_block_and_keep_their_results(serve):
    gate = Reply(403, '<a href="/0">Enter</a>')
    site = serve(shop(lambda hit: gate if hit.path == "/gate" else None))
    methods = {
        "link": PageMethod("wait_for_selector", "a"),
        "click": PageMethod("click", "a"),
        "price": PageMethod(lambda page, selector: page.inner_text(selector), "#price"),
    }
    (request,) = visits([site.url("/gate")])
    request.meta["playwright_page_methods"] = methods
    spider = await crawl([request], **browser_settings())
    assert spider.responses[0].meta["playwright_page_methods"] is methods
    assert methods["price"].result == "$0"
    assert len(hits_of(site, "/gate")) == 1


async def test_a_block_takes_the_place_of_the_selectors_time_out(serve):
    class Wary(Recorder):
        def is_blocked(self, response):
            return "captcha" in response.text

    replies = {"/403": Reply(403, "<script>1</script>"), "/200": "captcha", "/plain": "no price"}
    site = serve(lambda hit: replies.get(hit.path))
    spider = await crawl(
        visits(map(site.url, replies), timeout=200),
        Wary,
        PUSHBACK_MAX_BLOCKED_RETRIES=0,
        **browser_settings(),
    )
    errors = {f.request.url.rpartition("/")[2]: f.type.__name__ for f in spider.failures}
    assert errors == {"403": Blocked.__name__, "200": Blocked.__name__, "plain": "TimeoutError"}


async def test_the_methods_run_on_a_status_that_the_spider_handles(serve):
    site = serve(Reply(429, "<h1>Later</h1>"))
    methods = [PageMethod("wait_for_timeout", 300), PageMethod("inner_text", "h1")]
    (request,) = visits(site.urls(1), handle_httpstatus_list=[429], max_retry_times=0)
    request.meta["playwright_page_methods"] = methods
    spider = await crawl([request], **browser_settings())
    assert (spider.responses[0].status, methods[1].result) == (429, "Later")


@pytest.mark.parametrize("in_a_thread", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_page_is_retried_for_its_xhr_and_not_for_an_image(serve, in_a_thread):
    def refuse(hit):
        is_refused = hit.path in {"/api/price/1", "/images/2-0.png"} and hit.attempt == 1
        return slow_down(1) if is_refused else None

    site = serve(shop(refuse, images=2))
    spider = await crawl(
        visits(site.urls(3), timeout=FOR_EVER),
        _PLAYWRIGHT_THREADED_LOOP=in_a_thread,
        **browser_settings(),
    )
    assert prices(spider) == all_prices(3)
    assert sorted(hit.path for hit in site.hits if is_page(hit)) == ["/0", "/1", "/1", "/2"]
    assert hits_of(site, "/1")[1].time - hits_of(site, "/api/price/1")[0].time >= 1
    assert spider.stats["pushback/loads/refused"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("reply", [401, 403, 503, slow_down(86_400)], ids=str)
async def test_an_xhr_that_always_fails_costs_a_few_visits_and_no_page(serve, reply):
    site = serve(shop(lambda hit: reply if hit.path == "/api/me" else None, calls=["/api/me"]))
    spider = await crawl(visits(site.urls(8)), CONCURRENT_REQUESTS=2, **browser_settings())
    assert prices(spider) == all_prices(8)
    assert sum(map(is_page, site.hits)) <= (8 if reply == 401 else 11)


@pytest.mark.slow
async def test_a_page_whose_xhr_stays_refused_is_delivered_in_the_end(serve):
    site = serve(shop(lambda hit: 429 if hit.path == "/api/price/1" else None))
    (first,), (second,) = visits(site.urls(1)), visits([site.url("/1")], max_retry_times=1)
    second.meta["playwright_page_methods"] = [PageMethod("wait_for_load_state", "networkidle")]
    spider = await crawl([first, second], CONCURRENT_REQUESTS=1, **browser_settings())
    assert prices(spider) == {"0": "$0", "1": None}
    assert len(hits_of(site, "/1")) == 2
    assert spider.stats["pushback/loads/incomplete_pages"] == 1


async def test_a_form_is_not_sent_twice_for_the_sake_of_an_xhr(serve):
    replies = {"/form": '<form method="post" action="/0"><button></form>', "/api/me": 403}
    site = serve(shop(lambda hit: replies.get(hit.path), calls=["/api/me"]))
    (request,) = visits([site.url("/form")])
    request.meta["playwright_page_methods"].insert(0, PageMethod("click", "button"))
    spider = await crawl([request], **browser_settings())
    assert prices(spider) == all_prices(1)
    assert [hit.method for hit in hits_of(site, "/0")] == ["POST"]


@pytest.mark.slow
async def test_a_page_that_was_opening_when_a_hold_began_is_not_sent(serve):
    site = serve(shop(lambda hit: slow_down(6) if (hit.path, hit.attempt) == ("/1", 1) else None))

    async def open_slowly(page, request):
        while request.url == site.url("/2") and not request.meta["spider"].decided("hold"):
            await asyncio.sleep(0.05)

    class Watched(Recorder):
        def request(self, target):
            return super().request(target.replace(meta={**target.meta, "spider": self}))

    first, *others = visits(site.urls(3), playwright_page_init_callback=open_slowly)
    targets = [first.replace(priority=2), others[1].replace(priority=1), others[0]]
    spider = await crawl(targets, Watched, **browser_settings())
    assert prices(spider) == all_prices(3)
    assert [hit.time - hits_of(site, "/1")[0].time >= 6 for hit in hits_of(site, "/2")] == [True]
