"""What the proxies and the browser tell each other of a download. Neither needs the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.protocol.proxy_url import Proxy


class CookieSession(Protocol):
    generation: int
    """Goes up each time the session's cookies are thrown away."""


class Binding(Protocol):
    """The proxy and the cookie session that were chosen for a download."""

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


@dataclass(slots=True)
class Transport:
    browser: BrowserUse | None = None
    binding: Binding | None = None


def transport_of(download: Download) -> Transport:
    transport: Transport = download.notes.setdefault("transport", Transport())
    return transport
