"""The proxy and the cookie session of one download.

A proxy is applied only for the length of the download. No copy of the request, queued or
saved, has the credentials, so they can reach neither another proxy nor a job directory.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from scrapy import Request

from scrapy_pushback.adapter.meta_keys import forget_environment_proxy
from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.request.overrides import override_meta
from scrapy_pushback.core.request.state import Field, RequestState
from scrapy_pushback.features.proxies.pool import Pool
from scrapy_pushback.features.proxies.sites import Session, Site
from scrapy_pushback.features.transport import transport_of
from scrapy_pushback.protocol.proxy_url import Proxy
from scrapy_pushback.protocol.verdict import Answer

DIRECT = Proxy("direct")
"""Stands in for the proxy of a request that takes none of the pool's."""

_AUTHORIZATION = b"Proxy-Authorization"
_USERINFO = re.compile(r"(?<=://)\S*@")


class ProxyState(RequestState):
    """Proxies are named by their place in PUSHBACK_PROXIES, which holds no secret."""

    __slots__ = ()

    blocked_on = Field[list[int]]("blocked_on", [])
    """The proxies on which the request was blocked."""
    blocked_at = Field[float | None]("blocked_at", None)
    is_forbidden = Field("is_forbidden", False)
    """A proxy that serves other pages was blocked on this one too."""
    failed_on = Field[list[int]]("failed_on", [])
    """The proxies that failed it. Those attempts do not count as its retries."""
    is_login = Field("is_login", False)
    """It comes from the spider's `session_renewed`, so it does not wait for that login."""


@dataclass(slots=True, eq=False)
class ProxyBinding:
    pool: Pool
    site: Site
    session: Session
    is_pooled: bool
    cookies_as_of: tuple[int, int]
    """The session's generation and logins when the request's Cookie header was written."""
    robots_epoch: int
    """The site's epoch when the request was checked against robots.txt."""

    # These are set each time that the request passes the gate.
    proxy: Proxy = DIRECT
    generation: int = 0
    sent: float = 0.0
    earlier_latency: float = 0.0
    is_counted: bool = False
    """It is among its proxy's open downloads."""

    # These are the consequences of its answer.
    failover_cause: Answer | None = None
    """Set if the attempt is not to count, and another proxy should make it."""
    may_have_arrived: bool = False
    drops_cookies: bool = False

    @property
    def pool_proxy(self) -> Proxy | None:
        return self.proxy if self.is_pooled else None

    def is_usable(self) -> bool:
        is_free = not self.is_pooled or self.pool.is_free(self.site.health, self.proxy, clock.now())
        return is_free and self.generation == self.session.generation

    def assign(self, proxy: Proxy, earlier_latency: float) -> None:
        self.proxy, self.earlier_latency = proxy, earlier_latency
        self.generation, self.sent = self.session.generation, clock.now()
        self.site.health.of(proxy).open += 1
        self.is_counted = True

    def release(self) -> None:
        if self.is_counted:
            self.site.health.of(self.proxy).open -= 1
            self.is_counted = False


def apply_proxy(download: Download, proxy: Proxy, encoding: str) -> None:
    request = download.request
    forget_environment_proxy(request)
    remove_credentials(request)
    override_meta(request, proxy=proxy.url)
    request.meta["pushback_proxy"] = proxy.url
    # A browser gets the credentials with its context, and would pass a header on to the site.
    if proxy.user and not transport_of(download).browser:
        request.headers[_AUTHORIZATION] = proxy.authorization(encoding)


def remove_credentials(request: Request) -> None:
    request.headers.pop(_AUTHORIZATION, None)


def mask_credentials(error: Exception) -> None:
    """The aiohttp handler quotes the proxy's whole URL in its errors, which Scrapy logs."""
    if _USERINFO.search(message := str(error)):
        error.args = (_USERINFO.sub("***@", message),)
        error.__cause__ = error.__context__ = None
