"""The queue in the store. Like `DueHostQueue`, it hands out only requests whose host is due."""

from __future__ import annotations

from typing import NamedTuple

from scrapy import Request, squeues
from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.queue.due_queue import DueQueue
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.features.jobs.lost import LostRequests
from scrapy_pushback.features.jobs.serialization import dump_request, load_request
from scrapy_pushback.features.jobs.store import Store


class QueueOrder(NamedTuple):
    """What Scrapy's disk queue settings say about requests of equal priority."""

    is_fifo: bool
    start_is_fifo: bool | None
    """None if start requests have no queue of their own."""

    def is_start(self, request: Request) -> bool:
        return self.start_is_fifo is not None and bool(request.meta.get("is_start_request"))


def read_order(settings: BaseSettings) -> QueueOrder | None:
    """Return None if a disk queue is the user's own, with an order that only it knows."""
    stock = {cls: name for name, cls in vars(squeues).items() if isinstance(cls, type)}
    paths = (settings["SCHEDULER_DISK_QUEUE"], settings["SCHEDULER_START_DISK_QUEUE"])
    usual, start = (stock.get(load_object(path)) if path else "" for path in paths)
    if usual is None or start is None:
        return None
    return QueueOrder("Fifo" in usual, "Fifo" in start if start else None)


class Unreadable(Exception):
    """A stored request can't be built again. It stays in the store."""


class Filed(NamedTuple):
    row: int
    route: Route


class StoredQueue(DueQueue[int]):
    """Each request's key is its row."""

    def __init__(self, core: Core, store: Store, lost: LostRequests, order: QueueOrder) -> None:
        super().__init__(core, is_stored=True)
        self._spider = core.crawler.spider
        self._store = store
        self._lost = lost
        self._order = order
        for route, count in store.count_waiting().items():
            self._ready.add(route, count)

    def file(self, request: Request) -> Filed:
        """Store a request, or raise ValueError. Follow with `admit`, or delete the row."""
        route, is_start = self._route_for(request), self._order.is_start(request)
        data = dump_request(request, self._spider)  # Routing may have changed its meta.
        is_fifo = bool(self._order.start_is_fifo) if is_start else self._order.is_fifo
        row = self._store.push(route, request.priority, data, is_start=is_start, is_fifo=is_fifo)
        return Filed(row, route)

    def admit(self, filed: Filed) -> None:
        self._ready.add(filed.route)

    def pop(self) -> tuple[int, Request] | None:
        return self._pop_due()

    def _take(self, route: Route, *, is_last: bool) -> tuple[int, Request]:
        row, data = self._store.take(route)
        try:
            return row, self._lost.as_new(row, load_request(data, self._spider))
        except Exception as error:
            raise Unreadable(f"{type(error).__name__}: {error}") from error

    def _move(self, key: int, request: Request) -> None:
        self.admit(self.file(request))
        self._store.delete([key])
