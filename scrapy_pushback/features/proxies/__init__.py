"""Recover from a block by another proxy or a new cookie session."""

from __future__ import annotations

from scrapy_pushback.adapter.components import MIDDLEWARES, add_component, position
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.middleware import PushbackMiddleware
from scrapy_pushback.features.proxies.proxy_middleware import IdentityMiddleware
from scrapy_pushback.features.proxies.proxy_settings import read_proxy_settings


def install(core: Core) -> None:
    settings = core.crawler.settings
    read_proxy_settings(settings)  # A bad list is reported before anything else is set up.
    gate = position(settings, MIDDLEWARES, PushbackMiddleware)
    add_component(settings, MIDDLEWARES, IdentityMiddleware, gate - 0.5)
