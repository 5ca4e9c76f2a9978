"""Keep a least gap between requests as the server sees them.

A request reaches the server some unknown time after it is released: a name is
looked up, a connection is opened, the event loop is busy. So a gap counts from the
latest moment at which the previous request can have arrived.

Most hosts take longer over some pages than over others, which looks just the same. The site's
own delay is kept whatever that costs. For the operator's, the time that pages often take is put
down to the server, or the same setting would make us far slower than stock Scrapy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

# Covers the rounding of the server's clock and small differences in transit.
_MARGIN = 0.003
_TRUSTED_SHARE = 0.9
# A page is usual up to so many times as far above the quickest as the median page is.
_USUAL = 4.0
# Factor by which one page can move the median, so that a few slow connections never seem usual.
_MEDIAN_STEP = 1.1
# The share of the operator's delay that a usual page may still have spent on its way in.
_USUAL_WAY_IN = 0.04


@dataclass(slots=True)
class PageTimes:
    quickest: float = math.inf
    spread: float = 1.0
    """The median page's time over the quickest's."""

    def latest_arrival(self, sent: float, now: float) -> float:
        """Return the latest time at which a page that is answered now can have been asked for.

        Whatever it took beyond the quickest one may have been spent on the way in.
        """
        at_server = self.quickest * _TRUSTED_SHARE
        return now - at_server if at_server <= now - sent else now

    def move_the_median(self, seconds: float) -> None:
        ratio = seconds / self.quickest if self.quickest else 1.0
        self.spread = min(max(ratio, self.spread / _MEDIAN_STEP), self.spread * _MEDIAN_STEP)


@dataclass(slots=True)
class Floor:
    last_arrival: float = -math.inf
    likely_arrival: float = -math.inf
    """The same, if the server accounts for all the time that a usual page takes."""
    pages: PageTimes = field(default_factory=PageTimes)
    copies: PageTimes | None = None
    """Those that a CDN served. Beside them, each page of the server's own would seem held up."""

    def due(self, robots_delay: float, delay: float = 0.0) -> float:
        due = self.last_arrival + robots_delay + _MARGIN if robots_delay else 0.0
        if not delay:
            return due
        arrival = min(self.last_arrival, self.likely_arrival + delay * _USUAL_WAY_IN)
        return max(due, arrival + delay + _MARGIN)

    def arrived_by(self, moment: float) -> None:
        if moment > self.likely_arrival:
            self.likely_arrival = moment
        if moment > self.last_arrival:
            self.last_arrival = moment

    def latest_arrival(self, sent: float, now: float, *, is_page: bool) -> float:
        """Return the latest time at which a request that is answered now can have arrived."""
        return self.pages.latest_arrival(sent, now) if is_page else now

    def answered(
        self,
        sent: float,
        now: float,
        *,
        is_page: bool,
        is_cached: bool = False,
        is_strict: bool = True,
    ) -> None:
        """Take in an answer. With `is_strict`, even a usual page may have been slow on its way."""
        if not is_page:
            self.arrived_by(now)
            return
        times = self.pages
        if is_cached:
            times = self.copies = self.copies or PageTimes()
        latest, seconds = times.latest_arrival(sent, now), now - sent
        if seconds < times.quickest:
            times.quickest = seconds
        if is_strict or latest == now:
            self.arrived_by(latest)
            return
        self.arrived_by(latest - times.quickest * (times.spread - 1) * _USUAL)
        self.last_arrival = max(self.last_arrival, latest)
        times.move_the_median(seconds)
