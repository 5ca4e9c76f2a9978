"""Run `scrapy pushback report` and `scrapy pushback check`. Each returns its exit code."""

from __future__ import annotations

import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import CrawlerProcessBase
from scrapy.exceptions import UsageError
from scrapy.utils.spider import spidercls_for_request

from scrapy_pushback.core.scopes.names import host_of
from scrapy_pushback.core.scopes.route import UNPACED, route_of
from scrapy_pushback.core.storage.places import Place, remembered_of
from scrapy_pushback.features.report.check import Check, settings_for_check
from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.log_file import NEXT_FILE, BadLog, read_log
from scrapy_pushback.features.report.page import page
from scrapy_pushback.features.report.summary import summary
from scrapy_pushback.features.report.words import printable

_FORBIDDEN, _FAILED = 1, 2


def run_report(
    logs: list[Path],
    output: Path | None,
    hosts: list[str] | None,
    spider: str | None,
    run: int | None,
) -> int:
    """A log that can't be read fails the command, but the other logs are still reported."""
    problems: list[Exception] = []
    try:
        files = _files_in(logs)
        if output:
            _refuse_to_overwrite(output, files)
        records = _records(files, hosts, problems)
        with closing(History(records, spider, run)) as history:
            _report(history, output, hosts)
    except BrokenPipeError:
        pass
    except (BadLog, OSError, sqlite3.OperationalError) as error:
        problems.append(error)
    for problem in problems:
        print(f"scrapy pushback: {problem}", file=sys.stderr)
    return _FAILED if problems else 0


def run_check(
    process: CrawlerProcessBase,
    url: str,
    spider_name: str | None,
    places_for: Callable[[type[Spider]], Sequence[Callable[[], Place]]],
) -> int:
    request = _request_for(url)
    spider = _project_spider(process, request, spider_name)
    process.settings = settings_for_check(process.settings, spider)
    crawler = process.create_crawler(Check.standing_in_for(spider))
    process.crawl(crawler, url=request.url)
    process.start()
    check = crawler.spider
    if not isinstance(check, Check) or crawler.engine is None:
        return _FAILED  # Scrapy has logged why.
    remembered = remembered_of(places_for(spider), route_of(request).host)
    for label, finding in (*check.findings(), *(("Remembered", line) for line in remembered)):
        print(f"{label + ':':13}{printable(finding)}")
    return {True: 0, False: _FORBIDDEN, None: _FAILED}[check.is_allowed]


def _project_spider(
    process: CrawlerProcessBase, request: Request, name: str | None
) -> type[Spider]:
    loader = process.spider_loader
    if name is None:
        return spidercls_for_request(loader, request, Spider)
    if name not in loader.list():
        raise UsageError(f"no spider is named {name!r}; see `scrapy list`")
    return loader.load(name)


def _request_for(url: str) -> Request:
    try:
        request = Request(url if "://" in url else f"https://{url}")
        if route_of(request) != UNPACED:
            return request
    except ValueError:
        pass
    raise UsageError("check needs an HTTP or HTTPS URL, such as https://example.com/page")


def _is_about(record: dict[str, Any], names: list[str]) -> bool:
    """A host's name also selects its accounts, quotas and other scopes."""
    scope = str(record.get("host", names[0]))
    return scope in names or host_of(scope) in names


def _files_in(logs: list[Path]) -> list[Path]:
    """Return each file once, with each folder replaced by the logs under it."""
    files: dict[str, Path] = {}
    for log in logs:
        found = [log]
        if log.is_dir():
            found = sorted(path for path in log.rglob("*.jsonl*") if path.is_file())
        if not found:
            raise BadLog(f"{log} is a folder with no .jsonl file in it.")
        files |= {os.path.realpath(path): path for path in found}
    return sorted(files.values(), key=_reading_order)


def _reading_order(file: Path) -> tuple[str, float]:
    """Put the pieces of a rotated log, such as a.jsonl.1 and a.jsonl, together and in order."""
    time = None
    if file.is_file():  # A pipe can be read only once.
        with suppress(BadLog):
            time = next(filter(None, read_log(file))).get("time")
    return str(file).rsplit(".jsonl", 1)[0], time if isinstance(time, (int, float)) else 0


def _refuse_to_overwrite(output: Path, files: list[Path]) -> None:
    """In `-o logs/*.jsonl`, the shell makes the first log the output, so any log is refused."""
    if not output.is_file():
        return
    is_log = any(file.exists() and output.samefile(file) for file in files)
    with suppress(BadLog):
        is_log = is_log or any(read_log(output))
    if is_log:
        raise BadLog(f"-o would overwrite {output}. Name another file, such as report.html.")


def _records(
    files: list[Path], hosts: list[str] | None, problems: list[Exception]
) -> Iterator[dict[str, Any] | None]:
    for file in files:
        yield NEXT_FILE
        try:
            for record in read_log(file):
                if not (hosts and record) or _is_about(record, hosts):
                    yield record
        except BadLog as error:
            if len(files) == 1:
                raise
            problems.append(error)


def _report(history: History, output: Path | None, hosts: list[str] | None) -> None:
    if hosts and not history.names_a_scope:
        raise BadLog(f"There is nothing on {', '.join(hosts)}.")
    if output is None:
        print("\n".join(summary(history)))
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as file:
        file.writelines(page(history))
    print(f"Wrote {output}")
