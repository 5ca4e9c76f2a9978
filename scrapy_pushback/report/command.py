"""The `scrapy pushback` command.

Scrapy imports this module for every command that it runs. So it imports the rest of the
package only when it is run itself, and no fault there can break another command.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scrapy import Spider
from scrapy.commands import ScrapyCommand
from scrapy.exceptions import UsageError
from scrapy.settings import BaseSettings
from scrapy.spiderloader import get_spider_loader
from scrapy.utils.misc import load_object

_BETWEEN_SPIDER_AND_COMMAND_LINE = 35
_ABOVE_ALL = 1000
_ARGUMENTS = {"report": 1, "check": 1, "hosts": 0, "forget": 1}
_PLACES = {
    "PUSHBACK_STATE": "state.state_file.StatePlace",
    "JOBDIR": "jobs.job_scopes.JobPlace",
    "PUSHBACK_REDIS_URL": "fleet.redis_place.RedisPlace",
}


def _open_place(setting: str, settings: BaseSettings) -> Any:
    try:
        place = load_object(f"scrapy_pushback.features.{_PLACES[setting]}")
    except ModuleNotFoundError as error:
        raise ValueError(f"{setting} needs {error.name}, which is not installed.") from None
    return place(settings)


class Command(ScrapyCommand):
    def syntax(self) -> str:
        return "report <log>... [-o FILE] | check <url> | hosts | forget <host>"

    def short_desc(self) -> str:
        return "Report on a crawl's pace, check a URL, or list and forget remembered hosts"

    def long_desc(self) -> str:
        return (
            "report: say why the crawl that wrote a PUSHBACK_LOG was slow, and what it gave up; "
            "given several logs or a folder, compare their runs or rank their spiders. "
            "check: fetch a URL's robots.txt, and say whether it is allowed and how fast. "
            "hosts: list the limits, holds and budgets in PUSHBACK_STATE, JOBDIR and Redis. "
            "forget: remove a host from all three."
        )

    def add_options(self, parser: ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "-o", "--output", metavar="FILE", type=Path, help="report: write an HTML page to FILE"
        )
        parser.add_argument(
            "--host",
            metavar="NAME",
            action="append",
            help="report: only this host (may be repeated)",
        )
        parser.add_argument(
            "--run", metavar="N", type=int, help="report: the details of run N, not of the latest"
        )
        parser.add_argument(
            "--spider", metavar="NAME", help="report: only this spider; others: use its settings"
        )

    def process_options(self, args: list[str], opts: Namespace) -> None:
        if unknown := [arg for arg in args if arg.startswith("-")]:
            raise UsageError(f"{unknown[0]} is not an option")
        has_logs = len(args) > 1 and args[0] == "report"
        if not has_logs and (not args or len(args) - 1 != _ARGUMENTS.get(args[0])):
            raise UsageError("give `report <log>`, `check <url>`, `hosts` or `forget <host>`")
        if not has_logs and (opts.output or opts.host or opts.run is not None):
            raise UsageError("-o, --host and --run belong to report")
        self.requires_crawler_process = args[0] == "check"
        assert self.settings is not None
        quiet = {"LOG_LEVEL": "WARNING", "LOG_FILE": None, "LOG_STDOUT": False}
        self.settings.setdict(quiet, _BETWEEN_SPIDER_AND_COMMAND_LINE)
        super().process_options(args, opts)
        # A spider may claim any priority for its log file, which Scrapy would open and empty.
        self.settings.setdict({name: self.settings[name] for name in quiet}, _ABOVE_ALL)

    def run(self, args: list[str], opts: Namespace) -> None:
        if args[0] in {"hosts", "forget"}:
            self._run_on_memory(args, opts.spider)
            return
        from scrapy_pushback.features.report import cli  # noqa: PLC0415

        if args[0] == "check":
            assert self.crawler_process
            settings = self.crawler_process.settings.copy()  # The check switches the stores off.
            self.exitcode = cli.run_check(
                self.crawler_process, args[1], opts.spider, partial(_places, settings)
            )
        else:
            logs = [Path(arg) for arg in args[1:]]
            self.exitcode = cli.run_report(logs, opts.output, opts.host, opts.spider, opts.run)

    def _run_on_memory(self, args: list[str], spider: str | None) -> None:
        from scrapy_pushback.core.storage.places import run_forget, run_hosts  # noqa: PLC0415

        assert self.settings is not None
        settings = self.settings.copy()
        if spider is not None:
            loader = get_spider_loader(settings)
            if spider not in loader.list():
                raise UsageError(f"no spider is named {spider!r}; see `scrapy list`")
            loader.load(spider).update_settings(settings)
        places = _places(settings)
        if args[0] == "hosts":
            self.exitcode = run_hosts(places)
        else:
            self.exitcode = run_forget(places, args[1])


def _places(settings: BaseSettings, spider: type[Spider] | None = None) -> list[Callable[[], Any]]:
    from scrapy_pushback.core.config import is_set  # noqa: PLC0415

    if spider:
        spider.update_settings(settings)
    return [partial(_open_place, name, settings) for name in _PLACES if is_set(settings, name)]
