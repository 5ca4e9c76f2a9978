"""Without a page to repeat as a control, a few bad pages must not cost their host."""

import pytest
from scrapy import Request

from tests.support.crawling import Recorder, crawl

pytestmark = pytest.mark.virtual


class Onward(Recorder):
    """Each page, or its failure, leads to the next two."""

    def parse(self, response):
        super().parse(response)
        return self.following(response.request)

    def failed(self, failure):
        super().failed(failure)
        return self.following(failure.request)

    def following(self, request):
        root, _, number = request.url.rpartition("/")
        numbers = range(int(number) + 1, min(int(number) + 3, 30))
        return [self.request(Request(f"{root}/{each}", method="PUT")) for each in numbers]


@pytest.mark.parametrize(("last_bad", "is_given_up"), [(6, False), (29, True)])
async def test_a_host_that_has_served_is_given_up_only_for_many_pages(serve, last_bad, is_given_up):
    site = serve(lambda hit: 502 if 1 <= int(hit.path[1:]) <= last_bad else None)
    first = Request(site.url("/0"), method="PUT")
    spider = await crawl([first], Onward, AUTOTHROTTLE_MAX_DELAY=60, PUSHBACK_GIVE_UP_AFTER=300)
    assert len(spider.responses) == 30 - last_bad
    assert bool(spider.decided("stop")) == is_given_up
    assert spider.seconds < 3 * 300
