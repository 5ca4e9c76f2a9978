"""What a request remembers across its redirects and retries.

Each part of the package declares the fields that it owns, in a subclass of `RequestState`:

    class RetryState(RequestState):
        retries = Field("retries", 0)

    RetryState(request).retries += 1

The values live in one dict in `meta`, so they follow every copy of the request, whoever
makes it, and are saved with it in a job. That makes the dict a stored format: it holds
plain values only, every key is optional, and no key may change its meaning. Copies of a
request share the dict, so a write replaces it and never changes it in place.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from scrapy import Request

T = TypeVar("T")

_META_KEY = "_pushback"
_NEW_STATE: dict[str, Any] = {"version": 1}


class RequestState:
    """A typed view of some fields of one request's state."""

    __slots__ = ("meta",)

    def __init__(self, request: Request) -> None:
        self.meta = request.meta


class Field(Generic[T]):
    """One value, under the key by which it is stored. Deleting it restores the default."""

    def __init__(self, key: str, default: T) -> None:
        self.key = key
        self._default = default

    def __get__(self, state: RequestState, owner: object = None) -> T:
        value: T = state.meta.get(_META_KEY, _NEW_STATE).get(self.key, self._default)
        return value

    def __set__(self, state: RequestState, value: T) -> None:
        state.meta[_META_KEY] = {**state.meta.get(_META_KEY, _NEW_STATE), self.key: value}

    def __delete__(self, state: RequestState) -> None:
        stored = state.meta.get(_META_KEY, _NEW_STATE)
        if self.key in stored:
            state.meta[_META_KEY] = {key: stored[key] for key in stored if key != self.key}


class FetchState(RequestState):
    """A fetch is a request with all of its redirects and retries."""

    __slots__ = ()

    latency = Field("latency", 0.0)
    """Seconds that its downloads have taken so far."""
    hops = Field("hops", 0)
    """How many redirects it has followed."""
    pending_hops = Field[list[tuple[str, float]]]("chain", [])
    """The scope and send time of each redirect that waits to learn how the chain ends."""
    auto_slot = Field[str | None]("auto_slot", None)
    """The `download_slot` that Scrapy wrote, as opposed to one that the spider chose."""
    ended = Field[tuple[str, int] | None]("ended", None)
    """The URL and `retry_times` with which the request reached the spider."""
    is_robots = Field("is_robots", False)
    """It is a robots.txt middleware's request for that file."""
    is_control = Field("is_control", False)
    """It repeats a healthy request, to test the host."""
    page_url = Field("page_url", "")
    """The URL that the spider asked for, if a middleware has a renderer on another host get it."""


def has_state(request: Request) -> bool:
    """Most requests are on their first attempt, and this spares them a look at each field."""
    return _META_KEY in request.meta


def has_any(request: Request, keys: frozenset[str]) -> bool:
    """Whether any of the fields with these keys has been set."""
    return not keys.isdisjoint(request.meta.get(_META_KEY, ()))


def is_our_own(request: Request) -> bool:
    """Whether a request is no page of the spider's. Its failure is dealt with where it was made."""
    state = request.meta.get(_META_KEY)
    return bool(state and (state.get("is_robots") or state.get("is_control")))


def begin_fetch(request: Request) -> None:
    """Start afresh on meta that the spider passed on, unless it is retrying the same fetch."""
    state = FetchState(request)
    if ended := state.ended:
        url, retry_times = ended
        if request.url != url or request.meta.get("retry_times", 0) <= retry_times:
            state.latency = 0.0
        del state.ended


def end_fetch(request: Request) -> dict[str, Any]:
    """Drop all state that a request made from this one's meta must not inherit, and return it."""
    old: dict[str, Any] = request.meta.get(_META_KEY, _NEW_STATE)
    kept = {key: old[key] for key in ("latency", "auto_slot") if key in old}
    ended = (request.url, request.meta.get("retry_times", 0))
    request.meta[_META_KEY] = {**_NEW_STATE, **kept, "ended": ended}
    return old


def resume_fetch(request: Request, state: dict[str, Any], *views: type[RequestState]) -> None:
    """Give the spider's own retry what `end_fetch` took, of the fields that `views` declare."""
    keys = {
        field.key for view in views for field in vars(view).values() if isinstance(field, Field)
    }
    own = request.meta.get(_META_KEY, _NEW_STATE)
    request.meta[_META_KEY] = own | {key: state[key] for key in keys & state.keys()}


def is_counted_as_retry(request: Request) -> bool:
    """Whether a request has the meta of one that has ended, and a higher `retry_times`."""
    if "retry_times" not in request.meta or not (ended := FetchState(request).ended):
        return False
    return bool(request.meta["retry_times"] > ended[1])


def has_meta_of(request: Request, other: Request) -> bool:
    """Whether a request was made from another's meta, since that one's fetch ended."""
    return request.meta.get(_META_KEY) is other.meta.get(_META_KEY)


def copy_state(source: Request, target: Request) -> None:
    own = target.meta.get(_META_KEY, _NEW_STATE)
    target.meta[_META_KEY] = own | source.meta.get(_META_KEY, _NEW_STATE)
