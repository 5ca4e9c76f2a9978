"""Put what is remembered into words, one line for each scope."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from scrapy_pushback.core.public.advice import settings_for
from scrapy_pushback.pacing.budget import Budget
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.pacing.stored import restore

_UNITS = {1: "second", 60: "minute", 3600: "hour", 86_400: "day"}
_HOSTS_NAMED = 3


def describe(entries: Iterable[tuple[str, str, Any]], now: float) -> list[str]:
    facts: dict[str, list[str]] = defaultdict(list)
    for kind, name, saved in entries:
        try:
            if kind == "rule":
                rule, _, name = name.partition(" ")
                name = f"{name} [limit]" if rule == "limit" else name
                found = [_rule(rule, name, saved)]
            else:
                found = list(_pace(name, saved, now) if kind == "pace" else _budget(saved, now))
        except (ValueError, TypeError) as error:
            found = [f"unreadable ({error})"]
        if found:
            facts[name] += found
    width = min(50, max(map(len, facts), default=0))
    lines = (f"{name:{width}}  {'; '.join(facts[name])}" for name in sorted(facts))
    # A name may come from a site, and a terminal would act on its control characters.
    return [line if line.isprintable() else ascii(line)[1:-1] for line in lines]


def _pace(name: str, saved: Any, now: float) -> Iterator[str]:
    pace = HostPace(Limits(concurrency=sys.maxsize))
    restore(pace, saved)
    if finding := pace.finding():
        learned_at = saved.get("limit_learned_at")
        age = f", learned {_duration(now - learned_at)} ago" if learned_at else ""
        yield f"limit of {finding.words} ({finding.certainty}{age})"
        yield from settings_for(name, finding)
    if pace.held_until > now:
        yield f"on hold for {_duration(pace.held_until - now)}"
    elif pace.paused_until > now:
        yield f"paused for {_duration(pace.paused_until - now)}"
    for window in pace.quotas.windows.values() if pace.quotas else ():
        if window.ends > now:
            yield f"quota {max(0, window.remaining):.0f} left for {_duration(window.ends - now)}"


def _budget(saved: Any, now: float) -> Iterator[str]:
    budget = Budget.from_saved(saved)
    for used, allowed, seconds in budget.usage(now):
        if used:
            yield f"spent {used} of {allowed}/{_UNITS.get(int(seconds)) or _duration(seconds)}"
    if budget.renews_at > now:
        yield f"renews in {_duration(budget.renews_at - now)}"


def _rule(kind: str, name: str, value: Any) -> str:
    if kind == "limit":
        return "lifted while crawling" if value is None else f"set to {value} while crawling"
    if kind != "group":
        return "has a limiter of its own"
    hosts = ", ".join(value[:_HOSTS_NAMED]) + (" and others" if value[_HOSTS_NAMED:] else "")
    if name.startswith("*."):
        return "one limiter for all its hosts" + (f" but {hosts}" if hosts else "")
    return f"one limiter for {hosts}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(0.0, seconds))))
