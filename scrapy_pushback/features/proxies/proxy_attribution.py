"""Whose block was it: the proxy's, the page's or the site's? No Scrapy and no I/O.

Telling a page from a host is the pace's job (pacing/attribution.py), and its rules and
findings hold here. A pool adds only a third suspect, the proxy:

- A page's first block is put down to its proxy, which cools down. The pace is spared.
- If the page is blocked again through a proxy that has served others meanwhile, or the pace
  has found a run of bad pages, the page is at fault and the cooldowns are cancelled.
- If proxies that worked are blocked one after another, no one proxy is at fault. Those
  blocks go to the pace, which settles them as it would without proxies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scrapy_pushback.features.proxies.pool import Pool, SiteHealth
from scrapy_pushback.pacing.attribution import is_repeat
from scrapy_pushback.pacing.records import AtFault
from scrapy_pushback.protocol.proxy_url import Proxy

# Seconds within which the blocks of two working proxies are no coincidence.
_ONE_AFTER_ANOTHER = 60.0


class Page(NamedTuple):
    url: str
    blocked_on: Sequence[int] = ()
    """The proxies of its earlier, blocked attempts."""
    blocked_at: float | None = None
    is_forbidden: bool = False
    is_in_a_bad_run: bool = False
    """The pace has shown the current run of blocks to be the pages' fault."""
    is_control: bool = False


class Blame(NamedTuple):
    fault: AtFault
    retires_session: bool = False
    cooldown: float | None = None
    page_is_forbidden: bool = False


@dataclass(slots=True)
class BlockAttribution:
    pool: Pool
    site: SiteHealth
    has_forbidden_pages: bool = False
    in_a_row: int = 0
    """Blocks since the site last served a page, not counting those that were in flight together."""
    is_with_the_pace: bool = False
    """The current run of blocks has been handed to the pace, which has yet to settle it."""
    run_began: float = math.inf
    lost_a_working_proxy_at: float = -math.inf
    _cooled_down_for: dict[int, tuple[str | None, AtFault]] = field(default_factory=dict)
    """The one page that each proxy last cooled down for, and the cause that was found."""

    def blocked(self, proxy: Proxy, page: Page, sent: float, now: float) -> Blame:
        here = self.site.of(proxy)
        if page.is_forbidden or (here.proven and is_repeat(page.blocked_at, here.served_at)):
            self._clear_proxies(page)
            return Blame(AtFault.PAGE, page_is_forbidden=True)
        if page.is_in_a_bad_run:
            self._clear_run()
            return Blame(AtFault.PAGE)
        if sent <= here.cooldown_began:  # It was in flight when the cooldown began.
            cause = self._cooled_down_for.get(proxy.number, (None, AtFault.PROXY))[1]
            self._cooled_down_for[proxy.number] = (None, cause)
            return Blame(cause)

        in_a_run = here.blocked_page not in {None, page.url}
        here.blocked_page = page.url
        if self.has_forbidden_pages and here.proven and not (in_a_run or page.blocked_on):
            return Blame(AtFault.PAGE)  # That is the likeliest cause, and its retry will tell.
        self.in_a_row += 1
        self.run_began = min(self.run_began, now)
        cause = AtFault.HOST if self.is_with_the_pace else AtFault.PROXY
        if here.proven and not page.blocked_on:
            if now - self.lost_a_working_proxy_at < _ONE_AFTER_ANOTHER:
                cause = AtFault.HOST
            self.lost_a_working_proxy_at = now
        if cause is AtFault.HOST and self.is_with_the_pace and not page.is_control:
            return Blame(cause)  # Until a control request fails too, it may be the pages.
        self.is_with_the_pace = cause is AtFault.HOST and not page.is_control
        # One page never takes two proxies out of use, nor the last one.
        if proxy.number in self.pool.proxies and (
            in_a_run or (not page.blocked_on and self.pool.has_free(self.site, now, proxy))
        ):
            self._cooled_down_for[proxy.number] = (page.url, cause)
            return Blame(cause, True, self.pool.cool_down_blocked(self.site, proxy, now))
        return Blame(cause, retires_session=True)

    def served(self, proxy: Proxy, page: Page, sent: float, now: float) -> dict[Proxy, float]:
        """Take in a good page. Return the cooldowns of the proxies that it shows to be blocked."""
        self.pool.served(self.site, proxy, sent, now)
        self.in_a_row = 0
        if not page.is_control:
            self.is_with_the_pace, self.run_began = False, math.inf
        if page.blocked_on:
            self.has_forbidden_pages = False
        return {
            other: self.pool.cool_down_blocked(self.site, other, now)
            for other in self._proxies_of(page)
            if self.site.of(other).blocked_page == page.url
            and self._cooled_down_for.get(other.number, (None,))[0] != page.url
            and self.site.of(other).cooldown_ends <= now
        }

    def _clear_proxies(self, page: Page) -> None:
        self.has_forbidden_pages = True
        for proxy in self._proxies_of(page):
            if self._cooled_down_for.get(proxy.number, (None,))[0] == page.url:
                del self._cooled_down_for[proxy.number]
                self.pool.cancel_cooldown(self.site, proxy)
                self.lost_a_working_proxy_at = -math.inf
            elif self.site.of(proxy).blocked_page == page.url:
                self.site.of(proxy).blocked_page = None

    def _clear_run(self) -> None:
        """Cancel the cooldowns that a run of bad pages has caused."""
        if self.run_began == math.inf:
            return
        for number in list(self._cooled_down_for):
            proxy = self.pool.proxies[number]
            if self.site.of(proxy).cooldown_began >= self.run_began:
                del self._cooled_down_for[number]
                self.pool.cancel_cooldown(self.site, proxy)
        self.has_forbidden_pages, self.run_began = True, math.inf
        self.lost_a_working_proxy_at = -math.inf

    def _proxies_of(self, page: Page) -> list[Proxy]:
        # A job may be resumed with a shorter list.
        proxies = self.pool.proxies
        return [proxies[number] for number in dict.fromkeys(page.blocked_on) if number in proxies]
