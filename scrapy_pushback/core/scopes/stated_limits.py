"""Read PUSHBACK_LIMITS, and match its patterns at a cost that does not grow with their number."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from scrapy.settings import BaseSettings

from scrapy_pushback.core.config import bad_dict, bad_setting, is_set
from scrapy_pushback.pacing.budget import Rate
from scrapy_pushback.protocol.domains import canonical_host
from scrapy_pushback.protocol.keys import DIGEST, mask_path
from scrapy_pushback.protocol.masking import mask_url, slot_name

SETTING = "PUSHBACK_LIMITS"

_PATTERN = re.compile(
    r"(?P<wild>\*\.)?(?P<host>[\w-]+(?:\.[\w-]+)*\.?|\[[0-9A-Fa-f:.]+\])"
    rf"(?::(?P<port>[0-9]{{1,5}}))?(?P<path>/(?:[^\s*?#]|{DIGEST.pattern})*)?"
)
# A prefix ends where a word does, so /search matches /search.json but not /searchable.
_WORD_END = re.compile(r"(?<![\w-])|(?![\w-])")


class Pattern(NamedTuple):
    host: str
    """A hostname, or ``*.`` and a domain."""
    port: int | None
    path: str
    """Any key in it is masked, and so it is matched against masked paths."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}{f':{self.port}' if self.port else ''}{self.path}"


def parse_pattern(text: object) -> Pattern:
    match = _PATTERN.fullmatch(str(text).strip())
    try:
        if match is None:
            raise ValueError
        host = (match["wild"] or "") + canonical_host(match["host"])
    except ValueError:
        shown = mask_url(str(text)) if "://" in str(text) else slot_name(text)
        raise ValueError(
            f"{shown!r} is not a pattern for {SETTING}. Write a host, with no "
            'scheme or query: "api.example.com", "api.example.com/search" for a path and all '
            'under it, or "*.example.com" for a domain and all of its subdomains.'
        ) from None
    path = mask_path(unquote(match["path"] or ""))
    return Pattern(host, int(match["port"] or 0) or None, "" if path == "/" else path)


def parse_rates(pattern: Pattern, text: object) -> list[Rate]:
    from limits import parse_many  # noqa: PLC0415 - It is slow to import, and seldom needed.

    try:
        rates = [Rate(item.amount, item.get_expiry()) for item in parse_many(str(text))]
    except ValueError:
        rates = []
    if not rates or not all(rate.requests > 0 and rate.seconds > 0 for rate in rates):
        wanted = 'whole numbers above 0, as in "100/minute; 5000/day" or "1 per 2 seconds"'
        raise bad_setting(f"{SETTING}[{str(pattern)!r}]", mask_path(str(text)), wanted)
    return rates


def read_limits(settings: BaseSettings) -> dict[Pattern, str]:
    try:
        entries = settings.getdict(SETTING) if is_set(settings, SETTING) else {}
    except (TypeError, ValueError):
        raise bad_dict(SETTING, '{"api.example.com": "100/minute; 5000/day"}') from None
    limits: dict[Pattern, str] = {}
    for key, text in entries.items():
        pattern = parse_pattern(key)
        parse_rates(pattern, text)
        # Two spellings of one pattern both bind.
        limits[pattern] = f"{limits[pattern]}; {text}" if pattern in limits else str(text)
    return limits


class StatedLimits:
    def __init__(self) -> None:
        self.rates: dict[str, list[Rate]] = {}
        """Each pattern, as text, with its limit."""
        self._by_host: dict[str, dict[tuple[int | None, str], str]] = {}
        self._longest_path = 0

    def set(self, pattern: Pattern, rates: list[Rate] | None) -> None:
        entries = self._by_host.setdefault(pattern.host, {})
        if rates:
            self.rates[str(pattern)] = rates
            entries[pattern.port, pattern.path] = str(pattern)
            self._longest_path = max(self._longest_path, len(pattern.path))
        else:
            self.rates.pop(str(pattern), None)
            entries.pop((pattern.port, pattern.path), None)

    def names_host(self, host: str) -> bool:
        return any(self._entries(host))

    def for_host(self, host: str) -> list[str]:
        """Return the patterns that match every URL of a host."""
        return [entries[None, ""] for entries in self._entries(host) if (None, "") in entries]

    def for_url(self, host: str, port: int, path: str) -> list[str]:
        """Return the other patterns that match, which name a port or a path."""
        narrower = [e for e in self._entries(host) if len(e) > ((None, "") in e)]
        if not narrower:
            return []
        path = mask_path(unquote(path))[: self._longest_path + 1]
        prefixes = {"", *(path[: end.start()] for end in _WORD_END.finditer(path))}
        keys = [(port, prefix) for prefix in prefixes] + [(None, p) for p in prefixes if p]
        return sorted(entries[key] for entries in narrower for key in keys if key in entries)

    def _entries(self, host: str) -> Iterator[dict[tuple[int | None, str], str]]:
        if entries := self._by_host.get(host):
            yield entries
        while host and self._by_host:
            if entries := self._by_host.get(f"*.{host}"):
                yield entries
            host = host.partition(".")[2]
