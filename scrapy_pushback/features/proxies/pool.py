"""The health of each proxy, overall and for each site, and which one to use next.

No Scrapy, no I/O, and the time is passed in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from scrapy_pushback.protocol.proxy_url import Proxy

_FIRST_COOLDOWN = 10.0
# A failure is often a blip, and trying again troubles no site.
_SHARE_AFTER_FAILURE = 0.2
_MOST_DOUBLINGS = 8
_PAGES_TO_FORGIVE_A_BLOCK = 50
_SILENT_SITES_OF_A_DEAD_PROXY = 3


@dataclass(slots=True)
class Health:
    """Of a proxy, either overall or for one site."""

    proven: bool = False
    """It has worked since its last cooldown."""
    on_trial: bool = True
    """It has not even had a redirect or an error page since its last cooldown."""
    cooldown_began: float = -math.inf
    cooldown_ends: float = -math.inf
    failures: int = 0
    blocks: int = 0
    open: int = 0
    pages: int = 0
    served_at: float = -math.inf
    silences: int = 0
    """Downloads in a row that got no answer."""
    blocked_page: str | None = None
    """The URL that it was last blocked on, unless it has served a page since."""


_UNTRIED = Health()


@dataclass(slots=True, eq=False)
class SiteHealth:
    last_chosen: int = 0
    """The number of the proxy that was chosen last, after which the rotation goes on."""
    proxies: dict[int, Health] = field(default_factory=dict)
    silent: set[int] = field(default_factory=set)
    """The proxies that have got no answer from the site since any last did."""
    exhausted_since: float | None = None

    def of(self, proxy: Proxy) -> Health:
        return self.proxies.setdefault(proxy.number, Health())


class Pool:
    def __init__(self, tiers: list[list[Proxy]], failure_budget: float) -> None:
        self.failure_budget = failure_budget
        """Seconds for which a site waits for a proxy that works."""
        self.proxies = {proxy.number: proxy for tier in tiers for proxy in tier}
        self._tiers = tiers
        self._overall = {number: Health() for number in self.proxies}
        self._first_cooldown = min(_FIRST_COOLDOWN, failure_budget / 10)
        self._sites = itertools.count()

    def new_site(self) -> SiteHealth:
        return SiteHealth(last_chosen=next(self._sites))

    def free_at(self, site: SiteHealth, proxy: Proxy) -> float:
        here = site.proxies.get(proxy.number, _UNTRIED)
        return max(here.cooldown_ends, self._overall[proxy.number].cooldown_ends)

    def is_free(self, site: SiteHealth, proxy: Proxy, now: float) -> bool:
        return self.free_at(site, proxy) <= now

    def has_free(self, site: SiteHealth, now: float, besides: Proxy | None = None) -> bool:
        return any(p is not besides and self.free_at(site, p) <= now for p in self.proxies.values())

    def has_proven(self, site: SiteHealth, now: float) -> bool:
        proven = (self.proxies.get(n) for n, here in site.proxies.items() if here.proven)
        return any(proxy and self.free_at(site, proxy) <= now for proxy in proven)

    def next_free(self, site: SiteHealth) -> float:
        return min(self.free_at(site, proxy) for proxy in self.proxies.values())

    def choose(
        self, site: SiteHealth, now: float, tried: Collection[int] = (), *, last_try: bool = False
    ) -> Proxy | None:
        """Rotate within the cheapest tier that has a proxy free, avoiding those `tried`."""
        proxy = None
        if last_try:
            untried = [tier for tier in self._tiers if all(p.number not in tried for p in tier)]
            proxy = self._pick(site, untried, now, tried)
        proxy = proxy or self._pick(site, self._tiers, now, tried)
        proxy = proxy or self._pick(site, self._tiers, now, ())
        if proxy:
            site.last_chosen = proxy.number
        return proxy

    def _pick(
        self, site: SiteHealth, tiers: list[list[Proxy]], now: float, tried: Collection[int]
    ) -> Proxy | None:
        """An unproven proxy gets one request at a time, and no retry, while another will do."""
        reserve = None
        for tier in tiers:
            dearer = reserve is not None
            for proxy in _in_rotation(tier, site.last_chosen):
                if proxy.number in tried or self.free_at(site, proxy) > now:
                    continue
                here = site.proxies.get(proxy.number, _UNTRIED)
                if here.proven or not (here.open or tried or dearer):
                    return proxy
                reserve = reserve or proxy
            if reserve and tried:
                break
        return reserve

    def reached(self, site: SiteHealth, proxy: Proxy) -> None:
        """The site answered through the proxy, whatever it said."""
        overall, here = self._overall[proxy.number], site.of(proxy)
        overall.proven = True
        overall.failures = overall.silences = here.failures = here.silences = 0
        site.silent.clear()

    def served(self, site: SiteHealth, proxy: Proxy, sent: float, now: float) -> None:
        here = site.of(proxy)
        if sent <= here.cooldown_began:
            return
        site.exhausted_since = None
        here.proven, here.served_at, here.blocked_page = True, now, None
        here.pages += 1
        if here.blocks and not here.pages % _PAGES_TO_FORGIVE_A_BLOCK:
            here.blocks -= 1

    def cool_down_blocked(self, site: SiteHealth, proxy: Proxy, now: float) -> float:
        here = site.of(proxy)
        here.blocks += 1
        here.pages = 0
        return self._cool_down(here, self._first_cooldown, here.blocks, now)

    def cancel_cooldown(self, site: SiteHealth, proxy: Proxy) -> None:
        here = site.of(proxy)
        here.blocks = max(0, here.blocks - 1)
        here.cooldown_ends, here.blocked_page = -math.inf, None

    def cool_down_dead(self, proxy: Proxy, sent: float, now: float) -> float | None:
        """Cool it down for all sites. Return the seconds, unless it already was since `sent`."""
        return self._cool_down_failed(self._overall[proxy.number], sent, now)

    def cool_down_silent(
        self, site: SiteHealth, proxy: Proxy, sent: float, now: float
    ) -> float | None:
        """Take in a download with no answer, for which the site may as well be at fault."""
        overall, here = self._overall[proxy.number], site.of(proxy)
        here.silences += 1
        site.silent.add(proxy.number)
        if (here.proven and here.silences == 1) or not self.has_free(site, now, besides=proxy):
            return None
        overall.silences += here.silences == 1
        if not overall.proven and overall.silences >= _SILENT_SITES_OF_A_DEAD_PROXY:
            self.cool_down_dead(proxy, sent, now)
        return self._cool_down_failed(here, sent, now)

    def _cool_down_failed(self, health: Health, sent: float, now: float) -> float | None:
        if sent <= health.cooldown_began:
            return None
        health.failures += 1
        return self._cool_down(
            health, self._first_cooldown * _SHARE_AFTER_FAILURE, health.failures, now
        )

    def _cool_down(self, health: Health, first: float, times: int, now: float) -> float:
        seconds = first * 2.0 ** min(times - 1, _MOST_DOUBLINGS)
        health.proven, health.on_trial = False, True
        health.cooldown_began, health.cooldown_ends = now, now + seconds
        return seconds


def _in_rotation(tier: list[Proxy], latest: int) -> Iterator[Proxy]:
    """Begin after the proxy numbered `latest`. A tier's numbers are consecutive."""
    start = latest + 1 - tier[0].number
    return (tier[(start + offset) % len(tier)] for offset in range(len(tier)))
