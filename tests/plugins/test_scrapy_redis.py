"""scrapy-redis's scheduler in one crawler. tests/features/fleet has it under several workers."""

import pytest

from tests.support.crawling import crawl
from tests.support.programs import require, running
from tests.support.site import closed_port, gaps, redirect, slow_down


@pytest.fixture
def redis_queue(tmp_path):
    port = closed_port()
    command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running([*command, "--dir", str(tmp_path), "--logfile", "redis.log"], port):
        yield {
            "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
            "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
            "REDIS_URL": f"redis://127.0.0.1:{port}",
        }


# Its client blocks, so the virtual clock stands still while the real Redis answers.
@pytest.mark.virtual
async def test_retries_survive_the_queue_and_its_duplicate_filter(serve, redis_queue):
    first = {"/2": slow_down(30), "/4": 403, "/6": redirect("/moved")}
    site = serve(
        lambda hit: first.get(hit.path) if hit.attempt == 1 else None,
        robots="User-agent: *\nCrawl-delay: 2",
    )
    spider = await crawl(site.urls(10), ROBOTSTXT_OBEY=True, **redis_queue)
    assert (len(spider.responses), spider.errors) == (10, [])
    assert spider.stats["scheduler/dequeued/redis"] == 10 + 3
    assert min(gaps(site.hits)) >= 2
    assert gaps(site.pages)[site.paths.index("/2")] >= 30
    assert not spider.stats.get("pushback/lost")
