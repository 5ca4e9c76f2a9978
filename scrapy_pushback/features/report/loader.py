"""Check the records of decision logs, put them in a database, and total each run."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import Any

from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.features.report.log_file import NEXT_FILE
from scrapy_pushback.features.report.runs import Run
from scrapy_pushback.features.report.words import printable

_LARGEST = 1e12
_LATEST = 3e10
_TIME_ROUNDING = 0.002
# A drop with one of these causes is no loss. The database gives it the action "skipped".
_SKIPPED_CAUSES = {"robots_forbidden", "closing", "not_recorded"}
_SCHEMA = """
    CREATE TABLE paces (host, time, span, pages, refused, other, gap, floor, ceiling, run);
    CREATE TABLE run_waits (
        run, host, bound, seconds, setting, PRIMARY KEY (run, host, bound)
    ) WITHOUT ROWID;
    CREATE TABLE decisions (host, time, action, cause, reason, url, seconds, run);
    CREATE TABLE bad_pages (host, time, run);
"""
_ADD_WAIT = """
    INSERT INTO run_waits VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, host, bound)
    DO UPDATE SET seconds = seconds + excluded.seconds, setting = excluded.setting
"""


class Loader:
    """In the tables that it fills, `run` is an index into `runs`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._is_new_file = False
        self.runs: list[Run] = []
        self.skipped = 0
        self.names_a_scope = False
        """Whether any run has a record besides its start and its end."""

    def load(self, records: Iterable[dict[str, Any] | None]) -> None:
        self._db.executescript(_SCHEMA)
        for record in records:
            if record is NEXT_FILE:
                self._is_new_file = True
                continue
            try:
                self._add(record or {})
            except (KeyError, TypeError, ValueError, AttributeError):
                self.skipped += 1
        self._take_out_bad_pages()
        self._total_runs()

    def _take_out_bad_pages(self) -> None:
        """Make each refusal of a bad page an ordinary error, in the sample that counted it."""
        self._db.execute(
            "CREATE INDEX paces_with_refusals ON paces (run, host, time) WHERE refused > 0"
        )
        find = """
            SELECT rowid, time - span FROM paces
            WHERE run = ? AND host = ? AND time >= ? AND refused > 0 ORDER BY time LIMIT 1
        """
        move = "UPDATE paces SET refused = refused - 1, other = other + 1 WHERE rowid = ?"
        for host, time, run in self._db.execute("SELECT * FROM bad_pages"):
            found = self._db.execute(find, (run, host, time)).fetchone()
            # The sample is missing if the log was rotated after it.
            if found and found[1] <= time + _TIME_ROUNDING:
                self._db.execute(move, (found[0],))

    def _total_runs(self) -> None:
        db, runs = self._db, self.runs
        db.execute("CREATE INDEX decisions_by_run ON decisions (run, action)")
        db.executemany(
            "UPDATE decisions SET action = 'lost' WHERE run = ? AND action = 'drop'",
            ((index,) for index, run in enumerate(runs) if not run.logs_lost),
        )
        query = "SELECT run, host, sum(pages), sum(refused) FROM paces GROUP BY 1, 2"
        for index, host, pages, refused in db.execute(query):
            if kind_of(host) == "host":
                runs[index].pages += pages
                runs[index].refused += refused
        query = "SELECT run, cause, count(*) FROM decisions WHERE action = 'lost' GROUP BY 1, 2"
        for index, cause, count in db.execute(query):
            runs[index].losses[cause] = count
        for index, bound, seconds in db.execute("SELECT run, bound, seconds FROM run_waits"):
            runs[index].waited[bound] += seconds

    def _add(self, record: dict[str, Any]) -> None:
        kind, time = record["type"], _number(record["time"], _LATEST)
        is_new_run = kind == "start" or not self._continues_last_run(time)
        index = len(self.runs) if is_new_run else len(self.runs) - 1
        began = time
        if kind == "pace":
            began = max(time - self._add_pace(record, time, index), 0)
        elif kind == "decision":
            self._add_decision(record, time, index)
        elif kind not in {"start", "end"}:
            raise ValueError(kind)
        self.names_a_scope |= kind in {"pace", "decision"}
        if is_new_run:
            self._begin_run(_new_run(record, time))
        run, self._is_new_file = self.runs[index], False
        # A log that was rotated during a run lacks that run's start.
        run.logs_lost |= record.get("action") == "lost"
        run.began, run.ended = min(run.began, began), max(run.ended, time)
        if kind == "end":
            run.reason = _text(record.get("reason"))

    def _begin_run(self, run: Run) -> None:
        """A file that opens in the middle of a run may name that run's spider in its next."""
        if self.runs and not self._is_new_file and not self.runs[-1].spider:
            self.runs[-1].spider = run.spider
        self.runs.append(run)

    def _continues_last_run(self, time: float) -> bool:
        """A file that opens in the middle of a run may be the rest of the file before it."""
        if not self.runs:
            return False
        last = self.runs[-1]
        return not self._is_new_file or (last.reason is None and time >= last.ended)

    def _add_pace(self, record: dict[str, Any], time: float, run: int) -> float:
        host, span = _text(record["host"]), _number(record["span"])
        counts = [int(_number(record.get(key), 1e9)) for key in ("pages", "refused", "other")]
        pace = [_number(record.get(key)) for key in ("gap", "floor", "limit")]
        settings = record.get("settings") or {}
        waits = [
            (run, host, _text(bound), _number(seconds), _text(settings.get(bound)) or None)
            for bound, seconds in (record.get("waited") or {}).items()
        ]
        bad_pages = [(host, _number(each), run) for each in record.get("bad_pages") or ()]
        row = (host, time, span, *counts, *pace, run)
        self._db.execute("INSERT INTO paces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        self._db.executemany(_ADD_WAIT, waits)
        self._db.executemany("INSERT INTO bad_pages VALUES (?, ?, ?)", bad_pages)
        return span

    def _add_decision(self, record: dict[str, Any], time: float, run: int) -> None:
        host, action = _text(record["host"]), _text(record["action"])
        cause, reason, url = (_text(record.get(key)) for key in ("cause", "reason", "url"))
        if action == "drop" and cause in _SKIPPED_CAUSES:
            action = "skipped"
        row = (host, time, action, cause, reason, url, _number(record.get("seconds")), run)
        self._db.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def _new_run(record: dict[str, Any], time: float) -> Run:
    spider = record.get("spider")
    return Run(
        time,
        time,
        spider=printable(spider) if isinstance(spider, str) else "",
        logs_lost=record.get("logs_lost") is True,
        has_job=record["job"] is True if "job" in record else None,
        job_id=str(record.get("job_id") or ""),
        retries_lost=record.get("retry_lost") is True,
        is_observed=record.get("observed") is True,
    )


def _text(value: Any) -> str:
    return "" if value is None else printable(value)


def _number(value: Any, largest: float = _LARGEST) -> float:
    if value is not None and not 0 <= value <= largest:
        raise ValueError(value)
    return round(float(value or 0), 6)
