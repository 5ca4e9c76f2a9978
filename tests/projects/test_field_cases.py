"""What projects do with a failure themselves, they still get to do."""

import asyncio
import logging

import pytest
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import IgnoreRequest
from scrapy.pipelines.files import FilesPipeline, FSFilesStore
from scrapy.spidermiddlewares.httperror import HttpError, HttpErrorMiddleware
from twisted.internet.defer import fail

from scrapy_pushback import Blocked, HostUnavailable, SlowDown
from tests.support import crawling
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, gaps, redirect, slow_down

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


@pytest.mark.parametrize(
    ("settings", "most_open"),
    [
        ({}, 8),
        ({"DOWNLOAD_SLOTS": {"shop.example": {"concurrency": 12}}}, 12),
        ({"AUTOTHROTTLE_ENABLED": True}, 2),
        ({"AUTOTHROTTLE_TARGET_CONCURRENCY": 1}, 2),
    ],
)
async def test_a_project_without_autothrottle_keeps_its_speed(serve, caplog, settings, most_open):
    site = serve(Reply(delay=0.5), host="shop.example")
    caplog.set_level(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crawling, "SETTINGS", crawling.QUIET)
        stock = await crawl(site.urls(200), **settings)
        site.hits.clear()
        ours = await crawl(site.urls(200), ADDONS={"scrapy_pushback.Addon": 100}, **settings)
    assert max(hit.open for hit in site.hits) <= most_open
    assert ("since AutoThrottle is off" in caplog.text) == (most_open > 2)
    assert most_open == 2 or ours.seconds <= 1.15 * stock.seconds + 2


@pytest.mark.parametrize(
    "options", [{}, {"stats_base_key": "mine", "logger": logging.getLogger("mine")}]
)
async def test_a_callback_whose_retries_run_out_has_lost_its_page(serve, options):
    class Picky(Recorder):
        def parse(self, response):
            if response.text == "empty":
                return get_retry_request(response.request, spider=self, **options)
            return {"url": response.url}

    site = serve(lambda hit: "empty" if hit.attempt <= int(hit.path[1:]) else None)
    spider = await crawl(site.urls(6), Picky)
    assert len(spider.items) == spider.stats["pushback/requests/delivered"] == 3
    assert sorted(decision.url for decision in spider.decided("lost")) == site.urls(6)[3:]
    assert spider.stats["pushback/requests/accepted"] == 6


async def test_a_callback_that_drops_its_retry_has_lost_its_page(serve):
    class Forgetful(Recorder):
        def parse(self, response):
            if response.text == "empty":
                get_retry_request(response.request, spider=self)
            else:
                yield {"url": response.url}

    site = serve(lambda hit: "empty" if hit.path == "/2" else None)
    spider = await crawl(site.urls(4), Forgetful)
    assert [decision.url for decision in spider.decided("lost")] == [site.url("/2")]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_each_post_to_one_url_that_fails_is_a_loss(serve, goes_on):
    class Pages(Recorder):
        def parse(self, response):
            return self.next_page(response.request)

        async def failed(self, failure):
            await asyncio.sleep(1)
            return self.next_page(failure.request) if goes_on else None

        def next_page(self, request):
            number = int(request.body) + 1
            return request.replace(body=str(number)) if number % 100 < 10 else None

    site = serve(lambda hit: 500 if hit.body in {b"3", b"6"} else Reply(delay=0.3))
    spider = await crawl([post(site, "0"), post(site, "100")], Pages)
    assert spider.stats["pushback/lost"] == (2 if goes_on else 1)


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


async def test_a_failing_robots_txt_names_the_setting_that_crawls_anyway(serve):
    site = serve(robots=500)
    (error,) = (await crawl([site.url()], ROBOTSTXT_OBEY=True)).errors
    assert isinstance(error, HostUnavailable)
    assert "PUSHBACK_REQUIRE_ROBOTS = False" in str(error)


@pytest.mark.parametrize(
    "settings",
    [
        {"PUSHBACK_REQUIRE_ROBOTS": False},
        {"DOWNLOADER_MIDDLEWARES": {"scrapy_pushback.RobotsMiddleware": None}},
    ],
)
async def test_a_user_may_crawl_past_a_failing_robots_txt(serve, settings):
    site = serve(robots=500)
    spider = await crawl(site.urls(2), ROBOTSTXT_OBEY=True, **USUAL, **settings)
    assert spider.urls == site.urls(2)
    assert len(site.hits) == 3 + 2
    assert spider.seconds < 5
    assert "pushback/lost" not in spider.stats


async def test_an_upload_that_fails_is_a_loss(serve, tmp_path):
    class Bucket(FSFilesStore):
        def persist_file(self, *arguments, **options):
            return fail(RuntimeError("the key is hunter2"))

    class Uploads(FilesPipeline):
        STORE_SCHEMES = {**FilesPipeline.STORE_SCHEMES, "file": Bucket}

    class Files(Recorder):
        def parse(self, response):
            yield {"file_urls": [response.urljoin("/file")]}

    settings = {"ITEM_PIPELINES": {Uploads: 1}, "FILES_STORE": str(tmp_path)}
    spider = await crawl([serve().url()], Files, **settings)
    (loss,) = spider.decided("lost")
    assert (loss.cause, loss.reason) == ("storage", "the file could not be written: RuntimeError")


@pytest.mark.parametrize("bad_files", [1, 3])
async def test_files_that_are_always_refused_do_not_take_every_turn(serve, tmp_path, bad_files):
    class Files(Recorder):
        def parse(self, response):
            self.responses.append(response)
            yield {"file_urls": [response.urljoin(f"/file/{n}") for n in range(bad_files)]}

    site = serve(lambda hit: slow_down(5) if "file" in hit.path else Reply(delay=0.2))
    spider = await crawl(
        [post(site, str(n)) for n in range(12)],
        Files,
        ITEM_PIPELINES={FilesPipeline: 1},
        FILES_STORE=str(tmp_path),
        CONCURRENT_REQUESTS_PER_DOMAIN=1,
        **USUAL,
    )
    assert len(spider.responses) == 12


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


@pytest.mark.parametrize(
    ("settings", "gap"),
    [({"DOWNLOAD_DELAY": 0.5}, 0.5), ({"PUSHBACK_LIMITS": {"shop.example": "1/second"}}, 1)],
)
async def test_requests_that_a_late_middleware_holds_do_not_leave_together(serve, settings, gap):
    class Token:
        seen, renewal = 0, None

        async def process_request(self, request):
            self.seen += 1
            if self.seen == 5:
                self.renewal = asyncio.ensure_future(asyncio.sleep(4))
            if self.renewal:
                await self.renewal

    site = serve(host="shop.example")
    spider = await crawl(site.urls(20), DOWNLOADER_MIDDLEWARES={Token: 960}, **settings)
    assert len(spider.responses) == 20
    assert min(gaps(site.hits)) >= gap - 0.002


async def test_a_stated_limit_binds_the_page_that_a_renderer_fetches(serve):
    class Render:
        def process_request(self, request):
            if "render" not in request.url:
                return request.replace(url=renderer.url("/render"), method="POST", body=request.url)
            return None

    renderer = serve()
    spider = await crawl(
        [f"http://shop.example/p/{n}" for n in range(8)],
        DOWNLOADER_MIDDLEWARES={Render: 725},
        PUSHBACK_LIMITS={"shop.example/p": "1/second"},
    )
    assert len(spider.responses) == 8
    assert min(gaps(renderer.hits)) >= 1
    assert spider.seconds < 12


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


async def test_an_api_that_fetches_for_us_still_learns_from_refusals(serve):
    def two_a_second(hit):
        recent = [each for each in site.hits if each.status == 200 and each.time > hit.time - 1]
        return 429 if len(recent) >= 2 else Reply(delay=0.2)

    site = serve(two_a_second)
    meta = {"autothrottle_dont_adjust_delay": True}
    spider = await crawl([Request(url, meta=meta) for url in site.urls(100)], **USUAL)
    assert len(spider.responses) == 100
    assert len(site.hits) < 125


async def test_ftp_links_keep_the_hosts_delay_and_rules(web):
    site = web.serve(
        Reply(delay=1), host="shop.example", robots="User-agent: *\nDisallow: /private"
    )
    files = [f"ftp://shop.example/{name}" for name in [*range(6), "private"]]

    class Links(Recorder):
        def parse(self, response):
            self.responses.append(response)
            site.robots = 503  # This is how Scrapy's FTP handler reports a refused login.
            return map(self.request, files) if response.url == site.url() else None

    spider = await crawl(
        [site.url()],
        Links,
        DOWNLOAD_HANDLERS={"ftp": "tests.support.virtual_network.VirtualHandler"},
        DOWNLOAD_DELAY=0.2,
        CONCURRENT_REQUESTS_PER_DOMAIN=2,
        ROBOTSTXT_OBEY=True,
    )
    assert len(spider.responses) == 7
    assert "/private" not in site.paths
    assert max(hit.open for hit in site.hits) == 2
    assert min(gaps(site.hits)) >= 0.2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"RETRY_ENABLED": False}, "RETRY_ENABLED is False"),
        ({"RETRY_HTTP_CODES": [500]}, "RETRY_HTTP_CODES leaves out 429"),
        ({"AUTOTHROTTLE_ENABLED": False}, "PUSHBACK_ENABLED = False"),
        ({"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}, "raise CONCURRENT"),
        ({"DOWNLOADER_MIDDLEWARES": {type("Selenium", (), {}): 800}}, "a position above 950"),
        (
            {
                "ROBOTSTXT_OBEY": True,
                "DOWNLOADER_MIDDLEWARES": {"scrapy_pushback.RobotsMiddleware": None},
            },
            "Crawl-delay of robots.txt is not obeyed",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_named_once_with_its_fix(caplog, settings, words):
    caplog.set_level(logging.INFO, "scrapy_pushback")
    await crawl()
    await crawl(**settings)
    assert sum(words in record.message for record in caplog.records) == 1


class TestTheHttpCache:
    RFC_2616 = {"HTTPCACHE_POLICY": "scrapy.extensions.httpcache.RFC2616Policy"}

    class Products(Recorder):
        def is_blocked(self, response):
            return response.status != 302 and "product" not in response.text

    @pytest.fixture
    def cache(self, tmp_path):
        return {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}

    @staticmethod
    def product(hit):
        return (
            304 if "If-None-Match" in hit.headers else Reply(body="product", headers={"ETag": "1"})
        )

    async def test_a_304_is_not_shown_to_the_hook(self, serve, cache):
        site = serve(self.product)
        for _ in range(2):
            spider = await crawl(site.urls(5), self.Products, **cache, **self.RFC_2616)
            assert [response.text for response in spider.responses] == ["product"] * 5
        assert [hit.status for hit in site.hits] == [200] * 5 + [304] * 5

    @pytest.mark.parametrize("block", [403, "captcha", redirect("/captcha")])
    async def test_no_bare_304_follows_a_block(self, serve, cache, block):
        def respond(hit):
            return (
                "captcha"
                if hit.path == "/captcha"
                else block
                if hit.attempt == 2
                else self.product(hit)
            )

        site = serve(respond)
        for _ in range(2):
            spider = await crawl(site.urls(5), self.Products, **cache, **self.RFC_2616)
            assert [response.text for response in spider.responses] == ["product"] * 5

    @pytest.mark.parametrize("first_run", [{}, {"ADDONS": {}}])
    async def test_a_mended_page_is_fetched_and_then_kept(self, serve, cache, first_run):
        site = serve(500)
        await crawl([site.url()], **cache, **first_run)
        site.respond = None
        site.hits.clear()
        for _ in range(2):
            assert (await crawl([site.url()], **cache)).urls == [site.url()]
        assert len(site.hits) == 1

    async def test_a_crawl_of_the_cache_alone_downloads_no_retry(self, serve, cache):
        site = serve(500)
        await crawl([site.url()], ADDONS={}, **cache)
        await crawl([site.url()], HTTPCACHE_IGNORE_MISSING=True, **cache)
        assert len(site.hits) == 1


async def test_a_refusal_that_a_middleware_builds_anew_is_still_retried(serve):
    class Rebuilding:
        def process_response(self, response, request):
            return type(response)(response.url, status=response.status, body=response.body)

    site = serve(in_turn(403, 403))
    spider = await crawl([site.url()], DOWNLOADER_MIDDLEWARES={Rebuilding: 543})
    assert spider.urls == [site.url()]


async def test_only_the_same_request_again_withdraws_a_loss(serve):
    class GoingOn(Recorder):
        def failed(self, failure):
            yield Request(site.url("/next"))

    site = serve(lambda hit: 500 if hit.path == "/" else None)
    spider = await crawl([site.url()], GoingOn)
    assert (spider.urls, spider.stats["pushback/lost"]) == ([site.url("/next")], 1)


async def test_a_spiders_own_request_for_robots_txt_can_be_lost(serve):
    spider = await crawl([serve(robots=403).url("/robots.txt")])
    assert spider.stats["pushback/lost/http_403"] == 1
