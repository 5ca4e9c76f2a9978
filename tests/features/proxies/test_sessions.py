import itertools

import pytest
from scrapy import Request

from scrapy_pushback.protocol.domains import site_of
from tests.support.crawling import Recorder, crawl
from tests.support.proxies import header, via
from tests.support.site import Reply, redirect

pytestmark = pytest.mark.virtual


class Members:
    """A site with a two-step login, which blocks whatever `blocks(hit)` says."""

    def __init__(self, blocks=lambda hit: False):
        self.blocks = blocks
        self.numbers = itertools.count(1)
        self.logged_in = set()

    def __call__(self, hit):
        cookie = header(hit, "cookie")
        if self.blocks(hit):
            return Reply(403, headers={"Set-Cookie": "flagged=1"}, delay=0.05)
        if hit.path == "/form":
            return Reply(body="token", headers={"Set-Cookie": f"id={next(self.numbers)}"})
        if hit.path == "/login" and hit.body == b"token":
            self.logged_in.add(cookie)
            return redirect("/welcome", delay=0.2)
        return Reply(body="member" if cookie in self.logged_in else "guest", delay=0.05)


class Member(Recorder):
    async def start(self):
        self.root = self.targets[0].rpartition("/")[0]
        yield Request(f"{self.root}/form", self.send_form)

    def send_form(self, form):
        yield Request(f"{self.root}/login", self.begin, method="POST", body=form.body)

    def begin(self, response):
        return map(self.request, self.targets)

    def session_renewed(self, response):
        form = yield Request(f"{self.root}/form")
        yield Request(f"{self.root}/login", method="POST", body=form.body)


class AsyncMember(Member):
    async def session_renewed(self, response):
        form = yield Request(f"{self.root}/form")
        yield Request(f"{self.root}/login", method="POST", body=form.body)


def bans_the_first_session(hit):
    return hit.number > 8 and header(hit, "cookie") == "id=1"


def sessions(site):
    return {(header(hit, "cookie"), via(hit)) for hit in site.hits if header(hit, "cookie")}


@pytest.mark.wire
async def test_a_session_stays_on_its_proxy(serve, proxy):
    site = serve(Members())
    spider = await crawl(site.urls(15), Member, PUSHBACK_PROXIES=[proxy(n).url for n in "abc"])
    assert [response.text for response in spider.responses] == ["member"] * 15
    assert {via(hit) for hit in site.hits} == {"a"}


@pytest.mark.parametrize("spider", [Member, AsyncMember])
async def test_a_block_retires_both_and_the_spider_logs_in_before_any_page(serve, proxy, spider):
    site = serve(Members(bans_the_first_session))
    result = await crawl(site.urls(25), spider, PUSHBACK_PROXIES=[proxy(n).url for n in "abc"])
    assert [response.text for response in result.responses] == ["member"] * 25
    assert sessions(site) == {("id=1", "a"), ("id=2", "b")}
    assert result.stats["pushback/rotate/new_session"] == 1


async def test_a_login_that_is_blocked_is_made_again(serve, proxy):
    site = serve(
        Members(lambda hit: bans_the_first_session(hit) or hit.path == "/login" * (via(hit) == "b"))
    )
    spider = await crawl(site.urls(12), Member, PUSHBACK_PROXIES=[proxy(n).url for n in "abc"])
    assert [response.text for response in spider.responses] == ["member"] * 12
    assert ("id=3", "c") in sessions(site)


@pytest.mark.wire
async def test_a_dead_proxy_does_not_log_the_spider_out(serve, proxy):
    first = proxy("a")

    class Unlucky(Member):
        def begin(self, response):
            first.stop()
            return super().begin(response)

    site = serve(Members())
    spider = await crawl(site.urls(8), Unlucky, PUSHBACK_PROXIES=[first.url, proxy("b").url])
    assert [response.text for response in spider.responses] == ["member"] * 8
    assert sessions(site) == {("id=1", "a"), ("id=1", "b")}


async def test_a_forbidden_page_ends_one_session_at_most(serve, proxy):
    site = serve(Members(lambda hit: hit.path == "/3"))
    spider = await crawl(site.urls(8), Member, PUSHBACK_PROXIES=[proxy(n).url for n in "abc"])
    assert [response.text for response in spider.responses] == ["member"] * 7
    assert site.paths.count("/login") == 2


@pytest.mark.parametrize(("rotate", "logins"), [(False, 1), ("True", 2)])
async def test_without_proxies_a_new_session_is_opt_in(serve, rotate, logins):
    site = serve(Members(lambda hit: hit.number == 6))
    spider = await crawl(site.urls(8), Member, PUSHBACK_ROTATE_SESSIONS=rotate)
    assert site.paths.count("/login") == logins
    assert len(spider.responses) == 8
    assert header(site.hits[-1], "cookie").startswith(f"id={logins}")


async def test_a_block_leaves_other_sites_and_the_spiders_own_jar_alone(serve, proxy):
    def respond(hit):
        is_block = hit.path == "/block" and hit.attempt <= 2
        return Reply(403 if is_block else 200, headers={"Set-Cookie": "id=1"})

    site, other = serve(respond), serve(respond)
    own = {"cookiejar": "mine"}
    steps = [(other.url("/a"), {}), (site.url("/a"), own), (site.url("/block"), {})]
    steps += [(site.url("/b"), own), (other.url("/b"), {})]

    class Stepper(Recorder):
        def parse(self, response):
            if steps:
                url, meta = steps.pop(0)
                yield Request(url, meta=meta)

    await crawl([site.url()], Stepper, PUSHBACK_PROXIES=[proxy(n).url for n in "abc"])
    assert [header(hit, "cookie") for hit in site.hits] == [None, None, "id=1", None, None, "id=1"]
    assert [header(hit, "cookie") for hit in other.hits] == [None, "id=1"]


async def test_a_login_hook_that_fails_costs_no_page(serve, caplog):
    class Broken(Member):
        def session_renewed(self, response):
            return Request(f"{self.root}/form", callback=self.send_form)

    site = serve(Members(lambda hit: hit.number == 5))
    spider = await crawl(site.urls(4), Broken, PUSHBACK_ROTATE_SESSIONS=True)
    assert len(spider.responses) == 4
    assert spider.stats["pushback/hook_error/session_renewed"] == 1
    assert "response = yield request" in caplog.text


@pytest.mark.parametrize(
    ("host", "site"),
    [
        ("login.shop.co.uk", "shop.co.uk"),
        ("ann.github.io", "ann.github.io"),
        ("www.shop.example", "shop.example"),
        ("localhost", "localhost"),
        ("127.0.0.2", "127.0.0.2"),
    ],
)
def test_a_site_reaches_as_far_as_its_cookies(host, site):
    assert site_of(host) == site
