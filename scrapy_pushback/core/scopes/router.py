"""Find all the scopes of a request, by the limits that were stated and those that were found.

Requests are queued by the scopes that depend on their URL and meta. The scopes that bind a
whole host are added only when a queue is asked whether it is due. So a new limit for a host
takes effect at once, and none of the host's queued requests has to be moved. A stated limit
gets a queue only once it has been reached, so that until then it leaves the crawl's order alone.

What is not in the settings is a *rule*: a key and a JSON value, which other processes and
later runs can be given. Rules are a stored format.

    "limit example.com/search"                "10/minute", or None once it is lifted
    "path shop.example [path /search]"        how that path refuses, such as "http_429"
    "quota a.example [quota default]"         the methods and paths that alone declare that quota
    "group *.example.com [group]"             the hosts of that domain that are not members
    "group 192.0.2.7 [group]"                 the hosts at that address that are members
"""

from __future__ import annotations

from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.adapter.engine import has_own_downloader_method, slot_key
from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.request.state import FetchState
from scrapy_pushback.core.scopes.host_quotas import HostQuotas
from scrapy_pushback.core.scopes.names import (
    account_label,
    account_label_in,
    kind_of,
    scope_name,
    subject_of,
)
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.route import UNPACED, Route, in_slot, port_of, route_of
from scrapy_pushback.core.scopes.stated_limits import parse_pattern, parse_rates
from scrapy_pushback.protocol.domains import site_of
from scrapy_pushback.protocol.paths import section_of

_MOST_CACHED_ROUTES = 50_000


class Router:
    def __init__(self, crawler: Crawler, scopes: Scopes, hooks: Hooks) -> None:
        self._crawler = crawler
        self._has_own_slot_keys = has_own_downloader_method(crawler, "get_slot_key")
        self._scopes = scopes
        self._stated = scopes.stated
        self._hooks = hooks
        self.quotas: dict[str, HostQuotas] = {}
        self._sections: dict[str, set[str]] = {}
        """For each host, the sections that have a limiter of their own."""
        self._domain_groups: dict[str, frozenset[str]] = {}
        """For each domain whose hosts share a limiter, the hosts that don't."""
        self._address_groups: dict[str, str] = {}
        """The group of each host that shares a limiter with others at its address."""
        self._completed: dict[Route, Route] = {}
        self.addresses: dict[str, str] = {}
        """With CONCURRENT_REQUESTS_PER_IP, the address of each host, which is then its slot."""
        self._reached: set[str] = set()
        self.revision = int(bool(self._stated.rates))
        """Goes up whenever the route of a request may have changed. While it is 0, queues need
        not check theirs. So it starts at 1 if there is a stated limit, which may be reached."""
        hooks.forgotten.append(self._forget)

    def route(self, request: Request) -> Route:
        return self.complete(self._own_route(request))

    def queue_route(self, request: Request) -> Route:
        """Return a request's route, without whole hosts' scopes and unreached limits."""
        route = self._own_route(request)
        if route.extras and self._stated.rates:
            return route._replace(extras=tuple(filter(self._has_queue, route.extras)))
        return route

    def _has_queue(self, name: str) -> bool:
        if name in self._reached or kind_of(name) != "limit":
            return True
        pace, budget = self._scopes[name], self._scopes.budgets.get(name)
        # A limit has a gap once it is spent, or from the start if it is spread evenly.
        if (budget and budget.gap) or pace.held_until > clock.now():
            self._reached.add(name)
        return name in self._reached

    def _own_route(self, request: Request) -> Route:
        route = route_of(request)
        host, account = route.host, request.meta.get("pushback_account")
        if route == UNPACED:
            return route
        if self._has_own_slot_keys:
            route = in_slot(slot_key(self._crawler, request), host)
        if host in self.addresses and route.scope == host:
            route = Route(self.addresses[host], host)
        if account is None and not (self._stated.rates or self.quotas or self._sections):
            return route
        label = "" if account is None else account_label(str(account))
        names = [host] if label else []
        url = urlparse_cached(request)
        if host in self.quotas and (quota := self.quotas[host].predict(request.method, url.path)):
            names.append(scope_name(host, "quota", quota))
        if host in self._sections and (section := section_of(url.path)) in self._sections[host]:
            names.append(scope_name(host, "path", section))
        if self._stated.rates:
            patterns = self._stated.for_url(host, port_of(request), url.path or "/")
            if page_url := FetchState(request).page_url:
                patterns = sorted({*patterns, *self._patterns_of_page(page_url, host)})
            names += (scope_name(pattern, "limit") for pattern in patterns)
        return Route(route.scope, host, tuple(name + label for name in names))

    def complete(self, route: Route) -> Route:
        """Add the scopes that bind the route's whole host."""
        if not (self._stated.rates or self._domain_groups or self._address_groups):
            return route
        complete = self._completed.get(route)
        if complete is None:
            label = account_label_in(route.extras[0]) if route.extras else ""
            names = [
                scope_name(each, "limit") + label for each in self._stated.for_host(route.host)
            ]
            if group := self.group_of(route.host):
                names.append(group)
            if len(self._completed) >= _MOST_CACHED_ROUTES:
                self._completed.clear()
            complete = self._completed[route] = route._replace(extras=(*route.extras, *names))
        return complete

    def refresh(self, download: Download) -> Route:
        """Return a download's route as it is now."""
        is_current = download.revision == self.revision
        return download.route if is_current else self.route(download.request)

    def group_of(self, host: str) -> str | None:
        if host in self._address_groups or not (host and self._domain_groups):
            return self._address_groups.get(host)
        domain = site_of(host)
        is_member = domain in self._domain_groups and host not in self._domain_groups[domain]
        return scope_name(f"*.{domain}", "group") if is_member else None

    def quotas_of(self, host: str) -> HostQuotas:
        """Whoever changes what these predict must raise `revision`."""
        if host not in self.quotas:
            self.quotas[host] = HostQuotas()
        return self.quotas[host]

    def learn_address(self, host: str, address: str) -> None:
        self.addresses[host] = address
        self.revision += 1

    def set_rule(self, key: str, value: Any) -> None:
        """Make a rule, and tell the features that pass rules on."""
        self.apply_rule(key, value)
        for hook in self._hooks.rule_changed:
            hook(key, value)

    def apply_rule(self, key: str, value: Any) -> None:
        """Follow a rule. One of a kind that this release does not know has no effect."""
        kind, _, name = key.partition(" ")
        if kind == "limit":
            pattern = parse_pattern(name)
            self._scopes.set_limit(pattern, None if value is None else parse_rates(pattern, value))
        elif kind == "path":
            sections = self._sections.setdefault(subject_of(name), set())
            (sections.add if value else sections.discard)(name.partition(" [path ")[2][:-1])
        elif kind == "quota":
            self._apply_quota(subject_of(name), value)
        elif kind == "group":
            self._apply_group(name, value)
        self._scopes.rules[key] = value
        self.reroute()

    def reroute(self) -> None:
        """Find every request's scopes anew, since the limits or the rules have changed."""
        self._completed.clear()
        self.revision += 1
        self._scopes.announce_change()

    def _patterns_of_page(self, page_url: str, renderer: str) -> set[str]:
        """Return the stated limits of a page that a renderer is asked to fetch."""
        page = Request(page_url)
        host, path = route_of(page).host, urlparse_cached(page).path or "/"
        patterns = {*self._stated.for_host(host), *self._stated.for_url(host, port_of(page), path)}
        return patterns.difference(self._stated.for_host(renderer))

    def _apply_quota(self, host: str, carriers: list[list[str]] | None) -> None:
        if self._scopes.trusts_quotas_of(host):
            quota = self.quotas_of(host).unnamed
            quota.is_narrow = bool(carriers) or quota.is_ever_missing
            for method, template in carriers or ():
                quota.learn(method, template, carries=True)

    def _apply_group(self, name: str, hosts: list[str] | None) -> None:
        subject = subject_of(name)
        if not subject.startswith("*."):
            for host in self._scopes.rules.get(f"group {name}") or ():
                self._address_groups.pop(host, None)
            self._address_groups.update(dict.fromkeys(hosts or (), name))
        elif hosts is None:
            self._domain_groups.pop(subject[2:], None)
        else:
            self._domain_groups[subject[2:]] = frozenset(hosts)

    def _forget(self, name: str) -> None:
        self.quotas.pop(name, None)
        self._reached.discard(name)
        self.addresses.pop(name, None)
