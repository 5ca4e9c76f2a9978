"""The path under which Scrapy logs this class, and settings may name it."""

from scrapy_pushback.core.gate.middleware import PushbackMiddleware

__all__ = ["PushbackMiddleware"]
