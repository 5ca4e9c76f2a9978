"""The scopes that bind a request."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult

from scrapy import Request
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.names import current_name, kind_of
from scrapy_pushback.protocol.domains import canonical_host
from scrapy_pushback.protocol.masking import slot_name

WEB_SCHEMES = ("https", "http")
_USUAL_PORTS = {"https": 443, "ftp": 21}


class Route(NamedTuple):
    scope: str
    """The name of its main pace: the hostname, or a `download_slot` that the spider chose."""
    host: str
    """The host, whose robots.txt delay and holds bind in every slot."""
    extras: tuple[str, ...] = ()
    """Its other scopes. An account comes first."""
    not_before: float = 0.0
    """For a request that is held back: when it is to join the queue of its real route."""

    @property
    def names(self) -> list[str]:
        """Each of its scopes once, in an order that all routes agree on."""
        return sorted({self.scope, self.host, *self.extras})

    @property
    def account(self) -> str:
        """The name of its account's scope, or "" if it has none."""
        return self.extras[0] if self.extras and kind_of(self.extras[0]) == "account" else ""

    def encode(self) -> str:
        """Return the text under which its queue is stored, which for a plain host is its name."""
        if self.extras or self.not_before:
            return json.dumps(self)
        return self.host if self.scope == self.host else json.dumps(self[:2])

    def current(self) -> Route:
        """Return a route that an earlier release stored, with today's names."""
        scope = self.host if self.scope == self.host else current_name(self.scope)
        return self._replace(scope=scope, extras=tuple(map(current_name, self.extras)))

    @staticmethod
    def decode(text: str) -> Route:
        with suppress(ValueError, TypeError):
            if text.startswith('["'):
                route = Route(*json.loads(text))
                return route._replace(extras=tuple(route.extras))
        return Route(text, text)


UNPACED = Route("", "")
"""The route of a request that troubles no server, such as one for a local file."""


def port_of(request: Request) -> int:
    """Return 0 if the port is no number. The download will then fail, and say why."""
    url = urlparse_cached(request)
    return _port_in(url.scheme, url.netloc)


@lru_cache(maxsize=4096)
def _port_in(scheme: str, netloc: str) -> int:
    try:
        return SplitResult(scheme, netloc, "", "", "").port or _USUAL_PORTS.get(scheme, 80)
    except ValueError:
        return 0


@lru_cache(maxsize=4096)
def _route_to(scheme: str, netloc: str) -> Route:
    host = "" if scheme == "file" else canonical_host(netloc)
    return Route(host, host)


def route_of(request: Request) -> Route:
    """Return a request's host and slot. `Router.route` adds its other scopes."""
    url = urlparse_cached(request)
    route, slot = _route_to(url.scheme, url.netloc), request.meta.get("download_slot")
    if slot is None or not route.host or slot == FetchState(request).auto_slot:
        return route
    return in_slot(slot, route.host)


def in_slot(slot: object, host: str) -> Route:
    """A slot that is named after its host is that host, even if the name looks like a key."""
    return Route(host if slot == host else slot_name(slot), host)


def host_in(url: str) -> str:
    """Return "" for a URL that troubles no server, such as a blob's."""
    scheme, _, rest = url.partition("://")
    return canonical_host(rest.partition("/")[0]) if scheme in WEB_SCHEMES else ""
