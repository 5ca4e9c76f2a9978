"""An episode: the time from a failure that suspects the host until it serves a page again.

The host is paused, and then gets one request at a time. That alone can't tell a ban from a run
of forbidden pages, so once a queued request has failed as well, every other request is a control
request: a repeat of one that was healthy.

    the control fails                        the host is at fault, until it serves any page
    the control passes, the next page too    the host has recovered
    the control passes, the next page fails,
    and two more controls pass in a row      the pages are at fault

It takes two in a row because a tight limiter also accepts every second request.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from scrapy_pushback.pacing.fit import Fit, Reopenings
from scrapy_pushback.pacing.records import Attempt, Limits
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import Answer

CONTROLS_THAT_CLEAR_THE_HOST = 3
# Failures that are too many to be a coincidence.
SEVERAL = 3
# Beyond what the host is known to close for, a pause is at most this many times the wait so far.
_GROWTH = 8
# Seconds. This ends the commonest ban that each request starts again, which is mod_evasive's.
_SILENCE = 10.3
_MOST_DOUBLINGS = 8
# So many pages that fail in a row, from all over the queue, are hardly all bad.
_TOO_MANY_BAD_PAGES = 12
# No page is given up at once while a limiter has this chance to be behind its failures.
_DOUBT = 0.01
# A try that is refused is worth this many seconds, and this share of the time waited so far.
_PRICE_OF_A_TRY, _SHARE_OF_THE_WAIT = 2.0, 0.2


class KnownClosures(NamedTuple):
    """Seconds for which the host has been found to keep us out. Any longer wait is a new guess."""

    window: float = 0.0
    ban: float = 0.0


@dataclass(slots=True)
class Episode:
    answer: Answer
    """The failure that began it."""
    began: float
    """When that request was sent."""
    was_a_test: bool = False
    """That request was sent sooner than the learned limits allow."""
    is_known: bool = False
    """The host has refused like this before."""
    pause: float = 0.0
    """Seconds of silence before the latest request."""
    longest_pause: float = 0.0
    failed_tries: int = 0
    """Requests that failed although they were sent after a pause."""
    other_failures: int = 0
    """Those of them that failed in another way than the first."""
    hasty_tries: int = 0
    """Pauses in a row for which the fit asked hardly any time."""
    pages: int = 0
    """Different pages that have failed."""
    control_failed: bool = False
    page_was_healthy: bool = False
    """One of the pages that failed had been served before."""
    controls_passed: int = 0
    """Since one last failed."""

    @property
    def signature(self) -> str:
        return self.answer.cause

    @property
    def is_widespread(self) -> bool:
        """Whether more has failed than a bad page or two would account for."""
        return self.control_failed or self.pages >= SEVERAL

    @property
    def is_proven(self) -> bool:
        """Whether it shows more than the earlier failures of a page do."""
        return self.control_failed or min(self.failed_tries, self.pages) >= SEVERAL

    @property
    def condemns_the_host(self) -> bool:
        """Whether it is safe to fail requests without sending them."""
        is_plain = self.answer.names_the_rate and self.is_widespread
        return is_plain or self.page_was_healthy or self.pages >= _TOO_MANY_BAD_PAGES

    def count_page(self, attempt: Attempt) -> None:
        if attempt.is_control and not attempt.is_stand_in:
            self.page_was_healthy = True
        else:
            self.pages += attempt.failed_at is None or attempt.failed_at < self.began

    def double_pause(self, longest: float) -> None:
        self.pause = min(max(2 * self.pause, TUNING.shortest_pause), longest)

    def plan_pause(
        self, fit: Fit, known: KnownClosures, gap: float, limits: Limits, now: float
    ) -> None:
        """Pause until the host is likely to accept again, and for at least `gap` seconds."""
        elapsed, reopenings = now - self.began, fit.reopenings(self.began, known.ban)
        is_slight = fit.sample.accepted and not self.failed_tries
        least = gap if is_slight else max(gap, TUNING.shortest_pause)
        price = _PRICE_OF_A_TRY + elapsed * _SHARE_OF_THE_WAIT
        pause = _best_moment(reopenings, now + least, price) - now
        # When the host reopens is a guess too, so waiting for it may cost only so much.
        if fit.lasting > 0.5 and self.answer.may_be_outage:
            # Asking again can't prolong an outage, as it can a ban.
            pause = min(pause, max(limits.max_delay / 2, elapsed / 3))
        else:
            window = known.window if fit.lasting <= 0.5 else 0.0
            pause = min(pause, max(limits.max_delay, elapsed / 2, window))
        pause = min(pause, max(_GROWTH * max(elapsed, 1.0), *known))
        # A ban that each request starts again ends only in a silence, so a short one is tried.
        may_be_a_ban = fit.lasting > 0.1 and not self.answer.may_be_outage
        if may_be_a_ban and self.longest_pause < _SILENCE < 2 * pause:
            pause = _SILENCE
        self.longest_pause = max(self.longest_pause, pause)
        # If the fit keeps saying that the host is open, it is wrong.
        self.hasty_tries = self.hasty_tries + 1 if pause < 2 * least else 0
        doubled = least * 2 ** min(self.hasty_tries - 2 * SEVERAL, _MOST_DOUBLINGS)
        self.pause = max(pause, least, min(doubled, limits.max_delay))

    def rest_in_doubt(self, fit: Fit, gap: float, now: float) -> float:
        """Return the pause that would end the failures, if a limiter may be behind them after all.

        One can let the controls through by luck, or because they were `gap` seconds apart.
        """
        if fit.refusal < _DOUBT:
            return 0.0
        moments, chances = zip(*fit.reopenings(self.began, 0.0), strict=True)
        is_open = list(accumulate(chances))
        reopens = moments[bisect_left(is_open, (1 - _DOUBT) * is_open[-1])]
        return max(2 * gap, min(reopens - now, now - self.began))

    def fails_controls_like(self, failure: Answer) -> bool:
        return self.control_failed and not self.controls_passed and failure.cause == self.signature

    def is_ended_by(self, attempt: Attempt, failure: Answer) -> bool:
        """Whether the host's limiter has let a control through, and now a page that is bad."""
        is_another = failure.cause != self.signature and not attempt.is_control
        return self.is_known and self.controls_passed > 0 and is_another

    def is_tested_by(self, answer: Answer) -> bool:
        """Whether a failed page's retry should be the next request.

        A limiter lets it through after the pause. A bad page fails again, and so starts the test
        by control requests.
        """
        is_unsettled = self.failed_tries < 2 and not (self.control_failed or self.controls_passed)
        is_plain = answer.names_the_rate or answer.retry_after
        return is_unsettled and answer.cause == self.signature and not is_plain


def _best_moment(reopenings: Reopenings, earliest: float, price: float) -> float:
    """Return when to try a closed host: when the chance to get in is highest for the cost.

    Too early costs a refusal, which is worth `price` seconds. Too late costs the time for which
    the host has been open.
    """
    best, best_ratio = earliest, 0.0
    is_open = open_since = 0.0
    for reopening, chance in reopenings:
        moment = max(reopening, earliest)
        is_open += chance
        open_since += chance * moment
        ratio = is_open / (price * (1.01 - is_open) + is_open * moment - open_since)
        if ratio > best_ratio:
            best, best_ratio = moment, ratio
    return best
