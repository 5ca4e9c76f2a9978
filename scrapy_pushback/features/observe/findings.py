"""Say what observing found on each host: in Scrapy's log, and as decisions for the report."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from scrapy_pushback.core import clock
from scrapy_pushback.core.ledger.tally import TOP_SCOPES
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.scopes.stated_limits import Pattern
from scrapy_pushback.decisions import Decision
from scrapy_pushback.features.observe.hosts import Host
from scrapy_pushback.features.observe.traffic import SURE_ENOUGH
from scrapy_pushback.pacing.findings import Finding
from scrapy_pushback.protocol.masking import mask_url
from scrapy_pushback.protocol.verdict import Verdict
from scrapy_pushback.signals import decision_made

_ACTION = "finding"
_CAUSES_NAMED = 4
# A fit takes some tens of milliseconds, so only the worst hosts get one.
_HOSTS_FITTED = 20
_TOO_BRIEF = (
    "the answers don't show its rate. Switched on, the package finds it. Observing needs a crawl "
    "that lasts until the host has accepted again a few times."
)


class Remark(NamedTuple):
    cause: str
    words: str
    seconds: float | None = None


def report_findings(observation: Observation, hosts: list[Host]) -> None:
    """`hosts` has the worst first."""
    tally = observation.tally
    refusing = [host for host in hosts if host.refusals][:_HOSTS_FITTED]
    limits = {host.name: _limits_of(host) for host in refusing}
    tally.blame_pages(partial(_is_bad_page, {host.name: host for host in refusing}, limits))
    tally.close()
    lines = []
    for index, host in enumerate(hosts):
        findings = [*_findings(observation, host), *_advice(host, limits.get(host.name, {}))]
        for finding in findings:
            _record(observation, host.name, finding)
        if index < TOP_SCOPES:
            lines += [f"{host.name}:", *(f"  {finding.words}" for finding in findings)]
    if more := len(hosts[TOP_SCOPES:]):
        lines.append(f"and {more:,} more. With PUSHBACK_LOG, the report has them all.")
    summary = "\n".join(["this:", *lines]) if hosts else "no refusal, loss or ignored wait."
    observation.decisions.say(logging.INFO, "Observing found %s", summary)


def _limits_of(host: Host) -> dict[str, Finding]:
    """Return the limit behind each of the commonest refusals, by their cause."""
    causes = (cause for cause, _ in host.refusals.most_common(2))
    fitted = {cause: host.traffic.limit(host.answers[cause]) for cause in causes}
    return {cause: limit for cause, limit in fitted.items() if limit}


def _is_bad_page(
    hosts: dict[str, Host],
    limits: dict[str, dict[str, Finding]],
    name: str,
    cause: str,
    times: list[float],
) -> bool:
    """Stock Scrapy does not try a 403 again, so there one refusal has to be enough."""
    host = hosts.get(name)
    if host is None or cause in limits[name] or cause in host.in_runs or host.served_at <= times[0]:
        return False
    answer = host.answers[cause]
    is_forbidden = answer.verdict is Verdict.BLOCKED and cause == f"http_{answer.status}"
    return is_forbidden or (len(times) > 1 and not answer.names_the_rate)


def _findings(observation: Observation, host: Host) -> Iterator[Remark]:
    if refused := host.refusals.total():
        causes = Counter({host.answers[cause].words: n for cause, n in host.refusals.items()})
        counts = observation.tally.totals.get(host.name)
        words = f"Refused {refused:,} of {host.downloads:,}: {_list(causes)}."
        if counts and counts.bad_pages:
            words += f" Those that look like bad pages' own: {counts.bad_pages:,}."
        yield Remark("refused", words)
    if host.block_pages:
        words = f"Block pages delivered as pages: {host.block_pages:,}"
        yield Remark("block_pages", f"{words}, such as {_shown(host.block_page_url)}")
    if lost := host.losses.total():
        words = f"Lost {lost:,}, such as {_shown(host.lost_url)}: {_list(host.losses)}."
        yield Remark("lost", words)
    if (waits := host.waits) and waits.ignored:
        words = (
            f"Retry-After waits ignored: {waits.ignored:,} of {waits.named:,}, the longest of "
            f"{waits.longest:,.0f} s. Requests sent too early: {waits.early:,}."
        )
        yield Remark("retry_after", words, waits.longest)
    if host.too_soon:
        words = (
            f"The delay of {host.robots_delay:g} s in robots.txt was ignored. "
            f"Requests sent too early: {host.too_soon:,}."
        )
        yield Remark("robots_delay", words, host.robots_delay)
        if not observation.crawler.settings.getbool("ROBOTSTXT_OBEY"):
            yield Remark("setting", "ROBOTSTXT_OBEY = True")


def _advice(host: Host, limits: dict[str, Finding]) -> Iterator[Remark]:
    sure = [limit for limit in limits.values() if limit.confidence >= SURE_ENOUGH]
    for cause, answer in host.answers.items():
        if (limit := limits.get(cause)) and limit in sure:
            words = f"The limit behind {answer.words}: {limit.words} ({limit.certainty})."
            yield Remark("limit", words)
        elif limit or (cause in host.in_runs and answer.names_the_rate):
            yield Remark("limit", f"A limit may be behind {answer.words}, but {_TOO_BRIEF}")
    if stated := "; ".join(limit.stated for limit in sure if limit.stated):
        pattern = str(Pattern(host.name, None, ""))
        yield Remark("setting", f"PUSHBACK_LIMITS = {json.dumps({pattern: stated})}")
    if caps := [limit.concurrency for limit in sure if limit.concurrency]:
        slots = {host.name: {"concurrency": min(caps)}}
        yield Remark("setting", f"DOWNLOAD_SLOTS = {json.dumps(slots)}")


def _list(counts: Counter[str]) -> str:
    parts = [f"{words} ({count:,})" for words, count in counts.most_common(_CAUSES_NAMED)]
    return "; ".join(parts + ["others"] * (len(counts) > _CAUSES_NAMED))


def _shown(url: str) -> str:
    return mask_url(url)[:200]


def _record(observation: Observation, host: str, finding: Remark) -> None:
    cause, words, seconds = finding
    observation.decisions.count(_ACTION)
    observation.decisions.count(f"{_ACTION}/{cause}")
    crawler = observation.crawler
    decision = Decision(clock.now(), _ACTION, host, cause, words, None, seconds)
    crawler.signals.send_catch_log(decision_made, decision=decision, spider=crawler.spider)
