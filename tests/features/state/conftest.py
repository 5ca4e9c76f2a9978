import argparse

import pytest
from scrapy.settings import Settings

from scrapy_pushback.report.command import Command
from tests.features.fleet.conftest import fleet, redis  # noqa: F401 - fixtures


@pytest.fixture
def state(tmp_path):
    return tmp_path / "memory" / "pushback.sqlite3"


@pytest.fixture
def pushback(capsys):
    def run(*arguments, **settings):
        command, parser = Command(), argparse.ArgumentParser()
        command.settings = Settings(settings)
        command.add_options(parser)
        options, arguments = parser.parse_known_args(arguments)
        capsys.readouterr()
        command.process_options(arguments, options)
        command.run(arguments, options)
        return command.exitcode, " ".join("".join(capsys.readouterr()).split())

    return run
