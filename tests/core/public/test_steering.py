import asyncio

import pytest

from scrapy_pushback import PushbackThrottle, signals
from tests.core.scopes.test_stated_limits import HOST, fullest
from tests.support.crawling import Crawl
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual
STOCK_QUEUE = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}


async def begin(urls, seconds, **settings):
    running = Crawl(urls, DOWNLOAD_DELAY=1, DOWNLOAD_SLOTS={HOST: {"jitter": 0}}, **settings)
    await asyncio.sleep(seconds)
    return running, running.crawler.get_extension(PushbackThrottle)


async def test_paces_says_what_binds_each_scope_and_what_waits(web):
    site = web.serve(host=HOST)
    urls = site.urls(5, "/search/") + site.urls(20)
    running, throttle = await begin(urls, 5.5, PUSHBACK_LIMITS={f"{HOST}/search": "1/minute"})
    host, search = throttle.paces()[HOST], throttle.paces()[f"{HOST}/search [limit]"]
    assert (host.delay, host.bound, host.waiting) == (1, "fixed_delay", 25 - len(site.hits))
    assert (search.bound, search.waiting) == ("stated_limit", 4)
    assert 50 < search.hold < 62
    await running


async def test_a_hold_binds_waiting_requests_and_never_shortens_the_sites_own(web):
    site = web.serve(lambda hit: slow_down(100) if hit.number == 4 else None, host=HOST)
    running, throttle = await begin(site.urls(6), 1.5)
    throttle.hold("API.example.com.", 30)
    await asyncio.sleep(40)
    throttle.hold(HOST, 5)
    spider = await running
    assert gaps(site.hits)[1] >= 30
    assert gaps(site.hits)[3] >= 100
    assert [d.cause for d in spider.decided("hold")] == ["operator", "retry_after", "operator"]


@pytest.mark.parametrize("way", [{}, STOCK_QUEUE, {"JOBDIR": "job"}])
@pytest.mark.parametrize("pattern", [HOST, f"{HOST}/search"])
async def test_a_limit_is_set_and_lifted_at_once(web, pattern, way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = web.serve(host=HOST)
    running, throttle = await begin(site.urls(14, "/search/"), 2.5, **way)
    throttle.set_limit(pattern, "2/minute")
    await asyncio.sleep(100)
    assert (len(site.hits), fullest(site.hits[3:], 60)) == (7, 2)
    throttle.set_limit(pattern, None)
    spider = await running
    assert len(spider.responses) == 14
    assert spider.seconds < 112
    assert [d.cause for d in spider.decided("scope")] == ["operator"] * 2


async def test_bad_arguments_are_refused_with_the_right_form(web):
    running, throttle = await begin(web.serve(host=HOST).urls(3), 0.5)
    for method, arguments in [
        (throttle.hold, (f"https://{HOST}/", 5)),
        (throttle.hold, (HOST, float("nan"))),
        (throttle.hold, (HOST, 7201)),
        (throttle.set_limit, (HOST, "often")),
    ]:
        with pytest.raises(ValueError, match=r"needs|Set it"):
            method(*arguments)
    assert not (await running).decisions


async def test_a_handler_of_decisions_may_steer_while_the_gate_is_serving(web):
    def on_decision(decision):
        if decision.action == "stop":
            throttle.hold(HOST, 2)
            throttle.set_limit(HOST, "1/second")

    site = web.serve(host=HOST)
    urls = site.urls(5, "/search/") + site.urls(8)
    limits = {f"{HOST}/search": "2/day"}
    running, throttle = await begin(urls, 0.5, PUSHBACK_LIMITS=limits, **STOCK_QUEUE)
    running.crawler.signals.connect(on_decision, signals.decision_made)
    spider = await running
    assert (len(spider.responses), len(spider.failures)) == (10, 3)
    assert max(gaps(site.hits)) >= 2
