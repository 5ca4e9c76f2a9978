"""The path under which Scrapy logs this class, and settings may name it."""

from scrapy_pushback.core.robots.middleware import RobotsMiddleware

__all__ = ["RobotsMiddleware"]
