"""What every crawler is told. The peers' environments import this, so it needs no package."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version

IN_FLIGHT = 16
PER_HOST = 4
TARGET_CONCURRENCY = 4
START_DELAY = 1.0

CAPTCHA = b'<form id="captcha"></form>'


@dataclass(frozen=True)
class Job:
    crawler: str
    roots: list[str]
    pages: int
    """For each root."""
    captcha: bool = False
    """Tell the crawler how to recognise the captcha page."""
    queue_first: bool = False
    """Have Scrapy queue every URL before the crawl starts, as the peers always do."""
    settings: dict[str, str] = field(default_factory=dict)
    """Further Scrapy settings."""

    @classmethod
    def receive(cls) -> Job:
        return cls(**json.loads(sys.stdin.readline()))

    def paths(self) -> list[str]:
        return [f"/page/{number}" for number in range(self.pages)]

    def urls(self) -> Iterator[str]:
        paths = self.paths()
        return (root + path for root in self.roots for path in paths)


def report(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


async def wait_for_go(package: str) -> None:
    """Say that this crawl is ready. It goes when all are, so that none competes with a start-up."""
    report(version=f"{package} {version(package)}")
    if not await asyncio.to_thread(sys.stdin.readline):
        raise SystemExit("The benchmark has ended")
