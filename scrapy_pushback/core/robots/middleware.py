"""Obey robots.txt: send nothing that it disallows, and make its delay the host's floor."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import IgnoreRequest, NotConfigured
from scrapy.http.request import NO_CALLBACK
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.python import to_unicode
from twisted.internet.defer import Deferred

from scrapy_pushback.adapter import runtime
from scrapy_pushback.adapter.contract import FORBIDDEN_BY_ROBOTS
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.queue.parking import Closing
from scrapy_pushback.core.request.state import Field, RequestState
from scrapy_pushback.core.robots.fetcher import RETRY_FOR, RobotsFetcher
from scrapy_pushback.core.robots.rules import Rules, RulesParser
from scrapy_pushback.core.scopes.route import UNPACED, WEB_SCHEMES, port_of, route_of
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.robots_text import clean

LIFETIME = 24 * 3600.0
REFRESH_RETRY = 600.0
"""Seconds for which an old copy stays in force after the file could not be read again."""
# Longer files are parsed in a thread, so as not to stall the event loop.
_PARSED_INLINE = 16 * 1024
_UNREADABLE_LINES_SHOWN = 3
# While a file fails, the queue looks past this many of its requests for one to another port.
_LOOKED_PAST = 8


@dataclass(slots=True)
class _Origin:
    """One scheme and port of a host. Each has a robots.txt of its own."""

    rules: Rules | None = None
    delay: float = 0.0
    agent: str | None = None
    """The last user agent whose delay was looked up in the rules."""
    waiters: dict[Deferred[Rules], Request] | None = None
    """The requests that wait for the file. It is None unless the file is being fetched."""
    is_retrying: bool = False
    failure: HostUnavailable | None = None
    failed_at: float = 0.0


class _RobotsState(RequestState):
    __slots__ = ()

    queued_after_failure = Field[float | None]("after_robots_failure", None)
    """When its robots.txt had last failed, if the request was queued after that."""


class RobotsMiddleware:
    released_path = "scrapy_pushback.middlewares.robots.RobotsMiddleware"

    def __init__(self, crawler: Crawler) -> None:
        core = Core.of(crawler)
        if not crawler.settings.getbool("ROBOTSTXT_OBEY"):
            raise NotConfigured
        self._crawler = crawler
        self._scopes = core.scopes
        self._parking = core.parking
        self._decisions = core.decisions
        self._hooks = core.hooks
        self._agent: str | None = crawler.settings["ROBOTSTXT_USER_AGENT"]
        self._default_agent = to_unicode(crawler.settings["USER_AGENT"] or "", errors="replace")
        self._parser = RulesParser(crawler)
        self._fetcher = RobotsFetcher(core)
        self._origins: dict[str, dict[str, _Origin]] = {}
        core.hooks.forgotten.append(lambda host: self._origins.pop(host, None))

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> RobotsMiddleware:
        return cls(crawler)

    async def process_request(self, request: Request) -> None:
        route = route_of(request)
        if route == UNPACED or request.meta.get("dont_obey_robotstxt"):
            return
        origins, name = self._origins.setdefault(route.host, {}), _origin_of(request)
        origin = origins.get(name) or origins.setdefault(name, _Origin())
        rules = origin.rules if origin.rules and origin.rules.expires >= clock.now() else None
        while rules is None or rules.epoch != self._epoch(route.host):
            rules = await self._wait_for_rules(origin, request)

        agent = self._agent_of(request)
        if agent != origin.agent:
            origin.agent, origin.delay = agent, max(origin.delay, rules.delays.for_agent(agent))
            self._scopes[route.host].set_robots_delay(max(each.delay for each in origins.values()))
        is_allowed = rules.parser.allowed(request.url, agent)
        if not name.startswith(WEB_SCHEMES):
            is_allowed = is_allowed and _web_site_allows(request, agent, origins)
        if not is_allowed:
            assert self._crawler.stats
            self._crawler.stats.inc_value("robotstxt/forbidden")
            step = Step(Action.DROP, "robots_forbidden", FORBIDDEN_BY_ROBOTS)
            self._decisions.record(route.host, step, request)
            raise IgnoreRequest(step.reason)

    def _agent_of(self, request: Request) -> str:
        if self._agent or not (headers := request.headers):
            return self._agent or self._default_agent
        return to_unicode(headers.get(b"User-Agent") or self._default_agent, errors="replace")

    def _epoch(self, host: str) -> int:
        hooks = self._hooks.robots_epoch
        return sum(hook(host) for hook in hooks) if hooks else 0

    async def _wait_for_rules(self, origin: _Origin, request: Request) -> Rules:
        self._parking.check_open(request)
        if origin.failure and _was_waiting_in_scheduler(request, origin):
            raise HostUnavailable(*origin.failure.args)
        if origin.waiters is not None:
            waiter: Deferred[Rules] = Deferred()
            origin.waiters[waiter] = request
            if origin.is_retrying:
                self._let_other_ports_pass(origin, request)
            return await self._parking.wait(request, waiter)

        waiters: dict[Deferred[Rules], Request] = {}
        origin.waiters = waiters
        outcome: Rules | BaseException = Closing()
        try:
            outcome = await self._read_rules(origin, request)
        except Exception as error:
            outcome = self._note_failure(origin, error)
        finally:
            origin.waiters, origin.is_retrying = None, False
            for waiter in waiters:
                if not waiter.called:
                    fire = waiter.callback if isinstance(outcome, Rules) else waiter.errback
                    fire(outcome)  # type: ignore[arg-type]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _read_rules(self, origin: _Origin, request: Request) -> Rules:
        epoch = self._epoch(route_of(request).host)
        if origin.rules is None or origin.rules.epoch != epoch:
            body = await self._fetcher.fetch(request, lambda: self._retrying(origin, request))
        elif (body := await self._fetcher.refresh(request, REFRESH_RETRY)) is None:
            # RFC 9309, section 2.4, lets a copy outlive its day while the file is unreachable.
            origin.rules.expires = clock.now() + REFRESH_RETRY
            return origin.rules
        rules = await self._parse(body or b"", request)
        rules.expires = clock.now() + (REFRESH_RETRY if body is None else LIFETIME)
        rules.epoch = epoch
        origin.rules, origin.delay, origin.agent, origin.failure = rules, 0.0, None, None
        return rules

    async def _parse(self, body: bytes, request: Request) -> Rules:
        def parse() -> Rules:
            return self._parser.parse(clean(body), self._agent_of(request))

        rules = parse() if len(body) <= _PARSED_INLINE else await runtime.run_in_thread(parse)
        for number, line in rules.delays.unreadable[:_UNREADABLE_LINES_SHOWN]:
            message = "Ignoring line %d of the robots.txt of %s, which names no delay: %.80r"
            self._decisions.say(logging.WARNING, message, number, route_of(request).host, line)
        await self._crawler.signals.send_catch_log_async(
            runtime.robots_parsed, robotparser=rules.parser, request=request
        )
        return rules

    def _retrying(self, origin: _Origin, request: Request) -> None:
        if not origin.is_retrying:
            origin.is_retrying = True
            for waiting in [request, *(origin.waiters or {}).values()]:
                self._let_other_ports_pass(origin, waiting)

    def _let_other_ports_pass(self, origin: _Origin, request: Request) -> None:
        """Give up the request's place in its host's queue, while its robots.txt is retried.

        Only a few do so unless another port works, or a dead host's whole queue would be parked.
        """
        others = self._origins.get(route_of(request).host, {}).values()
        if len(origin.waiters or ()) < _LOOKED_PAST or any(other.rules for other in others):
            self._parking.end_turn(request)

    def _note_failure(self, origin: _Origin, error: Exception) -> BaseException:
        if not isinstance(error, HostUnavailable):
            return error
        if error.cause == "closing":
            return Closing()
        if error.cause == "robots_unavailable":
            origin.failure, origin.failed_at = error, clock.now()
            self._crawler.signals.connect(self._request_scheduled, signals.request_scheduled)
            self._decisions.record(error.host, Step(Action.STOP, error.cause, error.reason))
        return error

    def _request_scheduled(self, request: Request) -> None:
        origin = self._origins.get(route_of(request).host, {}).get(_origin_of(request))
        if origin and origin.failure:
            _RobotsState(request).queued_after_failure = origin.failed_at


def _was_waiting_in_scheduler(request: Request, origin: _Origin) -> bool:
    """Whether a request was queued before its robots.txt failed. Only later ones try again."""
    return (
        request.callback is not NO_CALLBACK
        and _RobotsState(request).queued_after_failure != origin.failed_at
        and clock.now() - origin.failed_at < 2 * RETRY_FOR
    )


def _web_site_allows(request: Request, agent: str, origins: dict[str, _Origin]) -> bool:
    """As in stock Scrapy, a web site's rules also cover its host's files, such as those on FTP."""
    files = (each.rules for name, each in origins.items() if name.startswith(WEB_SCHEMES))
    return all(rules.parser.allowed(request.url, agent) for rules in files if rules)


def _origin_of(request: Request) -> str:
    """Return the scheme and port alone, so that every spelling of a host shares one file."""
    url, port = urlparse_cached(request), port_of(request)
    return f"{url.scheme}:{port}" if port else url.netloc
