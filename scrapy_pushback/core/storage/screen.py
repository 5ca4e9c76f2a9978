"""Make what an earlier run stored obey this run's settings.

A feature that has been switched off binds nothing. What it stored is only passed over, so it may
bind again in a run that has the feature on. A stated limit needs nothing here, since a budget
takes its windows from the settings alone.
"""

from __future__ import annotations

from typing import Any

from scrapy_pushback.core.crawl import Crawl
from scrapy_pushback.core.scopes.names import host_of
from scrapy_pushback.pacing.codec import load_fields
from scrapy_pushback.pacing.stored import LASTING

# Seconds. A quota's reset is named in whole seconds, so later answers can move it by this much.
_SAME_WAIT = 2.0


class Screen:
    def __init__(self, crawl: Crawl) -> None:
        self._config = crawl.config
        self.obeys_robots = crawl.crawler.settings.getbool("ROBOTSTXT_OBEY")

    def passes_rule(self, key: str) -> bool:
        """Groups and paths are learned from refusals, so they are a part of backing off."""
        return self._config.limits.backoff or not key.startswith(("group ", "path "))

    def pace(self, name: str, form: Any) -> Any:
        """Return the part of a stored pace that binds. A damaged one raises ValueError."""
        values = load_fields(LASTING, form, 0.0)
        dropped = set() if self.obeys_robots else {"robots_delay"}
        if not self._config.limits.backoff:
            # Without its running part a pace is restored, which then takes no learned limit.
            dropped |= {"paused_until", "running"}
        if (quotas := values.get("quotas")) and not self._config.trusts_quotas_of(host_of(name)):
            dropped.add("quotas")
            if abs(values.get("held_until", 0.0) - quotas.spent_until()) <= _SAME_WAIT:
                dropped |= {"held_since", "held_until"}
        return {key: value for key, value in form.items() if key not in dropped}
