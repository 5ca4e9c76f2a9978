"""A setting that asks for a feature whose folder is gone gets an error that says so."""

import sys

import pytest

from tests.support.crawling import crawl

pytestmark = pytest.mark.virtual
SETTINGS = {
    "jobs": {"JOBDIR": "job"},
    "state": {"PUSHBACK_STATE": "state.sqlite3"},
    "fleet": {"PUSHBACK_REDIS_URL": "unix://redis.sock"},
    "replay": {"PUSHBACK_REPLAY": "offline"},
}


@pytest.fixture
def without(monkeypatch, tmp_path):
    def remove(feature):
        package = f"scrapy_pushback.features.{feature}"
        for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, package, None)
        return SETTINGS[feature]

    monkeypatch.chdir(tmp_path)
    return remove


@pytest.mark.parametrize("feature", SETTINGS)
async def test_a_crawl_does_not_start(serve, without, feature):
    site = serve()
    with pytest.raises(ValueError, match=f"features.{feature}, which this copy"):
        await crawl(site.urls(1), **without(feature))
    assert not site.hits


async def test_stock_scrapy_keeps_its_job(serve, without):
    assert (await crawl(serve().urls(1), PUSHBACK_ENABLED=False, **without("jobs"))).responses


async def test_hosts_lists_the_other_places(without, pushback):
    code, output = pushback("hosts", **without("state"), JOBDIR="job")
    assert code == 2
    assert "JOBDIR job: nothing is remembered" in output
    assert "PUSHBACK_STATE needs scrapy_pushback.features.state" in output
