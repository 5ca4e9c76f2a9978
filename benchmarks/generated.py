"""Sites that are drawn at random from their parts, and crawled on the virtual clock."""

from __future__ import annotations

import argparse
import heapq
import logging
import math
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from random import choice, randint
from types import SimpleNamespace

from benchmarks import unfamiliar
from benchmarks.modelled import THROTTLES
from benchmarks.results import Results
from tests.support.models import (
    CAPTCHA,
    Ban,
    Bucket,
    ConnectionCap,
    FixedWindow,
    Flaky,
    LogNormal,
    SlidingWindow,
)
from tests.support.score import BUDGET, World, pages, score
from tests.support.site import RESET, Reply
from tests.support.virtual import Web

IN_FLIGHT = BUDGET["CONCURRENT_REQUESTS_PER_DOMAIN"]
Limiter = Callable[[float, int, object], object]
"""Makes a rule from the requests a second, the seconds of a window, and the refusal."""


def _size(rate: float, seconds: int) -> int:
    return max(2, round(rate * seconds))


COMMON: list[Limiter | None] = [
    None,
    None,
    lambda rate, _, no: Bucket(rate, randint(3, 40), no),
    lambda rate, _, no: Bucket(rate, 0, no),
    lambda rate, s, no: FixedWindow(_size(rate, s), s, refusal=no),
    lambda rate, s, no: FixedWindow(_size(rate, s), s, random.uniform(0, s), retry_after=True),
    lambda rate, s, no: SlidingWindow(_size(rate, s), s, refusal=no),
    lambda rate, s, no: SlidingWindow(_size(rate, s), s, counts_refusals=True, refusal=no),
    lambda rate, s, no: ConnectionCap(randint(1, 3), no),
    lambda rate, s, no: Ban(FixedWindow(_size(rate, s), s, refusal=no), 45, refusal=no),
]
KINDS: dict[str, list[Limiter | None]] = {
    "Common limiters, or none": COMMON,
    "Limiters that the controller has no model of": list(unfamiliar.LIMITERS),
}


def measure_generated(options: argparse.Namespace, results: Results) -> None:
    seeds = range(options.first_seed, options.first_seed + options.generated)
    with ProcessPoolExecutor(options.processes) as pool:
        for crawler in (each for each in options.crawlers if each in THROTTLES):
            settings = THROTTLES[crawler] | options.settings
            for kind in KINDS:
                runs = [pool.submit(_rate, kind, seed, settings) for seed in seeds]
                row = _summarise([run.result() for run in runs])
                results.update("generated", {kind: row}, crawler)


def _rate(kind: str, seed: int, settings: dict) -> tuple[float, float, int]:
    logging.disable()
    with Web(f"{kind}/{seed}") as web:
        result = web.run(score(web, draw(choice(KINDS[kind])), **settings))
    return result.speed, result.refused, result.lost


def _summarise(runs: list[tuple[float, float, int]]) -> dict[str, float]:
    speeds, refused, lost = zip(*runs, strict=True)
    return {
        "sites": len(runs),
        "speed": statistics.mean(speeds),
        "tenth": sorted(speeds)[len(runs) // 10],
        "refused": statistics.mean(refused),
        "losing": sum(map(bool, lost)),
    }


def draw(limiter: Limiter | None) -> World:
    rate, latency = _any_scale(0.4, 10), _any_scale(0.05, 0.7)
    urls = pages(choice([100, 300, 600]))
    refusal = choice([429, 429, 429, 503, 403, CAPTCHA, RESET])
    rule = limiter and limiter(rate, choice([1, 5, 10, 30, 60]), refusal)
    noise, bad_share = choice([0, 0, 0.01, 0.05]), choice([0, 0, 0.02, 0.08])
    bad_reply = Reply(choice([404, 404, 403, 500]), delay=latency)
    broken = dict.fromkeys(random.sample(urls, round(bad_share * len(urls))), bad_reply)
    faults = [Flaky(noise, 500, 502, 504, RESET)]
    seconds = _ideal(rule, round(len(urls) / (1 - noise)), latency)
    latencies = LogNormal(latency, choice([0.1, 0.4, 0.8]))
    return World(urls, seconds, [rule] if rule else [], faults, broken, latencies)


def _any_scale(low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def _ideal(rule, requests: int, latency: float) -> float:
    """Return the seconds for a crawler that knows the site, but has had to earn one ban."""
    if isinstance(rule, ConnectionCap):
        return requests * latency / rule.cap
    ban, rule = (
        (rule.seconds, deepcopy(rule.rule)) if isinstance(rule, Ban) else (0, deepcopy(rule))
    )
    free_at, now, has_waited = [0.0] * IN_FLIGHT, 0.0, False
    for _ in range(requests):
        now = max(now, free_at[0])
        if rule:
            wait = _wait_for(rule, now)
            now, has_waited = now + wait, has_waited or wait > 0
            rule(SimpleNamespace(elapsed=now))
        heapq.heapreplace(free_at, now + latency)
    return max(free_at) + ban * has_waited


def _wait_for(rule, now: float) -> float:
    def refuses(wait: float) -> bool:
        return deepcopy(rule)(SimpleNamespace(elapsed=now + wait)) is not None

    low, high = -math.inf, 0.0
    while refuses(high):
        low, high = high, 4 * high or 0.01
    while 0.002 < high - low < math.inf:
        middle = (low + high) / 2
        low, high = (middle, high) if refuses(middle) else (low, middle)
    return high
