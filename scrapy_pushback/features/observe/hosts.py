"""What each host was sent and how it answered, in a bounded amount of memory."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.scopes.registry import MAX_IDLE_SCOPES
from scrapy_pushback.features.observe.traffic import Traffic
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

# Timers and clocks are not exact, so a request counts as early only by more than these seconds.
_SLACK = 0.01
# So many pages that are refused in a row are the host's doing, and not each page's own.
_LONG_RUN = 6
_MOST_WAITS = 1000


@dataclass(slots=True)
class NamedWaits:
    """The waits that a host named with Retry-After, and how the crawl kept them."""

    named: int = 0
    ignored: int = 0
    longest: float = 0.0
    early: int = 0
    """The requests that were sent during one of them."""
    held_until: float = 0.0
    unchecked: list[float] = field(default_factory=list)
    """The end of each wait for the whole host that was named since the last request."""
    of_urls: dict[str, float] = field(default_factory=dict)
    """The end of each wait that is meant for one URL alone."""

    def add(self, url: str, answer: Answer, now: float) -> None:
        seconds = answer.retry_after or 0.0
        self.named, self.longest = self.named + 1, max(self.longest, seconds)
        end = now + seconds - _SLACK
        if answer.is_client_wide:
            self.held_until = max(self.held_until, end)
            self.unchecked.append(end)
        else:
            self.of_urls[url] = end
            if len(self.of_urls) > _MOST_WAITS:
                del self.of_urls[next(iter(self.of_urls))]

    def sent(self, url: str, now: float) -> None:
        own = self.of_urls.pop(url, 0.0)
        self.ignored += sum(now < end for end in (*self.unchecked, own))
        self.early += now < max(self.held_until, own)
        self.unchecked.clear()


@dataclass(slots=True)
class Host:
    name: str
    downloads: int = 0
    open: int = 0
    last_send: float = -math.inf
    served_at: float = -math.inf
    """When the latest page was served."""
    refusals: Counter[str] = field(default_factory=Counter)
    """By cause, those of bad pages too."""
    answers: dict[str, Answer] = field(default_factory=dict)
    """The latest refusal of each cause."""
    run: int = 0
    """The first attempts that were refused since a page was served."""
    in_runs: frozenset[str] = frozenset()
    """The causes that have come in a long run."""
    traffic: Traffic = field(default_factory=Traffic)
    waits: NamedWaits | None = None
    robots_delay: float = 0.0
    too_soon: int = 0
    """The requests that followed the one before by less than that delay."""
    block_pages: int = 0
    """The refusals that reached a callback as if they were the page."""
    block_page_url: str = ""
    losses: Counter[str] = field(default_factory=Counter)
    """By reason."""
    lost_url: str = ""

    @property
    def trouble(self) -> int:
        return self.refusals.total() + self.losses.total() + self.too_soon

    def sent(self, url: str, now: float) -> float:
        """Note a request. Return a time that tells it from all others of this host."""
        self.downloads += 1
        self.open += 1
        if self.robots_delay:
            self.too_soon += now - self.last_send < self.robots_delay - _SLACK
        if self.waits:
            self.waits.sent(url, now)
        self.last_send = max(now, self.last_send + 1e-6)
        self.traffic.add(self.last_send)
        return self.last_send

    def judged(self, url: str, answer: Answer, now: float, *, is_retry: bool) -> None:
        if answer.verdict is Verdict.HEALTHY:
            self.served_at, self.run = now, 0
        elif answer.verdict in REFUSALS:
            self.refusals[answer.cause] += 1
            self.answers[answer.cause] = answer
            self.run += not is_retry
            if self.run >= _LONG_RUN:
                self.in_runs |= {answer.cause}
            if answer.retry_after:
                self.waits = self.waits or NamedWaits()
                self.waits.add(url, answer, now)


class Hosts:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        self._latest: OrderedDict[str, Host] = OrderedDict()
        self._troubled: dict[str, Host] = {}
        """The hosts that are no longer among the latest, but of which there is something to say."""

    def __getitem__(self, name: str) -> Host:
        if host := self._latest.get(name):
            self._latest.move_to_end(name)
            return host
        host = self._troubled.pop(name) if name in self._troubled else Host(name)
        self._latest[name] = host
        if len(self._latest) > MAX_IDLE_SCOPES:
            self._set_aside(self._latest.popitem(last=False)[1])
        return host

    def in_trouble(self) -> list[Host]:
        """Return the hosts of which there is something to say, the worst first."""
        hosts = (*self._latest.values(), *self._troubled.values())
        troubled = (host for host in hosts if host.trouble)
        return sorted(troubled, key=lambda host: (-host.losses.total(), -host.trouble))

    def _set_aside(self, host: Host) -> None:
        if host.trouble and len(self._troubled) < MAX_IDLE_SCOPES:
            self._troubled[host.name] = host
        else:
            self._observation.tally.forget(host.name)
            self._observation.robots_delays.pop(host.name, None)
