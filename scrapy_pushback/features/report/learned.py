"""Say at the close which limits were learned: in Scrapy's log, and as decisions for the report."""

from __future__ import annotations

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.ledger.tally import TOP_SCOPES
from scrapy_pushback.core.public.advice import settings_for
from scrapy_pushback.pacing.records import Action, Step


def record_findings(core: Core) -> str | None:
    """Record each limit, and return the text for the log."""
    paces, totals = core.scopes.paces, core.tally.totals
    found = {name: finding for name, pace in paces.items() if (finding := pace.finding())}
    worst_first = sorted(found, key=lambda name: -totals[name].refused if name in totals else 0)
    lines = []
    for index, name in enumerate(worst_first):
        finding = found[name]
        words = f"Its limit is {finding.words} ({finding.certainty})."
        steps = [Step(Action.FINDING, "limit", words)]
        steps += [Step(Action.FINDING, "setting", line) for line in settings_for(name, finding)]
        for step in steps:
            core.decisions.record(name, step)
        if index < TOP_SCOPES:
            lines += [f"{name}:", *(f"  {step.reason}" for step in steps)]
    if more := len(worst_first[TOP_SCOPES:]):
        lines.append(f"and {more:,} more. With PUSHBACK_LOG, the report has them all.")
    heading = "Limits that were learned, and the settings that would avoid the refusals next time:"
    return "\n".join([heading, *lines]) if lines else None
