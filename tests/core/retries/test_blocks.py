import asyncio
import gzip

import pytest
from scrapy import Request
from scrapy.spidermiddlewares.httperror import HttpError

from scrapy_pushback import Blocked
from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, redirect

pytestmark = pytest.mark.virtual
CAPTCHA = "<html><body>captcha</body></html>"
PNG = Reply(body=b"\x89PNG\r\n\x1a\n\x00\x01", headers={"Content-Type": "image/png"})


class Wary(Recorder):
    def is_blocked(self, response):
        return "captcha" in response.text


class WaryAsync(Recorder):
    async def isblocked(self, response):
        await asyncio.sleep(0.01)
        return "captcha" in response.text


def once(reply):
    return lambda hit: reply if hit.attempt == 1 else None


@pytest.mark.parametrize(
    ("reply", "spider"),
    [
        (403, Recorder),
        (Reply(202, CAPTCHA, {"x-amzn-waf-action": "challenge"}), Recorder),
        (CAPTCHA, Wary),
        (CAPTCHA, WaryAsync),
        (Reply(body=gzip.compress(CAPTCHA.encode()), headers={"Content-Encoding": "gzip"}), Wary),
        (redirect("/elsewhere", body=CAPTCHA), Wary),
        ('<meta http-equiv="refresh" content="0;url=/elsewhere">captcha', Wary),
    ],
)
async def test_a_blocked_page_is_recovered_and_never_cached(serve, tmp_path, reply, spider):
    site = serve(once(reply))
    for _ in range(2):
        result = await crawl(
            [site.url()], spider, HTTPCACHE_ENABLED=True, HTTPCACHE_DIR=str(tmp_path)
        )
        assert [response.text for response in result.responses] == [Reply().body]
        assert not {"dont_cache", "dont_redirect"} & set(result.responses[0].meta)
    assert site.paths == ["/", "/"]


async def test_a_block_page_that_stock_scrapy_cached_is_not_delivered(serve, tmp_path):
    site = serve(once(CAPTCHA))
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    await crawl([site.url()], ADDONS={}, **cache)
    spider = await crawl([site.url()], Wary, **cache)
    assert [response.text for response in spider.responses] == [Reply().body]


async def test_in_the_end_the_errback_gets_the_last_response(serve):
    site = serve(lambda hit: f"captcha {hit.attempt}")
    spider = await crawl([Request(site.url(), meta={"mine": 1})], Wary, HTTPERROR_ALLOW_ALL=True)
    (error,) = spider.errors
    assert isinstance(error, Blocked)
    assert isinstance(error, HttpError)
    assert (error.response.text, error.response.meta["mine"]) == ("captcha 4", 1)
    assert not spider.responses


@pytest.mark.parametrize("is_caching", [False, True])
async def test_pages_sent_to_one_captcha_are_all_recovered(serve, tmp_path, is_caching):
    def respond(hit):
        if hit.path == "/check":
            return Reply(body=CAPTCHA, delay=0.2)
        if hit.path.startswith("/end") or hit.path == "/0":
            return None
        return redirect("/check" if hit.attempt == 1 else f"/end{hit.path}")

    site = serve(respond)
    spider = await crawl(
        site.urls(5), Wary, HTTPCACHE_ENABLED=is_caching, HTTPCACHE_DIR=str(tmp_path)
    )
    assert spider.urls == [site.url("/0"), *site.urls(5, "/end/")[1:]]


async def test_a_block_after_an_ordinary_redirect_is_recovered(serve):
    site = serve(lambda hit: redirect("/new") if hit.path == "/old" else once(403)(hit))
    spider = await crawl([site.url("/old")])
    assert spider.urls == [site.url("/new")]
    assert spider.responses[0].meta["redirect_urls"] == [site.url("/old")]


async def test_a_block_page_is_never_saved_as_a_file(serve, tmp_path):
    class Files(Wary):
        def parse(self, response):
            yield {"file_urls": [response.urljoin(name) for name in ("later", "never", "denied")]}

    def respond(hit):
        replies = {"/later": CAPTCHA if hit.attempt == 1 else PNG, "/never": CAPTCHA}
        return {**replies, "/denied": 403 if hit.attempt == 1 else PNG}.get(hit.path)

    pipeline = {"scrapy.pipelines.files.FilesPipeline": 1}
    await crawl([serve(respond).url()], Files, ITEM_PIPELINES=pipeline, FILES_STORE=str(tmp_path))
    assert [file.read_bytes() for file in (tmp_path / "full").iterdir()] == [PNG.body] * 2


async def test_a_hook_that_raises_is_logged_once_and_images_not_at_all(serve, caplog):
    class Broken(Recorder):
        def is_blocked(self, response):
            raise KeyError(response.text)

    site = serve(lambda hit: PNG if "image" in hit.path else None)
    spider = await crawl(site.urls(3, "/image") + site.urls(3), Broken)
    assert len(spider.responses) == 6
    assert spider.stats["pushback/hook_error/is_blocked"] == 3
    assert [r.exc_info[0] for r in caplog.records if r.levelname == "ERROR"] == [KeyError]


async def test_the_retry_hook_may_build_a_new_request_but_not_escape_the_bound(serve):
    class Rebuilding(Recorder):
        async def retry_blocked_request(self, request, response):
            return Request(request.url, headers={"X-After": str(response.status)})

    site = serve(403)
    spider = await crawl([site.url()], Rebuilding)
    assert [hit.headers.get("X-After") for hit in site.hits] == [None, "403", "403", "403"]
    assert [type(error) for error in spider.errors] == [Blocked]


@pytest.mark.parametrize(("outcome", "attempts"), [(None, 1), ("nonsense", 4)])
async def test_the_retry_hook_declines_with_none_and_is_ignored_when_broken(
    serve, outcome, attempts
):
    class Hooked(Recorder):
        def retry_blocked_request(self, request, response):
            return outcome

    site = serve(403)
    spider = await crawl([site.url()], Hooked)
    assert len(site.hits) == attempts
    assert [type(error) for error in spider.errors] == [Blocked]


async def test_one_forbidden_page_does_not_pause_its_host(serve):
    site = serve(lambda hit: 403 if hit.path == "/5" else None)
    spider = await crawl(site.urls(10), CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert site.paths.count("/5") == 4
    assert [decision.cause for decision in spider.decided("backoff")] == ["page_error"]
