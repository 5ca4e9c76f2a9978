import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "example_project" / "api.py"


@pytest.mark.slow
def test_the_api_is_crawled_whole_within_its_limit():
    command = [sys.executable, EXAMPLE, "-L", "DEBUG"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = dict(line.rsplit(maxsplit=1) for line in result.stdout.splitlines()[1:])
    waits = int(rows["asked to wait, in a 200"])
    assert (rows["records saved"], rows["refused with a 429"]) == ("60", "0")
    assert int(rows["requests"]) == 60 + waits
    assert waits > 0
    assert "[account " in result.stderr
    assert "example-key" not in result.stderr
