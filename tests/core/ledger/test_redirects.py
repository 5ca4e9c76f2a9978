import pytest
from scrapy.pipelines.files import FilesPipeline

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply, redirect

pytestmark = pytest.mark.virtual


def refresh(url):
    return f'<html><head><meta http-equiv="Refresh" content="0; url={url}"></head></html>'


def limiter(refusal, gap=0.5):
    """Answer with `refusal` if the last page that was served is less than `gap` seconds old."""
    served = [-gap]

    def respond(hit):
        if not hit.path[1:].isdigit():
            return None
        if hit.time - served[-1] < gap:
            return refusal
        served.append(hit.time)
        return None

    return respond


class ByUrl(Recorder):
    def is_blocked(self, response):
        return "/login" in response.url


@pytest.mark.parametrize("send", [redirect, refresh])
@pytest.mark.parametrize("target", ["open", "forbidden", "offsite"])
async def test_pages_that_are_sent_to_one_login_page_are_recovered(serve, send, target):
    url = serve().url("/login") if target == "offsite" else "/login"
    rule = "/login" if target == "forbidden" else ""
    site = serve(limiter(send(url)), robots=f"User-agent: *\nDisallow: {rule}")

    class OneSite(ByUrl):
        allowed_domains = (site.host,)

    spider = await crawl(site.urls(60), OneSite, ROBOTSTXT_OBEY=True, AUTOTHROTTLE_MAX_DELAY=60)
    assert spider.urls == sorted(site.urls(60))
    assert not spider.failures
    assert ("/login" in site.paths) == (target == "open")


async def test_a_limiter_that_redirects_to_a_403_needs_no_hook(serve):
    limited = limiter(redirect("/captcha"))
    site = serve(lambda hit: 403 if hit.path == "/captcha" else limited(hit))
    spider = await crawl(site.urls(60), AUTOTHROTTLE_MAX_DELAY=60)
    assert spider.urls == sorted(site.urls(60))


async def test_a_page_that_is_always_sent_to_a_forbidden_login_is_lost(serve):
    robots = "User-agent: *\nDisallow: /login"
    site = serve(lambda hit: redirect("/login") if hit.path == "/3" else None, robots=robots)
    spider = await crawl(site.urls(20), ByUrl, ROBOTSTXT_OBEY=True)
    assert [(d.url, d.cause) for d in spider.decided("lost")] == [(site.url("/3"), "is_blocked")]
    assert len(spider.failures) == 1


async def test_a_file_that_is_sent_to_a_forbidden_login_is_recovered(serve, tmp_path):
    site = serve(
        lambda hit: redirect("/login") if (hit.path, hit.attempt) == ("/file", 1) else None,
        robots="User-agent: *\nDisallow: /login",
    )

    class Gallery(ByUrl):
        def parse(self, response):
            yield {"file_urls": [site.url("/file")]}

    settings = {"ITEM_PIPELINES": {FilesPipeline: 1}, "FILES_STORE": tmp_path}
    settings |= {"MEDIA_ALLOW_REDIRECTS": True, "ROBOTSTXT_OBEY": True}
    spider = await crawl(site.urls(1), Gallery, **settings)
    assert [len(item["files"]) for item in spider.items] == [1]


async def test_a_captcha_that_an_earlier_run_saw_swallows_no_page(serve, tmp_path):
    def respond(hit):
        if hit.path == "/captcha":
            return 403
        number = int(hit.path[1:])
        return redirect("/captcha") if hit.attempt == 1 and (number == 0 or number >= 40) else None

    site = serve(respond)
    first = await crawl(site.urls(40), JOBDIR=tmp_path, DOWNLOAD_DELAY=0.5, stop_after=10)
    assert "/captcha" in site.paths
    second = await crawl(site.urls(80), JOBDIR=tmp_path)
    assert sorted(first.urls + second.urls) == sorted(site.urls(80))


@pytest.mark.slow
async def test_any_number_of_pages_may_wait_for_one_slow_captcha(web):
    captcha = web.serve(Reply(403, delay=30))
    site = web.serve(
        lambda hit: redirect(captcha.url()) if hit.attempt == 1 else None, host="*.example.com"
    )
    urls = [f"http://{number % 20}.example.com/{number}" for number in range(400)]
    spider = await crawl(urls, PUSHBACK_GIVE_UP_AFTER=10**6)
    assert spider.urls == sorted(urls)
    assert len(site.hits) == 800


@pytest.mark.parametrize("home_first", [True, False])
async def test_a_true_duplicate_costs_no_download_and_reaches_no_errback(serve, home_first):
    site = serve(lambda hit: Reply(delay=1) if hit.path == "/home" else redirect("/home"))
    spider = await crawl([site.url("/home")] * home_first + site.urls(30))
    assert (spider.urls, spider.failures) == ([site.url("/home")], [])
    assert site.paths.count("/home") == 1
    assert spider.stats["pushback/requests/duplicate"] == 29 + home_first


async def test_a_duplicate_of_an_earlier_run_costs_one_download(serve, tmp_path):
    site = serve(lambda hit: None if hit.path == "/home" else redirect("/home"))
    await crawl([site.url("/home")], JOBDIR=tmp_path)
    spider = await crawl(site.urls(30), JOBDIR=tmp_path)
    assert (spider.urls, spider.failures, site.paths.count("/home")) == ([], [], 2)


async def test_a_moved_page_is_no_duplicate_of_its_own_earlier_attempts(serve):
    script = {
        "/old": [redirect("/new"), redirect("/login"), redirect("/new")],
        "/new": [403, None],
        "/login": [None],
    }
    site = serve(lambda hit: script[hit.path][hit.attempt - 1])
    assert (await crawl([site.url("/old")], ByUrl)).urls == [site.url("/new")]


async def test_a_page_that_redirects_to_itself_once_is_delivered(serve):
    site = serve(lambda hit: redirect(hit.path) if hit.attempt == 1 else None)
    assert (await crawl(site.urls(3))).urls == site.urls(3)


async def test_a_check_that_gets_a_page_does_not_stand_for_its_delivery(serve):
    def respond(hit):
        if hit.path in {"/a", "/b"}:
            return redirect("/target")
        if hit.path == "/target" and site.paths.count("/target") == 1:
            return redirect("/login")
        return None

    site = serve(respond)
    spider = await crawl([site.url("/a"), site.url("/b")], ByUrl)
    assert spider.urls == [site.url("/target")]
