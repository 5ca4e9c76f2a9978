import asyncio

import pytest

from tests.support.crawling import Recorder, crawl
from tests.support.site import Reply

pytestmark = pytest.mark.virtual


async def test_a_login_that_never_returns_does_not_keep_the_crawl_open(serve, web, caplog):
    class Stuck(Recorder):
        async def session_renewed(self, response):
            self.items.append("began")
            await asyncio.Event().wait()

    site = serve(lambda hit: 403 if hit.number > 2 else Reply(headers={"Set-Cookie": "id=1"}))
    pool = [web.proxy().url() for _ in range(2)]
    spider = await crawl(site.urls(10), Stuck, PUSHBACK_PROXIES=pool, CLOSESPIDER_TIMEOUT=20)
    assert spider.stats["finish_reason"] == "closespider_timeout"
    assert spider.items == ["began"]
    assert spider.seconds < 25
    assert "session_renewed() had not returned" in caplog.text
