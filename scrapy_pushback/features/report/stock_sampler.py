"""Sample what each host waits for in a crawl that is only observed, from Scrapy's own slots."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from scrapy_pushback.adapter.engine import SlotState, downloader_load, slots_in_use
from scrapy_pushback.core import clock
from scrapy_pushback.core.config import read_flag
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.features.report.hints import setting_behind
from scrapy_pushback.features.report.sampler import MAX_SAMPLED, PaceReading
from scrapy_pushback.features.report.table import HostRow, closing_table
from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.protocol.masking import slot_name


class StockSampler:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        self._crawler, self._config = observation.crawler, observation.config
        self._tally = observation.tally
        self._has_autothrottle = read_flag(self._crawler.settings, "AUTOTHROTTLE_ENABLED")
        self._sampled_at = 0.0
        self._delays: dict[str, float] = {}
        """The delay that each host's slot was last seen to have."""

    def tick(self) -> None:
        now = clock.now()
        elapsed, self._sampled_at = now - (self._sampled_at or now), now
        active, most = downloader_load(self._crawler)()
        bounds = {}
        for slot in slots_in_use(self._crawler):
            if host := route_of(slot.request).host:
                self._delays[host] = slot.delay
                if slot.has_queue or 0 < most <= active:
                    bounds[host] = self._bound_of(slot)
        for host, bound in bounds.items():
            self._tally.count_wait(host, bound, elapsed)
        if len(self._delays) > 2 * len(self._tally.totals) + MAX_SAMPLED:
            self._delays = {h: d for h, d in self._delays.items() if h in self._tally.totals}

    def reading(self, host: str, bounds: Iterable[str]) -> PaceReading:
        limits = self._limits_of(host)
        return PaceReading(
            self._delays.get(host, limits.delay),
            max(limits.delay, self._observation.robots_delays.get(host, 0.0)),
            None,
            {bound: setting_behind(bound, host, limits, self._config) for bound in bounds},
        )

    def log_table(self) -> None:
        if rows := [self._row(host) for host in self._tally.busiest()]:
            table = closing_table(self._tally, rows, {})
            self._observation.decisions.say(logging.INFO, "This crawl was observed. %s", table)

    def _row(self, host: str) -> HostRow:
        counts = self._tally.totals[host]
        gap, _, _, settings = self.reading(host, counts.waited)
        refused, setting = counts.refused - counts.bad_pages, settings.get(counts.bound or "")
        return HostRow(host, counts.pages, max(refused, 0), counts.lost, gap, counts.bound, setting)

    def _bound_of(self, slot: SlotState) -> str:
        if not slot.has_queue:
            return "total_concurrency"
        if not slot.is_in_delay:
            return "concurrency"
        is_raised = slot.delay > self._limits_of(slot_name(slot.key)).delay
        return "autothrottle" if is_raised and self._has_autothrottle else "fixed_delay"

    def _limits_of(self, name: str) -> Limits:
        return self._config.slot_limits.get(name, self._config.limits)
