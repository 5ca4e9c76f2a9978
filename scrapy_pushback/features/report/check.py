"""Take one URL as far as the robots.txt middleware of a real crawl, and say what it found."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response
from scrapy.settings import BaseSettings, Settings, default_settings
from twisted.python.failure import Failure

from scrapy_pushback.adapter.components import MIDDLEWARES, add_component, override, position
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import DEFAULTS
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.robots.middleware import RobotsMiddleware
from scrapy_pushback.core.scopes.names import kind_of, subject_of
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.decisions import Decision
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.features.report.hints import setting_behind
from scrapy_pushback.features.report.words import joined, pace_words, rate_words
from scrapy_pushback.pacing.stops import stop_of
from scrapy_pushback.protocol.masking import mask_url
from scrapy_pushback.protocol.robots_text import Delays, clean
from scrapy_pushback.signals import decision_made

# A check only downloads. These settings name the other parts of a crawl, any of which may write a
# file, post an alert or register a job.
_EMPTIED = (
    "ADDONS",
    "EXTENSIONS",
    "EXTENSIONS_BASE",
    "FEEDS",
    "ITEM_PIPELINES",
    "ITEM_PIPELINES_BASE",
    "SPIDER_MIDDLEWARES",
    "SPIDER_MIDDLEWARES_BASE",
)
_RESET = (
    "DUPEFILTER_CLASS",
    "FEED_URI",
    "HTTPCACHE_ENABLED",
    "ITEM_PROCESSOR",
    "JOBDIR",
    "LOG_FORMATTER",
    "PUSHBACK_ENABLED",
    "PUSHBACK_LOG",
    "PUSHBACK_METRICS_PORT",
    "PUSHBACK_OBSERVE",
    "PUSHBACK_REDIS_URL",
    "PUSHBACK_REPLAY",
    "PUSHBACK_RETRY_LOST",
    "PUSHBACK_STATE",
    "SCHEDULER",
    "SCHEDULER_MEMORY_QUEUE",
    "SCHEDULER_PRIORITY_QUEUE",
    "SCHEDULER_START_MEMORY_QUEUE",
    "STATS_CLASS",
)


def settings_for_check(settings: Settings, spider: type[Spider]) -> Settings:
    """Return the settings of a crawl by `spider`, without any part that doesn't download."""
    # Add-ons may choose the download handler or a proxy, so their settings count. They are given
    # a crawler that never starts, so that no signal reaches them.
    crawler = Crawler(spider, settings)
    settings = crawler.settings
    crawler.addons.load_settings(settings)
    for name in _EMPTIED:
        override(settings, name, {})
    for name in _RESET:
        override(settings, name, DEFAULTS.get(name, getattr(default_settings, name, None)))
    override(settings, "EXTENSIONS", {"scrapy_pushback.PushbackThrottle": 0})
    places = (position(settings, MIDDLEWARES, c) for c in (RobotsMiddleware, RobotsTxtMiddleware))
    robots = next((place for place in places if place is not None), 100)
    add_component(settings, MIDDLEWARES, StopAfterRobots, robots + 0.5)
    return settings


class _Allowed(IgnoreRequest):
    pass


class StopAfterRobots:
    """Keeps the page from being sent, and a failing robots.txt from being tried again."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> StopAfterRobots:
        return cls(crawler)

    @property
    def _check(self) -> Check:
        assert isinstance(self._crawler.spider, Check)
        return self._crawler.spider

    def process_request(self, request: Request) -> None:
        if request.errback == self._check.conclude:
            raise _Allowed
        if problem := self._check.problem:
            raise HostUnavailable(route_of(request).host, "robots_unavailable", problem)

    def process_response(self, request: Request, response: Response) -> Response:
        if FetchState(request).is_robots:
            self._check.robots = response
        return response


class Check(Spider):
    """A spider that stands in for the project's, and runs none of its code."""

    name = "pushback-check"
    project_spider: type[Spider] = Spider
    is_obeyed = True
    url: str
    robots: Response | None = None
    is_allowed: bool | None = None
    problem: str | None = None

    @classmethod
    def standing_in_for(cls, spider: type[Spider]) -> type[Check]:
        names = ("download_delay", "user_agent")
        attributes = {name: getattr(spider, name) for name in names if hasattr(spider, name)}
        return type(cls.__name__, (cls,), {"project_spider": spider, **attributes})

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        cls.is_obeyed = settings.getbool("ROBOTSTXT_OBEY")
        # Scrapy applies the process's settings once more, so this one needs a higher priority.
        settings.set("ROBOTSTXT_OBEY", True, (settings.getpriority("ROBOTSTXT_OBEY") or 0) + 1)

    async def start(self) -> AsyncIterator[Any]:
        self.crawler.signals.connect(self._decided, decision_made)
        yield Request(self.url, errback=self.conclude, dont_filter=True)

    def _decided(self, decision: Decision) -> None:
        if decision.cause == "robots_forbidden":
            self.is_allowed = False
        elif decision.cause == "robots_unavailable":
            self.problem = self.problem or decision.reason

    def conclude(self, failure: Failure) -> None:
        if isinstance(failure.value, _Allowed):
            self.is_allowed = True
        elif self.is_allowed is None:
            self.problem = self.problem or str(failure.value) or type(failure.value).__name__

    def findings(self) -> Iterator[tuple[str, str]]:
        settings = self.crawler.settings
        agent = settings["ROBOTSTXT_USER_AGENT"] or settings["USER_AGENT"] or ""
        yield "URL", mask_url(self.url)
        if self.project_spider is not Spider:
            yield "Spider", self.project_spider.name
        yield "User agent", agent
        if self.is_allowed is None:
            yield "Allowed", f"unknown: {self.problem or 'the check did not finish'}"
            return
        is_found = self.robots is not None and 200 <= self.robots.status < 300
        text = clean(self.robots.body) if self.robots and is_found else ""
        if self.robots is None:
            yield "robots.txt", "not read: a middleware or a setting of the project prevents it"
        else:
            rules = "" if text.strip() else ", no rules"
            yield "robots.txt", f"{mask_url(self.robots.url)} (HTTP {self.robots.status}{rules})"
        yield "Allowed", "yes" if self.is_allowed else "no, robots.txt forbids it"
        yield from self._floor(text, agent)
        yield from self._other_scopes()

    def _other_scopes(self) -> Iterator[tuple[str, str]]:
        core = Core.of(self.crawler)
        for name in core.router.route(Request(self.url)).extras:
            if rates := kind_of(name) == "limit" and core.scopes.stated.rates[subject_of(name)]:
                words = joined([rate_words(*rate) for rate in rates])
                yield "Scope", f"{name}: at most {words}, from PUSHBACK_LIMITS"
            else:
                yield "Scope", name

    def _floor(self, text: str, agent: str) -> Iterator[tuple[str, str]]:
        core = Core.of(self.crawler)
        host = route_of(Request(self.url)).host
        pace = core.scopes[host]
        robots = (pace.robots_delay, f"robots.txt{_delay_line(text, agent, pace.robots_delay)}")
        fixed = (pace.limits.delay, setting_behind("fixed_delay", host, pace.limits, core.config))
        robots_binds = self.is_obeyed and robots[0] >= fixed[0]
        (floor, source), other = (robots, fixed) if robots_binds else (fixed, robots)
        if floor:
            yield "Floor", f"{floor:g} s between requests ({pace_words(floor)}), from {source}"
        else:
            yield "Floor", "none: the pace follows the host's latency and refusals"
        if other[0]:
            yield "Not binding", f"{other[0]:g} s, from {other[1]}"
        if not self.is_obeyed:
            yield "Note", "ROBOTSTXT_OBEY is off, so a crawl ignores robots.txt"
        elif stop := stop_of(pace, clock.now()):
            yield "Note", f"a crawl would stop this host: {stop.reason}"


def _delay_line(text: str, agent: str, delay: float) -> str:
    """Describe the line of robots.txt that gave `delay`.

    The parser keeps no line numbers. So each line that states this delay is rewritten to state
    its own number, and the delay that the parser then picks is the number of the line.
    """
    lines = text.splitlines()
    numbered = list(lines)
    for index, line in enumerate(lines):
        if line.lstrip().lower().startswith(("crawl", "request")):
            is_candidate = Delays(f"User-agent: *\n{line}").for_agent(agent) == delay
            numbered[index] = f"Crawl-delay: {index + 1 if is_candidate else 0}"
    found = int(Delays("\n".join(numbered)).for_agent(agent))
    return f", line {found}: {lines[found - 1].strip()[:80]}" if 0 < found <= len(lines) else ""
