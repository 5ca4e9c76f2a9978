"""A wait that a site names binds every request that it is meant for."""

import pytest
from scrapy import Request

from tests.support.crawling import crawl
from tests.support.site import slow_down

pytestmark = pytest.mark.virtual


async def test_a_wait_that_one_slot_is_told_holds_the_hosts_other_slots(serve):
    site = serve(lambda hit: slow_down(60) if hit.number == 5 else None)
    requests = [
        Request(url, meta={"download_slot": f"slot-{n % 2}"}) for n, url in enumerate(site.urls(20))
    ]
    spider = await crawl(requests, DOWNLOAD_DELAY=1)
    refused = site.hits[4].time
    assert len(spider.responses) == 20
    assert not [hit for hit in site.hits if refused + 0.01 < hit.time < refused + 60]
