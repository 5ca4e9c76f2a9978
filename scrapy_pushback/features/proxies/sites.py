"""What is remembered of each site: its proxies' health and its cookie sessions.

A site is a registrable domain, because that is how far a cookie can reach.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.cookies import CookiesMiddleware
from scrapy.http import Response

from scrapy_pushback.features.proxies.pool import Pool, SiteHealth
from scrapy_pushback.features.proxies.proxy_attribution import BlockAttribution
from scrapy_pushback.protocol.domains import load_suffix_list, site_of
from scrapy_pushback.protocol.proxy_url import Proxy


@dataclass(slots=True, eq=False)
class Session:
    is_ours: bool
    """False for a cookie jar or a browser context that the spider named."""
    proxy: Proxy | None = None
    """The one that it stays on. A session without cookies has none, and uses them all."""
    has_cookies: bool = False
    generation: int = 0
    logins: int = 0
    retired_by: Response | None = None
    """The block page, until the spider has been told."""
    is_logging_in: bool = False


@dataclass(slots=True, eq=False)
class Site:
    name: str
    health: SiteHealth
    attribution: BlockAttribution
    sessions: dict[Hashable, Session] = field(default_factory=dict)
    robots_refused_on: Proxy | None = None
    """A proxy that was refused robots.txt, and may be blocked. Until it has served a page, and
    so shown that the refusal is the site's usual answer, no other proxy is used."""
    robots_epoch: int = 0
    """Goes up when "no rules" turns out to have been said to a blocked proxy."""
    announced_until: float = 0.0
    is_stopped: bool = False

    def discard_robots(self) -> None:
        self.robots_refused_on = None
        self.robots_epoch += 1


class Sites:
    def __init__(self, crawler: Crawler, pool: Pool) -> None:
        self._crawler = crawler
        self._pool = pool
        self._sites: dict[str, Site] = {}
        load_suffix_list()

    def __getitem__(self, host: str) -> Site:
        name = site_of(host)
        site = self._sites.get(name)
        if site is None:
            health = self._pool.new_site()
            site = self._sites[name] = Site(name, health, BlockAttribution(self._pool, health))
        return site

    def forget(self, host: str) -> None:
        """A session is kept for as long as Scrapy keeps its cookies."""
        site = self._sites.get(site_of(host))
        if site and not any(s.has_cookies or s.generation for s in site.sessions.values()):
            del self._sites[site.name]

    def keeps_cookies_of(self, request: Request) -> bool:
        return self._cookies is not None and not request.meta.get("dont_merge_cookies")

    def retire(self, site: Site, session: Session, block: Response) -> bool:
        """Part a session from its proxy. Return whether it was ended, cookies and all."""
        session.proxy = None
        # A spider that can log in has a session, even if a token is all there is to it.
        can_log_in = callable(getattr(self._crawler.spider, "session_renewed", None))
        if not (session.is_ours and (session.has_cookies or can_log_in)):
            return False
        session.generation += 1
        session.has_cookies, session.retired_by = False, block
        if self._cookies:
            jar = self._cookies.jars[None]
            for domain in {cookie.domain for cookie in jar}:
                # http.cookiejar files a host without dots under "host.local".
                if site.name in {site_of(domain.lstrip(".")), domain.removesuffix(".local")}:
                    jar.clear(domain)
        return True

    @cached_property
    def _cookies(self) -> CookiesMiddleware | None:
        return self._crawler.get_downloader_middleware(CookiesMiddleware)
