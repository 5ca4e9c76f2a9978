"""What projects do with a failure themselves, they still get to do."""

import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError, HttpErrorMiddleware

from scrapy_pushback import Blocked, SlowDown
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, slow_down

pytestmark = pytest.mark.virtual
USUAL = {"AUTOTHROTTLE_MAX_DELAY": 60}
HTTP_ERRORS = "scrapy.spidermiddlewares.httperror.HttpErrorMiddleware"


def in_turn(*replies):
    """Answer each page's attempts like this, and then with the page."""
    return lambda hit: replies[hit.attempt - 1] if hit.attempt <= len(replies) else None


def post(site, body, **meta):
    return Request(site.url("/graphql"), method="POST", body=body, meta=meta)


class NoErrback(Recorder):
    def request(self, target):
        return Request(target)


class RetryHttpErrors:
    def process_spider_exception(self, response, exception):
        attempts = response.meta.get("attempts", 1)
        if isinstance(exception, HttpError) and attempts < 5:
            meta = {**response.meta, "attempts": attempts + 1}
            return [response.request.replace(meta=meta, dont_filter=True)]
        return None


OWN_429S = {"RETRY_HTTP_CODES": [500, 503], "SPIDER_MIDDLEWARES": {RetryHttpErrors: 51}}


async def test_a_spider_middleware_retries_what_was_left_to_it_and_waits_out_the_hold(serve):
    site = serve(lambda hit: slow_down(30) if hit.number in {3, 9} else None)
    spider = await crawl(site.urls(20), NoErrback, CONCURRENT_REQUESTS=1, **OWN_429S)
    assert spider.urls == sorted(site.urls(20))
    assert min(gaps(site.hits)[2], gaps(site.hits)[8]) >= 30
    assert len(spider.decided("retry")) == 2
    assert (
        spider.stats["pushback/requests/accepted"]
        == spider.stats["pushback/requests/delivered"]
        == 20
    )


async def test_the_projects_retries_and_ours_do_not_multiply(serve):
    site = serve(lambda hit: 403 if hit.path == "/5" else None)
    spider = await crawl(site.urls(40), NoErrback, **OWN_429S)
    assert site.paths.count("/5") == 4 + 4
    assert spider.stats["pushback/lost"] == 1
    assert spider.stats["httperror/response_ignored_status_count/403"] == 1


async def test_our_retries_leave_the_errback_its_own(serve):
    class Renewing(Recorder):
        def failed(self, failure):
            request = failure.request.replace(headers={"Token": "new"})
            yield get_retry_request(request, spider=self)

    site = serve(lambda hit: None if "Token" in hit.headers else 403)
    spider = await crawl([site.url()], Renewing)
    assert spider.urls == [site.url()]
    assert "pushback/lost" not in spider.stats


async def test_a_new_request_from_the_errback_gets_scrapys_retries_again(serve):
    class Again(Recorder):
        def failed(self, failure):
            yield Request(failure.request.url, dont_filter=True)

    site = serve(in_turn(*[503] * 5))
    spider = await crawl([site.url()], Again, RETRY_TIMES=2)
    assert spider.urls == [site.url()]


class OwnHttpErrors(HttpErrorMiddleware):
    def process_spider_input(self, response):
        if response.status != 403:
            super().process_spider_input(response)


@pytest.mark.parametrize(
    ("middlewares", "delivered"),
    [({}, []), ({HTTP_ERRORS: None}, [403, 429]), ({HTTP_ERRORS: None, OwnHttpErrors: 40}, [403])],
)
async def test_the_projects_httperror_middleware_decides_who_gets_a_refusal(
    serve, middlewares, delivered
):
    site = serve(lambda hit: int(hit.path[1:]))
    spider = await crawl([site.url("/403"), site.url("/429")], SPIDER_MIDDLEWARES=middlewares)
    assert sorted(response.status for response in spider.responses) == delivered
    assert [type(error) for error in spider.errors] == [Blocked] * (2 - len(delivered))
    assert spider.stats["pushback/lost"] == 2


@pytest.mark.parametrize(("reply", "got"), [(403, 403), ("captcha", Blocked)])
async def test_a_direct_download_gets_a_refusal_as_in_stock_but_no_block_page(serve, reply, got):
    class Direct(Recorder):
        def is_blocked(self, response):
            return response.text == "captcha"

        async def parse(self, response):
            try:
                other = await self.crawler.engine.download_async(Request(site.url("/other")))
            except Blocked:
                yield {"got": Blocked}
            else:
                yield {"got": other.status}

    site = serve(lambda hit: reply if hit.path == "/other" else None)
    spider = await crawl([site.url()], Direct)
    assert spider.items == [{"got": got}]
    assert spider.stats["pushback/lost"] == 1


async def test_allowing_all_statuses_does_not_turn_recovery_off(serve):
    class Chain(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if response.status == 200 and (number := int(response.url.rpartition("/")[2])) < 119:
                yield response.follow(f"/{number + 1}")

    def twelve_in_two_minutes(hit):
        recent = [each for each in site.hits if each.status == 200 and each.time > hit.time - 120]
        return 429 if len(recent) >= 12 else None

    site = serve(twelve_in_two_minutes)
    spider = await crawl([site.url("/0")], Chain, HTTPERROR_ALLOW_ALL=True, **USUAL)
    assert [response.status for response in spider.responses] == [200] * 120


@pytest.mark.parametrize(("status", "attempts"), [(403, 4), (429, 11), (500, 3)])
async def test_with_all_allowed_the_last_refusal_is_delivered_and_lost(serve, status, attempts):
    site = serve(status)
    spider = await crawl([site.url()], HTTPERROR_ALLOW_ALL=True)
    assert [(response.status, response.flags) for response in spider.responses] == [(status, [])]
    assert len(site.hits) == attempts
    assert spider.stats[f"pushback/lost/http_{status}"] == 1


async def test_a_status_in_the_projects_retry_codes_is_consent_for_posts(serve):
    site = serve(lambda hit: 403 if hit.number in {2, 5} else None)
    spider = await crawl([post(site, str(n)) for n in range(8)], RETRY_HTTP_CODES=[403])
    assert len(spider.responses) == 8


@pytest.mark.parametrize("meta", [{"pushback_resend": True}, {}])
async def test_a_limiters_refusal_uses_none_of_a_posts_retries(serve, meta):
    site = serve(in_turn(429, 504, 504))
    spider = await crawl([post(site, "", **meta)])
    assert len(spider.responses) == 1


@pytest.mark.parametrize("status", [500, 504])
@pytest.mark.parametrize("resend", [True, False])
async def test_only_resend_lets_a_post_outlast_an_outage(serve, status, resend):
    site = serve(lambda hit: status if hit.number > 10 and hit.elapsed < 300 else None)
    posts = [post(site, str(n), pushback_resend=resend) for n in range(14)]
    spider = await crawl(posts, **USUAL)
    bodies = [hit.body for hit in site.hits]
    assert len(spider.responses) == 14 if resend else max(map(bodies.count, bodies)) <= 3


async def test_the_hook_may_name_a_wait_for_a_block_status(serve):
    class Reading(Recorder):
        def is_blocked(self, response):
            return response.status == 403 and SlowDown(5)

    site = serve(lambda hit: 403 if hit.number == 2 else None)
    spider = await crawl(site.urls(5), Reading, CONCURRENT_REQUESTS=1)
    assert gaps(site.hits)[1] >= 5
    assert [decision.seconds for decision in spider.decided("hold")] == [5]
    assert len(spider.responses) == 5


@pytest.mark.parametrize(("error", "pages"), [(KeyError, 1), (IgnoreRequest, 0)])
async def test_a_refusal_that_a_middleware_chokes_on_is_retried(serve, error, pages):
    class Parsing:
        def process_response(self, request, response):
            if response.status != 200:
                raise error
            return response

    site = serve(in_turn(403, 403))
    spider = await crawl([site.url()], DOWNLOADER_MIDDLEWARES={Parsing: 543})
    assert len(spider.responses) == pages
    assert [type(each) for each in spider.errors] == [error] * (1 - pages)


async def test_an_expired_token_is_renewed_without_any_cookie(serve):
    class Bearer:
        def process_request(self, request):
            request.headers["Authorization"] = Member.token

    class Member(Recorder):
        token = "0"

        def session_renewed(self, response):
            Member.token = (yield Request(site.url("/token"))).text

    def respond(hit):
        valid = str(hit.number // 40)
        if hit.path == "/token":
            return valid
        return Reply(delay=0.1) if hit.headers["Authorization"] == valid else 401

    site = serve(respond)
    spider = await crawl(
        site.urls(100),
        Member,
        DOWNLOADER_MIDDLEWARES={Bearer: 543},
        PUSHBACK_BLOCK_CODES=[401],
        PUSHBACK_ROTATE_SESSIONS=True,
    )
    assert len(spider.responses) == 100
    assert site.paths.count("/token") == 2


async def test_a_refusal_that_a_middleware_builds_anew_is_still_retried(serve):
    class Rebuilding:
        def process_response(self, response, request):
            return type(response)(response.url, status=response.status, body=response.body)

    site = serve(in_turn(403, 403))
    spider = await crawl([site.url()], DOWNLOADER_MIDDLEWARES={Rebuilding: 543})
    assert spider.urls == [site.url()]
