"""Keep Scrapy's HTTP cache from standing between a failed page and its retry.

A refusal, or an answer that counts as a loss, is not stored. A retry is not answered from
the cache, and its answer replaces the copy that failed.
"""

from __future__ import annotations

from functools import cached_property

from scrapy import Request
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.http import Response

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.core.retries.policy import RetryPolicy
from scrapy_pushback.core.retries.state import RetryState
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict


class HttpCache:
    def __init__(self, crawl: Crawl, policy: RetryPolicy) -> None:
        self._crawler = crawl.crawler
        self._policy = policy
        self._traits = crawl.traits

    @cached_property
    def _middleware(self) -> HttpCacheMiddleware | None:
        return self._crawler.get_downloader_middleware(HttpCacheMiddleware)

    def will_answer(self, request: Request) -> bool:
        """Whether a request will not reach the network, and so need not wait for its host."""
        if self._middleware is None:
            return False
        if self._traits.is_offline:
            return True
        cache = self._cache_for(request)
        if cache is None or self._skips_copy(request, cache):
            return False
        try:
            # The storage writes to `meta`, so it is given a copy.
            response = cache.storage.retrieve_response(self._crawler.spider, request.copy())
        except Exception:
            return False  # The cache middleware will meet the same fault, and report it.
        if response is None:
            return cache.ignore_missing
        return bool(cache.policy.is_cached_response_fresh(response, request.copy()))

    def skip_copy_if_retry(self, request: Request) -> None:
        """Hide a retry from the cache. The gate undoes that, so that its answer is stored."""
        if (cache := self._cache_for(request)) and self._skips_copy(request, cache):
            override_meta(request, dont_cache=True)

    def answered(
        self, request: Request, response: Response, answer: Answer, *, is_refusal: bool
    ) -> None:
        """Call with each downloaded response, before the cache sees it."""
        if self._middleware is None:
            return
        if response.status != 304:
            drop_validators(request)
        is_failure = (
            answer.verdict in {*REFUSALS, Verdict.PROXY_FAULT}
            or is_refusal
            or self._policy.is_loss(request, response.status)
        )
        # The RFC 2616 policy answers a server error with its stale copy, and may still do so.
        has_stand_in = response.status >= 500 and "cached_response" in request.meta
        if is_failure and (answer.verdict is Verdict.BLOCKED or not has_stand_in):
            request.meta.pop("cached_response", None)
            override_meta(request, dont_cache=True)

    def _cache_for(self, request: Request) -> HttpCacheMiddleware | None:
        cache = self._middleware
        if cache is None or request.meta.get("dont_cache"):
            return None
        return cache if cache.policy.should_cache_request(request) else None

    def _skips_copy(self, request: Request, cache: HttpCacheMiddleware) -> bool:
        # With HTTPCACHE_IGNORE_MISSING, the user wants nothing downloaded at all.
        may_use_cache = cache.ignore_missing or self._traits.cache_knows_retries
        return RetryState(request).is_retry and not may_use_cache


def drop_validators(request: Request) -> None:
    """Remove the cache's conditions from a request, or its retry could be answered a bare 304."""
    if "cached_response" in request.meta:
        request.headers.pop(b"If-None-Match", None)
        request.headers.pop(b"If-Modified-Since", None)
