import asyncio
import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from scrapy import Request, signals
from scrapy.exceptions import IgnoreRequest
from scrapy.robotstxt import ProtegoRobotParser

from scrapy_pushback import HostUnavailable
from scrapy_pushback.core.robots import fetcher as robots_fetch
from scrapy_pushback.core.robots import middleware as robots
from scrapy_pushback.protocol.robots_text import MAX_BYTES, clean
from tests.support import crawling
from tests.support.crawling import Recorder
from tests.support.site import Reply, gaps, redirect, slow_down

pytestmark = pytest.mark.virtual
RULES = "User-agent: *\nDisallow: /private\n"
SPEC = Path(__file__).parents[4] / "shared" / "robots-spec" / "cases.jsonl"


async def crawl(*arguments, **settings):
    return await crawling.crawl(*arguments, ROBOTSTXT_OBEY=True, **settings)


def both(site):
    return [site.url("/private"), site.url("/public")]


@pytest.mark.parametrize(
    "queue", [{}, {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}]
)
async def test_requests_that_wait_together_are_all_checked(serve, queue):
    site = serve(robots=Reply(body=RULES, delay=0.3))
    spider = await crawl([*site.urls(12, "/private/"), site.url("/public")], **queue)
    assert [hit.path for hit in site.hits] == ["/robots.txt", "/public"]
    assert [type(error) for error in spider.errors] == [IgnoreRequest] * 12
    assert {key: value for key, value in spider.stats.items() if key.startswith("robotstxt")} == {
        "robotstxt/request_count": 1,
        "robotstxt/response_count": 1,
        "robotstxt/response_status_count/200": 1,
        "robotstxt/forbidden": 12,
    }


@pytest.mark.parametrize(
    "reply",
    [
        Reply(404, RULES),
        Reply(403, RULES, {"cf-mitigated": "challenge"}),
        Reply(200, "<!DOCTYPE html><h1>Not found</h1>\n<p>Disallow: /private</p>"),
        redirect("/robots.txt"),
        redirect("http://[broken"),
    ],
)
async def test_no_rules_and_no_block(serve, reply):
    class Suspicious(Recorder):
        def is_blocked(self, response):
            return "robots" in response.url

    site = serve(robots=reply)
    spider = await crawl(both(site), Suspicious)
    assert spider.urls == both(site)
    assert not spider.decisions


@pytest.mark.parametrize(
    "text",
    [
        f"<!-- a comment -->\n{RULES}",
        f"<!-- a comment -->{RULES}Disallow: /*<script>",
        f"<!DOCTYPE html><html><body><pre style='margin: 0'>{RULES.strip()}</pre></body></html>",
        "<p>User-agent:&nbsp;*<br/><b>Disallow:</b> /private</p>",
    ],
)
async def test_rules_inside_markup_are_obeyed(serve, text):
    site = serve(robots=text)
    await crawl(both(site))
    assert site.paths == ["/public"]


@pytest.mark.parametrize("failure", [503, slow_down(1), Reply(hang_up=True)])
async def test_nothing_is_fetched_until_the_file_is_read(serve, failure, tmp_path):
    site = serve(robots=lambda hit: failure if hit.attempt == 1 else RULES)
    await crawl(both(site), HTTPCACHE_ENABLED=True, HTTPCACHE_DIR=str(tmp_path))
    assert [hit.path for hit in site.hits] == ["/robots.txt", "/robots.txt", "/public"]
    assert gaps(site.hits)[0] >= 1


async def test_waiting_requests_share_a_failure_and_later_ones_ask_again(serve, monkeypatch):
    monkeypatch.setattr(robots_fetch, "RETRY_FOR", 1.5)
    site = serve(robots=500)

    class Persistent(Recorder):
        def failed(self, failure):
            super().failed(failure)
            if len(self.failures) == 5:
                site.robots = RULES
                yield Request(site.url("/later"))

    spider = await crawl(site.urls(5), Persistent)
    assert [(type(e), e.cause) for e in spider.errors] == [
        (HostUnavailable, "robots_unavailable")
    ] * 5
    assert "HTTP 500" in str(spider.errors[0])
    assert site.paths == ["/later"]
    assert len(site.hits) <= 3 + 2


async def test_the_file_is_read_again_when_it_expires(serve, monkeypatch):
    monkeypatch.setattr(robots, "LIFETIME", 0)
    site = serve(robots=lambda hit: "" if hit.attempt == 1 else RULES)
    await crawl(site.urls(2, "/private/"), CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert site.paths == ["/private/0"]


@pytest.mark.parametrize("failure", [503, Reply(hang_up=True)])
async def test_the_last_copy_stays_in_force_while_the_file_fails(web, serve, failure):
    copies = {1: RULES, 2: failure, 3: "User-agent: *\nDisallow: /public"}
    site = serve(robots=lambda hit: copies[hit.attempt])

    class Daily(Recorder):
        async def start(self):
            for day, pause in enumerate([robots.LIFETIME, 0, robots.REFRESH_RETRY, 0]):
                for url in both(site):
                    yield self.request(f"{url}/{day}")
                await asyncio.sleep(5)
                web.clock.skip(pause)

    spider = await crawl([], Daily)
    assert site.paths == ["/public/0", "/public/1", "/public/2", "/private/3"]
    assert {type(error) for error in spider.errors} == {IgnoreRequest}
    assert len(site.hits) == 4 + 3


@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize("concurrency", [1, 8])
async def test_a_closed_port_does_not_stall_the_working_one(web, place, concurrency):
    site = web.serve(host="shop.example", port=8080)
    urls = site.urls(20)
    urls[place:place] = ["http://shop.example:81/a", "http://shop.example:81/b"]
    spider = await crawl(urls, CONCURRENT_REQUESTS_PER_DOMAIN=concurrency)
    assert (len(spider.responses), len(spider.errors)) == (20, 2)
    assert site.hits[-1].elapsed < 5


async def test_every_spelling_of_a_host_shares_one_file(serve):
    site = serve(host="xn--bcher-kva.example", robots=RULES)
    names = ["xn--bcher-kva.example", "XN--BCHER-KVA.example:80", "bücher.example."]
    await crawl([f"http://{name}/private/{number}" for number, name in enumerate(names)])
    assert [hit.path for hit in site.hits] == ["/robots.txt"]


async def test_a_group_of_many_agents_takes_little_memory(serve):
    agents = "".join(f"User-agent: bot{number}x\n" for number in range(1500))
    rules = "".join(f"Disallow: /private/{number}$\n" for number in range(1500))
    site = serve(robots=agents + rules)
    requests = [
        Request(site.url(f"/private/{number}"), headers={"User-Agent": agent})
        for number, agent in [(7, "bot1499x/1.0"), (8, "other"), (9, "bot3x"), (1500, "bot3x")]
    ]
    running = crawling.Crawl(requests, ROBOTSTXT_OBEY=True)
    tracemalloc.start()
    try:
        await running
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(site.paths) == ["/private/1500", "/private/8"]
    assert peak < 20e6


async def test_a_redirect_to_another_host_is_followed(serve):
    class Narrow(Recorder):
        allowed_domains = ["example.com"]
        handle_httpstatus_list = [301]

    site = serve(robots=lambda hit: redirect(elsewhere.url("/rules"), 301), host="example.com")
    elsewhere = serve(RULES)
    await crawl(both(site), Narrow)
    assert site.paths == ["/public"]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.wire
async def test_a_huge_file_is_read_up_to_the_cap(serve, compressed):
    padding = "# padding\n"
    body = (padding * 51_000 + RULES + padding * 500_000 + "Disallow: /public\n").encode()
    assert 500 * 1024 - 3000 < body.index(b"/private") < MAX_BYTES
    reply = Reply(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})
    site = serve(robots=reply if compressed else body)
    await crawl(both(site), DOWNLOAD_MAXSIZE=1000)
    assert site.paths == ["/public"]


async def test_a_delay_over_the_limit_stops_the_host(serve):
    site = serve(robots="User-agent: *\nCrawl-delay: 1e9")
    spider = await crawl(site.urls(3))
    assert not site.pages
    assert [error.cause for error in spider.errors] == ["max_wait"] * 3


async def test_an_unreadable_delay_is_named(serve, caplog):
    spider = await crawl([serve(robots="User-agent: *\nCrawl-delay: slow").url()])
    assert spider.responses
    assert "line 2" in caplog.text
    assert "Crawl-delay: slow" in caplog.text


async def test_agent_parser_and_meta_keep_their_meaning(serve):
    site = serve(robots="User-agent: ourbot\nDisallow: /private\nCrawl-delay: 0.3")
    await crawl(
        [*both(site), Request(site.url("/private/anyway"), meta={"dont_obey_robotstxt": True})],
        ROBOTSTXT_USER_AGENT="ourbot",
        ROBOTSTXT_PARSER="scrapy.robotstxt.PythonRobotParser",
    )
    assert sorted(site.paths) == ["/private/anyway", "/public"]
    assert min(gaps(site.hits)) >= 0.3


async def test_obeying_is_the_operators_choice(serve):
    site = serve(robots=RULES)
    await crawling.crawl([site.url("/private")])
    assert [hit.path for hit in site.hits] == ["/private"]


@pytest.mark.skipif(not hasattr(signals, "robots_parsed"), reason="this Scrapy has no such signal")
async def test_robots_parsed_is_sent(serve):
    class Listening(Recorder):
        async def start(self):
            self.crawler.signals.connect(self.parsed, signals.robots_parsed)
            yield Request(self.targets[0])

        def parsed(self, robotparser, request):
            self.items.append(robotparser.allowed(request.url, "any"))

    spider = await crawl(both(serve(robots=RULES)), Listening)
    assert spider.items == [False]


@pytest.mark.skipif(not SPEC.exists(), reason="needs Google's robotstxt-spec-test as JSON Lines")
def test_googles_cases():
    outcomes = []
    for line in SPEC.read_text().splitlines():
        entry = json.loads(line)
        text = clean(entry["robots_latin1"].encode("latin-1"))
        parser = ProtegoRobotParser(text.encode(), None)
        outcomes += [
            parser.allowed(case["url"], case["agent"]) == case["allowed"]
            for case in entry["cases"]
            if case["url"] and not case["google_specific"]
        ]
    # The other three tell a path from its percent-encoded form, which Scrapy never sends.
    assert (sum(outcomes), len(outcomes)) == (121, 124)


@pytest.mark.virtual
async def test_a_redirect_of_the_file_is_not_followed_to_our_own_disk(serve, tmp_path):
    rules = tmp_path / "rules.txt"
    rules.write_text("User-agent: *\nDisallow: /")
    site = serve(robots=redirect(rules.as_uri()))
    spider = await crawl([site.url()])
    assert spider.urls == [site.url()]
