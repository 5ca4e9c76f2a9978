from collections.abc import Iterator
from typing import Any

from scrapy import Request, Spider
from scrapy.http import Response


class BooksSpider(Spider):
    name = "books"

    def __init__(self, shop: str = "http://127.0.0.1:8000/", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start_urls = [shop]

    def parse(self, response: Response) -> Iterator[Request]:
        yield from response.follow_all(css="a.book", callback=self.parse_book)

    def parse_book(self, response: Response) -> Iterator[dict[str, str | None]]:
        yield {"url": response.url, "title": response.css("h1.title::text").get()}

    def is_blocked(self, response: Response) -> bool:
        """Optional. This shop serves its captcha with status 200, so only we can tell."""
        return bool(response.css("form#captcha"))
