"""A shop whose pages load images and a price, and the requests that a spider makes of it."""

import pytest
from scrapy import Request

from tests.support.site import Reply

PageMethod = pytest.importorskip("scrapy_playwright.page").PageMethod

NO_ICON = '<link rel="icon" href="data:,">'


def page(number, images=0, calls=(), image_host=""):
    pictures = "".join(f'<img src="{image_host}/images/{number}-{n}.png">' for n in range(images))
    others = "".join(f"fetch('{path}');" for path in calls)
    return f"""{NO_ICON}<h1>Product</h1>{pictures}<script>{others}
        fetch('/api/price/{number}').then(async answer => {{
            const html = `<p id=price>${{await answer.text()}}</p>`;
            if (answer.ok) document.body.insertAdjacentHTML('beforeend', html);
        }});
    </script>"""


def shop(override=lambda hit: None, **contents):
    def respond(hit):
        if (reply := override(hit)) is not None:
            return reply
        if hit.path.startswith("/api/price/"):
            return Reply(body=f"${hit.path.rpartition('/')[2]}")
        return page(hit.path[1:], **contents) if is_page(hit) else Reply(body=b"")

    return respond


def is_page(hit):
    return hit.path[1:].isdigit()


def visits(urls, selector="#price", timeout=30_000, **meta):
    methods = [PageMethod("wait_for_selector", selector, timeout=timeout)] if selector else []
    meta |= {"playwright": True, "playwright_page_methods": methods}
    return [Request(url, meta=meta) for url in urls]


def prices(spider):
    return {
        each.url.rpartition("/")[2]: each.css("#price::text").get() for each in spider.responses
    }


def all_prices(count):
    return {str(number): f"${number}" for number in range(count)}
