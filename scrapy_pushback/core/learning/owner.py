"""Decide which scope an answer belongs to. Holds, learning and control requests all follow this.

A healthy answer is every scope's. A failure has one *owner*, and the other scopes take no
notice of it. That is the narrowest scope whose limit could explain it: a named quota that is
spent, a limited path, an account, a group of hosts, or else the main pace. So a spent key
stops no other, and an outage is the whole host's once it has several.
"""

from __future__ import annotations

from scrapy_pushback.core.scopes.names import kind_of
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.protocol.verdict import Answer, Verdict


def owner_of(scopes: Scopes, route: Route, answer: Answer) -> str:
    if not route.extras:
        return route.scope
    # Evidence that was split between two scopes would mislead both, for no other account's gain.
    is_only_account = route.account and scopes.accounts[route.host] <= 1
    widest = route.account if is_only_account else route.scope
    if not may_be_a_limit(answer):
        return widest
    # A limiter refuses in one way, so other failures are none of its scope's business.
    kinds = {kind_of(name): name for name in route.extras}
    if "quota" in kinds and answer.quota_is_spent:
        return kinds["quota"]
    if "path" in kinds and scopes[kinds["path"]].may_be_limiters(answer):
        return kinds["path"]
    if "account" in kinds and not answer.may_be_outage:
        return kinds["account"]
    if "group" in kinds and scopes[kinds["group"]].may_be_limiters(answer):
        return kinds["group"]
    return widest


def suspect_of(scopes: Scopes, route: Route) -> str:
    """Return the scope of a route whose failures are being looked into, or else its main one."""
    if not route.extras:
        return route.scope
    names = (route.scope, *route.extras)
    return max(names, key=lambda name: (scopes[name].wants_control, bool(scopes[name].episode)))


def may_be_a_limit(answer: Answer) -> bool:
    """Limiters often answer 503, but a gateway's other errors are about the server behind it."""
    if answer.verdict is Verdict.BLOCKED or answer.names_the_rate or answer.status == 503:
        return True
    names_a_wait = answer.verdict is Verdict.SLOW_DOWN and answer.retry_after is not None
    return names_a_wait and (answer.is_client_wide or not answer.may_be_outage)
