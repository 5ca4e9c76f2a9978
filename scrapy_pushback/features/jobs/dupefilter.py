"""The fingerprints of the requests that a job has accepted."""

from __future__ import annotations

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.utils.datatypes import LocalCache
from scrapy.utils.request import RequestFingerprinter

from scrapy_pushback.core.ledger.endings import Entry, Outcome
from scrapy_pushback.features.jobs.store import Store

_MOST_RECENT_LINKS = 10_000
# Scrapy sets these on the links that it follows. Another key may be one that the fingerprint
# depends on, as `verbatim_url` is.
_PLAIN_META = frozenset({"depth", "rule", "link_text"})


class StoredDupeFilter(RFPDupeFilter):
    """Scrapy's filter, with its fingerprints in the store instead of in memory."""

    def __init__(self, crawler: Crawler, store: Store) -> None:
        debug = crawler.settings.getbool("DUPEFILTER_DEBUG")
        super().__init__(None, debug, fingerprinter=crawler.request_fingerprinter)
        self._store = store
        self._is_stock = type(self.fingerprinter) is RequestFingerprinter
        self._recent_links: LocalCache[str, None] = LocalCache(_MOST_RECENT_LINKS)
        self._unsaved: set[bytes] = set()
        self._unsaved_in_progress: dict[Request, bytes] = {}
        self._unsaved_done: list[bytes] = []

    def request_seen(self, request: Request) -> bool:
        # Most of a page's links are on its neighbours too, and this spares each of them a query.
        if self._is_stock and _is_plain_link(request):
            if request.url in self._recent_links:
                return True
            self._recent_links[request.url] = None
        fingerprint = self.fingerprinter.fingerprint(request)
        return fingerprint in self._unsaved or not self._store.see(fingerprint)

    def remember_for_this_run(self, request: Request) -> None:
        """Keep an unsaved request's fingerprint in memory, so that a crash forgets both."""
        fingerprint = self.fingerprinter.fingerprint(request)
        self._store.unsee(fingerprint)
        self._unsaved.add(fingerprint)

    def track(self, request: Request) -> None:
        """Watch an unsaved request that has left the queue, to see when it is done."""
        fingerprint = self.fingerprinter.fingerprint(request)
        if not request.dont_filter and fingerprint in self._unsaved:
            self._unsaved_in_progress[request] = fingerprint

    def end(self, entry: Entry) -> None:
        fingerprint = self._unsaved_in_progress.pop(entry.request, None)
        if fingerprint and not entry.loss and entry.outcome is not Outcome.UNFINISHED:
            self._unsaved_done.append(fingerprint)

    def save_done(self) -> None:
        """Store the fingerprints of the unsaved requests that are now done."""
        while self._unsaved_done:
            fingerprint = self._unsaved_done.pop()
            self._unsaved.discard(fingerprint)
            self._store.see(fingerprint)


def _is_plain_link(request: Request) -> bool:
    """Whether Scrapy's fingerprint of a request depends on its URL alone."""
    return request.method == "GET" and not request.body and _PLAIN_META.issuperset(request.meta)
