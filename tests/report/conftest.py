import subprocess
import sys

import pytest


@pytest.fixture
def pushback(tmp_path):
    """Run `scrapy pushback` as a user would, by default outside any project."""

    def run(*arguments, cwd=tmp_path):
        command = [sys.executable, "-m", "scrapy", "pushback", *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)

    return run
