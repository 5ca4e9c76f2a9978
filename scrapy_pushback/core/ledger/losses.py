"""Say what was lost: a decision for each request, one closing error, and the finish reason."""

from __future__ import annotations

import logging
from collections import Counter

from scrapy import Request
from scrapy.crawler import Crawler

from scrapy_pushback.core.config import read_count, read_flag
from scrapy_pushback.core.ledger.endings import Loss
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.pacing.records import Action, Step
from scrapy_pushback.protocol.masking import mask_url

UNACCOUNTED = (
    "The requests that were accepted and those that ended differ by %d. This is a "
    "bug in scrapy-pushback. Please report it, with the pushback/requests/* stats."
)
_CAUSES_NAMED = 5
_WITH_JOB = "To fetch them again, run the same command with -s PUSHBACK_RETRY_LOST=1."
_WITHOUT_JOB = (
    "To fetch them again, repeat the crawl. With JOBDIR set, lost requests are kept, and "
    "-s PUSHBACK_RETRY_LOST=1 fetches only those."
)


class LossRecord:
    def __init__(self, decisions: Decisions, tally: Tally) -> None:
        self._decisions = decisions
        self._tally = tally

    def record(self, url: str, loss: Loss) -> None:
        self._tally.count_loss(loss.scope, loss.cause, url)
        self._decisions.record(loss.scope, Step(Action.LOST, loss.cause, loss.reason), Request(url))


class Losses(LossRecord):
    """Records losses, and also makes the crawl answer for them."""

    def __init__(self, crawler: Crawler, decisions: Decisions, tally: Tally) -> None:
        super().__init__(decisions, tally)
        settings = crawler.settings
        is_limited = str(settings.get("PUSHBACK_MAX_LOST")).lower() not in {"none", ""}
        self._most = read_count(settings, "PUSHBACK_MAX_LOST") if is_limited else None
        if read_flag(settings, "PUSHBACK_RETRY_LOST") and not settings.get("JOBDIR"):
            raise ValueError(
                "PUSHBACK_RETRY_LOST is on, but only a job keeps lost requests. Set JOBDIR to the "
                "directory of the crawl that lost them."
            )
        self._examples: dict[str, str] = {}
        self.earlier: Counter[str] = Counter()
        """What earlier runs of an unfinished job lost, by cause."""
        self.are_kept = False
        """Whether a job keeps the lost requests."""

    def record(self, url: str, loss: Loss) -> None:
        super().record(url, loss)
        if loss.cause not in self._examples:
            self._examples[loss.cause] = f", such as {mask_url(url)[:200]} ({loss.reason})"

    def finish_reason(self, reason: str) -> str:
        lost = self._tally.losses.total() + self.earlier.total()
        is_too_many = self._most is not None and lost > self._most
        return "incomplete" if reason == "finished" and is_too_many else reason

    def report(self, unaccounted: int) -> None:
        """Call before `spider_closed`, at which Scrapy stops counting errors for its monitors."""
        self._tally.close()
        if unaccounted:
            self._decisions.say(logging.ERROR, UNACCOUNTED, unaccounted)
        causes = self._tally.losses + self.earlier
        if not causes:
            return
        named = causes.most_common(_CAUSES_NAMED)
        parts = [f"{count} to {cause}{self._examples.get(cause, '')}" for cause, count in named]
        if others := causes.total() - sum(count for _, count in named):
            parts.append(f"{others} to other causes")
        self._decisions.say(
            logging.ERROR,
            "Lost %d %s%s: %s. %s",
            causes.total(),
            "request" if causes.total() == 1 else "requests",
            f" ({self.earlier.total()} in earlier runs of this job)" if self.earlier else "",
            "; ".join(parts),
            _WITH_JOB if self.are_kept else _WITHOUT_JOB,
        )
