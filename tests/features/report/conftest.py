from subprocess import CompletedProcess

import pytest

from tests.support.forking import Python


@pytest.fixture
def pushback(tmp_path, tmp_path_factory):
    """Run `scrapy pushback` as a user would, by default outside any project."""
    output = tmp_path_factory.mktemp("output")
    files = {"stdout": output / "stdout", "stderr": output / "stderr"}

    def run(*arguments, cwd=tmp_path):
        process = Python("-m", "scrapy", "pushback", *arguments, cwd=cwd, **files)
        try:
            status = process.wait(120)
        finally:
            process.kill()
        return CompletedProcess(process.args, status, *(f.read_text() for f in files.values()))

    return run
