"""The path under which Scrapy logs this class, and settings may name it."""

from scrapy_pushback.core.retries.middlewares import RecoveryMiddleware

__all__ = ["RecoveryMiddleware"]
