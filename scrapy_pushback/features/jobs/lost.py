"""The lost requests of a job. Each keeps its row in `requests`, and gains one in `lost`.

A run with PUSHBACK_RETRY_LOST sends all of them. Any run sends those that are *due*: the ones
that were lost because their whole host, our network or the disk had failed.
"""

from __future__ import annotations

from collections import Counter

from scrapy import Request

from scrapy_pushback.core.ledger.endings import Loss
from scrapy_pushback.core.request.overrides import undo_overrides
from scrapy_pushback.core.request.redirects import RedirectState, first_of_chain
from scrapy_pushback.core.request.state import begin_fetch, end_fetch
from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.features.jobs.store import Store

# The highest row that existed when the retrying of lost requests began, or 0 if it is not going
# on. A later row is a retry, a redirect or a link of one of those requests.
_RETRY_MARK = "retrying after"
_NOT_DUE = "SELECT id FROM lost WHERE NOT is_due"


class LostRequests:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._stopped: set[str] = set()
        self._are_queued = False

    def queue(self, *, only_lost: bool) -> int:
        """Choose the rows that this run sends. Return how many of them were sent before."""
        store = self._store
        if only_lost:
            mark = store.value(_RETRY_MARK) or store.last_row
            store.last_row = max(store.last_row, mark)
            store.execute("UPDATE lost SET is_due = 1")
            query = "UPDATE requests SET taken = NOT (id > ? OR id IN (SELECT id FROM lost))"
            store.execute(query, mark)
            again = self.count()
        else:
            mark, query = 0, f"UPDATE requests SET taken = 0 WHERE taken AND id NOT IN ({_NOT_DUE})"
            again = store.execute(query).rowcount
        store.set_value(_RETRY_MARK, mark)
        self._are_queued = bool(store.one("SELECT 1 FROM lost WHERE is_due"))
        return again

    def end_retrying(self) -> None:
        self._store.set_value(_RETRY_MARK, 0)

    def add(self, lost: list[tuple[int, Loss]]) -> None:
        for row, loss in lost:
            is_due = loss.was_unreachable or loss.scope in self._stopped
            query = "REPLACE INTO lost VALUES (?, ?, ?, ?)"
            self._store.execute(query, row, loss.scope, loss.cause, is_due)

    def host_stopped(self, scope: str) -> None:
        """The requests that failed before their host was given up were not at fault either."""
        self._stopped.add(scope)
        query = "UPDATE lost SET is_due = 1 WHERE scope = ? AND cause != 'crash'"
        self._store.execute(query, scope)

    def count(self) -> int:
        return int(self._store.one("SELECT count(*) FROM lost"))

    def causes_not_due(self) -> Counter[str]:
        query = "SELECT cause, count(*) FROM lost WHERE NOT is_due GROUP BY cause"
        return Counter(dict(self._store.execute(query).fetchall()))

    def as_new(self, row: int, request: Request) -> Request:
        """Return a lost request as the spider made it, and any other request as it is."""
        if not (self._are_queued and self._store.one("SELECT 1 FROM lost WHERE id = ?", row)):
            return request
        undo_overrides(request)
        first = first_of_chain(request)
        first.meta.pop("retry_times", None)
        revisit = RedirectState(first).revisit
        end_fetch(first)
        begin_fetch(first)
        RedirectState(first).revisit = revisit
        RetryState(first).is_retry = True
        return first
