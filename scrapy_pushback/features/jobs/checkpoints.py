"""Make a run's progress last, in an order that no crash can turn into a lost item.

A commit is safe at any time, because only a checkpoint deletes requests, and it does so after
their items are in the feeds and together with the requests that they led to.

`spider.state` must not get ahead of the items either: a spider that notes an id there would skip
that item in the next run. So a changed state is only copied at first. The copy is written, with
the requests that had ended before it was made, once every callback that may have changed it has
ended too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from scrapy import Request

from scrapy_pushback.core.ledger.endings import Entry, Loss, Outcome
from scrapy_pushback.core.ledger.ledger import Ledger
from scrapy_pushback.features.jobs.feeds import Feeds
from scrapy_pushback.features.jobs.lost import LostRequests
from scrapy_pushback.features.jobs.spider_state import StoredState
from scrapy_pushback.features.jobs.store import Store


class Ended(NamedTuple):
    done: list[int]
    lost: list[tuple[int, Loss]]


class Leases:
    """The requests that have left the queue, and what the store is to do with each when it ends.

    A request has ended when its callback has returned, its items have passed the pipelines, and
    the requests that it led to are queued. Its row is then deleted, or marked as lost. The row of
    one that closing cut short is left as it is, so the next run repeats it.
    """

    def __init__(self) -> None:
        self.rows: dict[Request, int] = {}
        self._ended = Ended([], [])

    def end(self, entry: Entry) -> None:
        row = self.rows.pop(entry.request, None)
        if row is None or entry.outcome is Outcome.UNFINISHED:
            return
        if entry.loss:
            self.lose(row, entry.loss)
        else:
            self._ended.done.append(row)

    def lose(self, row: int, loss: Loss) -> None:
        self._ended.lost.append((row, loss))

    def keep_unfinished(self) -> None:
        """Have the next run repeat every request that has not ended by now."""
        self.rows.clear()

    def take_ended(self) -> Ended:
        ended, self._ended = self._ended, Ended([], [])
        return ended


class _Pending(NamedTuple):
    state: bytes | None
    """None if it has not changed."""
    ended: Ended
    waits_for: set[Entry]


class Checkpoints:
    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        lost: LostRequests,
        feeds: Feeds,
        state: StoredState | None,
    ) -> None:
        self._store = store
        self._ledger = ledger
        self.leases = Leases()
        self._lost = lost
        self._feeds = feeds
        self._state = state
        self._pending: _Pending | None = None
        self.on_commit: list[Callable[[], None]] = []
        """Each saves something more, after the feeds have been flushed."""

    def begin(self) -> None:
        if self._pending is None:
            state = self._state.dump_if_changed() if self._state else None
            entries = self._ledger.entries.values() if state else ()
            waits_for = {entry for entry in entries if entry.result is not None}
            self._pending = _Pending(state, self.leases.take_ended(), waits_for)
            if waits_for:
                return
        self.commit()

    def was_last_awaited(self, entry: Entry) -> bool:
        """Note that a request has ended. Return whether that makes it time to `commit`."""
        if self._pending is None or entry not in self._pending.waits_for:
            return False
        self._pending.waits_for.remove(entry)
        return not self._pending.waits_for

    def commit(self) -> None:
        self._feeds.flush()
        for save in self.on_commit:
            save()
        if (pending := self._pending) and not pending.waits_for:
            self._pending = None
            if pending.ended.done:
                self._store.delete(pending.ended.done)
            self._lost.add(pending.ended.lost)
            if self._state and pending.state:
                self._state.save(pending.state)
        self._store.commit()
