"""Write a crawl's decisions, and samples of its paces, to PUSHBACK_LOG."""

from __future__ import annotations

import logging
import os
import re
import zlib
from datetime import datetime, timezone
from pathlib import Path

from scrapy import Spider, signals
from scrapy.settings import BaseSettings
from w3lib.url import file_uri_to_path

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import bad_setting, read_flag
from scrapy_pushback.core.ledger.tally import Counts
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.decisions import Decision
from scrapy_pushback.features.report.log_file import BadLog, LogWriter
from scrapy_pushback.features.report.sampler import Sampler
from scrapy_pushback.features.report.stock_sampler import StockSampler
from scrapy_pushback.signals import decision_made

# A chart has a fixed width, so samples can be further apart as the crawl gets longer.
_SHORTEST_SPAN, _LONGEST_SPAN = 0.95, 30.0
_SAMPLES_PER_CHART = 200
_HOSTS_PER_SECOND = 50
_HOSTS_PER_SAMPLE = 500
_WANTED = 'the path of a file of its own, such as "decisions.jsonl" or "%(name)s-%(time)s.jsonl"'
_PLACEHOLDER = re.compile(r"%\((\w+)\)[-#0 +]*\d*(?:\.\d+)?[a-zA-Z]")


class Recorder:
    def __init__(self, core: Core | Observation, sampler: Sampler | StockSampler) -> None:
        crawler = core.crawler
        self._is_observed = isinstance(core, Observation)
        self._sampler = sampler
        level = logging.WARNING if self._is_observed else logging.ERROR
        self._log = _open_log(crawler.settings, crawler.spider, level)
        self._recent = core.tally.follow()
        self._began = self._sampled = clock.now()
        crawler.signals.connect(self._add_decision, decision_made)
        crawler.signals.connect(self._log.flush, signals.engine_stopped)

    def start(self, spider: Spider) -> None:
        self._began = self._sampled = clock.now()
        job = spider.settings.get("JOBDIR")
        self._log.add(
            "start",
            self._began,
            spider=spider.name,
            logs_lost=True,
            job=bool(job),
            # A hash tells one job from another, and keeps the machine's paths out of the log.
            job_id=f"{zlib.crc32(os.fsencode(os.path.abspath(job))):08x}" if job else None,
            retry_lost=not self._is_observed and read_flag(spider.settings, "PUSHBACK_RETRY_LOST"),
            observed=self._is_observed,
        )
        self._log.flush()

    def _add_decision(self, decision: Decision) -> None:
        self._log.add(
            "decision",
            decision.time,
            host=decision.host,
            action=decision.action,
            cause=decision.cause,
            reason=decision.reason,
            url=decision.url,
            seconds=decision.seconds and _rounded(decision.seconds),
        )

    def tick(self) -> None:
        now, hosts = clock.now(), len(self._recent)
        span = max((now - self._began) / _SAMPLES_PER_CHART, hosts / _HOSTS_PER_SECOND)
        is_due = now - self._sampled >= min(max(span, _SHORTEST_SPAN), _LONGEST_SPAN)
        if is_due or hosts >= _HOSTS_PER_SAMPLE:
            self._sample(now)
        self._log.flush()

    def end(self, reason: str) -> None:
        now = clock.now()
        self._sample(now)
        self._log.add("end", now, reason=reason)
        self._log.flush()

    def _sample(self, now: float) -> None:
        for host, counts in self._recent.items():
            # A loss is written as a decision, and needs no sample.
            if counts.downloads or counts.refused or counts.bad_pages or counts.waited:
                self._add_pace(host, counts, now)
        self._recent.clear()
        self._sampled = now

    def _add_pace(self, host: str, counts: Counts, now: float) -> None:
        gap, floor, limit, settings = self._sampler.reading(host, counts.waited)
        self._log.add(
            "pace",
            now,
            host=host,
            span=_rounded(now - self._sampled),
            # A count that was taken back after its sample was written leaves less than nothing.
            pages=max(counts.pages, 0),
            refused=counts.refused,
            other=max(counts.other, 0),
            bad_pages=[round(time, 3) for time in counts.bad_page_times],
            gap=_rounded(gap),
            floor=_rounded(floor),
            limit=limit and _rounded(limit),
            waited={name: _rounded(seconds) for name, seconds in counts.waited.items()},
            settings={name: setting for name, setting in settings.items() if setting},
        )


def _rounded(value: float) -> float:
    return round(min(value, 1e12), 5)  # JSON cannot hold infinity.


def _open_log(settings: BaseSettings, spider: Spider | None, error_level: int) -> LogWriter:
    """Turn PUSHBACK_LOG into an open log, or into an error that says what is wrong with it."""
    value = settings["PUSHBACK_LOG"]
    if not isinstance(value, (str, os.PathLike)) or str(value).lower() in {"true", "1", "-"}:
        raise bad_setting("PUSHBACK_LOG", value, _WANTED)
    # This is the form that Scrapy gives the time in a feed's name.
    time = datetime.now(timezone.utc).replace(microsecond=0).isoformat().replace(":", "-")
    try:
        path = Path(_expand(os.fspath(value), spider, time)).expanduser()
        if setting := _other_use(path, settings, spider, time):
            raise BadLog(f"{setting} names the same file")
        return LogWriter(path, error_level)
    except (OSError, AttributeError, TypeError, ValueError, BadLog) as error:
        problem = getattr(error, "strerror", None) or error
        raise bad_setting("PUSHBACK_LOG", value, f"{_WANTED} ({problem})") from None


def _expand(template: str, spider: Spider | None, time: str) -> str:
    """Fill in the time and the spider's attributes. Any other percent sign stays as it is."""

    def fill(match: re.Match[str]) -> str:
        return match[0] % {match[1]: time if match[1] == "time" else getattr(spider, match[1])}

    return _PLACEHOLDER.sub(fill, template)


def _other_use(path: Path, settings: BaseSettings, spider: Spider | None, time: str) -> str | None:
    """Return the setting by which the crawl writes something else to `path`, if there is one."""
    uses = [("FEEDS", uri) for uri in settings.getdict("FEEDS")]
    uses += [(name, settings[name]) for name in ("FEED_URI", "LOG_FILE", "PUSHBACK_STATE")]
    for setting, uri in uses:
        try:
            other = _expand(str(uri), spider, time)
        except (AttributeError, TypeError, ValueError):
            continue  # The name has a part that only feeds have, such as a batch's number.
        other = file_uri_to_path(other) if other.startswith("file:") else other
        if uri and os.path.realpath(other) == os.path.realpath(path):
            return setting
    return None
