"""The path under which Scrapy logs these classes, and settings may name them."""

from scrapy_pushback.core.retries.middlewares import BlockedMiddleware, RecoveryMiddleware

__all__ = ["BlockedMiddleware", "RecoveryMiddleware"]
