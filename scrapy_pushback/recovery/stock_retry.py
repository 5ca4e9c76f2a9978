"""The path under which Scrapy logs this class, and settings may name it."""

from scrapy_pushback.core.retries.middlewares import CooperativeRetryMiddleware

__all__ = ["CooperativeRetryMiddleware"]
