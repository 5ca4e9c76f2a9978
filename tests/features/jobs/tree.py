"""A site whose pages link to each other, and a spider that crawls it in a process."""

import json
import sqlite3
from contextlib import closing

from tests.support.process import Run

SPIDER = """
import scrapy

class Tree(scrapy.Spider):
    name = "tree"

    async def start(self):
        for url in self.urls.split():
            yield scrapy.Request(url, dont_filter=True)

    def parse(self, response):
        self.state.setdefault("pages", set()).add(response.url)
        for path in response.text.split():
            yield response.follow(path)
        yield {"url": response.url, "padding": "x" * 300}

    def closed(self, reason):
        self.logger.info("state has %d pages", len(self.state["pages"]))
"""


def links(pages):
    """Page n links to four more, and back to the second page."""

    def respond(hit):
        number = int(hit.path[1:])
        children = range(4 * number + 1, min(4 * number + 5, pages))
        return " ".join(f"/{child}" for child in [*children, 1])

    return respond


def start(directory, urls, source=SPIDER, **settings):
    return Run(directory, urls, source, **{"JOBDIR": "job", "LOG_LEVEL": "INFO", **settings})


def edit_store(job, statement):
    with closing(sqlite3.connect(job / "pushback.sqlite3")) as store, store:
        store.execute(statement)


def lift_holds(job):
    """Stands in for waiting them out."""
    edit_store(job, "DELETE FROM paces")


def scraped(run):
    return {json.loads(line)["url"] for line in run.feed.read_text().splitlines()}
