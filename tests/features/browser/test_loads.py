"""What a page loads by itself counts toward its host's limits."""

import pytest

from tests.features.browser.shop import PageMethod, all_prices, is_page, prices, shop, visits
from tests.support.crawling import crawl
from tests.support.programs import nginx
from tests.support.proxies import browser_settings
from tests.support.site import Reply, slow_down


def most_in_a_window(hits, seconds):
    return max(sum(0 <= hit.time - first.time < seconds for hit in hits) for first in hits)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("burst", ["", "burst=20 nodelay"])
async def test_nginx_refuses_few_of_a_pages_loads_and_no_price_is_missing(serve, tmp_path, burst):
    site = serve(shop(images=15))
    zone = "limit_req_zone $binary_remote_addr zone=shop:1m rate=3r/s"
    limit = f"limit_req zone=shop {burst}; limit_req_status 429"
    with nginx(tmp_path, site, zone, limit) as (url, statuses):
        spider = await crawl(
            visits(f"{url}/{number}" for number in range(16)),
            AUTOTHROTTLE_MAX_DELAY=60,
            **browser_settings(),
        )
    assert prices(spider) == all_prices(16)
    assert statuses().count(429) < 0.05 * len(statuses())


@pytest.mark.parametrize(
    "limit", ["6/second", pytest.param("12/11 seconds", marks=pytest.mark.slow)]
)
async def test_loads_keep_a_stated_limit(serve, limit):
    site = serve(shop(images=3))
    spider = await crawl(
        visits(site.urls(3), playwright_page_goto_kwargs={"timeout": 9000}),
        PUSHBACK_LIMITS={site.host: limit},
        **browser_settings(),
    )
    assert prices(spider) == all_prices(3)
    assert len(site.hits) == 15
    most, seconds = (6, 1) if limit == "6/second" else (12, 11)
    assert most_in_a_window(site.hits, seconds * 0.95) <= most


@pytest.mark.slow
async def test_the_next_run_knows_what_the_loads_have_spent(serve, tmp_path):
    site = serve(shop(images=4))
    settings = {"PUSHBACK_LIMITS": {site.host: "6/day"}, "PUSHBACK_STATE": str(tmp_path / "state")}
    for _ in range(2):
        await crawl(visits(site.urls(1)), **settings, **browser_settings())
    assert len(site.hits) == 6


@pytest.mark.slow
async def test_a_page_waits_until_the_quota_has_room_for_its_loads(serve):
    windows = []

    def count(hit):
        if not windows or hit.time >= windows[-1][0] + 12:
            windows.append([])
        windows[-1].append(hit.time)
        reply = shop(images=3)(hit)
        reply = reply if isinstance(reply, Reply) else Reply(body=reply)
        reset = int(windows[-1][0] + 13 - hit.time)
        reply.headers = {
            "RateLimit-Remaining": max(0, 8 - len(windows[-1])),
            "RateLimit-Reset": reset,
        }
        return reply

    site = serve(count)
    spider = await crawl(
        visits(site.urls(2), playwright_page_goto_kwargs={"timeout": 9000}), **browser_settings()
    )
    assert prices(spider) == all_prices(2)
    assert max(map(len, windows)) <= 8


async def test_a_hold_does_not_keep_a_pages_own_loads_waiting(serve):
    site = serve(shop(lambda hit: slow_down(600) if hit.number == 2 else None, images=6))
    (request,) = visits(site.urls(1), selector="h1", dont_retry=True)
    spider = await crawl([request], AUTOTHROTTLE_MAX_DELAY=60, **browser_settings())
    assert (spider.urls, len(set(site.paths))) == (site.urls(1), 8)
    assert len(spider.decided("hold")) == 1


async def test_few_loads_follow_refusals_that_are_slow_to_come(serve):
    late = slow_down(2, delay=1.2)
    site = serve(shop(lambda hit: late if 1 < hit.number <= 7 else None, images=12))
    requests = visits(site.urls(1), selector="h1", dont_retry=True)
    await crawl(requests, AUTOTHROTTLE_MAX_DELAY=60, **browser_settings())
    loads = site.hits[1:]
    assert sum(hit.time < loads[0].time + 2 for hit in loads) <= 8


async def test_a_page_that_costs_more_than_its_time_out_allows_is_not_lost(serve):
    site = serve(shop(images=20))
    spider = await crawl(
        visits(site.urls(1), playwright_page_goto_kwargs={"timeout": 4500}),
        PUSHBACK_LIMITS={site.host: "1/second"},
        **browser_settings(),
    )
    assert prices(spider) == all_prices(1)
    assert spider.stats["pushback/loads/early"] >= 15


async def test_a_page_is_not_read_before_an_xhr_that_was_held_up(serve):
    site = serve(shop())
    (request,) = visits(site.urls(1))
    request.meta["playwright_page_methods"] = [PageMethod("wait_for_timeout", 300)]
    spider = await crawl(
        [request], PUSHBACK_LIMITS={site.host: "1/2 seconds"}, **browser_settings()
    )
    assert prices(spider) == all_prices(1)


@pytest.mark.slow
async def test_a_script_that_will_not_wait_gets_its_answer_on_a_second_visit(serve):
    script = """<script>fetch('/api/price/0', {signal: AbortSignal.timeout(1500)})
        .then(() => document.body.innerHTML = '<p id=price>$0</p>')</script><h1>Product</h1>"""
    site = serve(shop(lambda hit: script if is_page(hit) else None))
    spider = await crawl(
        visits(site.urls(1), timeout=2000),
        PUSHBACK_LIMITS={site.host: "1/3 seconds"},
        **browser_settings(),
    )
    assert prices(spider) == all_prices(1)


@pytest.mark.parametrize("why", ["cached", "other site", "aborted"])
async def test_loads_that_never_reach_the_server_do_not_count(serve, why):
    def cdn(hit):
        is_cached = why == "cached" and hit.path.startswith("/images/")
        return Reply(headers={"CF-Cache-Status": "HIT"}) if is_cached else None

    other = serve(slow_down(600))
    site = serve(shop(cdn, images=5, image_host=other.url("") if why == "other site" else ""))
    spider = await crawl(
        visits(site.urls(3)),
        PUSHBACK_LIMITS={site.host: "7/day"},
        PLAYWRIGHT_ABORT_REQUEST=lambda sent: why == "aborted" and sent.resource_type == "image",
        **browser_settings(),
    )
    assert prices(spider) == all_prices(3)
    assert spider.stats["pushback/loads/sent"] == 3
    assert not spider.decided("hold")


@pytest.mark.slow
async def test_a_limit_on_pages_alone_does_not_slow_their_images(serve):
    site = serve(shop(lambda hit: 429 if (hit.path, hit.attempt) == ("/1", 1) else None, images=8))
    spider = await crawl(visits(site.urls(3)), DOWNLOAD_DELAY=2, **browser_settings())
    assert prices(spider) == all_prices(3)
    last = [hit.time for hit in site.hits if hit.path.startswith("/images/")][-8:]
    assert last[-1] - last[0] < 7  # At the pace of the pages they would take 14 s.
