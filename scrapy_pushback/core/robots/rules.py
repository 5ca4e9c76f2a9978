"""Parse a robots.txt with ROBOTSTXT_PARSER, in memory that is in proportion to the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from scrapy.crawler import Crawler
from scrapy.robotstxt import RobotParser
from scrapy.utils.misc import build_from_crawler, load_object
from scrapy.utils.python import to_unicode

from scrapy_pushback.protocol.robots_text import Delays, Groups, count_agents

# Protego copies a group's rules for each of its agents, at about 100 bytes a copy. A file that
# could have more copies than this is parsed for one agent at a time.
_MOST_COPIES = 50_000
_AGENTS_KEPT = 4


@dataclass(slots=True)
class Rules:
    parser: RobotParser
    delays: Delays
    expires: float = 0.0
    epoch: int = 0
    """The sum of the `robots_epoch` hooks at the download. If it changes, we download again."""


class RulesParser:
    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        self._parser_class = load_object(crawler.settings["ROBOTSTXT_PARSER"])
        self._build("")  # A parser that lacks a dependency then fails now, not in mid-crawl.

    def parse(self, text: str, agent: str) -> Rules:
        """Return the rules for every agent. The work for `agent` is certain to be done now."""
        if count_agents(text) * len(text.splitlines()) <= _MOST_COPIES:
            return Rules(self._build(text), Delays(text))
        return Rules(_ParserForEachAgent(Groups(text), self._build, agent), Delays(text))

    def _build(self, text: str) -> RobotParser:
        parser: RobotParser = build_from_crawler(self._parser_class, self._crawler, text.encode())
        return parser


class _ParserForEachAgent(RobotParser):
    """Gives the real parser only the groups of the agent that is asked about."""

    def __init__(self, groups: Groups, build: Callable[[str], RobotParser], agent: str) -> None:
        self._groups = groups
        self._parser = lru_cache(_AGENTS_KEPT)(lambda name: build(groups.text_for(name)))
        self._first = self._parser_for(agent)

    @classmethod
    def from_crawler(cls, crawler: Crawler, robotstxt_body: bytes) -> Any:
        raise NotImplementedError("It wraps a ROBOTSTXT_PARSER, and can't be one.")

    def allowed(self, url: str | bytes, user_agent: str | bytes) -> bool:
        return self._parser_for(user_agent).allowed(url, user_agent)

    def crawl_delay(self, user_agent: str | bytes) -> float | None:
        return self._parser_for(user_agent).crawl_delay(user_agent)

    def __getattr__(self, name: str) -> Any:
        # A handler of the robots_parsed signal may use more of the real parser, such as its `rp`.
        return getattr(self._first, name)

    def _parser_for(self, agent: str | bytes) -> RobotParser:
        return self._parser(self._groups.name_for(to_unicode(agent, errors="replace")))
