"""Tie a lost file or image to the pages whose items wanted it, so that a job can keep those."""

from __future__ import annotations

from scrapy import Request
from twisted.python.failure import Failure

from scrapy_pushback.core.ledger.endings import Loss
from scrapy_pushback.core.ledger.ledger import Ledger


class FailedFiles:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # A media pipeline remembers each result, and gives it to later items with that URL.
        self._lost: dict[str, Loss] = {}
        ledger.lost_files = self._lost

    def not_stored(self, request: Request, error: BaseException, source: object) -> None:
        if request.url not in self._lost:
            # Other errors' messages may hold a bucket's credentials, so only their class is named.
            problem = getattr(error, "strerror", None) or type(error).__name__
            reason = f"the file could not be written: {problem}"
            loss = self._lost[request.url] = Loss("storage", reason, was_unreachable=True)
            self._ledger.lose(request, loss, was_delivered=True)
        self.failed(request, source)

    def failed(self, request: Request, source: object) -> None:
        loss = self._lost.get(request.url)
        if loss is None or source is None:
            return
        result = source.value if isinstance(source, Failure) else source
        for entry in self._ledger.entries.values():
            if entry.result is result and not (entry.loss and entry.loss.was_unreachable):
                entry.loss = loss
