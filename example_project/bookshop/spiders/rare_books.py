"""Plain requests first, and a browser only for the pages that refuse them.

Needs the `playwright` extra, and either Chromium on PATH or `playwright install chromium`.
"""

import shutil
from collections.abc import Iterator
from typing import Any

from scrapy import Request, Spider
from scrapy.http import Response

HANDLER = "scrapy_playwright.handler.ScrapyPlaywrightDownloadHandler"


class RareBooksSpider(Spider):
    name = "rare_books"
    custom_settings = {
        "DOWNLOAD_HANDLERS": {"http": HANDLER, "https": HANDLER},
        "PLAYWRIGHT_LAUNCH_OPTIONS": {"executable_path": shutil.which("chromium")},
    }

    def __init__(self, shop: str = "http://127.0.0.1:8000/", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start_urls = [f"{shop}{path}" for path in ("book/1", "rare/1", "rare/2")]

    def parse(self, response: Response) -> Iterator[dict[str, object]]:
        title = response.css("h1.title::text").get()
        yield {"title": title, "browser": "playwright" in response.flags}

    def is_blocked(self, response: Response) -> bool:
        return bool(response.css("#needs-javascript, form#captcha"))

    def retry_blocked_request(self, request: Request, response: Response) -> Request:
        if response.css("#needs-javascript"):
            request.meta["playwright"] = True
        return request
