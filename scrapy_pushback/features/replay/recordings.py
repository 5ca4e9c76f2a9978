"""Keep notes on the live download with each cached response, and use them in a replay."""

from __future__ import annotations

import json
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.exceptions import IgnoreRequest, NotConfigured
from scrapy.http import Response
from scrapy.settings import BaseSettings
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.misc import load_object

from scrapy_pushback.adapter.engine import slot_key
from scrapy_pushback.adapter.meta_keys import is_excluded_from_cache
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.request.redirects import first_of_chain
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.retries.refusals import refusal_in
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.masking import mask_url
from scrapy_pushback.protocol.verdict import Verdict

USERS_STORAGE = "_PUSHBACK_RECORDINGS_STORAGE"
"""The setting to which the user's HTTPCACHE_STORAGE moves, once ours has taken its place."""
_LOCAL_SCHEMES = {"data", "file"}
# The notes are a stored format. They are JSON in a header, which every cache storage keeps.
_NOTES_HEADER = b"X-Pushback-Replay"
_NOTES_VERSION = 1
_RECORDED_META = ("download_latency", "pushback_latency", "retry_times")


class NotRecorded(IgnoreRequest):
    """`PUSHBACK_REPLAY` is "offline", and there is no recording. The message says why."""

    # Scrapy puts the path of an exception's class in the key of a stat.
    __module__ = "scrapy_pushback.replay"


class Recordings:
    """A cache storage around the user's, which keeps notes with each response."""

    def __init__(self, settings: BaseSettings) -> None:
        try:
            self._storage = load_object(settings[USERS_STORAGE])(settings)
        except NotConfigured as error:  # Scrapy would go on without a cache, and record nothing.
            raise ValueError(
                f"PUSHBACK_REPLAY needs its HTTPCACHE_STORAGE, which is not configured: {error}"
            ) from error
        self._is_offline = str(settings["PUSHBACK_REPLAY"]).lower() == "offline"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def store_response(self, spider: Spider, request: Request, response: Response) -> None:
        meta = {key: request.meta[key] for key in _RECORDED_META if key in request.meta}
        self._store(spider, request, response, meta=meta)

    def retrieve_response(self, spider: Spider, request: Request) -> Response | None:
        response: Response | None = self._storage.retrieve_response(spider, request)
        if response is None:
            return None
        request.meta.pop("cache_timestamp", None)
        notes = _take_notes(response)
        meta = notes.get("meta", {})
        # A retry asks for a better answer than the one that an earlier attempt got.
        is_later = request.meta.get("retry_times", 0) > meta.get("retry_times", 0)
        if notes.get("is_void") or (is_later and not self._is_offline):
            return None
        request.meta.update({"download_latency": 0.0, **meta})
        state = FetchState(request)
        state.latency = meta.get("pushback_latency", 0.0)
        if request.meta.get("download_slot") is None:
            state.auto_slot = request.meta["download_slot"] = slot_key(spider.crawler, request)
        return response

    def invalidate_redirect(self, spider: Spider, request: Request) -> None:
        """Mark a recorded redirect as missing, since a cache storage has no way to delete."""
        response = self._storage.retrieve_response(spider, request)
        if response is not None and 300 <= response.status < 400:
            self._store(spider, request, response, is_void=True)

    def _store(self, spider: Spider, request: Request, response: Response, **notes: object) -> None:
        noted = response.copy()
        noted.headers[_NOTES_HEADER] = json.dumps({"version": _NOTES_VERSION, **notes})
        self._storage.store_response(spider, request, noted)


def _take_notes(response: Response) -> dict[str, Any]:
    """A cache that was filled without replay has no notes, and is replayed all the same."""
    text = response.headers.get(_NOTES_HEADER)
    response.headers.pop(_NOTES_HEADER, None)
    try:
        notes = json.loads(text or b"{}")
    except ValueError:
        return {}
    return notes if isinstance(notes, dict) and notes.get("version") == _NOTES_VERSION else {}


class ReplayMiddleware:
    """Sits between the cache and the gate, so only the cache's misses come this far."""

    released_path = "scrapy_pushback.replay.ReplayMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        core = Core.of(crawler)
        self._decisions = core.decisions
        self._is_offline = core.traits.is_offline

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> ReplayMiddleware:
        return cls(crawler)

    def process_request(self, request: Request) -> None:
        if not self._is_offline or urlparse_cached(request).scheme in _LOCAL_SCHEMES:
            return
        if is_excluded_from_cache(request):
            reason = "it is excluded from the cache, and PUSHBACK_REPLAY is 'offline'"
        else:
            reason = "it was never recorded. Run once with PUSHBACK_REPLAY = 'auto'"
        reason = f"{mask_url(request.url)} can't be replayed: {reason}"
        if not FetchState(request).is_robots:
            step = Step(Action.DROP, "not_recorded", reason)
            self._decisions.record(route_of(request).scope, step, request)
        raise NotRecorded(reason)

    def process_response(self, request: Request, response: Response) -> Response:
        visited = request.meta.get("redirect_urls")
        refusal = visited and refusal_in(request, response)
        if visited and refusal and refusal["verdict"] == Verdict.BLOCKED:
            # The redirects that led here were recorded before they were known to be a block.
            cache = self._crawler.get_downloader_middleware(HttpCacheMiddleware)
            assert cache
            for hop in [first_of_chain(request), *(request.replace(url=u) for u in visited[1:])]:
                cache.storage.invalidate_redirect(self._crawler.spider, hop)
        return response
