"""A Scrapy project that is drawn at random, and a way to run it with any further settings.

    project, shop = draw_project(seed), draw_shop(seed)
    stock = run(project, shop, tmp_path / "stock")
    ours = run(project, shop, tmp_path / "ours", ADDONS=ADDONS)

A `Project` and a `Shop` print as the code that makes them, so a failing pair can be pasted into
a test and cut down there.
"""

import asyncio
import random
import time
from dataclasses import dataclass, field

from scrapy import Request
from scrapy.crawler import CrawlerRunner
from scrapy.downloadermiddlewares.retry import RetryMiddleware, get_retry_request
from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError
from scrapy.utils.defer import deferred_to_future

from tests.projects import components
from tests.projects.random_sites import HOST, Server
from tests.support.crawling import QUIET, Recorder
from tests.support.virtual import Web

ADDONS = {"scrapy_pushback.Addon": 100}
_STOCK_CODES = [500, 502, 503, 504, 522, 524, 408, 429]

# Each row has the chance that a project makes such a choice, and what it chooses from.
_SETTINGS = [
    (0.1, {"RETRY_ENABLED": [False]}),
    (0.3, {"RETRY_TIMES": [0, 1, 3, 5, 10]}),
    (0.3, {"RETRY_HTTP_CODES": [[403], _STOCK_CODES[:-1], [*_STOCK_CODES, 400, 403, 404], []]}),
    (0.1, {"RETRY_PRIORITY_ADJUST": [0, 1]}),
    (0.15, {"HTTPERROR_ALLOW_ALL": [True]}),
    (0.1, {"HTTPERROR_ALLOWED_CODES": [[404], [403, 404], [429, 500]]}),
    (0.4, {"DOWNLOAD_DELAY": [0.1, 0.5, 2]}),
    (0.3, {"RANDOMIZE_DOWNLOAD_DELAY": [False]}),
    (0.6, {"CONCURRENT_REQUESTS_PER_DOMAIN": [1, 2, 4, 16]}),
    (0.2, {"CONCURRENT_REQUESTS": [1, 3]}),
    (0.1, {"DOWNLOAD_SLOTS": [{HOST: {"delay": 1, "concurrency": 2}}]}),
    (0.2, {"AUTOTHROTTLE_ENABLED": [True], "AUTOTHROTTLE_TARGET_CONCURRENCY": [1, 4]}),
    (0.5, {"DOWNLOAD_TIMEOUT": [15]}),
    (0.3, {"ROBOTSTXT_OBEY": [True]}),
    (0.3, {"MEDIA_ALLOW_REDIRECTS": [True]}),
]
_META = [
    (0.05, {"dont_retry": [True]}),
    (0.1, {"max_retry_times": [1, 6]}),
    (0.1, {"handle_httpstatus_list": [[404], [403, 429], [500, 503]]}),
    (0.05, {"handle_httpstatus_all": [True]}),
    (0.05, {"autothrottle_dont_adjust_delay": [True]}),
]
_RETRY_SUBCLASSES = ["PlainRetry", "SleepAfter429", "RetryCaptchas"]
_MIDDLEWARES = [
    "ResendRefusals",
    "ResendFailures",
    "IgnoreForbidden",
    "CopyResponses",
    "RebuildResponses",
    "RenewToken",
]


@dataclass(frozen=True)
class Project:
    """The defaults are a project that has changed nothing."""

    settings: dict = field(default_factory=dict)
    meta: dict = field(default_factory=dict)
    """What each request for a page is given."""
    middlewares: dict = field(default_factory=dict)
    """The position of each downloader middleware, by its name in `components`."""
    keeps_stock_retry: bool = True
    spider_middleware: str | None = None
    method: str = "GET"
    """"GraphQL" is POSTs to one URL."""
    links: str = "none"
    """Whether the pages form a "chain" or a "tree". Otherwise all are start requests."""
    callback: str = "skips"
    """What it does with a response that has no product: it "skips", "reports" or "retries"."""
    errback: str | None = None
    """The name of a method of `ShopSpider`."""
    passes_meta_on: bool = False
    knows_captchas: bool = False
    """Whether the spider has an `is_blocked` hook."""
    cache_policy: str | None = None
    files: str | None = None
    """Whether a "pipeline" fetches the pages' files, or the "callback" awaits them."""


def draw_project(seed):
    chance = random.Random(f"project/{seed}")

    def sometimes(share, *options):
        return chance.choice(options) if chance.random() < share else None

    def choose(rows):
        chosen = [row for share, row in rows if chance.random() < share]
        return {name: chance.choice(values) for row in chosen for name, values in row.items()}

    names = chance.sample(_MIDDLEWARES, chance.choice([0, 0, 1, 2]))
    middlewares = {name: chance.choice([90, 543, 560, 610, 960]) for name in names}
    if subclass := sometimes(0.25, *_RETRY_SUBCLASSES):
        middlewares[subclass] = chance.choice([543, 550, 555])
    return Project(
        settings=choose(_SETTINGS),
        meta=choose(_META),
        middlewares=middlewares,
        keeps_stock_retry=chance.random() < (0.3 if subclass else 0.95),
        spider_middleware=sometimes(0.3, "RetryHttpErrors", "RetryHttpErrors", "ReportHttpErrors"),
        method=sometimes(0.35, "POST", "GraphQL", "PUT") or "GET",
        links=chance.choice(["none", "none", "tree", "chain"]),
        callback=chance.choice(["skips", "reports", "retries"]),
        errback=sometimes(0.5, "goes_on", "retries", "resends", "only_awaits", "raises"),
        passes_meta_on=chance.random() < 0.1,
        knows_captchas=chance.random() < 0.25,
        cache_policy=sometimes(0.2, "DummyPolicy", "RFC2616Policy"),
        files=sometimes(0.3, "pipeline", "pipeline", "callback"),
    )


class ShopSpider(Recorder):
    """Each item has the number of a "page", a "file", or an "error" that it has handled."""

    def __init__(self, project, shop):
        super().__init__()
        self.project, self.shop = project, shop
        self.asked = {}
        """The URL of each page that has been asked for, by its number."""
        self.files_asked = set()
        self.given_up = set()
        """The pages for which the callback found no retry left."""
        if project.knows_captchas:
            self.is_blocked = lambda response: b"captcha" in response.body

    async def start(self):
        for number in range(self.shop.pages if self.project.links == "none" else 1):
            yield self.request_for(number, {})

    def request_for(self, number, meta):
        project = self.project
        section = "moved" if self.shop.moved_pages and number % 3 == 1 else "pages"
        path = "graphql" if project.method == "GraphQL" else f"{section}/{number}"
        self.asked[number] = f"http://{HOST}/{path}"
        return Request(
            self.asked[number],
            method=project.method.replace("GraphQL", "POST"),
            body="" if project.method == "GET" else str(number),
            errback=project.errback and getattr(self, project.errback),
            meta={**meta, **project.meta},
            cb_kwargs={"number": number},
        )

    def links_of(self, number, meta):
        links = {"none": [], "chain": [number + 1], "tree": [2 * number + 1, 2 * number + 2]}
        meta = meta if self.project.passes_meta_on else {}
        linked = links[self.project.links]
        return [self.request_for(each, meta) for each in linked if each < self.shop.pages]

    async def parse(self, response, number):
        self.responses.append(response)
        if b"product" in response.body:
            file, files = number // 2, self.project.files
            url = f"http://{HOST}/files/{file}"
            yield {"page": number, "file_urls": [url]}
            for request in self.links_of(number, response.meta):
                yield request
            is_new = file not in self.files_asked
            if files:
                self.files_asked.add(file)
            if files == "callback" and is_new:
                download = await self.crawler.engine.download_async(Request(url))
                if b"product" in download.body:
                    yield {"file": file}
        elif self.project.callback == "reports":
            yield {"error": number}
        elif self.project.callback == "retries":
            if retry := get_retry_request(response.request, spider=self, reason="no product"):
                yield retry
            else:
                self.given_up.add(number)

    def goes_on(self, failure):
        number = failure.request.cb_kwargs["number"]
        yield {"error": number}
        yield from self.links_of(number, {})

    def retries(self, failure):
        if failure.check(HttpError) or not failure.check(IgnoreRequest):
            return get_retry_request(failure.request, spider=self, reason="errback")
        return None

    def resends(self, failure):
        return components.counted_copy(failure.request) if failure.check(HttpError) else None

    async def only_awaits(self, failure):
        await asyncio.sleep(2)

    def raises(self, failure):
        failure.raiseException()


def settings_of(project, directory):
    middlewares = {getattr(components, name): at for name, at in project.middlewares.items()}
    settings = {**project.settings, "DOWNLOADER_MIDDLEWARES": middlewares}
    if not project.keeps_stock_retry:
        middlewares[RetryMiddleware] = None
    if project.spider_middleware:
        settings["SPIDER_MIDDLEWARES"] = {getattr(components, project.spider_middleware): 51}
        middlewares[components.WaitAsTold] = 540
    if project.cache_policy:
        settings["HTTPCACHE_ENABLED"] = True
        settings["HTTPCACHE_POLICY"] = f"scrapy.extensions.httpcache.{project.cache_policy}"
        settings["HTTPCACHE_DIR"] = str(directory / "cache")
    if project.files == "pipeline":
        settings["ITEM_PIPELINES"] = {"scrapy.pipelines.files.FilesPipeline": 1}
    return settings


async def crawl_with(settings, spider, **arguments):
    """Crawl with Scrapy's own defaults for all other settings. Return the spider."""
    runner, began = CrawlerRunner({**QUIET, **settings}), time.monotonic()
    crawler = runner.create_crawler(spider)
    await deferred_to_future(runner.crawl(crawler, **arguments))
    crawler.spider.seconds = time.monotonic() - began
    return crawler.spider


def run(project, shop, directory, **settings):
    """Crawl the shop, twice if the project has a cache. Return the spider of each crawl.

    A spider has the `server` that it crawled, and the `seconds` that this took.
    """

    async def crawl(web, number):
        server = Server(web, shop, number)
        files = {"FILES_STORE": str(directory / f"files-{number}")}
        everything = {**settings_of(project, directory), **files, **settings}
        spider = await crawl_with(everything, ShopSpider, project=project, shop=shop)
        spider.server = server
        web.clock.skip(86_400)
        return spider

    with Web(shop.seed) as web:
        return [web.run(crawl(web, number)) for number in range(2 if project.cache_policy else 1)]
