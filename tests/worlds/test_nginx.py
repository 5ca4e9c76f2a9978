"""An unchanged spider against real limiters, set low enough for a busy machine to exceed."""

import pytest

from tests.support.process import Run
from tests.support.programs import nginx
from tests.support.site import Reply


@pytest.mark.parametrize(
    ("zone", "limit"),
    [
        (
            "limit_req_zone $server_port zone=all:1m rate=7r/s",
            "limit_req zone=all burst=5 nodelay; limit_req_status 429",
        ),
        pytest.param(
            "limit_conn_zone $server_port zone=all:1m", "limit_conn all 2", marks=pytest.mark.slow
        ),
    ],
    ids=["limit_req", "limit_conn"],
)
def test_every_page_arrives_and_few_are_refused(serve, tmp_path, zone, limit):
    with nginx(tmp_path, serve(Reply(delay=0.25)), zone, limit) as (root, statuses):
        urls = [f"{root}/{number}" for number in range(100)]
        run = Run(tmp_path, urls, AUTOTHROTTLE_MAX_DELAY=60, AUTOTHROTTLE_START_DELAY=1).wait()
        refused = sum(status != 200 for status in statuses())
    assert run.urls == sorted(urls)
    assert 0 < refused <= 10
    assert "ERROR" not in run.log
