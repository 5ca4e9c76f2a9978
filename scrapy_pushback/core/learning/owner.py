"""Decide which of a download's scopes its answer is about, and tell each of them.

A healthy answer is every scope's. A failure has one *owner*, and the other scopes take no
notice of it. That is the narrowest scope whose limit could explain it: a named quota that is
spent, a limited path, an account, a group of hosts, or else the main pace. So a spent key
stops no other, and an outage is still the whole host's.
"""

from __future__ import annotations

from scrapy.utils.httpobj import urlparse_cached

from scrapy_pushback.core import clock
from scrapy_pushback.core.config import Config
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.learning.groups import SiblingGroups
from scrapy_pushback.core.learning.sections import RefusedSection
from scrapy_pushback.core.learning.teacher import Feedback
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.scopes.names import account_label_in, kind_of, scope_name
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.router import Router
from scrapy_pushback.pacing.records import Action, Attempt, Reaction, Step
from scrapy_pushback.protocol.paths import section_of
from scrapy_pushback.protocol.verdict import FAILURES, Answer, Verdict


class Ownership:
    def __init__(
        self,
        config: Config,
        scopes: Scopes,
        router: Router,
        feedback: Feedback,
        decisions: Decisions,
        hooks: Hooks,
    ) -> None:
        self._config = config
        self._scopes = scopes
        self._router = router
        self._feedback = feedback
        self._decisions = decisions
        self._groups = SiblingGroups(scopes, router, decisions, hooks)
        self._sections: dict[str, RefusedSection] = {}
        hooks.forgotten.append(lambda name: self._sections.pop(name, None))

    def obey(self, download: Download, answer: Answer) -> None:
        """Follow the wait or the quotas that an answer declares.

        A path or a group is only our own inference, so a named wait holds the host as well.
        """
        route = download.route
        if answer.quotas and not self._config.trusts_quotas_of(route.host):
            answer = answer._replace(quotas=())
        if quota := self._quota_scope(download, answer):
            # A wait that comes while the quota has requests left is some other limit's.
            own_wait = answer.retry_after if answer.quota_is_spent else None
            self._obey_in(quota, download, answer._replace(retry_after=own_wait))
            other_wait = None if own_wait else answer.retry_after
            answer = answer._replace(quotas=(), retry_after=other_wait)
        account = _scope_of_kind(download, "account")
        if account and not (answer.retry_after and answer.may_be_outage):
            self._obey_in(account, download, answer)
            return
        self._feedback.obey(route.scope, download, answer, download)
        pace, now = download.pace, clock.now()
        if download.host is not pace and pace.held_until > now:
            download.host.hold(pace.held_until - now, "retry_after", now)
        group = (
            self._router.group_of(route.host)
            if answer.retry_after and answer.verdict in FAILURES
            else None
        )
        if group and self._may_own(group, answer):
            self._obey_in(group, download, answer._replace(quotas=()))

    def teach(self, download: Download, answer: Answer) -> Reaction:
        """Let each scope learn from the final verdict. Return the owner's reaction."""
        main = download.route.scope
        owner = main
        if answer.verdict is Verdict.HEALTHY:
            self._note_page(download)
        elif _may_be_a_limit(answer) and download.adapts and not download.is_robots:
            self._note_refusal(download, answer)
            owner = self._owner(download, answer)
        if owner == main and not download.extras:
            return self._feedback.teach(main, download, answer, download)
        reactions = {}
        for name in (main, *download.extras, *({owner} - {main, *download.extras})):
            attempt = download if name == main else _attempt_in(name, download)
            attempt.is_excused = name != owner and answer.verdict is not Verdict.HOP
            reactions[name] = self._feedback.teach(name, attempt, answer, download)
        return reactions[owner]

    def _obey_in(self, name: str, download: Download, answer: Answer) -> None:
        self._feedback.obey(name, _attempt_in(name, download), answer, download)

    def _quota_scope(self, download: Download, answer: Answer) -> str | None:
        host, resource = download.route.host, answer.quotas[0].resource if answer.quotas else ""
        if resource or (answer.verdict is Verdict.HEALTHY and answer.quotas):
            self._router.learn_quota(download.request, host, resource)
        if not resource:
            return None
        label = account_label_in(_scope_of_kind(download, "account") or "")
        return scope_name(host, "quota", resource) + label

    def _owner(self, download: Download, answer: Answer) -> str:
        route = self._router.route(download.request) if self._router.revision else download.route
        kinds = {kind_of(name): name for name in route.extras}
        if "quota" in kinds and answer.quota_is_spent:
            return kinds["quota"]
        if "path" in kinds and self._may_own(kinds["path"], answer):
            return kinds["path"]
        if "account" in kinds and not answer.may_be_outage:
            return kinds["account"]
        if "group" in kinds and self._may_own(kinds["group"], answer):
            return kinds["group"]
        return download.route.scope

    def _may_own(self, name: str, answer: Answer) -> bool:
        """A limiter refuses in one way, so other failures are none of its scope's business."""
        limiter = self._scopes[name].controller.attribution.limiter
        return answer.names_the_rate or answer.cause == limiter

    def _note_page(self, download: Download) -> None:
        if download.is_robots or download.route.scope != download.route.host:
            return
        self._groups.accepted(download, clock.now())
        if refused := self._sections.get(download.route.host):
            refused.accept(section_of(urlparse_cached(download.request).path))

    def _note_refusal(self, download: Download, answer: Answer) -> None:
        """Look for a limiter that belongs to less than the host, or to more."""
        route, now = download.route, clock.now()
        is_explained = answer.quota_is_spent or _scope_of_kind(download, "account")
        if is_explained or route.scope != route.host or not self._config.limits.backoff:
            return
        path = _scope_of_kind(download, "path")
        if path and self._may_own(path, answer):
            return
        self._groups.refused(download, answer, now)
        if download.failed_at is not None or download.is_control:
            return
        section = section_of(urlparse_cached(download.request).path)
        refused = self._sections.get(route.host)
        if refused is None or refused.section != section:
            self._sections[route.host] = RefusedSection(section, now)
            return
        refused.refused += 1
        # A section that has never been served may simply be forbidden or broken.
        if refused.has_own_limiter and (refused.accepted or answer.names_the_rate):
            self._limit_section(download, answer, self._sections.pop(route.host), now)

    def _limit_section(
        self, download: Download, answer: Answer, refused: RefusedSection, now: float
    ) -> None:
        host = download.route.host
        name = scope_name(host, "path", refused.section)
        if self._scopes.rules.get(f"path {name}"):
            return
        self._scopes[host].forget_limit()
        self._scopes[name].seed(refused.rate(now), answer.cause, now)
        self._router.set_rule(f"path {name}", answer.cause)
        reason = "only this path is refused, so it gets a limit of its own"
        self._decisions.announce(name, Step(Action.SCOPE, "path_limit", reason), download.request)


def _may_be_a_limit(answer: Answer) -> bool:
    """Limiters often answer 503, but a gateway's other errors are about the server behind it."""
    is_named = answer.verdict is Verdict.SLOW_DOWN and answer.retry_after is not None
    is_named &= answer.is_client_wide or not answer.may_be_outage
    return (
        answer.verdict is Verdict.BLOCKED
        or answer.names_the_rate
        or is_named
        or answer.status == 503
    )


def _scope_of_kind(download: Download, kind: str) -> str | None:
    return next((name for name in download.route.extras if kind_of(name) == kind), None)


def _attempt_in(name: str, download: Download) -> Attempt:
    """Return a download as one of its other scopes sees it."""
    attempt = download.extras.get(name)
    if attempt is None:  # The scope was found while the download was under way.
        attempt = download.copy()
        attempt.in_flight, attempt.at_limit = 0, False
    attempt.latency, attempt.adapts = download.latency, download.adapts
    return attempt
