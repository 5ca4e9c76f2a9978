"""Middlewares of the kinds that projects write for themselves. None knows of this package."""

import asyncio
import time

from scrapy.downloadermiddlewares.retry import RetryMiddleware, get_retry_request
from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError

OWN_RETRIES = 4


def counted_copy(request, **meta):
    """Retry by a count of the project's own. Return None when that has run out."""
    tries = request.meta.get("tries", 0)
    if tries >= OWN_RETRIES:
        return None
    return request.replace(dont_filter=True, meta={**request.meta, "tries": tries + 1, **meta})


class PlainRetry(RetryMiddleware):
    """A subclass that changes nothing."""


class SleepAfter429(RetryMiddleware):
    """The usual recipe for a 429, which stops the whole process for a while."""

    def process_response(self, request, response):
        if response.status != 429:
            return super().process_response(request, response)
        time.sleep(2)
        return get_retry_request(request, spider=self.crawler.spider, reason="429") or response


class RetryCaptchas(RetryMiddleware):
    def process_response(self, request, response):
        if b"captcha" not in response.body:
            return super().process_response(request, response)
        return get_retry_request(request, spider=self.crawler.spider, reason="captcha") or response


class ResendRefusals:
    def process_response(self, request, response):
        return (response.status in {403, 429} and counted_copy(request)) or response


class ResendFailures:
    def process_exception(self, request, exception):
        return None if isinstance(exception, IgnoreRequest) else counted_copy(request)


class IgnoreForbidden:
    def process_response(self, request, response):
        if response.status == 403:
            raise IgnoreRequest("forbidden")
        return response


class CopyResponses:
    def process_response(self, request, response):
        return response.replace()


class RebuildResponses:
    """As a middleware that mends encodings does. The new response has none of the old flags."""

    def process_response(self, request, response):
        parts = {"status": response.status, "headers": response.headers, "body": response.body}
        return type(response)(response.url, **parts)


class RenewToken:
    """Holds requests up once, and then lets them all go together."""

    ready_at = None

    async def process_request(self, request):
        if self.ready_at is None and request.cb_kwargs.get("number") == 3:
            self.ready_at = time.monotonic() + 4
        if self.ready_at and (wait := self.ready_at - time.monotonic()) > 0:
            await asyncio.sleep(wait)


class WaitAsTold:
    async def process_request(self, request):
        if wait := request.meta.get("wait"):
            await asyncio.sleep(wait)


class RetryHttpErrors:
    """A spider middleware. `WaitAsTold` makes its retries wait."""

    def process_spider_exception(self, response, exception):
        if isinstance(exception, HttpError) and response.status in {403, 429, 503}:
            wait = int(response.headers.get("Retry-After", 1))
            if retry := counted_copy(response.request, wait=wait):
                return [retry]
        return None


class ReportHttpErrors:
    """A spider middleware that makes an item of each error."""

    def process_spider_exception(self, response, exception):
        if isinstance(exception, HttpError):
            return [{"error": response.request.cb_kwargs["number"]}]
        return None
