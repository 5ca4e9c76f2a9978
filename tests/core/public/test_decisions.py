import logging
from collections import Counter

import pytest
from scrapy import Request

from scrapy_pushback.protocol.masking import mask_url, slot_name
from tests.support.crawling import crawl
from tests.support.site import gaps, slow_down

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(
    ("url", "masked"),
    [
        ("http://ann:p@ss@h/a@b", "http://***@h/a@b"),
        ("http://h/?api_key=1&page=2", "http://h/?api_key=***&page=2"),
        ("http://h/?X-Amz-Signature=1&sig=2", "http://h/?X-Amz-Signature=***&sig=***"),
        ("http://h/#access_token=1", "http://h/#access_token=***"),
        ("http://h/a;jsessionid=1", "http://h/a;jsessionid=***"),
        ("http://h/?t=0123456789abcdef0123456789abcdef", "http://h/?t=***"),
        ("http://h/?next=http%3A%2F%2Fh%2F%3Ftoken%3D1", "http://h/?next=***"),
        ("http://h/?author=ann&keyword=design&zipcode=1", None),
        ("http://h/?code=DE&code=en-US&code=AB-1234&code=10115&ticket=42&error_code=404", None),
        ("http://h/?country_code=de&product_code=ab12cd&sort_key=price&hockey=1", None),
        ("http://h/?next=%2Fshop%3Fcode%3DDE", None),
        ("http://h/?code=4/0AbCd-e1&state=x", "http://h/?code=***&state=x"),
        ("http://h/?code=493817&ticket=ST-1-abc", "http://h/?code=***&ticket=***"),
        ("http://h/?access_code=DE&auth_code=DE", "http://h/?access_code=***&auth_code=***"),
        ("http://h/?key=abc&hapikey=abc&pin=1234", "http://h/?key=***&hapikey=***&pin=***"),
    ],
)
def test_masking(url, masked):
    assert mask_url(url) == (masked or url)


@pytest.mark.parametrize(
    ("slot", "name"),
    [
        ("zyte-api@shop.example", "zyte-api@shop.example"),
        ("zyte-api@ann:hunter2@proxy", "zyte-api@***@proxy"),
        ("ann:hunter2@proxy:80", "***@proxy:80"),
        ("0123456789abcdef@proxy:80", "***@proxy:80"),
        ("http://letmein@proxy:80", "http://***@proxy:80"),
    ],
)
def test_slot_names(slot, name):
    assert slot_name(slot).partition("#")[0] == name


async def test_stats_and_signal_tell_the_same_story(serve, caplog):
    caplog.set_level(logging.DEBUG, "scrapy_pushback")
    site = serve(lambda hit: slow_down(0.2) if hit.number == 1 else 403)
    url = site.url("/?token=hunter2")
    spider = await crawl([url], PUSHBACK_MAX_BLOCKED_RETRIES=1)

    counts = Counter(decision.action for decision in spider.decisions)
    assert counts == {"hold": 1, "backoff": 3, "retry": 2, "drop": 1, "lost": 1}
    assert {action: spider.stats[f"pushback/{action}"] for action in counts} == counts
    assert spider.stats["pushback/drop/http_403"] == 1
    assert all(each.reason and each.host == site.host for each in spider.decisions)
    ours = [r.getMessage() for r in caplog.records if r.name.startswith("scrapy_pushback")]
    assert "hunter2" not in repr((spider.decisions, ours, spider.stats, str(spider.errors[0])))


async def test_a_host_gets_one_line_when_it_starts_and_one_when_it_stops(serve, caplog):
    caplog.set_level(logging.INFO)
    site = serve(lambda hit: 429 if 2 <= hit.number <= 6 else None)
    await crawl(site.urls(12), CONCURRENT_REQUESTS_PER_DOMAIN=1)
    *lines, table = [message for message in caplog.messages if site.host in message]
    assert table.startswith("Top hosts:")
    assert len(lines) == 2
    assert "is pushing back (HTTP 429)" in lines[0]
    assert "has stopped pushing back" in lines[1]


async def test_a_slot_named_after_a_proxy_keeps_its_delay_but_not_its_password(serve, caplog):
    caplog.set_level(logging.DEBUG, "scrapy_pushback")
    site, slot = serve(lambda hit: 429 if hit.number == 1 else None), "http://ann:hunter2@proxy:80"
    requests = [Request(url, meta={"download_slot": slot}) for url in site.urls(2)]
    spider = await crawl(requests, DOWNLOAD_SLOTS={slot: {"delay": 0.4}})
    ours = [r.getMessage() for r in caplog.records if r.name.startswith("scrapy_pushback")]
    assert spider.decisions
    assert "hunter2" not in repr((spider.decisions, ours))
    assert min(gaps(site.hits)) >= 0.4
