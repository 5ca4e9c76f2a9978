"""Add the middleware for proxies, cookie sessions and browsers, if the crawl has any use for it."""

from __future__ import annotations

from scrapy.crawler import Crawler

from scrapy_pushback.components import MIDDLEWARES, add_component, position
from scrapy_pushback.identity.middleware import IdentityMiddleware
from scrapy_pushback.identity.settings import read_identity_settings
from scrapy_pushback.middlewares.pushback import PushbackMiddleware
from scrapy_pushback.throttle import PushbackThrottle


def install_identity(crawler: Crawler, throttle: PushbackThrottle) -> object:
    wanted = read_identity_settings(crawler.settings)
    if wanted.tiers or wanted.rotate_sessions or wanted.has_browser:
        gate = position(crawler.settings, MIDDLEWARES, PushbackMiddleware)
        add_component(crawler.settings, MIDDLEWARES, IdentityMiddleware, gate - 0.5)
    return None
