import json
import logging
import random
from bisect import bisect_left

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scrapy import Request

from scrapy_pushback import HostUnavailable
from scrapy_pushback.pacing.budget import Budget, Rate
from tests.support.crawling import Recorder, crawl
from tests.support.models import Bucket, behind
from tests.support.site import Reply, gaps, redirect

pytestmark = pytest.mark.virtual
HOST = "api.example.com"


def fullest(hits, seconds):
    """Return the most requests that any window of that length held."""
    times = sorted(getattr(hit, "time", hit) for hit in hits)
    return max(bisect_left(times, start + seconds) - index for index, start in enumerate(times))


@pytest.mark.parametrize(
    ("limit", "size", "seconds"),
    [("8/second", 8, 1), ("12 per minute", 12, 60), ("140 per 2 minutes", 140, 120)],
)
async def test_no_window_holds_more_and_nearly_all_of_it_is_used(web, limit, size, seconds):
    luck = random.Random(size)
    site = web.serve(lambda hit: Reply(delay=luck.uniform(0.02, 0.4)), host=HOST)
    windows = {8: 25, 12: 4, 140: 2}[size]
    spider = await crawl(
        site.urls(size * windows + 1),
        PUSHBACK_LIMITS={HOST: limit},
        AUTOTHROTTLE_START_DELAY=5,
        AUTOTHROTTLE_MAX_DELAY=60,
    )
    assert len(spider.responses) == len(site.hits)
    assert fullest(site.hits, seconds) == size
    assert windows * seconds / (site.hits[-1].time - site.hits[1].time) >= 0.95


async def test_retries_redirects_robots_and_inline_downloads_all_count(web):
    def respond(hit):
        if hit.path.startswith("/moved"):
            return redirect(f"/here{hit.path}")
        return 500 if hit.path.startswith("/flaky") and hit.attempt == 1 else None

    class WithMedia(Recorder):
        async def parse(self, response):
            self.responses.append(response)
            await self.crawler.engine.download_async(Request(f"{response.url}.png"))

    site = web.serve(respond, host=HOST)
    urls = site.urls(4, "/moved") + site.urls(4, "/flaky")
    spider = await crawl(urls, WithMedia, PUSHBACK_LIMITS={HOST: "5/minute"}, ROBOTSTXT_OBEY=True)
    assert len(spider.responses) == 8
    assert fullest(site.hits, 60) == 5


async def test_every_pattern_that_matches_binds_and_no_other(web):
    site = web.serve(host="*")
    limits = {
        HOST: "6/second",
        f"{HOST}/search": "3/minute",
        "*.shop.example": "2/second",
        "other.example:8080": "1/minute",
    }
    searches = [f"http://{HOST}/search{end}" for end in ("", "/a", ".json", "?q=1", "/b", "/c")]
    shops = [f"http://{name}shop.example/{n}" for name in ("", "a.", "x.b.") for n in range(3)]
    free = [f"http://{name}/{n}" for name in ("myshop.example", "other.example") for n in range(8)]
    others = [f"http://{HOST}/searchable{n}" for n in range(20)]
    await crawl(searches + others + shops + free, PUSHBACK_LIMITS=json.dumps(limits))

    def hits(urls):
        return [hit for hit in site.hits if f"http://{hit.host}{hit.path}" in urls]

    assert fullest(hits(searches), 60) == 3
    assert fullest(hits(searches + others), 1) == 6
    assert fullest(hits(shops), 1) == 2
    assert hits(others)[-1].elapsed < 10
    assert hits(free)[-1].elapsed < 1


async def test_a_long_budget_does_not_slow_a_short_crawl(web):
    site = web.serve(host=HOST)
    spider = await crawl(site.urls(30), PUSHBACK_LIMITS={HOST: "100/minute; 5000/day"})
    assert spider.seconds < 1


async def test_the_delay_still_binds_and_its_jitter_takes_nothing(web):
    site = web.serve(host=HOST)
    await crawl(site.urls(20), PUSHBACK_LIMITS={HOST: "100/second"}, DOWNLOAD_DELAY=0.5)
    assert 0.5 <= min(gaps(site.hits)) <= max(gaps(site.hits)) < 0.52


async def test_a_spent_budget_is_waited_for_and_the_wait_is_announced(web, caplog):
    caplog.set_level(logging.INFO)
    site = web.serve(host=HOST)
    spider = await crawl(site.urls(4), PUSHBACK_LIMITS={HOST: "3/hour"})
    assert len(spider.responses) == 4
    hold = spider.decided("hold")[0]
    assert (hold.host, hold.cause) == (f"{HOST} [limit]", "stated_limit")
    assert "its limit is spent until 20" in caplog.text


async def test_past_the_longest_wait_only_its_requests_stop_and_say_when_it_renews(web):
    site = web.serve(host=HOST)
    urls = site.urls(5, "/search/") + site.urls(5, "/item/")
    spider = await crawl(urls, PUSHBACK_LIMITS={f"{HOST}/search": "2/day"})
    assert len(spider.responses) == len(site.hits) == 7
    assert [type(error) for error in spider.errors] == [HostUnavailable] * 3
    assert all("UTC" in str(error) and "PUSHBACK_MAX_WAIT" in str(error) for error in spider.errors)
    assert spider.seconds < 5


async def test_a_stricter_real_limit_is_still_learned(web):
    site = web.serve(behind(Bucket(3, burst=2)), host=HOST)
    limits = {HOST: "20/second"}
    spider = await crawl(site.urls(300), PUSHBACK_LIMITS=limits, AUTOTHROTTLE_MAX_DELAY=60)
    assert len(spider.responses) == 300
    assert len(site.hits) < 330


async def test_a_pattern_that_matched_nothing_is_named_at_close(web, caplog):
    site = web.serve(host=HOST)
    await crawl(site.urls(1), PUSHBACK_LIMITS={HOST: "1/second", "api.exmaple.com": "1/second"})
    (line,) = [each for each in caplog.messages if "matched no request" in each]
    assert "api.exmaple.com" in line
    assert HOST not in line


@pytest.mark.parametrize(
    "limits",
    [
        {"https://user:hunter2@api.example.com": "1/second"},
        {"api.example.com/*": "1/second"},
        {"api.example.com?key=hunter2": "1/second"},
        {"*": "1/second"},
        {"": "1/second"},
        {HOST: "fast"},
        {HOST: 5},
        {HOST: "0/minute"},
        {HOST: "1.5/second"},
        {HOST: "5/minute and 9/hour"},
        [HOST],
    ],
)
async def test_a_bad_limit_stops_the_crawl_with_the_right_form(limits):
    with pytest.raises(ValueError, match=r'PUSHBACK_LIMITS.*"(api\.example|100/minute)') as error:
        await crawl(PUSHBACK_LIMITS=limits)
    assert "hunter2" not in str(error.value)


@pytest.mark.wire
@given(st.integers(1, 300), st.sampled_from([1, 7, 60, 3600]), st.randoms(use_true_random=True))
def test_a_budget_is_kept_whenever_requests_are_ready(size, seconds, luck):
    budget, now, arrivals = Budget([Rate(size, seconds)]), 1e9, []
    for _ in range(2 * size + 5):
        now = max(budget.due(), now + luck.choice([0, luck.random() * 2 * seconds / size]))
        budget.spend(now)
        arrivals.append(now + luck.random() * 0.02)
    assert fullest(arrivals, seconds) <= size
    assert len(json.dumps(budget.dump())) < 4000


async def test_a_limited_path_gets_its_turns_under_the_limit_of_its_host(serve):
    site = serve()
    limits = {site.host: "10/second", f"{site.host}/search": "2/second"}
    searches = [site.url(f"/search/{number}") for number in range(20)]
    await crawl(site.urls(200) + searches, PUSHBACK_LIMITS=limits)
    times = [hit.time - site.hits[0].time for hit in site.hits if "search" in hit.path]
    assert len(times) == 20
    assert times[-1] < 13


async def test_a_limit_that_is_not_reached_leaves_the_order_alone(web):
    site = web.serve(host=HOST)
    paths = [f"/{'search' if number % 4 == 3 else 'pages'}/{number}" for number in range(20)]
    limits = {f"{HOST}/search": "100/hour"}
    await crawl(list(map(site.url, paths)), PUSHBACK_LIMITS=limits, CONCURRENT_REQUESTS=1)
    assert site.paths == paths
