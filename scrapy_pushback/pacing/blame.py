"""Tell one forbidden page from a host that blocks us.

Blocks that come in a run are the host's. A lone block may be a forbidden page or a
rate limiter that is only just exceeded, and nothing in the response says which. Its
retry does: a forbidden page is blocked again, and a limited one comes through.
"""

from __future__ import annotations

from dataclasses import dataclass

from scrapy_pushback.pacing.records import Fetch

_NEIGHBOURS = 0b111
_FIRST_EARLY_RETRY = 3
# A forbidden page never comes through, but a limited one may well be blocked twice.
_CAME_THROUGH = 2
_BLOCKED_AGAIN = -1


@dataclass(slots=True)
class Blame:
    recent: int = _NEIGHBOURS
    """One bit an answer, newest lowest, set for a refusal. A new host has no credit."""
    seen_healthy: bool = False
    evidence: int = 0
    """Above 0 while retries suggest that blocks are about the rate."""
    blocks: int = 0
    next_early_retry: int = _FIRST_EARLY_RETRY

    @property
    def in_a_run(self) -> bool:
        return self.recent.bit_count() >= 2

    @property
    def blocks_pass(self) -> bool:
        return self.evidence > 0

    def accept(self, fetch: Fetch, *, healthy: bool) -> None:
        self.recent = (self.recent << 1) & _NEIGHBOURS if self.seen_healthy else 0
        self.seen_healthy = True
        if healthy and fetch.was_blocked:
            self._weigh(_CAME_THROUGH)

    def refuse(self) -> None:
        self.recent = (self.recent << 1 | 1) & _NEIGHBOURS

    def is_the_page(self, fetch: Fetch) -> bool:
        """Take in a block, and say whether the page alone is at fault."""
        if not fetch.was_blocked:
            self.blocks += 1
            return not (self.in_a_run or self.blocks_pass)
        among_healthy = not self.recent & 1 and not self.in_a_run
        if among_healthy:
            self._weigh(_BLOCKED_AGAIN)
        return among_healthy or fetch.page_at_fault

    def wants_early_retry(self) -> bool:
        """Retries queue last, so now and then one goes first to bring evidence."""
        if self.blocks < self.next_early_retry:
            return False
        self.next_early_retry = self.blocks * 3 // 2
        return True

    def _weigh(self, evidence: int) -> None:
        believed = self.blocks_pass
        self.evidence = min(max(self.evidence + evidence, _BLOCKED_AGAIN), 2 * _CAME_THROUGH)
        if self.blocks_pass != believed:
            self.blocks, self.next_early_retry = 0, _FIRST_EARLY_RETRY
