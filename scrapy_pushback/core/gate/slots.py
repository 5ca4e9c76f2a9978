"""Take over from Scrapy's own slots, without ever being less polite than they would be."""

from __future__ import annotations

import math

from scrapy import Request

from scrapy_pushback.adapter.patches import SlotOpener
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.scopes.route import UNPACED, route_of


class ScrapySlots:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._scopes = crawl.scopes
        self._gate = gate
        self._opener = SlotOpener(crawl.crawler, self._changed)

    def open(self, request: Request, download: Download | None) -> None:
        """Keep a request that is about to reach the downloader from waiting a second time."""
        if download is None:
            if route_of(request) == UNPACED:
                self._opener.open(request)
        # If a middleware beyond the gate has chosen another slot, Scrapy keeps that one's limits.
        elif request.meta.get("download_slot") in (None, download.slot) and (
            new := self._opener.open(request, download.slot)
        ):
            # Something other than the settings may have made the slot, or given it its delay.
            limits, scope = download.pace.limits, download.route.scope
            if new.delay > limits.delay:
                self._scopes.set_slot_limits(scope, delay=new.delay)
            if 0 < new.concurrency < limits.concurrency:
                self._scopes.set_slot_limits(scope, concurrency=new.concurrency)

    def _changed(self, key: str, name: str, value: float) -> None:
        scope = self._scopes.name_of_slot(key)
        if scope and (0 if name == "delay" else 1) <= value < math.inf:
            self._scopes.set_slot_limits(scope, **{name: value})
            self._gate.review(scope)
