"""scrapy-impersonate, which downloads with libcurl and so has errors of its own."""

import pytest
from curl_cffi.requests.exceptions import code2error
from scrapy import Request

from scrapy_pushback.adapter.faults import Fault, fault_of
from tests.support.crawling import crawl
from tests.support.proxies import header, tinyproxy, via
from tests.support.site import RESET, Reply, closed_port, gaps, slow_down

HANDLERS = dict.fromkeys(["http", "https"], "scrapy_impersonate.ImpersonateDownloadHandler")


def with_curl(urls, **meta):
    return [Request(url, meta={"impersonate": "chrome", **meta}) for url in urls]


async def test_waits_and_rules_bind(serve):
    site = serve(
        lambda hit: slow_down(1) if hit.number == 1 else None,
        robots="User-agent: *\nCrawl-delay: 0.2",
    )
    spider = await crawl(with_curl(site.urls(3)), DOWNLOAD_HANDLERS=HANDLERS, ROBOTSTXT_OBEY=True)
    assert ["impersonate" in response.flags for response in spider.responses] == [True] * 3
    assert gaps(site.pages)[0] >= 1
    assert min(gaps(site.pages)) >= 0.2


async def test_curls_errors_have_verdicts(serve):
    slow, rude = serve(Reply(delay=3)), serve(RESET)
    spider = await crawl(
        with_curl([f"http://127.0.0.9:{closed_port()}/", rude.url()])
        + with_curl([slow.url()], impersonate_args={"timeout": 0.3}),
        DOWNLOAD_HANDLERS=HANDLERS,
        RETRY_TIMES=0,
    )
    assert len(spider.errors) == 3
    backoffs = {decision.host: decision.cause for decision in spider.decided("backoff")}
    assert backoffs == {"127.0.0.9": "connection", rude.host: "connection", slow.host: "timeout"}


async def test_pages_go_through_the_pool(serve, tmp_path):
    site = serve()
    with tinyproxy(tmp_path, "good", "ann", "secret") as good:
        pool = [f"http://127.0.0.1:{closed_port()}", good.url]
        targets = with_curl(site.urls(4))
        spider = await crawl(targets, DOWNLOAD_HANDLERS=HANDLERS, PUSHBACK_PROXIES=pool)
    assert spider.urls == site.urls(4)
    assert {via(hit) for hit in site.hits} == {"good"}
    assert not any(header(hit, "proxy-authorization") for hit in site.hits)


@pytest.mark.parametrize(
    ("code", "fault"), [(16, Fault.BROKEN_OFF), (92, Fault.BROKEN_OFF), (22, None)]
)
def test_a_broken_http_2_stream_is_a_reset(code, fault):
    assert fault_of(code2error(code, "")("", code)) is fault
