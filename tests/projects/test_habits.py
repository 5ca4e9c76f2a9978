"""Habits of open-source Scrapy projects, each crawled with and without the package."""

import json

import pytest
from scrapy import FormRequest, Request
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.extensions.httpcache import FilesystemCacheStorage
from scrapy.http import TextResponse
from scrapy.pipelines.files import FilesPipeline
from scrapy.signals import request_scheduled
from scrapy.utils.defer import deferred_from_coro

from tests.projects.components import RetryHttpErrors, WaitAsTold, counted_copy
from tests.projects.random_projects import ADDONS, crawl_with
from tests.support.crawling import Recorder
from tests.support.models import Bucket, FixedWindow, behind
from tests.support.site import Reply, gaps

pytestmark = [
    pytest.mark.virtual,
    pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning"),
]
PAGE = Reply(delay=0.5)


class Pages(Recorder):
    """It has no errback, as most spiders have none."""

    count = 20

    def __init__(self, site):
        super().__init__()
        self.site = site

    async def start(self):
        for number in range(self.count):
            yield self.request_for(number)

    def request_for(self, number):
        return Request(self.site.url(f"/{number}"))

    def parse(self, response):
        yield {"page": number_in(response.url)}

    @property
    def pages(self):
        return sorted(item["page"] for item in self.items)


def number_in(path):
    return int(path.rpartition("/")[2])


@pytest.fixture
def compare(serve, tmp_path):
    """Return the spiders of a stock crawl and of ours. `make_site` gives each its `respond`."""

    async def compare(spider, make_site, **settings):
        spiders = []
        for name, addons in {"stock": {}, "ours": ADDONS}.items():
            folders = dict.fromkeys(["FILES_STORE", "HTTPCACHE_DIR"], str(tmp_path / name))
            everything = {**settings, **folders, "ADDONS": addons}
            spiders.append(await crawl_with(everything, spider, site=serve(make_site())))
        return spiders

    return compare


def time_allowed(stock):
    return 1.15 * stock.seconds + 2


# Stock Scrapy opens more than CONCURRENT_REQUESTS_PER_DOMAIN allows, unless the total stops it.
@pytest.mark.parametrize(
    "settings",
    [
        {"CONCURRENT_REQUESTS": 2, "CONCURRENT_REQUESTS_PER_DOMAIN": 2},
        {"CONCURRENT_REQUESTS": 8},
        {"CONCURRENT_REQUESTS": 1},
        {"CONCURRENT_REQUESTS": 4, "DOWNLOAD_DELAY": 0.75},
        {"CONCURRENT_REQUESTS_PER_DOMAIN": 2, "DOWNLOAD_DELAY": 0.25},
        {"DOWNLOAD_DELAY": 1, "ROBOTSTXT_OBEY": True},
        {"AUTOTHROTTLE_ENABLED": True, "AUTOTHROTTLE_START_DELAY": 1},
    ],
    ids=str,
)
async def test_a_healthy_site_takes_about_as_long_as_before(compare, settings):
    class Many(Pages):
        count = 100

    stock, ours = await compare(Many, lambda: PAGE, **settings)
    assert ours.pages == stock.pages == list(range(100))
    assert ours.seconds <= time_allowed(stock)


async def test_a_spider_middleware_waits_for_minutes_and_retries_a_403(compare):
    stock, ours = await compare(
        Pages,
        lambda: behind(FixedWindow(8, 200, refusal=Reply(403, headers={"Retry-After": 200}))),
        RETRY_HTTP_CODES=[500],
        SPIDER_MIDDLEWARES={RetryHttpErrors: 51},
        DOWNLOADER_MIDDLEWARES={WaitAsTold: 543},
    )
    assert ours.pages == stock.pages == list(range(20))
    assert "pushback/lost" not in ours.stats


async def test_a_spider_middleware_retries_what_the_callback_could_not_read(compare):
    class Strict(Pages):
        def parse(self, response):
            yield json.loads(response.text)

    class RetryBrokenJson:
        def process_spider_exception(self, response, exception):
            return [counted_copy(response.request)]

    def respond(hit):
        return json.dumps({"page": number_in(hit.path)})[: 5 if hit.attempt < 3 else None]

    stock, ours = await compare(Strict, lambda: respond, SPIDER_MIDDLEWARES={RetryBrokenJson: 52})
    assert ours.pages == stock.pages == list(range(20))
    assert len(ours.site.hits) == len(stock.site.hits)


async def test_a_middleware_gives_every_response_a_class_of_its_own(compare):
    class FasterJson(TextResponse):
        pass

    class Recast:
        def process_response(self, request, response):
            return response.replace(cls=FasterJson)

    stock, ours = await compare(
        Pages, lambda: behind(Bucket(1, burst=4)), DOWNLOADER_MIDDLEWARES={Recast: 100}
    )
    assert len(stock.pages) < len(ours.pages) == 20


async def test_a_middleware_sets_a_request_aside_while_it_fetches_a_token(compare):
    class WithToken(Pages):
        token_uses = 0

        def renewed(self, response, waiting):
            self.token_uses = 0
            yield waiting.replace(dont_filter=True)

    class Authorize:
        def process_request(self, request, spider):
            spider.token_uses += 1
            if spider.token_uses != 6:
                return None
            url, kept = spider.site.url("/token"), {"waiting": request}
            return Request(url, spider.renewed, cb_kwargs=kept, dont_filter=True, priority=1)

    stock, ours = await compare(
        WithToken, lambda: PAGE, CONCURRENT_REQUESTS=1, DOWNLOADER_MIDDLEWARES={Authorize: 543}
    )
    assert "/token" in ours.site.paths
    assert ours.pages == stock.pages == list(range(20))
    assert not {"pushback/lost", "pushback/requests/unaccounted"} & ours.stats.keys()


async def test_a_middleware_closes_the_crawl_at_the_first_challenge(compare):
    class StopAtChallenge:
        def process_response(self, request, response, spider):
            if response.status != 403:
                return response
            deferred_from_coro(spider.crawler.engine.close_spider_async(reason="challenged"))
            raise IgnoreRequest

    challenge = Reply(403, headers={"cf-mitigated": "challenge"})
    stock, ours = await compare(
        Pages,
        lambda: lambda hit: challenge if hit.number > 5 else PAGE,
        CONCURRENT_REQUESTS=1,
        DOWNLOADER_MIDDLEWARES={StopAtChallenge: 560},
    )
    assert ours.stats["finish_reason"] == stock.stats["finish_reason"] == "challenged"
    assert len(ours.pages) == len(stock.pages) == 5
    assert len(ours.site.hits) <= len(stock.site.hits)
    assert ours.seconds <= time_allowed(stock)


async def test_a_middleware_raises_at_a_challenge(compare):
    class RaiseAtChallenge:
        def process_response(self, request, response):
            if response.status == 403:
                raise CloseSpider("challenged")
            return response

    class Chain(Pages):
        count = 1

        def parse(self, response):
            yield from super().parse(response)
            yield self.request_for(number_in(response.url) + 1)

    stock, ours = await compare(
        Chain,
        lambda: lambda hit: 403 if hit.path == "/3" else PAGE,
        DOWNLOADER_MIDDLEWARES={RaiseAtChallenge: 620},
    )
    assert ours.site.paths == stock.site.paths
    assert ours.stats["finish_reason"] == stock.stats["finish_reason"]
    assert ours.stats["pushback/lost"] == 1


async def test_a_spider_steps_through_errors_that_it_expects(compare):
    """It looks for the end of a broken stretch of an API, one request at a time."""

    class Searching(Pages):
        count = 1

        def request_for(self, number):
            meta = {"dont_retry": True, "handle_httpstatus_all": True}
            return Request(self.site.url(f"/{number}"), meta=meta)

        def parse(self, response):
            if response.status == 200:
                yield from super().parse(response)
            if (number := number_in(response.url)) < 39:
                yield self.request_for(number + 1)

    def respond(hit):
        return Reply(500, delay=0.5) if 5 <= number_in(hit.path) < 35 else PAGE

    stock, ours = await compare(Searching, lambda: respond)
    assert ours.site.paths == stock.site.paths
    assert ours.pages == stock.pages
    assert ours.seconds < 3 * stock.seconds


async def test_a_spider_guesses_urls_and_handles_the_404s(compare):
    class Guessing(Pages):
        count = 60
        handle_httpstatus_list = [404]

    def respond(hit):
        return Reply(404, delay=0.5) if number_in(hit.path) % 10 else PAGE

    stock, ours = await compare(Guessing, lambda: respond, DOWNLOAD_DELAY=0.5)
    assert ours.pages == stock.pages == list(range(60))
    assert "pushback/lost" not in ours.stats
    assert ours.seconds < 2 * stock.seconds


async def test_a_spider_that_allows_every_status_makes_an_item_of_a_404(compare):
    class Lenient(Pages):
        def parse(self, response):
            yield {"page": number_in(response.url), "status": response.status}

    def make_site():
        return behind(Bucket(1, burst=3), lambda hit: 404 if hit.path == "/7" else None)

    stock, ours = await compare(Lenient, make_site, HTTPERROR_ALLOW_ALL=True)
    assert 429 in {item["status"] for item in stock.items}
    statuses = {item["page"]: item["status"] for item in ours.items}
    assert statuses == {**dict.fromkeys(range(20), 200), 7: 404}


async def test_files_are_fetched_by_requests_that_the_items_carry(compare):
    class Gazettes(Pages):
        def parse(self, response):
            number = number_in(response.url)
            request = FormRequest(self.site.url("/download"), formdata={"id": str(number)})
            yield {"page": number, "file_request": request}

    class FromRequests(FilesPipeline):
        def get_media_requests(self, item, info):
            return [item.pop("file_request")]

    stock, ours = await compare(
        Gazettes, lambda: behind(Bucket(2, burst=8)), ITEM_PIPELINES={FromRequests: 1}
    )
    with_files = [sum(bool(item["files"]) for item in each.items) for each in (stock, ours)]
    assert with_files[0] < with_files[1] == 20


async def test_a_monitor_that_allows_no_error_passes_when_every_page_is_recovered(compare):
    stock, ours = await compare(Pages, lambda: behind(Bucket(1, burst=4)))
    assert stock.stats["log_count/ERROR"]
    assert len(ours.pages) == 20
    assert "log_count/ERROR" not in ours.stats


async def test_a_callback_retries_a_200_that_says_access_is_denied(compare):
    class Persistent(Pages):
        def parse(self, response):
            if "denied" in response.text:
                return get_retry_request(response.request, spider=self, reason="denied")
            return super().parse(response)

    def respond(hit):
        return "denied" if hit.attempt <= number_in(hit.path) % 4 else PAGE

    stock, ours = await compare(Persistent, lambda: respond, DOWNLOAD_DELAY=1)
    assert ours.pages == stock.pages
    assert len(ours.pages) == 15
    assert ours.stats["pushback/lost"] == 5


@pytest.mark.parametrize("status", [403, 404, 508])
async def test_a_project_retries_only_the_status_that_its_site_fails_with(compare, status):
    def respond(hit):
        return status if hit.attempt <= number_in(hit.path) % 7 else PAGE

    stock, ours = await compare(Pages, lambda: respond, RETRY_HTTP_CODES=[status], RETRY_TIMES=5)
    assert set(ours.pages) >= set(stock.pages)
    assert ours.stats.get("pushback/lost", 0) == 20 - len(ours.pages)


async def test_scrapys_robots_middleware_is_listed_at_a_position_of_the_projects_own(serve):
    site = serve(robots="User-agent: *\nDisallow: /1\nCrawl-delay: 2")
    middlewares = {f"{RobotsTxtMiddleware.__module__}.RobotsTxtMiddleware": 543}
    settings = {"ADDONS": ADDONS, "ROBOTSTXT_OBEY": True, "DOWNLOADER_MIDDLEWARES": middlewares}
    spider = await crawl_with(settings, Pages, site=site)
    assert spider.pages == [0, *range(2, 10)]
    assert len(site.hits) == 10
    assert min(gaps(site.hits)) >= 2


async def test_a_cache_of_the_projects_own_needs_what_it_noted_at_scheduling(compare):
    """This project also keeps no stats and filters no duplicates."""

    class Storage(FilesystemCacheStorage):
        def store_response(self, spider, request, response):
            assert request.meta["parents"] == []
            super().store_response(spider, request, response)

    class Cache(HttpCacheMiddleware):
        @classmethod
        def from_crawler(cls, crawler):
            cache = super().from_crawler(crawler)
            crawler.signals.connect(cache.scheduled, request_scheduled)
            return cache

        def scheduled(self, request):
            request.meta["parents"] = []

    def respond(hit):
        return 403 if 5 <= number_in(hit.path) < 12 else PAGE

    stock, ours = await compare(
        Pages,
        lambda: respond,
        HTTPCACHE_ENABLED=True,
        HTTPCACHE_STORAGE=Storage,
        DOWNLOADER_MIDDLEWARES={Cache: 900, HttpCacheMiddleware: None},
        STATS_CLASS="scrapy.statscollectors.DummyStatsCollector",
        DUPEFILTER_CLASS="scrapy.dupefilters.BaseDupeFilter",
    )
    assert ours.pages == stock.pages
    assert len(ours.decided("lost")) == 7
    assert not ours.decided("stop")
