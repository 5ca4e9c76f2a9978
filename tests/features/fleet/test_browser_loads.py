import pytest

from tests.features.browser.shop import all_prices, prices, shop, visits
from tests.support.crawling import Crawl, crawl
from tests.support.proxies import browser_settings


@pytest.mark.slow
async def test_what_each_workers_pages_load_counts_for_the_fleet(serve, redis):
    site = serve(shop(images=2))
    settings = {"PUSHBACK_REDIS_URL": redis.url, "PUSHBACK_LIMITS": {site.host: "8/day"}}
    workers = [Crawl(visits(site.urls(1)), **settings, **browser_settings()) for _ in range(2)]
    for worker in workers:
        assert prices(await worker) == all_prices(1)
    await crawl([site.url("/plain")], **settings)
    assert len(site.hits) == 8
