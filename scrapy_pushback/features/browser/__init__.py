"""Requests that scrapy-playwright downloads: their contexts, navigations and pages."""

from __future__ import annotations

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.features.browser.browser_downloads import BrowserDownloads


def install(core: Core) -> object:
    return BrowserDownloads(core)
