"""Draw the consequences of an answer for the proxy and the session that fetched it."""

from __future__ import annotations

import re

from scrapy.http import Response

from scrapy_pushback.adapter.faults import Fault, fault_of
from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.learning.owner import owner_of
from scrapy_pushback.core.request.redirects import RedirectState
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.features.proxies.binding import DIRECT, ProxyBinding, ProxyState
from scrapy_pushback.features.proxies.pool import Pool
from scrapy_pushback.features.proxies.proxy_attribution import Page
from scrapy_pushback.features.proxies.sites import Sites
from scrapy_pushback.pacing.records import Action, AtFault, Step
from scrapy_pushback.protocol.proxy_url import Proxy
from scrapy_pushback.protocol.verdict import Answer, Verdict

# Once more proxies than this get no answer from a site, it is the site that is silent.
_SILENT_BY_CHANCE = 2
_SILENT_PROXIES_TRIED = 5
# How many other proxies ask for a robots.txt that one proxy was refused.
_ROBOTS_SECOND_OPINIONS = 3
_REFUSED_CREDENTIALS = re.compile(r"(?<![\w.:])40[17]\b")


class Outcomes:
    def __init__(self, crawl: Crawl, pool: Pool, sites: Sites) -> None:
        self._decisions = crawl.decisions
        self._scopes = crawl.scopes
        self._pool = pool
        self._sites = sites

    def answered(
        self, download: Download, binding: ProxyBinding, response: Response, answer: Answer
    ) -> None:
        site, session, proxy = binding.site, binding.session, binding.proxy
        if answer.verdict is Verdict.PROXY_FAULT:
            if proxy is not DIRECT:
                self._proxy_is_down(download, binding, answer)
            return
        if proxy is not DIRECT:
            self._pool.reached(site.health, proxy)
        if FetchState(download.request).is_robots:
            self._robots_answered(download, binding, response, answer)
        elif answer.verdict is Verdict.BLOCKED:
            self._blocked(download, binding, response, answer)
        elif answer.verdict is not Verdict.SLOW_DOWN:
            self._accepted(download, binding, answer)

        binding.drops_cookies |= binding.generation != session.generation or bool(
            binding.failover_cause
        )
        is_given_cookies = b"Set-Cookie" in response.headers and not binding.drops_cookies
        if is_given_cookies and self._sites.keeps_cookies_of(download.request):
            session.has_cookies = True
            if proxy is not DIRECT and self._pool.is_free(site.health, proxy, clock.now()):
                session.proxy = proxy

    def failed(
        self, download: Download, binding: ProxyBinding, error: Exception, answer: Answer
    ) -> Answer:
        """Return the answer as the site's pace should take it."""
        if binding.proxy is DIRECT or answer.verdict not in {
            Verdict.PROXY_FAULT,
            Verdict.NO_ANSWER,
        }:
            return answer
        if answer.verdict is Verdict.PROXY_FAULT and _is_down(error):
            self._proxy_is_down(download, binding, answer)
            return answer
        health, now = binding.site.health, clock.now()
        if cooldown := self._pool.cool_down_silent(health, binding.proxy, binding.sent, now):
            why = f"got no answer from {binding.site.name}, and cools down for it"
            self._announce_cooldown(download, binding, binding.proxy, "proxy_silent", why, cooldown)
        is_cooling_down = self._pool.free_at(health, binding.proxy) > now
        if is_cooling_down and len(health.silent) <= _SILENT_PROXIES_TRIED:
            binding.failover_cause = answer
            binding.may_have_arrived = answer.verdict is Verdict.NO_ANSWER
        if is_cooling_down and len(health.silent) <= _SILENT_BY_CHANCE:
            return Answer(Verdict.PROXY_FAULT, "proxy")
        is_tunnel = answer.verdict is Verdict.PROXY_FAULT
        return Answer(Verdict.NO_ANSWER, "connection") if is_tunnel else answer

    def _proxy_is_down(self, download: Download, binding: ProxyBinding, answer: Answer) -> None:
        binding.failover_cause = answer
        if cooldown := self._pool.cool_down_dead(binding.proxy, binding.sent, clock.now()):
            fault = f"answered {answer.words}" if answer.status else "is down or refuses its user"
            why = f"{fault}, and cools down for all sites"
            self._announce_cooldown(download, binding, binding.proxy, "proxy_dead", why, cooldown)

    def _accepted(self, download: Download, binding: ProxyBinding, answer: Answer) -> None:
        site = binding.site
        site.health.of(binding.proxy).on_trial = False
        if answer.verdict is Verdict.ERROR:
            site.health.exhausted_since = None
        if answer.verdict is not Verdict.HEALTHY:
            return
        if site.robots_refused_on is binding.proxy:
            site.robots_refused_on = None
        cooldowns = site.attribution.served(
            binding.proxy, _page(self._scopes, download, answer), binding.sent, clock.now()
        )
        for proxy, cooldown in cooldowns.items():
            self._announce_blocked(download, binding, proxy, cooldown)

    def _blocked(
        self, download: Download, binding: ProxyBinding, response: Response, answer: Answer
    ) -> None:
        site, session, proxy, now = binding.site, binding.session, binding.proxy, clock.now()
        page = _page(self._scopes, download, answer)
        if proxy is DIRECT and binding.generation != session.generation:
            return
        blame = site.attribution.blocked(proxy, page, binding.sent, now)
        state = ProxyState(download.request)
        state.blocked_on = [*page.blocked_on, proxy.number]
        state.blocked_at, state.is_forbidden = now, blame.page_is_forbidden
        download.is_bad_page = blame.fault is AtFault.PAGE
        binding.drops_cookies = session.is_ours and blame.fault is not AtFault.PAGE
        if blame.cooldown:
            self._announce_blocked(download, binding, proxy, blame.cooldown)
        if blame.retires_session:
            self._retire_sessions(download, binding, response, everyones=bool(blame.cooldown))
        if site.robots_refused_on is proxy:
            site.discard_robots()
        download.spares_host = (
            proxy is not DIRECT
            and len(self._pool.proxies) > 1
            and blame.fault is not AtFault.HOST
            and not page.is_in_a_bad_run
            and not answer.is_about_load
        )
        if download.spares_host and blame.retires_session:
            self._pause_between_proxies(download, binding, answer)

    def _retire_sessions(
        self, download: Download, binding: ProxyBinding, block: Response, *, everyones: bool
    ) -> None:
        if binding.proxy is DIRECT:
            sessions = [binding.session]
        else:
            is_current = binding.generation == binding.session.generation
            sessions = [
                session
                for session in binding.site.sessions.values()
                if (everyones and session.proxy is binding.proxy)
                or (
                    session is binding.session
                    and is_current
                    and session.proxy in {binding.proxy, None}
                )
            ]
        for session in sessions:
            if self._sites.retire(binding.site, session, block):
                reason = f"a block ends the cookie session with {binding.site.name}"
                step = Step(Action.ROTATE, "new_session", reason)
                self._decisions.record(download.route.scope, step, download.request)

    def _pause_between_proxies(
        self, download: Download, binding: ProxyBinding, answer: Answer
    ) -> None:
        """Keep a long list from being tried at full speed on a site that blocks everyone."""
        pace, blocks = download.pace, binding.site.attribution.in_a_row
        if blocks > 1 and pace.limits.backoff:
            pause = min(2.0 ** min(blocks - 2, 16), pace.limits.max_delay)
            pace.pause(clock.now() + pause)
            reason = f"{answer.words}, {blocks} times in a row, pauses the host for {pause:.2f} s"
            step = Step(Action.BACKOFF, answer.cause, reason, pause)
            self._decisions.record(download.route.scope, step, download.request)

    def _robots_answered(
        self, download: Download, binding: ProxyBinding, response: Response, answer: Answer
    ) -> None:
        """A blocked proxy gets no robots.txt, which must not pass for "no rules"."""
        site, proxy = binding.site, binding.proxy
        if proxy is DIRECT or site.health.of(proxy).proven or answer.verdict is Verdict.SLOW_DOWN:
            return
        is_refused = answer.verdict is Verdict.ERROR and response.status not in {404, 410}
        is_web_page = b"html" in (response.headers.get(b"Content-Type") or b"").lower()
        tried = [*ProxyState(download.request).blocked_on, proxy.number]
        has_others = any(
            number not in tried and self._pool.is_free(site.health, other, clock.now())
            for number, other in self._pool.proxies.items()
        )
        may_move = has_others and not (binding.session.proxy or site.robots_refused_on)
        if is_refused and may_move and len(tried) <= _ROBOTS_SECOND_OPINIONS:
            ProxyState(download.request).blocked_on = tried
            binding.failover_cause = answer
        elif is_refused or (answer.verdict is Verdict.HEALTHY and is_web_page):
            site.robots_refused_on = proxy

    def _announce_blocked(
        self, download: Download, binding: ProxyBinding, proxy: Proxy, cooldown: float
    ) -> None:
        why = f"is blocked by {binding.site.name}, and cools down for it"
        self._announce_cooldown(download, binding, proxy, "proxy_blocked", why, cooldown)

    def _announce_cooldown(
        self,
        download: Download,
        binding: ProxyBinding,
        proxy: Proxy,
        cause: str,
        why: str,
        cooldown: float,
    ) -> None:
        step = Step(Action.ROTATE, cause, f"{proxy} {why} for {cooldown:.1f} s", cooldown)
        self._decisions.record(download.route.scope, step, download.request)


def _is_down(error: BaseException) -> bool:
    """A working proxy also fails to open a tunnel, when it is the site that is down."""
    is_tunnel = fault_of(error) is Fault.TUNNEL_REFUSED
    return not is_tunnel or bool(_REFUSED_CREDENTIALS.search(str(error)))


def _page(scopes: Scopes, download: Download, answer: Answer) -> Page:
    owner = scopes[owner_of(scopes, download.route, answer)]
    request, state = download.request, ProxyState(download.request)
    return Page(
        # Many pages may be redirected to one captcha, so a page goes by its first URL.
        RedirectState(request).origin.get("url", request.url),
        blocked_on=() if state.blocked_at is None else state.blocked_on,
        blocked_at=state.blocked_at,
        is_forbidden=state.is_forbidden,
        is_in_a_bad_run=owner.is_in_a_bad_run(answer) and not download.is_control,
        is_control=download.is_control,
    )
