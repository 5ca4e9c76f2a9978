"""Every setting means the same as the text that `-s` gives."""

import json

import pytest
from scrapy.settings import Settings

from scrapy_pushback.core.config import DEFAULTS, read_config, read_value
from tests.support.crawling import crawl
from tests.support.site import closed_port

pytestmark = pytest.mark.virtual


def config(**values):
    settings = Settings()
    settings.setdict(values, "cmdline")
    return read_config(settings)


@pytest.mark.parametrize("nothing", [None, "None", "none"])
async def test_none_leaves_each_setting_unset(serve, nothing):
    values = dict.fromkeys(DEFAULTS, nothing)
    assert config(**values) == config()
    assert {name: read_value(Settings(values), name) for name in values}.items() <= DEFAULTS.items()
    spider = await crawl(serve(lambda hit: 403 if hit.number == 1 else None).urls(1), **values)
    assert len(spider.responses) == 1


async def test_the_metrics_host_may_be_unset(serve):
    ports = json.dumps([str(closed_port())] * 2)
    spider = await crawl(serve().urls(1), PUSHBACK_METRICS_PORT=ports, PUSHBACK_METRICS_HOST="None")
    assert len(spider.responses) == 1


@pytest.mark.parametrize(
    "name", ["RETRY_TIMES", "RETRY_HTTP_CODES", "AUTOTHROTTLE_START_DELAY", "DOWNLOAD_DELAY"]
)
def test_one_of_scrapys_settings_that_is_none_was_not_chosen(name):
    assert config(**{name: "None"}) == config()


@pytest.mark.parametrize("write", [json.dumps, repr, lambda items: ", ".join(map(str, items))])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PUSHBACK_QUOTA_HEADERS", ["example.com"]),
        ("PUSHBACK_QUOTA_HEADERS", ("example.com", "192.0.2.7")),
        ("PUSHBACK_QUOTA_HEADERS", []),
        ("PUSHBACK_BLOCK_CODES", ["418", 503]),
        ("PUSHBACK_BLOCK_CODES", []),
        ("RETRY_HTTP_CODES", [500]),
    ],
)
def test_a_list_may_be_written_in_any_usual_way(name, value, write):
    assert config(**{name: write(value)}) == config(**{name: value})
