"""The one stored form of a pace, for a job, the state file and Redis.

It is a JSON object with a `version` and the keys of `LASTING`: what a later run should know.
Workers of a fleet hand over a pace in mid-crawl, so they add `running`, which holds the rest.

The keys on the left of each table are the format, and none may change its meaning. The
attributes on the right are only where today's code keeps them, and may be renamed freely.
A reader passes over keys that it doesn't know and keeps its own value for those that are
missing, so a key can be added or dropped without a new version.

Version 1 had the first six lasting keys, and a `trust` that is unused. Releases up to 0.2 knew
a limit only by the keys of `_SUMMARY`. Those are still written, for such a release to read, and
are the limit wherever `learned` is missing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from scrapy_pushback.pacing.attribution import Evidence
from scrapy_pushback.pacing.codec import (
    BYTES,
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    TIME,
    TIMES,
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
from scrapy_pushback.pacing.episode import Episode
from scrapy_pushback.pacing.failure_budget import FailureBudget
from scrapy_pushback.pacing.guess import Guess, Rung
from scrapy_pushback.pacing.learned import LearnedLimits
from scrapy_pushback.pacing.limiters import Kind, Limiter, even_rate
from scrapy_pushback.pacing.log import Log
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.quota import DeclaredQuotas, Window
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.pacing.server_queue import ServerQueue
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.quota_headers import Quota
from scrapy_pushback.protocol.verdict import Answer, Verdict

VERSION = 2


def _attributes(path: str = "", /, **codecs: Codec) -> Fields:
    """Store attributes of the object at `path` under their own names."""
    return {name: (f"{path}.{name}" if path else name, codec) for name, codec in codecs.items()}


def _as_row(build: Callable[..., Any], **codecs: Codec) -> Codec:
    """Store a small record as a list. If its fields ever change, it needs a new key."""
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
    "limit_signature": ("controller.attribution.limiter", TEXT),
    "pages": ("controller.attribution.pages", COUNT),
    "last_send": ("last_send", TIME),
    "quotas": ("quotas", optional(record(DeclaredQuotas, _QUOTAS))),
}


_SUMMARY: Fields = {
    "ceiling": ("", NUMBER),
    "concurrency_cap": ("", COUNT),
    "limit_learned_at": ("", TIME),
    "ban": ("", row(NUMBER, NUMBER)),
    "refusal_price": ("", NUMBER),
}


def _limiter(kind: Kind, size: float, seconds: float, mark: float) -> Limiter:
    if not (1 <= size < math.inf and 0 <= seconds < math.inf and (seconds or kind is Kind.NONE)):
        raise ValueError(f"expected a limiter, found {size} in {seconds} s")
    return Limiter(kind, size, seconds, mark)


def _learned(**values: Any) -> LearnedLimits:
    learned = LearnedLimits(**values)
    log, ladders = learned.log, [guess.ladder for guess in learned.guesses]
    is_whole = all(len(each) > 1 and all(rung.chance > 0 for rung in each) for each in ladders)
    if not (is_whole and len(log.times) == len(log.outcomes) == len(log.levels)):
        raise ValueError("expected a whole log and whole guesses")
    return learned


_LOG = _attributes(
    times=TIMES, outcomes=BYTES, levels=BYTES, signatures=sequence(TEXT, tuple), changed_at=TIME
)
_LIMITER = _as_row(_limiter, kind=choice(Kind), size=NUMBER, seconds=NUMBER, mark=TIME)
_GUESS = _attributes(
    **dict.fromkeys(("trouble", "trust", "penalty", "closed_for", "step"), NUMBER),
    **dict.fromkeys(("vain_tests", "surprises", "former_gap", "confidence"), NUMBER),
    **dict.fromkeys(("is_above_the_top", "is_outgrown", "is_kind_known"), FLAG),
    signature=TEXT,
    climbs=COUNT,
    confirmations=COUNT,
    ladder=sequence(_as_row(Rung, limiter=_LIMITER, chance=NUMBER)),
    untested_since=TIME,
    retest_at=TIME,
)
_LEARNED = record(
    _learned,
    _attributes(
        log=record(Log, _LOG),
        guesses=sequence(record(Guess, _GUESS), tuple),
        ban=NUMBER,
        closures=COUNT,
        learned_at=TIME,
        reopened_at=TIME,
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
_EVIDENCE = _attributes(
    signature=TEXT, chance=NUMBER, score=NUMBER, alarms=COUNT, is_lasting=FLAG, passed=COUNT
)
_EPISODE = _attributes(
    **dict.fromkeys(
        ("failed_tries", "hasty_tries", "other_failures", "pages", "controls_passed"), COUNT
    ),
    **dict.fromkeys(("was_a_test", "is_known", "control_failed", "page_was_healthy"), FLAG),
    answer=ANSWER,
    began=TIME,
    pause=NUMBER,
    longest_pause=NUMBER,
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
    "quickest_page": ("floor.pages.quickest", NUMBER),
    "spread": ("floor.pages.spread", NUMBER),
    **_attributes("floor", likely_arrival=TIME),
    **_attributes(
        "controller",
        outer_gap=NUMBER,
        backoff_gap=NUMBER,
        rest=NUMBER,
        paused_at=TIME,
        answered_at=TIME,
        wants_control=FLAG,
        queue=_as_row(
            ServerQueue,
            **dict.fromkeys(("cap", "samples", "rounds"), COUNT),
            **dict.fromkeys(("unloaded", "log_latencies", "log_levels"), NUMBER),
            since=TIME,
            before=optional(row(COUNT, NUMBER, NUMBER)),
        ),
    ),
    # The keys `episode` and `signatures` had other forms up to release 0.2, and are passed over.
    "open_episode": ("controller.episode", optional(record(Episode, _EPISODE))),
    "evidence": ("controller.attribution.signatures", sequence(record(Evidence, _EVIDENCE), tuple)),
    **_attributes(
        "controller.attribution", bad_pages=TEXT, bad_run=COUNT, next_check=COUNT, served_at=TIME
    ),
    **_attributes(
        "controller.latency",
        **dict.fromkeys(("mean", "log_mean", "log_variance", "credit"), NUMBER),
        samples=COUNT,
    ),
}

# The arguments of a pace's methods, which a worker sends to the one that holds the pace.
ATTEMPT = record(
    Attempt,
    _attributes(
        **dict.fromkeys(("in_flight", "hops", "repeats", "tests"), COUNT),
        **dict.fromkeys(("is_cached", "is_control", "is_robots", "adapts", "is_excused"), FLAG),
        is_timed=FLAG,
        is_stand_in=FLAG,
        failed_with=TEXT,
        sent=TIME,
        latency=NUMBER,
        outer_gap=NUMBER,
        failed_at=optional(TIME),
        redirected_at=optional(TIME),
    ),
)


def snapshot(pace: HostPace, offset: float = 0.0, *, running: bool = False) -> dict[str, Any]:
    """Return the stored form, on a clock that is `offset` seconds ahead of ours."""
    saved = {"version": VERSION, **dump_fields(LASTING, pace, offset)}
    saved |= _summary(pace, offset)
    # Without a limit the log is of use only to those who go on with the same crawl at once.
    has_use = running or pace.has_learned_limit
    saved["learned"] = _LEARNED.dump(pace.controller.learned, offset) if has_use else None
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
    if limits.backoff:
        _restore_limits(pace, values, now)


def _restore_limits(pace: HostPace, values: dict[str, Any], now: float | None) -> None:
    learned = values.get("learned") or _from_summary(values, now or 0.0)
    times = learned.log.times
    if now is not None:
        learned.resume(max(learned.learned_at, times[-1] if times else 0.0), now)
    if learned.guesses:
        pace.controller.learned = learned
        pace.controller.attribution.limiter = values.get("limit_signature", "")


def _summary(pace: HostPace, offset: float) -> dict[str, Any]:
    learned, finding = pace.controller.learned, pace.finding()
    return {
        "ceiling": pace.learned_rate,
        "concurrency_cap": finding.concurrency if finding else 0,
        "limit_learned_at": TIME.dump(learned.learned_at, offset),
        "ban": [learned.ban, learned.ban],
    }


def _from_summary(values: dict[str, Any], now: float) -> LearnedLimits:
    ban, learned_at = values.get("ban", (0.0,))[0], values.get("limit_learned_at") or now
    learned = LearnedLimits(ban=ban, learned_at=learned_at)
    rate, cap = values.get("ceiling", 0.0), values.get("concurrency_cap", 0)
    limiters = [even_rate(1 / rate, 0.0)] if 0 < rate < math.inf else []
    limiters += [Limiter(Kind.CONNECTIONS, cap, 1.0)] if cap > 0 else []
    for limiter in limiters:
        trouble = max(ban, TUNING.refusal_price * limiter.gap)
        guess = Guess(values.get("limit_signature", ""), [Rung(limiter, 1.0)], trouble, ban)
        # A price of 0 says that the search for the limit was cut short.
        guess.is_above_the_top = not values.get("refusal_price", 1.0)
        learned.assume(guess, learned_at)
    return learned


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
    set_fields(LASTING, pace, {key: lasting[key] for key in lasting.keys() & LASTING.keys()})
    pace.controller.learned = lasting.get("learned") or _from_summary(lasting, now or 0.0)
    set_fields(RUNNING, pace, {"likely_arrival": pace.floor.last_arrival} | running)
    if "open_episode" not in running:  # The control request was for an episode that is gone.
        pace.control_is_coming()
    pace.pause(paused_until)


def _lasting(saved: Any, offset: float) -> dict[str, Any]:
    version = saved.get("version") if isinstance(saved, dict) else None
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"a pace has format {version!r:.20}, and this release reads formats up to {VERSION}"
        )
    return load_fields({**LASTING, **_SUMMARY, "learned": ("", optional(_LEARNED))}, saved, offset)
