"""The one stored form of a pace, for a job, the state file and Redis.

It is a JSON object with a `version` and the keys of `LASTING`: what a later run should know.
Workers of a fleet hand over a pace in mid-crawl, so they add `running`, which holds the rest.

The keys on the left of each table are the format, and none may change its meaning. The
attributes on the right are only where today's code keeps them, and may be renamed freely.
A reader passes over keys that it doesn't know and keeps its own value for those that are
missing, so a key can be added or dropped without a new version.

Version 1 had the first seven lasting keys, with the same meanings, and a `trust` that is unused.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from scrapy_pushback.pacing.attribution import Evidence
from scrapy_pushback.pacing.codec import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    TIME,
    Codec,
    Fields,
    choice,
    dump_fields,
    load_fields,
    mapping,
    optional,
    record,
    row,
    sequence,
    set_fields,
)
from scrapy_pushback.pacing.concurrency import ConnectionCap, ServerQueue
from scrapy_pushback.pacing.controller import Phase
from scrapy_pushback.pacing.episode import NO_LONG_EPISODE, Episode, LongEpisode
from scrapy_pushback.pacing.failure_budget import FailureBudget
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.quota import DeclaredQuotas, Window
from scrapy_pushback.pacing.records import Attempt, Knowledge
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.quota_headers import Quota
from scrapy_pushback.protocol.verdict import Answer, Verdict

VERSION = 2


def _attributes(path: str = "", /, **codecs: Codec) -> Fields:
    """Store attributes of the object at `path` under their own names."""
    return {name: (f"{path}.{name}" if path else name, codec) for name, codec in codecs.items()}


def _as_row(build: Callable[..., Any], **codecs: Codec) -> Codec:
    """Store a small record as a list, since it crosses Redis with every request."""
    values = row(*codecs.values())
    return Codec(
        lambda owner, offset: values.dump([getattr(owner, name) for name in codecs], offset),
        lambda saved, offset: build(**dict(zip(codecs, values.load(saved, offset), strict=True))),
    )


_WINDOW: Fields = {
    "remaining": ("remaining", NUMBER),
    "ends": ("ends", TIME),
    "spread": ("spread", FLAG),
    "as_of": ("as_of", TIME),
    "rounds_down": ("rounds_down", FLAG),
    "renewed": ("renewed", FLAG),
    "lacks_reset": ("lacks_reset", FLAG),
}
_QUOTAS: Fields = {
    "windows": ("windows", mapping(record(Window, _WINDOW))),
    "policy_gap": ("policy_gap", NUMBER),
    "concurrency": ("concurrency", COUNT),
    "undeclared": ("undeclared", COUNT),
}
LASTING: Fields = {
    "held_since": ("held_since", TIME),
    "held_until": ("held_until", TIME),
    "paused_until": ("controller.paused_until", TIME),
    "last_arrival": ("floor.last_arrival", TIME),
    "robots_delay": ("robots_delay", NUMBER),
    "latency_delay": ("controller.latency.gap", NUMBER),
    "ceiling": ("controller.rate.safe", NUMBER),
    "concurrency_cap": ("controller.connections.cap", COUNT),
    "limit_depth": ("controller.rate.depth", COUNT),
    "limit_signature": ("controller.attribution.limiter", TEXT),
    "limit_learned_at": ("controller.learned_at", TIME),
    "refusal_price": ("controller.rate.price", NUMBER),
    "ban": ("controller.last_long_episode", _as_row(LongEpisode, length=NUMBER, pause=NUMBER)),
    "pages": ("controller.attribution.pages", COUNT),
    "last_send": ("last_send", TIME),
    "quotas": ("quotas", optional(record(DeclaredQuotas, _QUOTAS))),
}


_EVIDENCE = _as_row(
    Evidence,
    signature=TEXT,
    **dict.fromkeys(("score", "density", "share", "noise"), NUMBER),
    named_a_wait=FLAG,
    is_lasting=optional(FLAG),
    **dict.fromkeys(("unchecked", "checks"), COUNT),
)
_EPISODE = _attributes(
    **dict.fromkeys(("sending_rate", "pause"), NUMBER),
    **dict.fromkeys(("level", "failed_tries", "pages", "controls_passed"), COUNT),
    **dict.fromkeys(("at_limit", "names_the_rate", "named_a_wait"), FLAG),
    **dict.fromkeys(("may_be_outage", "quota_is_spent", "control_failed"), FLAG),
    signature=TEXT,
    began=TIME,
    recovered_at=optional(TIME),
)
_FAILURES = _attributes(
    **dict.fromkeys(("last_failure", "gives_up_at"), TIME),
    **dict.fromkeys(("failing", "excused", "named_wait"), NUMBER),
    named_waits=COUNT,
    only_slow_downs=FLAG,
)
RUNNING: Fields = {
    **_attributes(
        jittered_delay=NUMBER,
        idle_before_send=NUMBER,
        is_new=FLAG,
        unresolved=FLAG,
        calm_needed=COUNT,
        calm_left=COUNT,
        failure_budget=optional(record(FailureBudget, _FAILURES)),
    ),
    **_attributes("floor", quickest_page=NUMBER),
    **_attributes(
        "controller",
        sending_phase=choice(Phase),
        responses_left=COUNT,
        no_probe_before=TIME,
        episode=optional(record(Episode, _EPISODE)),
        backoff_gap=NUMBER,
        paused_at=TIME,
        wants_control=FLAG,
        pages_before_outage=COUNT,
        connections=_as_row(
            ConnectionCap,
            **dict.fromkeys(("cap", "highest", "times_at_highest"), COUNT),
            **dict.fromkeys(("trial_in", "confirmations", "wrong_guess_ago"), COUNT),
        ),
        queue=_as_row(
            ServerQueue,
            **dict.fromkeys(("cap", "samples", "rounds"), COUNT),
            **dict.fromkeys(("unloaded", "log_latencies", "log_levels"), NUMBER),
            since=TIME,
            before=optional(row(COUNT, NUMBER, NUMBER)),
        ),
    ),
    **_attributes(
        "controller.attribution",
        signatures=sequence(_EVIDENCE, tuple),
        bad_pages=TEXT,
        in_doubt=TEXT,
        served_at=TIME,
        chance=NUMBER,
    ),
    **_attributes(
        "controller.rate",
        **dict.fromkeys(("refused", "step", "best", "window_rate", "vain_cuts"), NUMBER),
        **dict.fromkeys(("is_proven", "hides_excess"), FLAG),
        **dict.fromkeys(("refusals_amid_noise", "quick_cuts"), COUNT),
        **dict.fromkeys(("requests", "earlier_requests", "requests_in_phase"), COUNT),
        **dict.fromkeys(("seconds", "earlier_seconds", "lately"), NUMBER),
    ),
    **_attributes(
        "controller.latency", samples=COUNT, mean=NUMBER, log_mean=NUMBER, log_variance=NUMBER
    ),
}

# The arguments of a pace's methods, which a worker sends to the one that holds the pace.
ATTEMPT = record(
    Attempt,
    _attributes(
        **dict.fromkeys(("in_flight", "hops", "repeats"), COUNT),
        **dict.fromkeys(("at_limit", "is_control", "is_robots", "adapts", "is_excused"), FLAG),
        is_timed=FLAG,
        sent=TIME,
        latency=NUMBER,
        failed_at=optional(TIME),
        redirected_at=optional(TIME),
    ),
)
_QUOTA: Fields = {
    "name": ("name", TEXT),
    "requests": ("requests", NUMBER),
    "seconds": ("seconds", NUMBER),
    "is_policy": ("is_policy", FLAG),
    "resource": ("resource", TEXT),
    "lacks_reset": ("lacks_reset", FLAG),
}
ANSWER = record(
    Answer,
    {
        "verdict": ("verdict", choice(Verdict)),
        "cause": ("cause", TEXT),
        "status": ("status", optional(COUNT)),
        "retry_after": ("retry_after", optional(NUMBER)),
        "quotas": ("quotas", sequence(record(Quota, _QUOTA), tuple)),
    },
)


def snapshot(pace: HostPace, offset: float = 0.0, *, running: bool = False) -> dict[str, Any]:
    """Return the stored form, on a clock that is `offset` seconds ahead of ours."""
    saved = {"version": VERSION, **dump_fields(LASTING, pace, offset)}
    if running:
        saved["running"] = dump_fields(RUNNING, pace, offset)
        return saved
    # Strict JSON has no infinity, and a time that never was is the default anyway.
    return {key: value for key, value in saved.items() if value != -math.inf}


def restore(pace: HostPace, saved: Any, offset: float = 0.0, *, now: float | None = None) -> None:
    """Start from what an earlier run knew. No wait that the pace knows of gets shorter.

    Given `now`, the learned limit is trusted less the older it is.
    A form that is damaged or of a later version raises ValueError, and changes nothing.
    """
    values = _lasting(saved, offset)
    controller, limits = pace.controller, pace.limits
    if values.get("held_until", 0.0) > pace.held_until:
        pace.held_since, pace.held_until = values.get("held_since", 0.0), values["held_until"]
    pace.pause(values.get("paused_until", 0.0))
    pace.floor.arrived_by(values.get("last_arrival", -math.inf))
    # A delay that stops the host would also keep its robots.txt from being read again.
    if pace.robots_delay < values.get("robots_delay", 0.0) <= limits.max_wait:
        pace.set_robots_delay(values["robots_delay"])
    if "latency_delay" in values:
        controller.latency.gap = min(values["latency_delay"], limits.max_delay)
    if values.get("quotas") and values.get("last_send", -math.inf) > pace.last_send:
        pace.quotas, pace.last_send = values["quotas"], values["last_send"]
    controller.attribution.pages = max(controller.attribution.pages, values.get("pages", 0))
    known = Knowledge(
        rate=max(0.0, values.get("ceiling", 0.0)),
        depth=values.get("limit_depth", 2 * TUNING.small_sample),
        is_firm=values.get("refusal_price", 1.0) > 0,
        concurrency=values.get("concurrency_cap", 0),
        ban=values.get("ban", NO_LONG_EPISODE).length,
        signature=values.get("limit_signature", ""),
        learned_at=values.get("limit_learned_at") or now or 0.0,
    )
    controller.start_from(known, known.learned_at if now is None else now)


def take_over(pace: HostPace, saved: Any, offset: float, *, now: float | None = None) -> None:
    """Go on exactly where another process left off. It raises as `restore` does.

    A pause never gets shorter. The robots.txt delay is left to the caller.
    """
    lasting = _lasting(saved, offset)
    if "running" not in saved:
        restore(pace, saved, offset, now=now)
        return
    running = load_fields(RUNNING, saved["running"], offset)
    lasting.pop("robots_delay", None)
    paused_until = pace.controller.paused_until
    set_fields(LASTING, pace, lasting)
    set_fields(RUNNING, pace, running)
    pace.pause(paused_until)


def _lasting(saved: Any, offset: float) -> dict[str, Any]:
    version = saved.get("version") if isinstance(saved, dict) else None
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"a pace has format {version!r:.20}, and this release reads formats up to {VERSION}"
        )
    return load_fields(LASTING, saved, offset)
