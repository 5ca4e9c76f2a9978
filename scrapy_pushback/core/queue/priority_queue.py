"""A scheduler priority queue that hands out only requests whose host is due.

A JOBDIR normally has its queue in the job's store. This one goes to disk only for a scheduler
or a disk queue of the user's own, and then has the layout of DownloaderAwarePriorityQueue.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.pqueues import ScrapyPriorityQueue

from scrapy_pushback.adapter.engine import slot_directory
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.queue.due_queue import DueQueue
from scrapy_pushback.core.scopes.route import Route


class DueHostQueue(DueQueue[None]):
    def __init__(
        self,
        crawler: Crawler,
        downstream_queue_cls: Any,
        key: str,
        startprios: dict[str, list[int]] | None = None,
        *,
        start_queue_cls: Any = None,
    ) -> None:
        if startprios and not isinstance(startprios, dict):
            raise ValueError(
                "JOBDIR was written with another queue. To resume it, set "
                'SCHEDULER_PRIORITY_QUEUE = "scrapy.pqueues.ScrapyPriorityQueue".'
            )
        self._crawler = crawler
        self._queue_cls = downstream_queue_cls
        self._start_queue_cls = start_queue_cls
        self._key = key
        super().__init__(Core.of(crawler), is_stored=bool(key))
        self._queues: dict[Route, ScrapyPriorityQueue] = {}
        for name, priorities in (startprios or {}).items():
            route = Route.decode(name)
            if queue := self._open(route, priorities):
                self._queues[route] = queue
                self._ready.add(route, len(queue))

    @classmethod
    def from_crawler(cls, crawler: Crawler, *args: Any, **kwargs: Any) -> DueHostQueue:
        return cls(crawler, *args, **kwargs)

    def push(self, request: Request) -> None:
        route = self._route_for(request)
        if route not in self._queues:
            self._queues[route] = self._open(route)
        self._queues[route].push(request)
        self._ready.add(route)

    def pop(self) -> Request | None:
        popped = self._pop_due()
        return popped[1] if popped else None

    def close(self) -> dict[str, list[int]]:
        return {route.encode(): queue.close() for route, queue in self._queues.items()}

    def _take(self, route: Route, *, is_last: bool) -> tuple[None, Request | None]:
        request = self._queues[route].pop()
        if is_last:
            self._close(route)
        return None, request

    def _move(self, key: None, request: Request) -> None:
        self.push(request)

    def _open(self, route: Route, priorities: Iterable[int] = ()) -> ScrapyPriorityQueue:
        return ScrapyPriorityQueue(
            self._crawler,
            self._queue_cls,
            f"{self._key}/{slot_directory(route.encode())}",
            priorities,
            start_queue_cls=self._start_queue_cls,
        )

    def _close(self, route: Route) -> None:
        queue = self._queues.pop(route)
        queue.close()
        if self._key:
            with suppress(OSError):
                Path(queue.key).rmdir()
