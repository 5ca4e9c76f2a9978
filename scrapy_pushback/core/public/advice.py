"""Say what a scope's limit was found to be, and which setting would avoid the refusals."""

from __future__ import annotations

import json
from contextlib import suppress

from scrapy_pushback.core.scopes.names import kind_of, subject_of
from scrapy_pushback.core.scopes.stated_limits import parse_pattern
from scrapy_pushback.pacing.findings import Finding


def settings_for(name: str, finding: Finding) -> list[str]:
    """Return lines for settings.py that keep the limit. Some scopes can't be named in any."""
    lines = []
    if finding.stated and (pattern := _pattern_of(name)):
        lines.append(f"PUSHBACK_LIMITS = {json.dumps({pattern: finding.stated})}")
    if finding.concurrency and kind_of(name) == "host":
        slots = {name: {"concurrency": finding.concurrency}}
        lines.append(f"DOWNLOAD_SLOTS = {json.dumps(slots)}")
    return lines


def _pattern_of(name: str) -> str | None:
    kind, subject = kind_of(name), subject_of(name)
    if kind == "path":
        subject += name.partition(" [path ")[2].partition("]")[0]
    is_an_address_group = kind == "group" and not subject.startswith("*.")
    # A slot's name may be any text, and only one with a dot is likely to be its host's.
    if kind != "quota" and not is_an_address_group and ("." in subject or subject == "localhost"):
        with suppress(ValueError):
            return str(parse_pattern(subject))
    return None
