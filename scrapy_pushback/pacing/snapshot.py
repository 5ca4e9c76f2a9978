"""What is worth keeping of a pace, as plain values that another process can take up.

This is a stored format. Every key is optional, and none may change its meaning.
Times are seconds since the epoch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from scrapy_pushback.pacing.pace import HostPace

VERSION = 1


def snapshot(pace: HostPace) -> dict[str, float]:
    adaptation = pace.adaptation
    values = {
        "version": VERSION,
        "held_since": pace.held_since,
        "held_until": pace.held_until,
        "paused_until": adaptation.delay.paused_until,
        "last_arrival": pace.floor.last_arrival,
        "robots_delay": pace.robots_delay,
        "latency_delay": adaptation.delay.for_latency,
        "ceiling": adaptation.rate.ceiling,
        "trust": adaptation.rate.trust,
        "concurrency_cap": adaptation.connections.cap,
    }
    return {key: value for key, value in values.items() if math.isfinite(value)}


def restore(pace: HostPace, saved: Mapping[str, float]) -> None:
    """Take up a snapshot. No wait that the pace already knows of gets shorter."""
    adaptation, limits = pace.adaptation, pace.limits
    if saved.get("held_until", 0.0) > pace.held_until:
        pace.held_since, pace.held_until = saved.get("held_since", 0.0), saved["held_until"]
    pace.pause(saved.get("paused_until", 0.0))
    pace.floor.arrived_by(saved.get("last_arrival", -math.inf))
    # A delay that stops the host would also keep its robots.txt from being read again.
    if pace.robots_delay < saved.get("robots_delay", 0.0) <= limits.max_wait:
        pace.set_robots_delay(saved["robots_delay"])
    if "latency_delay" in saved:
        adaptation.delay.for_latency = min(saved["latency_delay"], limits.max_delay)
    if limits.backoff:
        adaptation.rate.adopt(saved.get("ceiling", 0.0), saved.get("trust", 0.0))
        adaptation.connections.cap = int(saved.get("concurrency_cap", 0))
