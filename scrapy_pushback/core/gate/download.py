"""The one record of a download, from its arrival at the gate to its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.protocol.proxy_url import Proxy
from scrapy_pushback.protocol.verdict import Answer


class CookieSession(Protocol):
    generation: int
    """Goes up each time the session's cookies are thrown away."""


class Binding(Protocol):
    """The proxy and the cookie session that a feature chose for a download."""

    @property
    def session(self) -> CookieSession: ...

    @property
    def pool_proxy(self) -> Proxy | None:
        """None if the request keeps the proxy that it came with, or has none."""

    def is_usable(self) -> bool:
        """Whether the choice still stands, after something else has taken its time."""


@dataclass(frozen=True, slots=True)
class BrowserUse:
    """How a request uses the browser that is to download it."""

    context_name: str | None
    """The browser context that the spider named, if it named one."""
    context_has_proxy: bool


@dataclass(slots=True, eq=False)
class Download(Attempt):
    request: Request
    route: Route
    revision: int = 0
    """The router's revision when the route was found."""

    # The gate fills these in when it lets the request through.
    pace: HostPace = field(init=False)
    host: HostPace = field(init=False)
    """The host's pace. It is the same as `pace`, unless the spider chose a slot."""
    extras: dict[str, Attempt] = field(default_factory=dict)
    """The download as each other scope of its route sees it, stated limits aside."""
    budgets: Sequence[str] = ()
    """The stated limits that it counts against."""
    arrives_by: float = 0.0
    """The time by which those assume that it reaches the server, if later than usual."""
    slot: object = None
    """The key of the slot of Scrapy's that it was to use when it passed the gate."""
    rest: float = 0.0
    """Seconds since the previous request of its main pace."""
    began: float = 0.0
    """When the request went on the wire, as nearly as is known."""
    is_open: bool = False
    """It has the gate's permit, and so counts against every limit on concurrency."""
    is_on_wire: bool = False
    """Scrapy's downloader has it, as opposed to a middleware."""

    # The download handler's result, and the verdict on it.
    response: Response | None = None
    error: Exception | None = None
    answer: Answer | None = None
    is_settled: bool = False
    overruled: Answer | None = None
    """The answer that was counted before a middleware turned the response into a refusal."""

    # Features fill these in from their hooks.
    browser: BrowserUse | None = None
    binding: Binding | None = None
    spares_host: bool = False
    """The refusal was the proxy's or the page's, so the host's pace must not learn from it."""

    @property
    def may_be_proxied(self) -> bool:
        return bool(self.binding or self.request.meta.get("proxy"))

    def arrived_by(self, moment: float) -> None:
        """Count the least gap from `moment`, by which the server has had the request."""
        self.pace.floor.arrived_by(moment)
        self.host.floor.arrived_by(moment)

    def go_alone(self) -> None:
        """Send nothing else on this pace until this download has ended."""
        self.pace.probe = self.pace.probe or self
