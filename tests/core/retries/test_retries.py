import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.http import HtmlResponse

from scrapy_pushback import Blocked
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, redirect, slow_down

pytestmark = pytest.mark.virtual
QUICK = {"AUTOTHROTTLE_MAX_DELAY": 0.02}
CHALLENGE = Reply(429, headers={"cf-mitigated": "challenge"})
STOCK_RETRY = "scrapy.downloadermiddlewares.retry.RetryMiddleware"


class OwnRetry(RetryMiddleware):
    pass


OWN_RETRY = {"DOWNLOADER_MIDDLEWARES": {STOCK_RETRY: None, OwnRetry: 550}}


@pytest.mark.parametrize(
    ("reply", "settings", "meta", "attempts"),
    [
        (403, {}, {}, 4),
        (CHALLENGE, {}, {}, 4),
        (CHALLENGE, OWN_RETRY, {}, 4),
        (403, {"PUSHBACK_MAX_BLOCKED_RETRIES": 1}, {}, 2),
        (403, {"RETRY_HTTP_CODES": [403]}, {}, 4),
        (403, {"RETRY_HTTP_CODES": [403], "RETRY_TIMES": 5}, {}, 6),
        (403, {}, {"max_retry_times": 1}, 2),
        (403, {}, {"dont_retry": True}, 1),
        (403, {"RETRY_ENABLED": False}, {}, 1),
        (429, {}, {}, 11),
        (521, {}, {}, 11),
        (429, OWN_RETRY, {}, 11),
        (429, {"RETRY_TIMES": 2}, {}, 3),
        (429, {}, {"max_retry_times": 4}, 5),
        (429, {"RETRY_HTTP_CODES": [500]}, {}, 1),
    ],
)
async def test_the_count_is_exact(serve, reply, settings, meta, attempts):
    site = serve(reply)
    spider = await crawl([Request(site.url(), meta=meta)], **QUICK, **settings)
    assert len(site.hits) == attempts
    assert len(spider.decided("retry")) == spider.stats.get("retry/count", 0) == attempts - 1
    assert [type(error) for error in spider.errors] == [Blocked]


@pytest.mark.parametrize(("status", "attempts"), [(500, 3), (404, 1)])
async def test_other_errors_go_as_in_stock_scrapy(serve, status, attempts):
    site = serve(status)
    spider = await crawl([site.url()], **QUICK)
    assert len(site.hits) == attempts
    assert [type(error).__name__ for error in spider.errors] == ["HttpError"]


async def test_slow_downs_leave_the_page_its_other_retries(serve, caplog):
    replies = [429, 429, 429, 403, 500, 429]
    site = serve(lambda hit: replies.pop(0) if replies else None)
    spider = await crawl([site.url()], **QUICK)
    assert spider.responses[0].meta["retry_times"] == 6
    assert "Gave up" not in caplog.text


@pytest.mark.parametrize(
    ("respond", "meta", "posts"),
    [
        (403, {}, 1),
        (CHALLENGE, {}, 1),
        (lambda hit: redirect("/failed") if hit.method == "POST" else 403, {}, 1),
        (
            lambda hit: redirect("/failed") if hit.method == "POST" else 403,
            {"pushback_resend": True},
            4,
        ),
        (429, {}, 11),
        (502, {}, 3),
    ],
)
async def test_a_post_is_sent_again_only_when_that_is_safe(serve, respond, meta, posts):
    site = serve(respond)
    spider = await crawl([Request(site.url(), method="POST", body="a=1", meta=meta)], **QUICK)
    assert [hit.body for hit in site.hits if hit.method == "POST"] == [b"a=1"] * posts
    assert [type(error) for error in spider.errors] == [Blocked]


class Asking(Recorder):
    handle_httpstatus_list = [403, 429]


@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (429, 3)])
@pytest.mark.parametrize(
    ("spider", "meta", "settings"),
    [
        (Asking, {}, {}),
        (Recorder, {"handle_httpstatus_list": [403, 429]}, {}),
        (Recorder, {"handle_httpstatus_all": True}, {}),
        (Recorder, {}, {"HTTPERROR_ALLOWED_CODES": [403, 429]}),
        (Asking, {}, {"HTTPERROR_ALLOW_ALL": True}),
    ],
)
async def test_a_status_that_was_asked_for_is_delivered(
    serve, status, attempts, spider, meta, settings
):
    site = serve(status)
    result = await crawl([Request(site.url(), meta=meta)], spider, **QUICK, **settings)
    assert [(response.status, response.flags) for response in result.responses] == [(status, [])]
    assert len(site.hits) == attempts
    assert result.decided("backoff")


@pytest.mark.parametrize("place", [5, 543, 990])
async def test_the_users_middleware_sees_a_block_and_may_retry_it_first(serve, place):
    class RefreshToken:
        def process_response(self, request, response):
            if response.status != 403:
                return response
            return request.replace(headers={"Token": "new"}, dont_filter=True)

    site = serve(lambda hit: None if "Token" in hit.headers else 403)
    spider = await crawl(site.urls(2), DOWNLOADER_MIDDLEWARES={RefreshToken: place})
    assert spider.urls == site.urls(2)
    assert len(site.hits) == 4
    assert not {"dont_cache", "dont_redirect"} & set(spider.responses[0].meta)


async def test_a_response_that_the_users_middleware_put_in_place_is_delivered(serve):
    class Fallback:
        def process_response(self, request, response):
            return HtmlResponse(request.url, body=b"from the archive")

    site = serve(403)
    spider = await crawl([site.url()], DOWNLOADER_MIDDLEWARES={Fallback: 543})
    assert [response.text for response in spider.responses] == ["from the archive"]


async def test_a_retry_keeps_the_cookie_of_its_refusal(serve):
    site = serve(
        lambda hit: None if "Cookie" in hit.headers else Reply(403, "", {"Set-Cookie": "a=1"})
    )
    spider = await crawl([site.url()])
    assert spider.urls == [site.url()]


async def test_a_retry_is_still_checked_for_offsite_redirects(serve):
    class Narrow(Recorder):
        allowed_domains = ["example.com"]

    site = serve(
        lambda hit: slow_down(0.1) if hit.attempt == 1 else redirect(offsite.url()),
        host="example.com",
    )
    offsite = serve()
    await crawl([site.url()], Narrow)
    assert len(site.hits) == 2
    assert not offsite.hits


async def test_retry_priority_adjust_keeps_its_meaning(serve):
    site = serve(lambda hit: 403 if hit.attempt == 1 else None)
    spider = await crawl([site.url()], RETRY_PRIORITY_ADJUST=-7)
    assert spider.responses[0].request.priority == -7


async def test_the_retry_stats_are_scrapys(serve):
    site = serve(lambda hit: 503 if hit.path in {"/12", "/17"} else None)
    ours, stock = [
        (await crawl(site.urls(30), RETRY_TIMES=2, **addon)).stats for addon in ({}, {"ADDONS": {}})
    ]
    assert {key: ours[key] for key in ours if key.startswith("retry/")} == {
        key: stock[key] for key in stock if key.startswith("retry/")
    }
    assert ours["retry/max_reached"] == 2
