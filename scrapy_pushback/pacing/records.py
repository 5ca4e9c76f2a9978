"""The plain records that go into and come out of a pace."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import NamedTuple

DEFAULT_MAX_DELAY = 60.0


@dataclass(frozen=True, slots=True)
class Limits:
    """What the operator allows for one scope. Times are in seconds."""

    delay: float = 0.0
    jitter: float = 0.0
    concurrency: int = 8
    start_delay: float = 0.0
    max_delay: float = DEFAULT_MAX_DELAY
    target_concurrency: float = 1.0
    backoff: bool = True
    max_wait: float = 7200.0
    give_up_after: float = 900.0
    give_up_is_set: bool = False
    """The user chose `give_up_after`, so it also binds a host that says "slow down"."""
    rate_only: bool = False
    """Only learn and keep a rate, for requests that also pass their host's pace."""

    @property
    def longest_pause(self) -> float:
        """An hour's limit needs long pauses, unless the user has asked for short delays."""
        if self.max_delay < DEFAULT_MAX_DELAY:
            return self.max_delay
        return max(self.max_delay, self.max_wait / 4)


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """One download, as a pace sees it. The pace fills in the first three fields."""

    sent: float = 0.0
    in_flight: int = 0
    """The scope's open requests, this one included.

    It is 0 where a host only shares the verdict of a redirect chain that it began.
    """
    tests: int = 0
    """The set of guesses that would have had it wait, so that its answer tests them."""
    latency: float = 0.0
    """Seconds for the whole fetch so far: redirects and earlier attempts count."""
    outer_gap: float = 0.0
    """The gap that other scopes set for it: its host's floor, or its main pace's latency delay."""
    hops: int = 0
    redirected_at: float | None = None
    """When the request was sent that this scope redirected here, if it did."""
    failed_at: float | None = None
    """When the previous attempt at the same page was sent, if there was one."""
    failed_with: str = ""
    """The signature of that attempt's failure, unless a limit or an outage explained it."""
    is_cached: bool = False
    """A cache in front of the server answered it."""
    repeats: int = 0
    """How often the page has failed alike although others were served in between."""
    is_control: bool = False
    """It repeats a request that was healthy, to test the host."""
    is_stand_in: bool = False
    """It is a control request for a page that has never been asked for, which may be bad too."""
    is_robots: bool = False
    """It asks for robots.txt, which has a backoff of its own and is no page."""
    adapts: bool = True
    """False if the answer must not change the delay. A failure still counts toward giving up."""
    is_timed: bool = True
    """False if its latency is not the host's, as when an API fetches the page for us."""
    is_excused: bool = False
    """Its failure was another scope's business, so this pace takes no notice of it."""

    def copy(self) -> Attempt:
        """Return these fields alone, even of a subclass."""
        return Attempt(**{each.name: getattr(self, each.name) for each in fields(Attempt)})


class AtFault(str, Enum):
    """Why a download failed."""

    PAGE = "page"
    """The page fails while others are served."""
    CHANCE = "chance"
    """A lone failure, or no more of them than this host has at any rate."""
    UNCLEAR = "unclear"
    """The host is paused, but too few pages have failed to be sure that it is at fault."""
    PROXY = "proxy"
    """The site blocks the address that the request came from. Only a proxy pool can tell."""
    HOST = "host"
    """A limit, a ban or an outage. Any page would have failed."""


class Action(str, Enum):
    BACKOFF = "backoff"
    HOLD = "hold"
    RETRY = "retry"
    DROP = "drop"
    STOP = "stop"
    RESUME = "resume"
    ROTATE = "rotate"
    LOST = "lost"
    CONTROL = "control"
    SCOPE = "scope"
    FINDING = "finding"


class Step(NamedTuple):
    """Something that a pace decided. It becomes a `Decision`."""

    action: Action
    cause: str
    reason: str
    seconds: float | None = None


@dataclass(slots=True)
class Reaction:
    steps: list[Step] = field(default_factory=list)
    started_pushing_back: bool = False
    fault: AtFault | None = None
    """None unless the download failed."""
    is_refusal: bool = False
    """Whatever its status, the answer is how this host turns requests away."""
    retry_early: bool = False
    """The retry should go first, since how it fares tells a bad page from a limit."""
    failed_with: str = ""
    repeats: int = 0
    """These two are for the `Attempt` of this page's retry."""
    may_pass: bool = False
    """A good page could well have failed this often, so it is worth another try."""
