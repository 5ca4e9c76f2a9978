"""Change a running crawl's paces from outside, as `PushbackThrottle`'s methods do."""

from __future__ import annotations

from scrapy_pushback.core import clock
from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.gate.gate import Gate
from scrapy_pushback.core.scopes.names import current_name, scope_name
from scrapy_pushback.core.scopes.stated_limits import parse_pattern
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.domains import canonical_host
from scrapy_pushback.protocol.masking import slot_name


class Steering:
    def __init__(self, crawl: Crawl, gate: Gate) -> None:
        self._scopes = crawl.scopes
        self._router = crawl.router
        self._slots = crawl.config.slot_limits
        self._gate = gate
        self._decisions = crawl.decisions

    def hold(self, host: str, seconds: float) -> None:
        name = self._name_for(host)
        longest = self._scopes[name].limits.max_wait
        # A longer hold would not be waited for: it would fail the host's requests.
        if not isinstance(seconds, (int, float)) or not 0 < seconds <= longest:
            raise ValueError(
                f"hold() needs seconds above 0 and up to PUSHBACK_MAX_WAIT ({longest:g}), "
                f"not {seconds!r}."
            )
        pace, now = self._scopes[name], clock.now()
        pace.hold(seconds, "operator", now)
        left = pace.held_until - now
        reason = f"hold() asks for {seconds:g} s, and the hold now lasts {left:.1f} s"
        self._decisions.announce(name, Step(Action.HOLD, "operator", reason, left))
        self._gate.review(name)

    def set_limit(self, pattern: str, limit: str | None) -> None:
        parsed = parse_pattern(pattern)
        self._router.set_rule(f"limit {parsed}", limit)
        reason = "set_limit() lifts its limit" if limit is None else f"set_limit() makes it {limit}"
        step = Step(Action.SCOPE, "operator", reason)
        self._decisions.announce(scope_name(str(parsed), "limit"), step)

    def _name_for(self, text: str) -> str:
        """The text is a name from `paces()`, or a host or a slot as the user writes it."""
        slot, known = slot_name(text), self._scopes.paces
        for name in (text, slot, current_name(text)):
            if name in known:
                return name
        if slot in self._slots or "***" in slot or "@" in slot:
            return slot
        host = "" if "/" in text or "*" in text else canonical_host(text)
        if not host:
            raise ValueError(
                'hold() needs a hostname such as "example.com", a slot, or a name from paces().'
            )
        return host
