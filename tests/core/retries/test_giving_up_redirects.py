"""A redirect that ends in a refusal is no sign that a failing host has recovered."""

import pytest
from scrapy import Request

from tests.support.crawling import crawl
from tests.support.site import Reply, redirect

pytestmark = pytest.mark.virtual

CHALLENGE = Reply(403, "captcha", {"cf-mitigated": "challenge"})


def moved_site(serve, refuses):
    """Every page has moved, and `refuses` is asked about the requests for the new addresses."""

    def respond(hit):
        if hit.path.startswith("/old/"):
            return redirect(hit.path.replace("/old/", "/new/"), 308)
        return CHALLENGE if refuses(hit) else None

    return serve(respond)


@pytest.mark.parametrize(("served", "patience"), [(0, 61), (5, 900)])
async def test_a_crawl_ends_although_the_host_goes_on_redirecting(serve, served, patience):
    site = moved_site(serve, lambda hit: sum("/new/" in h.path for h in site.hits) > served)
    spider = await crawl(
        [Request(site.url(f"/old/{n}")) for n in range(40)], AUTOTHROTTLE_MAX_DELAY=60
    )
    assert (len(spider.responses), len(spider.failures)) == (served, 40 - served)
    assert spider.seconds < 1.5 * patience


async def test_a_few_bad_pages_behind_redirects_end(serve):
    site = moved_site(serve, lambda hit: hit.path != "/new/0")
    spider = await crawl(
        [Request(site.url(f"/old/{n}"), method="PUT") for n in range(4)], AUTOTHROTTLE_MAX_DELAY=60
    )
    assert (len(spider.responses), len(spider.failures)) == (1, 3)
    assert spider.seconds < 1.5 * 900
