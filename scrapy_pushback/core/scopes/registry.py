"""The pace of every scope, made when its name is first asked for."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from scrapy_pushback.core.config import Config
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.scopes.names import kind_of, subject_of
from scrapy_pushback.core.scopes.route import Route
from scrapy_pushback.core.scopes.stated_limits import Pattern, StatedLimits, parse_rates
from scrapy_pushback.exceptions import HostUnavailable
from scrapy_pushback.pacing.budget import Budget, Rate
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.quota import DeclaredQuotas
from scrapy_pushback.pacing.records import Action, Limits, Step
from scrapy_pushback.pacing.stops import stop_of
from scrapy_pushback.protocol.keys import mask_slot
from scrapy_pushback.protocol.masking import slot_name

MAX_IDLE_SCOPES = 10_000


class _Paces(dict[str, HostPace]):
    """Looking up a name makes its pace."""

    def __init__(self, create: Callable[[str], HostPace]) -> None:
        self._create = create

    def __missing__(self, name: str) -> HostPace:
        return self._create(name)


class Scopes:
    def __init__(
        self, config: Config, stated: dict[Pattern, str], decisions: Decisions, hooks: Hooks
    ) -> None:
        self._config = config
        self._decisions = decisions
        self._hooks = hooks
        self.trusts_quotas_of = config.trusts_quotas_of
        self._slot_limits: dict[str, Limits] = {}
        # The request's main pace keeps the delay and the concurrency, so the others keep neither.
        self._rate_only = replace(
            config.limits, delay=0.0, start_delay=0.0, concurrency=sys.maxsize, rate_only=True
        )
        self.paces: dict[str, HostPace] = _Paces(self._create)
        self.budgets: dict[str, Budget] = {}
        """What each stated limit has spent."""
        self.accounts: Counter[str] = Counter()
        """How many accounts each host has had."""
        self.stopped: dict[str, str] = {}
        """The reason for each scope that was stopped and has not answered since."""
        self.stated = StatedLimits()
        self.used_patterns: set[str] = set()
        self.rules: dict[str, Any] = {}
        """See router.py."""
        for pattern, text in stated.items():
            self.stated.set(pattern, parse_rates(pattern, text))

    def __getitem__(self, name: str) -> HostPace:
        return self.paces[name]

    def name_of_slot(self, key: object) -> str:
        """Return the scope that a key of Scrapy's slots stands for. It may be a host's name."""
        return str(key) if str(key) in self.paces else slot_name(key)

    def set_limit(self, pattern: Pattern, rates: list[Rate] | None) -> None:
        """Change or lift a stated limit. What it has spent counts against the new one."""
        self.stated.set(pattern, rates)
        for name in self.paces:
            if kind_of(name) == "limit" and subject_of(name) == str(pattern):
                old = self.budgets.pop(name, None)
                self.stopped.pop(name, None)
                if rates:
                    self.budgets[name] = Budget(rates)
                    self.budgets[name].load(old.dump() if old else {})

    def set_slot_limits(self, name: str, **changes: Any) -> None:
        """Follow a delay or a concurrency that the spider gave one of Scrapy's slots.

        Plugins set these too, so they may slow a scope down but never undercut the settings.
        """
        least = self._configured_limits(name)
        asked = replace(self[name].limits, **changes)
        limits = self._slot_limits[name] = replace(
            asked,
            delay=max(asked.delay, least.delay),
            concurrency=min(asked.concurrency, least.concurrency),
        )
        self[name].set_limits(limits)

    def announce_change(self) -> None:
        """Have every waiting request looked at again."""
        for hook in self._hooks.routes_changed:
            hook()

    def unavailable(self, route: Route, now: float) -> HostUnavailable | None:
        """Return the error that requests on this route get instead of a wait, if any."""
        is_plain = route.scope == route.host and not route.extras
        if is_plain and stop_of(self.paces[route.scope], now) is None:
            return None
        for name in (route.scope, route.host, *route.extras):
            if stop := self.check_stop(name, now):
                return HostUnavailable(name, stop.cause, stop.reason)
        return None

    def check_stop(self, name: str, now: float) -> Step | None:
        """Return why a scope is stopped, if it is, and announce a new stop."""
        stop = stop_of(self.paces[name], now)
        if name in self.budgets:
            stop = stop or self._budget_stop(name, now)
        if stop and name not in self.stopped:
            self.stopped[name] = stop.reason
            self._decisions.record(name, stop)
        return stop

    def forget_idle(self, now: float, find_wanted: Callable[[], Container[str]]) -> None:
        """Bound the scopes that nothing is waiting for, dropping the longest unused."""
        if len(self.paces) <= MAX_IDLE_SCOPES:
            return
        wanted = find_wanted()
        idle = [
            (pace.last_send, name)
            for name, pace in self.paces.items()
            if name not in wanted and not pace.in_flight and pace.due() <= now
            if name not in self.budgets or self.budgets[name].is_unused(now)
        ]
        for _, name in sorted(idle)[:-MAX_IDLE_SCOPES]:
            del self.paces[name]
            self.accounts.pop(name, None)
            self.budgets.pop(name, None)
            self.stopped.pop(name, None)
            for forget in self._hooks.forgotten:
                forget(name)

    def _create(self, name: str) -> HostPace:
        kind = kind_of(name)
        pace = HostPace(self._main_limits(name) if kind == "host" else self._rate_only)
        if kind == "limit" and (rates := self.stated.rates.get(subject_of(name))):
            self.budgets[name] = Budget(rates)
            self.used_patterns.add(subject_of(name))
        if kind == "account":
            self.accounts[subject_of(name)] += 1
        if kind == "quota":  # Nothing says how much it has left until one request is answered.
            pace.quotas = DeclaredQuotas(concurrency=1)
        for wrap in self._hooks.wrap_pace:
            pace = wrap(name, pace)
        self.paces[name] = pace
        for hook in self._hooks.created:
            hook(name, pace)
        return pace

    def _configured_limits(self, name: str) -> Limits:
        slots = self._config.slot_limits
        # DOWNLOAD_SLOTS may name a host whose name looks like a key.
        return slots.get(name) or slots.get(mask_slot(name), self._config.limits)

    def _main_limits(self, name: str) -> Limits:
        limits = self._slot_limits.get(name) or self._configured_limits(name)
        if self.stated.names_host(name):
            # The user knows this host's limit, so there is no need to approach it slowly.
            return replace(limits, start_delay=0.0, jitter=0.0)
        return limits

    def _budget_stop(self, name: str, now: float) -> Step | None:
        renews_at, max_wait = self.budgets[name].renews_at, self._config.limits.max_wait
        if renews_at - now <= max_wait:
            self.stopped.pop(name, None)
            return None
        reason = (
            f"its limit is spent until {utc_words(renews_at)}, a wait of {renews_at - now:.0f} s, "
            f"over PUSHBACK_MAX_WAIT ({max_wait:g} s)"
        )
        return Step(Action.STOP, "max_wait", reason, renews_at - now)


def utc_words(moment: float) -> str:
    latest = datetime.max.replace(year=9000, tzinfo=timezone.utc).timestamp()
    return f"{datetime.fromtimestamp(min(moment, latest), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
