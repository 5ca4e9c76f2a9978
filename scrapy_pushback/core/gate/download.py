"""The one record of a download, from its arrival at the gate to its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt, Step
from scrapy_pushback.protocol.verdict import Answer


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
    permitted_at: float = 0.0
    """It is `sent` too, unless the request turns out to have left much later."""
    is_load: bool = False
    """Another download has caused it, and it never passed the gate. See loads.py."""
    is_open: bool = False
    """It has the gate's permit, and so counts against every limit on concurrency."""
    is_on_wire: bool = False
    """Scrapy's downloader has it, as opposed to a middleware."""

    # The download handler's result, and the verdict on it.
    response: Response | None = None
    error: Exception | None = None
    answer: Answer | None = None
    obeyed: Answer | None = None
    """A refusal whose wait was obeyed while the download was still under way."""
    is_settled: bool = False
    owner: str = ""
    """The scope that the answer is about, once it is settled. See learning/owner.py."""
    overruled: Answer | None = None
    """The answer that was counted before a middleware turned the response into a refusal."""

    # Features fill these in from their hooks.
    notes: dict[str, Any] = field(default_factory=dict)
    """Whatever features have to tell each other about it."""
    is_rerouted: bool = False
    """A feature chooses how it reaches its host, so that may be through a proxy."""
    spares_host: bool = False
    """The refusal was not the host's fault, so the host's pace must not learn from it."""
    is_bad_page: bool = False
    """A feature has found the page itself at fault, where the pace could not tell."""
    retry: Step | None = None
    """Why a feature wants it sent again, although it has met no refusal of its own."""

    @property
    def may_be_proxied(self) -> bool:
        return bool(self.is_rerouted or self.request.meta.get("proxy"))

    def arrived_by(self, moment: float) -> None:
        """Count the least gap from `moment`, by which the server has had the request."""
        self.pace.floor.arrived_by(moment)
        if self.host is not self.pace:
            self.host.floor.arrived_by(moment)

    def go_alone(self) -> None:
        """Send nothing else on this pace until this download has ended."""
        self.pace.probe = self.pace.probe or self
