import subprocess
import sys

import pytest

from tests.support.site import Reply


@pytest.mark.parametrize(
    "reply",
    [
        Reply(202, headers={"x-amzn-waf-action": "challenge"}),
        pytest.param(Reply(403), marks=pytest.mark.slow),
        pytest.param(Reply(429, headers={"Retry-After": 86400}), marks=pytest.mark.slow),
    ],
)
def test_the_shell_shows_a_refused_page(serve, tmp_path, reply):
    addon = 'ADDONS={"scrapy_pushback.Addon": 100}'
    command = ["shell", serve(reply).url(), "-c", "response.status", "-s", addon, "--nolog"]
    shell = subprocess.run(
        [sys.executable, "-m", "scrapy", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    assert shell.stdout.strip() == str(reply.status)
