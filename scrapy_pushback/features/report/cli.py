"""Run `scrapy pushback report` and `scrapy pushback check`. Each returns its exit code."""

from __future__ import annotations

import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import CrawlerProcessBase
from scrapy.exceptions import UsageError
from scrapy.utils.spider import spidercls_for_request

from scrapy_pushback.core.scopes.names import host_of
from scrapy_pushback.core.scopes.route import UNPACED, route_of
from scrapy_pushback.features.report.check import Check, settings_for_check
from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.log_file import BadLog, read_log
from scrapy_pushback.features.report.page import page
from scrapy_pushback.features.report.summary import summary
from scrapy_pushback.features.report.words import printable

_FORBIDDEN, _FAILED = 1, 2


def run_report(log: Path, output: Path | None, hosts: list[str] | None) -> int:
    try:
        _report(log, output, hosts)
    except BrokenPipeError:
        pass
    except (BadLog, OSError, sqlite3.OperationalError) as error:
        print(f"scrapy pushback: {error}", file=sys.stderr)
        return _FAILED
    return 0


def run_check(process: CrawlerProcessBase, url: str, spider_name: str | None) -> int:
    request = _request_for(url)
    spider = _project_spider(process, request, spider_name)
    process.settings = settings_for_check(process.settings, spider)
    crawler = process.create_crawler(Check.standing_in_for(spider))
    process.crawl(crawler, url=request.url)
    process.start()
    check = crawler.spider
    if not isinstance(check, Check) or crawler.engine is None:
        return _FAILED  # Scrapy has logged why.
    for label, finding in check.findings():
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


def _report(log: Path, output: Path | None, hosts: list[str] | None) -> None:
    if output and output.exists() and log.exists() and output.samefile(log):
        raise BadLog(f"-o would overwrite {log}. Name another file, such as report.html.")
    records = read_log(log)
    if hosts:
        records = (each for each in records if not each or _is_about(each, hosts))
    with closing(History(records)) as history:
        if not history.runs:
            raise BadLog(f"{log} has no line that this release can read.")
        if hosts and not history.scope_count:
            raise BadLog(f"{log} has nothing on {', '.join(hosts)}.")
        if output is None:
            print("\n".join(summary(history)))
            return
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w", encoding="utf-8") as file:
            file.writelines(page(history))
    print(f"Wrote {output}")
