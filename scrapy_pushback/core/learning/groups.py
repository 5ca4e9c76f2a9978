"""Give hosts that share a limiter one scope, and let go of those that turn out not to.

siblings.py weighs the evidence for a group. A domain's group binds all its hosts, since one
that has yet to be asked would be refused too. An address's group binds only hosts that were
refused, since a CDN serves unrelated sites from one address.

A group is a guess, and the members take turns in it, so a wrong one would hold them all to
the pace of the slowest. A member is let go, or a small group dissolved, on any of these:

- The group's refusals keep falling on one member, so the limit is its own.
- A member that was never served fails again, so it is down.
- A member that was never refused is at another address, or passes a trial outside the group.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.learning.siblings import LEAST_REFUSALS, LONGEST_MEASUREMENT, Siblings
from scrapy_pushback.core.scopes.names import scope_name
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.domains import site_of
from scrapy_pushback.protocol.verdict import Answer

# Seconds without a request after which a host can hardly be refused for its own.
_REST = 1.0
# A run of refusals singles a member out when chance would explain it less often than this.
# A wrong group overloads its slowest member within seconds, so a new one is given up readily.
_CHANCE, _CHANCE_WHILE_NEW = 0.02, 0.3
_NEW_FOR = 8.0
# A host at a group's address joins it if it is refused within so many seconds of a member.
_TOGETHER = 2.0
_SMALL_GROUP = 6
# A trial passes after this many pages. Each one that fails makes the next four times rarer.
_TRIAL_PAGES = 30
# A trial spends the group's limit unseen, so none is made until a host has had so many pages.
_WORTH_A_TRIAL = 12
_MOST_LISTED = 1000


@dataclass(slots=True)
class _Group:
    refused: set[str] = field(default_factory=set)
    """The members that have been refused."""
    suspects: set[str] = field(default_factory=set)
    """Those that were never served, and have failed once although the group kept its limit."""
    addresses: set[str] = field(default_factory=set)
    learned_alone: dict[str, LearnedLimits] = field(default_factory=dict)
    """What the members of a small group had learned before it, in case it is a mistake."""
    pages: Counter[str] = field(default_factory=Counter)
    """The pages of each member that has never been refused."""
    accepted: int = 0
    last_accepted: str = ""
    run: tuple[str, int] = ("", 0)
    """The host that the latest refusals fell on, and how many did while others were served."""
    new_until: float = 0.0
    """It stops being new at this time, or once a second member has been refused."""
    refused_at: float = -math.inf
    is_confirmed: bool = False
    """It has refused a host that is known to be up."""
    failures_in_a_row: int = 0
    on_trial: str = ""
    trial_pages: int = 0
    next_trial: int = _TRIAL_PAGES
    trial_spacing: int = _TRIAL_PAGES


class SiblingGroups:
    def __init__(self, crawl: Crawl) -> None:
        self._crawl = crawl
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._decisions = crawl.decisions
        self._siblings: dict[str, Siblings] = {}
        """The evidence for each group that might be formed, the oldest first."""
        self._groups: dict[str, _Group] = {}
        self._trials: dict[str, str] = {}
        """The group of each host that is on trial outside it."""
        self._mistakes: Counter[str] = Counter()
        crawl.hooks.forgotten.append(self._forget)

    def accepted(self, download: Download) -> None:
        host = download.route.host
        if group := self._router.group_of(host):
            self._member_accepted(group, host, download)
        elif host in self._trials:
            self._trial_page(self._trials[host])
        elif self._siblings:
            now = clock.now()
            self._drop_old_evidence(now)
            for name in _group_names(download):
                if name in self._siblings:
                    self._siblings[name].accept(host, now)

    def refused(self, download: Download, answer: Answer, now: float) -> None:
        host = download.route.host
        is_up = answer.names_the_rate or download.pace.pages > 0
        if name := self._router.group_of(host):
            if name in download.extras:  # Otherwise it was sent before the group was formed.
                self._group_refused(name, download, now, is_up=is_up)
        elif host in self._trials:
            self._fail_trial(host, download)
        # A page that fails again, or one that is forbidden on an unknown host, proves nothing.
        elif download.failed_at is None and (is_up or answer.is_about_load):
            self._drop_old_evidence(now)
            for name in _group_names(download):
                # After two mistakes, these siblings are known to have dead hosts among them.
                may_count = is_up or self._mistakes[name] < 2
                if may_count and self._weigh(name, download, answer, now):
                    return

    def _weigh(self, name: str, download: Download, answer: Answer, now: float) -> bool:
        """Add a refusal to the evidence for a group. Return whether its host is now a member."""
        pace = download.pace
        has_rested = not (pace.episode or pace.has_learned_limit) and download.rest >= _REST
        siblings = self._siblings.setdefault(name, Siblings(now))
        siblings.refuse(
            download.route.host,
            now,
            is_unprovoked=has_rested or not pace.pages,
            is_a_limit=not download.tests and (pace.is_limiters(answer) or bool(pace.episode)),
        )
        group = None if _is_domain(name) else self._groups.get(name)
        is_with_group = group is not None and now < group.refused_at + _TOGETHER
        if not (is_with_group or siblings.share_a_limiter(now, self._mistakes[name])):
            return False
        hosts = siblings.refused
        if self._listed(name) is not None:
            self._join(name, hosts, download)
        # Hosts of one domain form that domain's group, so an address's needs two domains.
        elif len(hosts if _is_domain(name) else set(map(site_of, hosts))) > 1:
            self._scopes[name].seed(siblings.rate(now), answer.cause, now)
            if _is_domain(name):
                self._list(name, siblings.outsiders())
            self._join(name, hosts, download)
            self._groups[name].refused_at = now
            if not self._mistakes[name]:  # One that had to be formed again is hardly a mistake.
                self._groups[name].new_until = now + _NEW_FOR
            named = " and ".join(sorted(hosts)[:2]) + (" and others" if len(hosts) > 2 else "")
            reason = f"{named} are refused together, and get one limit"
            self._decisions.announce(name, Step(Action.SCOPE, "shared_limit", reason))
        else:
            return False
        del self._siblings[name]
        return True

    def _drop_old_evidence(self, now: float) -> None:
        while oldest := next(iter(self._siblings), None):
            if now < self._siblings[oldest].since + LONGEST_MEASUREMENT:
                break
            del self._siblings[oldest]

    def _join(self, name: str, hosts: set[str], download: Download) -> None:
        group = self._groups.setdefault(name, _Group())
        group.refused |= hosts
        group.addresses |= {address} if (address := _address_of(download)) else set()
        for host in hosts:
            # What it has learned from its refusals was the group's limit.
            learned = self._scopes[host].forget_limit()
            self._scopes[name].take_in(learned)
            if len(group.refused) <= _SMALL_GROUP:
                group.learned_alone[host] = learned
        listed = set(self._listed(name) or ())
        self._list(name, listed - hosts if _is_domain(name) else listed | hosts)

    def _group_refused(self, name: str, download: Download, now: float, *, is_up: bool) -> None:
        group, host = self._groups.setdefault(name, _Group()), download.route.host
        # Requests that were under way together are refused together, which shows nothing.
        is_fresh, group.refused_at = download.sent >= group.refused_at, now
        is_expected = download.extras[name].tests or self._scopes[name].expects_a_refusal
        if group.on_trial in self._trials and not is_expected:
            self._fail_trial(group.on_trial, download)  # It has spent the group's limit.
        # A retry or a control request is sent early on purpose, for the same host.
        if is_up and download.failed_at is None and not download.is_control:
            self._member_refused(name, host)
        elif is_fresh and not (is_up or is_expected):
            self._unknown_member_failed(name, host)

    def _member_refused(self, name: str, host: str) -> None:
        group = self._groups[name]
        group.is_confirmed = True
        group.refused.add(host)
        group.pages.pop(host, None)
        last, length = group.run
        if last not in {"", host}:
            group.new_until = 0.0
        length = length + bool(group.last_accepted) if last == host else 1
        group.run, group.last_accepted = (host, length), ""
        members = max(len(group.refused), 2)
        is_new = group.refused_at < group.new_until
        if members ** (1 - length) >= (_CHANCE_WHILE_NEW if is_new else _CHANCE):
            return
        reason = f"only {host} is refused, so the limit is not shared"
        if members <= _SMALL_GROUP:
            self._dissolve(name, reason)
        elif length >= LEAST_REFUSALS:
            self._release(name, host, reason)

    def _unknown_member_failed(self, name: str, host: str) -> None:
        """A 503 from a host that was never served may be the limiter's, or the host may be down."""
        group = self._groups[name]
        group.failures_in_a_row += 1
        is_repeat = host in group.refused
        group.refused.add(host)
        if not group.is_confirmed and (is_repeat or group.failures_in_a_row > 1):
            self._dissolve(name, "the hosts that failed are down, and share no limit")
        elif host in group.suspects:
            self._release(name, host, f"{host} is down, and leaves the group")
        else:
            group.suspects.add(host)

    def _member_accepted(self, name: str, host: str, download: Download) -> None:
        group = self._groups.setdefault(name, _Group())
        group.accepted += 1
        group.failures_in_a_row = 0
        group.is_confirmed |= host in group.refused
        if host != group.run[0]:
            group.last_accepted = host
        if host in group.refused or not _is_domain(name):
            return
        address = _address_of(download)
        if address and group.addresses and address not in group.addresses:
            self._release(name, host, f"{host} is at another address, and leaves the group")
            return
        group.pages[host] += 1
        if group.accepted >= group.next_trial and group.pages[host] >= _WORTH_A_TRIAL:
            self._begin_trial(name, group)

    def _begin_trial(self, name: str, group: _Group) -> None:
        """Trials grow rare, so each goes to the host that has the most to gain."""
        waiting, pages = self._crawl.count_waiting(), group.pages
        members = (each for each in pages if self._router.group_of(each) == name)
        host = max(members, key=lambda each: (waiting[each], pages[each]))
        del pages[host]
        self._trials.pop(group.on_trial, None)  # It has run out of pages, and stays outside.
        group.on_trial, group.trial_pages, self._trials[host] = host, 0, name
        group.next_trial = group.accepted + 10 * group.trial_spacing
        # Until it has passed, the trial is kept from other workers and from the next run.
        self._router.apply_rule(f"group {name}", sorted({host, *(self._listed(name) or ())}))
        reason = f"{host} was never refused, and is tried outside the group"
        self._decisions.record(name, Step(Action.SCOPE, "own_limit", reason))

    def _trial_page(self, name: str) -> None:
        group = self._groups[name]
        group.trial_pages += 1
        if group.trial_pages >= _TRIAL_PAGES:
            del self._trials[group.on_trial]
            self._list(name, set(self._listed(name) or ()))
            self._end_trial(group)

    def _fail_trial(self, host: str, download: Download) -> None:
        name = self._trials.pop(host)
        self._groups[name].trial_spacing *= 4
        self._end_trial(self._groups[name])
        self._join(name, {host}, download)

    def _end_trial(self, group: _Group) -> None:
        group.on_trial, group.next_trial = "", group.accepted + group.trial_spacing

    def _release(self, name: str, host: str, reason: str) -> None:
        self._groups[name].refused.discard(host)
        listed = set(self._listed(name) or ())
        self._list(name, listed | {host} if _is_domain(name) else listed - {host})
        self._decisions.record(name, Step(Action.SCOPE, "own_limit", reason))

    def _dissolve(self, name: str, reason: str) -> None:
        group = self._groups.pop(name)
        self._trials.pop(group.on_trial, None)
        self._mistakes[name] = min(self._mistakes[name] + 1, LEAST_REFUSALS)
        self._scopes[name].forget_limit()
        for host, learned in group.learned_alone.items():
            self._scopes[host].recall_limit(learned)
        self._router.set_rule(f"group {name}", None)
        self._decisions.announce(name, Step(Action.SCOPE, "own_limit", reason))

    def _listed(self, name: str) -> list[str] | None:
        """Return the hosts that a group's rule lists, or None if there is no such group."""
        hosts: list[str] | None = self._scopes.rules.get(f"group {name}")
        return hosts

    def _list(self, name: str, hosts: set[str]) -> None:
        self._router.set_rule(f"group {name}", sorted(hosts)[:_MOST_LISTED])

    def _forget(self, host: str) -> None:
        for group in self._groups.values():
            group.refused.discard(host)
            group.suspects.discard(host)
            group.pages.pop(host, None)
            group.learned_alone.pop(host, None)


def _is_domain(name: str) -> bool:
    return name.startswith("*.")


def _group_names(download: Download) -> list[str]:
    """Return the groups that a download's host could be in."""
    names = [scope_name(f"*.{site_of(download.route.host)}", "group")]
    if address := _address_of(download):
        names.append(scope_name(address, "group"))
    return names


def _address_of(download: Download) -> str | None:
    response = download.response
    # Behind a proxy, the address that we connect to is the proxy's.
    if download.may_be_proxied or not (response and response.ip_address):
        return None
    return str(response.ip_address)
