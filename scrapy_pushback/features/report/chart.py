"""One host's rate over time, as SVG.

Shapes are drawn in a box that stretches, and text is placed by percentages outside it,
so that a chart fits any width with no script and its labels keep their size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from scrapy_pushback.features.report.history import History
from scrapy_pushback.features.report.runs import Timeline
from scrapy_pushback.features.report.words import duration, pace_words

_MAX_BINS = 120
_REQUESTS_PER_BIN = 4
_MARK_COLUMNS = 400
# The floor is left out when it allows this many times the highest rate, since the rate's line
# would otherwise be too flat to read.
_FLOOR_HEADROOM = 4
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10800, 21600, 43200, 86400)


@dataclass(slots=True)
class _Bin:
    requests: float = 0.0
    floor_rate: float = 0.0
    limit: float = 0.0


class Chart:
    def __init__(self, history: History, timeline: Timeline, host: str) -> None:
        self._history, self._timeline, self._host = history, timeline, host
        self._start, self._length = self._choose_window()
        self._bins = [_Bin() for _ in range(self._count_bins())]
        self._width = self._length / len(self._bins)
        self._refusals: dict[int, int] = {}
        self._floor = self._limit = 0.0
        self._fill_bins()
        self._rates = [each.requests / self._width for each in self._bins]
        highest = max(*self._rates, *(each.limit for each in self._bins)) or 1.0
        floor_rate = max(each.floor_rate for each in self._bins)
        self._shows_floor = floor_rate <= highest * _FLOOR_HEADROOM
        highest = max(highest, floor_rate if self._shows_floor else 0)
        self._per, self._unit = (1, "second") if highest >= 0.5 else (60, "minute")
        self._step = _round_up(highest * self._per / 4) / self._per
        self._top = max(highest * 1.08, self._step)

    def html(self) -> str:
        holds = "".join(self._holds())
        floors = [each.floor_rate if self._shows_floor else 0 for each in self._bins]
        return (
            f'<figure><svg class="chart" role="img" aria-label="The rate of {escape(self._host)}">'
            f"{holds}{''.join(self._axes())}"
            '<svg viewBox="0 0 100 100" preserveAspectRatio="none">'
            f'<path class="area" d="{self._steps(self._rates, zeros=True)}V100H0Z"/>'
            f'<path class="rate" d="{self._steps(self._rates, zeros=True)}"/>'
            f'<path class="floor" d="{self._steps(floors)}"/>'
            f'<path class="limit" d="{self._steps([each.limit for each in self._bins])}"/>'
            f"</svg>{''.join(self._marks())}</svg>"
            f"<figcaption>{''.join(self._legend(has_holds=bool(holds)))}</figcaption></figure>"
        )

    def _choose_window(self) -> tuple[float, float]:
        """Show the whole crawl, unless the host was active for only a small part of it."""
        timeline = self._timeline
        first, last = timeline.length, 0.0
        for sample in self._history.samples(self._host):
            first = min(first, timeline.elapsed(sample.time - sample.span))
            last = timeline.elapsed(sample.time)
        if 1 <= last - first < timeline.length / 3:
            return first, last - first
        return 0.0, max(timeline.length, 0.001)

    def _offset(self, time: float) -> float:
        return min(max(self._timeline.elapsed(time) - self._start, 0.0), self._length)

    def _count_bins(self) -> int:
        """Make each bin wide enough for a few requests, or the line would show only noise."""
        seconds = samples = requests = 0.0
        for sample in self._history.samples(self._host):
            samples += 1
            seconds += sample.span
            requests += sample.pages + sample.refused + sample.other
        if not requests or not seconds:
            return 1
        width = max(seconds / samples, _REQUESTS_PER_BIN * seconds / requests)
        # A long hold lowers the average rate, which would make the bins too wide for the rest.
        width = min(width, max(seconds / samples, self._length / 12))
        return max(1, min(int(self._length / width), _MAX_BINS))

    def _fill_bins(self) -> None:
        last = len(self._bins) - 1
        for sample in self._history.samples(self._host):
            end = self._offset(sample.time)
            start = min(self._offset(sample.time - sample.span), end - 1e-4)
            requests = sample.pages + sample.refused + sample.other
            first = max(0, min(int(start / self._width), last))
            for index in range(first, min(int(end / self._width), last) + 1):
                overlap = min(end, (index + 1) * self._width) - max(start, index * self._width)
                each = self._bins[index]
                each.requests += requests * max(overlap, 0) / (end - start)
                each.floor_rate = 1 / sample.floor if sample.floor else 0.0
                each.limit = sample.limit
            if sample.refused:
                column = self._column((start + end) / 2)
                self._refusals[column] = self._refusals.get(column, 0) + sample.refused
            self._floor, self._limit = sample.floor, sample.limit or self._limit

    def _column(self, elapsed: float) -> int:
        return round(elapsed / self._length * _MARK_COLUMNS)

    def _y(self, rate: float) -> float:
        return 100 - 100 * rate / self._top

    def _steps(self, rates: list[float], *, zeros: bool = False) -> str:
        path, is_drawing = [], False
        for index, rate in enumerate(rates):
            left, right = (100 * edge / len(rates) for edge in (index, index + 1))
            if rate or zeros:
                move = "V" if is_drawing else f"M{left:.2f} "
                path.append(f"{move}{self._y(rate):.1f}H{right:.2f}")
            is_drawing = bool(rate or zeros)
        return "".join(path)

    def _axes(self) -> Iterator[str]:
        for tick in range(int(self._top / self._step) + 1):
            y = f"{self._y(tick * self._step):.1f}%"
            yield f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>'
            yield f'<text class="y" x="-6" y="{y}">{tick * self._step * self._per:g}</text>'
        least = self._length / 5
        step = next((s for s in _TIME_STEPS if s >= least), 86400 * math.ceil(least / 86400))
        first = step * math.ceil(self._start / step)
        for seconds in range(first, int(self._start + self._length) + 1, step):
            x = f"{100 * (seconds - self._start) / self._length:.2f}%"
            yield f'<text class="x" x="{x}" y="100%" dy="17">{_tick_words(seconds)}</text>'
        for column in self._restarts():
            x = _percent(column)
            yield f'<line class="restart" x1="{x}" x2="{x}" y2="100%"/>'

    def _restarts(self) -> list[int]:
        columns = {self._column(restart - self._start) for restart in self._timeline.restarts}
        return sorted(column for column in columns if 0 < column < _MARK_COLUMNS)

    def _holds(self) -> Iterator[str]:
        longest: dict[int, tuple[float, int]] = {}
        for hold in self._history.events(self._host, "hold"):
            first = self._column(self._offset(hold.time))
            last = self._column(self._offset(hold.time + hold.seconds))
            longest[first] = max(longest.get(first, (0.0, 0)), (hold.seconds, last))
        for first, (seconds, last) in longest.items():
            yield (
                f'<rect class="hold" x="{_percent(first)}" height="100%" '
                f'width="{_percent(max(last - first, 1))}">'
                f"<title>Held for {duration(seconds)}</title></rect>"
            )

    def _marks(self) -> Iterator[str]:
        for column, count in self._refusals.items():
            yield (
                f'<circle class="refusal" cx="{_percent(column)}" cy="-8" r="3.5">'
                f"<title>{count:,} refused</title></circle>"
            )

    def _legend(self, *, has_holds: bool) -> Iterator[str]:
        beyond = "" if self._shows_floor else ", above this chart"
        keys = {
            "rate": f"requests a {self._unit}",
            "floor": self._floor and f"the floor allows {pace_words(self._floor)}{beyond}",
            "limit": self._limit and f"learned limit, last {pace_words(1 / self._limit)}",
            "refusal": self._refusals and "refused",
            "hold": has_holds and "held",
            "restart": self._restarts() and "restart",
        }
        for name, words in keys.items():
            if words:
                yield f'<span><i class="{name}"></i>{words}</span>'


def _percent(column: int) -> str:
    return f"{100 * column / _MARK_COLUMNS:g}%"


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= value)


def _tick_words(seconds: int) -> str:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
