"""Decision logs, loaded into a temporary database so that any size takes little memory."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.features.report.loader import Loader
from scrapy_pushback.features.report.log_file import BadLog
from scrapy_pushback.features.report.runs import CrawlRuns, crawls_by_spider
from scrapy_pushback.features.report.table import HostRow

# When a query has a single max(), SQLite takes its bare columns from the row with that maximum.
# That gives each host its last gap, its last settings and its longest wait.
_SUM_UP = """
    DELETE FROM paces WHERE run NOT IN (SELECT run FROM shown);
    DELETE FROM decisions
    WHERE run NOT IN (SELECT run FROM shown WHERE has_open_losses OR action != 'lost');
    CREATE TABLE waits AS
    SELECT host, bound, sum(seconds) AS seconds, setting, max(number)
    FROM run_waits JOIN shown USING (run) GROUP BY host, bound;
    CREATE INDEX waits_by_host ON waits (host);
    CREATE INDEX paces_by_host ON paces (host, time);
    CREATE INDEX decisions_by_host ON decisions (host, action);
    CREATE TABLE stops AS
    SELECT host, reason FROM (
        SELECT host, action, reason, max(time) AS stopped_at FROM decisions
        WHERE action IN ('stop', 'resume') GROUP BY host
    ) AS last
    WHERE action = 'stop' AND NOT EXISTS (
        SELECT 1 FROM paces WHERE host = last.host AND pages AND time - span > stopped_at
    );
    CREATE TABLE hosts AS
    SELECT host, sum(pages) AS pages, sum(refused) AS refused, sum(lost) AS lost,
        sum(gap), max(bound), max(setting), max(stopped) AS stopped, sum(weight) AS weight
    FROM (
        SELECT host, sum(pages) AS pages, sum(refused) AS refused, 0 AS lost, gap, NULL AS bound,
            NULL AS setting, NULL AS stopped, sum(pages + refused + other) AS weight, max(time)
        FROM paces GROUP BY host
        UNION ALL
        SELECT host, 0, 0, sum(action = 'lost'), 0, NULL, NULL, NULL, sum(action = 'lost'), NULL
        FROM decisions GROUP BY host
        UNION ALL
        SELECT host, 0, 0, 0, 0, bound, setting, NULL, sum(seconds), max(seconds)
        FROM waits GROUP BY host
        UNION ALL
        SELECT host, 0, 0, 0, 0, NULL, NULL, reason, 0, NULL FROM stops
    ) GROUP BY host;
"""


class PaceSample(NamedTuple):
    time: float
    span: float
    pages: int
    refused: int
    other: int
    gap: float
    floor: float
    limit: float


class Event(NamedTuple):
    host: str
    time: float
    action: str
    cause: str
    reason: str
    url: str
    seconds: float


class History:
    """Knows the totals of every run, and answers queries on the details of one crawl.

    That is the latest crawl, or the one with run `number`. Logs of several spiders have no
    details. All strings are printable, and all numbers finite and unsigned.
    """

    def __init__(
        self,
        records: Iterable[dict[str, Any] | None],
        spider: str | None = None,
        number: int | None = None,
    ) -> None:
        self._db = sqlite3.connect("")  # An empty name makes a temporary file.
        try:
            loader = Loader(self._db)
            loader.load(records)
            self._loaded = loader.runs
            self.skipped, self.names_a_scope = loader.skipped, loader.names_a_scope
            runs = (run for run in self._loaded if spider in {None, run.spider})
            self.spiders = crawls_by_spider(runs)
            crawl = self._choose_crawl(spider, number)
            self.runs = crawl.runs if crawl else []
            """The runs that the details are about."""
            self._sum_up(crawl)
        except BaseException:
            self.close()
            raise
        query = "SELECT count(*), total(lost), count(stopped) FROM hosts"
        self.scope_count, self.lost, self.stopped = map(int, self._db.execute(query).fetchone())
        # A download is counted in each of its scopes, exactly one of which is a host or a slot.
        self._db.create_function("kind_of", 1, kind_of)
        query = (
            "SELECT count(*), total(pages), total(refused) FROM hosts WHERE kind_of(host) = 'host'"
        )
        self.host_count, self.pages, self.refused = map(int, self._db.execute(query).fetchone())

    def close(self) -> None:
        self._db.close()

    def hosts(self) -> Iterator[HostRow]:
        """Yield the hosts, those with the most requests and waiting first."""
        query = "SELECT * FROM hosts ORDER BY weight DESC, host"
        for row in self._db.execute(query):
            yield HostRow(*row[:-1])

    def stops(self) -> Iterator[tuple[str, str]]:
        """Yield each host that was stopped and has served no page since, with the reason."""
        query = "SELECT host, stopped FROM hosts WHERE stopped NOT NULL ORDER BY lost DESC, host"
        return self._db.execute(query)

    def waits(self, host: str | None = None) -> list[tuple[str, float]]:
        """Return the seconds that one host or all spent on each bound, the longest first."""
        where, values = ("", ()) if host is None else ("WHERE host = ?", (host,))
        query = f"SELECT bound, sum(seconds) FROM waits {where} GROUP BY 1 ORDER BY 2 DESC LIMIT 20"
        return [row for row in self._db.execute(query, values) if row[1]]

    def samples(self, host: str) -> Iterator[PaceSample]:
        for row in self._db.execute("SELECT * FROM paces WHERE host = ? ORDER BY time", (host,)):
            yield PaceSample(*row[1:-1])

    def events(self, host: str, action: str) -> Iterator[Event]:
        query = "SELECT * FROM decisions WHERE host = ? AND action = ? ORDER BY rowid"
        return (Event(*row[:-1]) for row in self._db.execute(query, (host, action)))

    def findings(self) -> Iterator[Event]:
        """Yield what observing found, in the order in which it was said."""
        query = "SELECT * FROM decisions WHERE action = 'finding' ORDER BY rowid"
        return (Event(*row[:-1]) for row in self._db.execute(query))

    def causes(self, action: str) -> Iterator[tuple[str, int]]:
        """Yield the causes of the "lost" or the "skipped" requests, the commonest first."""
        query = (
            "SELECT cause, count(*) FROM decisions WHERE action = ? GROUP BY 1 ORDER BY 2 DESC, 1"
        )
        return self._db.execute(query, (action,))

    def requests(self, action: str) -> Iterator[Event]:
        """Yield the "lost" or the "skipped" requests, in the order of `causes`."""
        query = """
            SELECT decisions.* FROM decisions JOIN (
                SELECT cause, count(*) AS size FROM decisions WHERE action = ? GROUP BY cause
            ) USING (cause) WHERE action = ? ORDER BY size DESC, cause, decisions.rowid
        """
        return (Event(*row[:-1]) for row in self._db.execute(query, (action, action)))

    def _choose_crawl(self, spider: str | None, number: int | None) -> CrawlRuns | None:
        if not self._loaded:
            raise BadLog("There is no line that this release can read.")
        if not self.spiders:
            raise BadLog(f"There is no run of a spider named {spider!r}.")
        if len(self.spiders) > 1:
            if number is not None:
                raise BadLog("There are runs of several spiders, so --run needs --spider NAME.")
            return None
        (crawls,) = self.spiders.values()
        if number is None:
            return crawls[-1]
        for crawl in crawls:
            if any(run.number == number for run in crawl.runs):
                return crawl
        raise BadLog(f"There is no run {number}. The last is run {crawls[-1].runs[-1].number}.")

    def _sum_up(self, crawl: CrawlRuns | None) -> None:
        shown, with_losses = set(self.runs), set(crawl.runs_with_open_losses if crawl else ())
        self._db.execute("CREATE TABLE shown (run PRIMARY KEY, number, has_open_losses)")
        self._db.executemany(
            "INSERT INTO shown VALUES (?, ?, ?)",
            (
                (index, run.number, run in with_losses)
                for index, run in enumerate(self._loaded)
                if run in shown
            ),
        )
        self._db.executescript(_SUM_UP)
