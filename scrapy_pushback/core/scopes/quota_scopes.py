"""Give the quotas that an answer declares to the scopes that they bind.

A server states how much is left, and that is never tested. Which requests it means is a guess:
see named_quotas.py, split_quota.py and unnamed_quota.py.
"""

from __future__ import annotations

from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.host_quotas import UNNAMED, HostQuotas
from scrapy_pushback.core.scopes.names import account_label_in, scope_name
from scrapy_pushback.core.scopes.split_quota import Remainder, SplitQuota
from scrapy_pushback.pacing.quota import WITHDRAWN
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.paths import resource_of
from scrapy_pushback.protocol.quota_headers import QUOTA_HEADERS, SHORT_WINDOW, Quota
from scrapy_pushback.protocol.verdict import FAILURES, Answer, Verdict

# Seconds for which a spent quota that only one kind of path has shown holds the others too.
# Then one of them goes alone, and may be refused.
_BEFORE_A_TEST = 10.0
_RAW_QUOTA_HEADERS = frozenset(name.title().encode() for name in QUOTA_HEADERS)

_Parts = tuple[dict[str, Answer], Answer]


class QuotaScopes:
    def __init__(self, crawl: Crawl) -> None:
        self._config = crawl.config
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._decisions = crawl.decisions

    def divide(self, download: Download, answer: Answer, client: str) -> _Parts:
        """Return what each quota's scope is to obey, and the rest of the answer.

        `client` is the scope that a host-wide quota binds: the account, or else the main one.
        """
        if not self._config.trusts_quotas_of(download.route.host):
            answer = answer._replace(quotas=())
        if not answer.quotas:
            return self._undeclared(download, answer, client)
        if answer.quotas[0].resource:
            return _apart(self._named(download, answer, client), answer)
        return self._unnamed(download, answer, client)

    def _named(self, download: Download, answer: Answer, client: str) -> str:
        known, name = self._router.quotas_of(download.route.host), answer.quotas[0].resource
        path = urlparse_cached(download.request).path
        self._router.revision += known.named.learn(download.request.method, path, name)
        scope = _scope(download, known.with_resource(name, path), client)
        balance = next((quota for quota in answer.quotas if not quota.is_policy), None)
        # A 304 may cost nothing, so it can leave a shared quota full.
        if balance and answer.status != 304 and name in known.named and resource_of(path):
            split = known.splits.setdefault(name, SplitQuota())
            scopes = {scope, _scope(download, name, client)}
            account = account_label_in(client)
            reading = Remainder(account, resource_of(path), balance, download.sent, clock.now())
            if split.read(reading, sum(self._scopes[each].in_flight for each in scopes)):
                self._router.revision += 1
                how = "for each resource apart" if split.is_split else "for all resources together"
                self._say(download, name, client, f"its remainders show that it counts {how}")
        return _scope(download, known.with_resource(name, path), client)

    def _unnamed(self, download: Download, answer: Answer, client: str) -> _Parts:
        known = self._router.quotas_of(download.route.host)
        method, path = download.request.method, urlparse_cached(download.request).path
        if answer.verdict is Verdict.HEALTHY:
            self._router.revision += known.named.learn(method, path, "")
        reach = known.unnamed
        is_news = reach.learn(method, path, carries=True)
        scope = _scope(download, UNNAMED, client)
        if reach.is_narrow and is_news:
            self._set_reach(download, known, is_narrow=reach.is_ever_missing)
        if reach.is_narrow and reach.is_ever_missing:
            return _apart(scope, answer)
        if reach.has_one_carrier and _is_spent_for_long(answer):
            self._set_reach(download, known, is_narrow=True)
            briefly = (
                each._replace(seconds=min(each.seconds, _BEFORE_A_TEST))
                for each in answer.quotas
                if not each.is_policy
            )
            return {scope: answer}, answer._replace(quotas=tuple(briefly))
        if reach.is_narrow:
            return _apart(scope, answer)
        known.host_wide[account_label_in(client)] = answer.quotas, clock.now()
        return {}, answer

    def _undeclared(self, download: Download, answer: Answer, client: str) -> _Parts:
        """A page that is served without a quota shows that the quota is not the whole host's."""
        own = download.extras.keys() - {client}
        parts = {name: _bare(answer) for name in own if self._scopes[name].quotas}
        bound, known = self._scopes[client].quotas, self._router.quotas.get(download.route.host)
        is_bound = bound is not None and bound.binds
        if not ((is_bound or known) and _is_served_without_quotas(download, answer)):
            return parts, answer
        if known and known.unnamed.carriers:
            method, path = download.request.method, urlparse_cached(download.request).path
            self._router.revision += known.unnamed.learn(method, path, carries=False)
            if not known.unnamed.is_ever_missing:
                return parts, answer
            if not known.unnamed.is_narrow:
                self._set_reach(download, known, is_narrow=True)
                self._say(
                    download, UNNAMED, client, "only some paths declare it, and it binds those"
                )
            if last := known.host_wide.pop(account_label_in(client), None):
                parts[_scope(download, UNNAMED, client)] = _bare(answer, _as_of_now(*last))
        return parts, answer._replace(quotas=WITHDRAWN) if is_bound else answer

    def _set_reach(self, download: Download, known: HostQuotas, *, is_narrow: bool) -> None:
        key = f"quota {scope_name(download.route.host, 'quota', UNNAMED)}"
        carriers = known.unnamed.carriers if is_narrow else None
        self._router.revision += 1
        if self._scopes.rules.get(key) != carriers:
            self._router.set_rule(key, carriers)

    def _say(self, download: Download, quota: str, client: str, reason: str) -> None:
        step = Step(Action.SCOPE, "quota_reach", reason)
        self._decisions.announce(_scope(download, quota, client), step, download.request)


def _scope(download: Download, quota: str, client: str) -> str:
    return scope_name(download.route.host, "quota", quota) + account_label_in(client)


def _apart(scope: str, answer: Answer) -> _Parts:
    """A wait that comes while the quota has requests left is some other limit's."""
    own_wait = answer.retry_after if answer.quota_is_spent else None
    rest = answer._replace(quotas=(), retry_after=None if own_wait else answer.retry_after)
    return {scope: answer._replace(retry_after=own_wait)}, rest


def _bare(answer: Answer, quotas: tuple[Quota, ...] = ()) -> Answer:
    return answer._replace(retry_after=None, quotas=quotas)


def _is_spent_for_long(answer: Answer) -> bool:
    """A refusal's Retry-After is no guess of ours, so it holds the host for all its length."""
    if answer.retry_after and answer.verdict in FAILURES:
        return False
    balances = (quota for quota in answer.quotas if not quota.is_policy)
    return any(quota.requests < 1 and quota.seconds > SHORT_WINDOW for quota in balances)


def _is_served_without_quotas(download: Download, answer: Answer) -> bool:
    """An error may come from a gateway, and a cached copy has its quotas left unread."""
    if answer.verdict is not Verdict.HEALTHY or answer.status == 304 or download.is_robots:
        return False
    headers = download.response.headers if download.response else {}
    return b"Age" not in headers or _RAW_QUOTA_HEADERS.isdisjoint(headers)


def _as_of_now(quotas: tuple[Quota, ...], read_at: float) -> tuple[Quota, ...]:
    age = clock.now() - read_at
    return tuple(
        quota if quota.is_policy else quota._replace(seconds=quota.seconds - age)
        for quota in quotas
        if quota.is_policy or quota.seconds > age
    )
