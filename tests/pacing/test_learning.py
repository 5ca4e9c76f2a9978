"""The share of a limit that is reached, and the share of requests refused, in simulation."""

import math
from dataclasses import replace

import pytest

from tests.pacing.limiters import (
    BadPages,
    Banning,
    Bucket,
    ConnectionCap,
    FixedWindow,
    Flaky,
    NoLimit,
    Outage,
    SlidingWindow,
)
from tests.pacing.simulation import LIMITS, simulate

WIDE = replace(LIMITS, concurrency=16, target_concurrency=16)
pytestmark = pytest.mark.parametrize("seed", range(3))


def check(outcome, allowed, *, reached, refused):
    assert outcome.accepted() / allowed >= reached
    assert outcome.refused_share <= refused


@pytest.mark.parametrize("status", [429, 403])
@pytest.mark.parametrize("burst", [3, 10, 100])
@pytest.mark.parametrize("rate", [0.7, 4, 11, 27])
def test_token_buckets(seed, rate, burst, status):
    seconds = 1500 / rate
    outcome = simulate(Bucket(rate, burst, status), seconds, seed=seed)
    # A block is ambiguous, so it takes a few more to find a limit that is enforced with them.
    check(outcome, 1500, reached=0.88, refused=0.02 if status == 429 else 0.025)


@pytest.mark.parametrize("rate", [1 / 3, 1.3, 3.5, 9])
def test_buckets_with_no_burst(seed, rate):
    check(simulate(Bucket(rate), 600 / rate, seed=seed), 600, reached=0.8, refused=0.02)


def test_two_hundred_a_second(seed):
    outcome = simulate(Bucket(200, 20), 60, limits=WIDE, seed=seed)
    check(outcome, 12_000, reached=0.85, refused=0.02)


@pytest.mark.parametrize("size", [20, 60])
@pytest.mark.parametrize("shape", ["fixed", "from first request", "sliding", "counts refusals"])
def test_an_hour_of_a_minute_window_without_hints(seed, size, shape):
    limiter = {
        "fixed": FixedWindow(size, 60, phase=seed * 19),
        "from first request": FixedWindow(size, 60, phase=None),
        "sliding": SlidingWindow(size, 60),
        "counts refusals": SlidingWindow(size, 60, counts_refusals=True),
    }[shape]
    check(simulate(limiter, 3600, seed=seed), size * 60, reached=0.8, refused=0.03)


@pytest.mark.parametrize(("size", "window"), [(15, 2), (45, 5), (100, 10), (300, 60)])
def test_windows_with_retry_after(seed, size, window):
    limiter = FixedWindow(size, window, phase=seed * 0.7, retry_after=True)
    seconds = window * math.ceil(2000 / size)
    check(
        simulate(limiter, seconds, seed=seed), seconds / window * size, reached=0.88, refused=0.01
    )


@pytest.mark.parametrize("rounding", [math.ceil, math.floor, lambda reset: f"{reset + 0.001:.3f}"])
@pytest.mark.parametrize(("size", "window"), [(5, 2), (45, 5), (200, 30), (100, 300)])
def test_declared_quotas_are_never_exceeded(seed, size, window, rounding):
    limiter = FixedWindow(size, window, phase=seed * 0.7, declare=rounding)
    check(simulate(limiter, 20 * window, seed=seed), 20 * size, reached=0.95, refused=0)


@pytest.mark.parametrize("spread", [0.02, 0.8])
@pytest.mark.parametrize("cap", [1, 3, 6])
def test_connection_caps(seed, cap, spread):
    outcome = simulate(ConnectionCap(cap), 200, latency=0.25, spread=spread, limits=WIDE, seed=seed)
    check(outcome, 200 * cap / 0.25, reached=0.85, refused=0.02)


def test_a_connection_cap_that_moves(seed):
    limiter = ConnectionCap(lambda now: 2 if 100 <= now < 200 else 5)
    outcome = simulate(limiter, 400, latency=0.25, limits=WIDE, seed=seed)
    check(outcome, (300 * 5 + 100 * 2) / 0.25, reached=0.75, refused=0.02)


@pytest.mark.parametrize(("first", "middle"), [(12, 4), (6, 18), (20, 10)])
def test_a_rate_that_moves(seed, first, middle):
    limiter = Bucket(lambda now: middle if 70 <= now + seed * 3 < 140 else first, 5)
    check(simulate(limiter, 210, seed=seed), 70 * (2 * first + middle), reached=0.75, refused=0.02)


@pytest.mark.parametrize("rate", [6, 14])
def test_finding_the_limit_earns_no_ban(seed, rate):
    limiter = Banning(Bucket(rate, 5), strikes=8, within=10, seconds=60)
    simulate(limiter, 200, seed=seed)
    assert limiter.bans == 0


def test_captchas_from_a_limit_that_is_barely_exceeded(seed):
    outcome = simulate(Bucket(12, 4, 403), 200, latency=0.3, seed=seed)
    check(outcome, 2400, reached=0.9, refused=0.02)


@pytest.mark.parametrize(
    ("limiter", "reached"),
    [(NoLimit(), 0.88), (BadPages(0.05, 403), 0.8), (BadPages(0.2, 404), 0.8)],
)
def test_bad_pages_are_no_limit(seed, limiter, reached):
    outcome = simulate(limiter, 200, latency=0.3, seed=seed)
    assert len(outcome.arrivals) / (200 * 4 / 0.3) >= reached


def test_forbidden_pages_do_not_lower_a_real_limit(seed):
    outcome = simulate(BadPages(0.05, 403, Bucket(9, 5), seed), 300, seed=seed)
    assert outcome.accepted() / (300 * 9 * 0.95) >= 0.85


def test_random_refusals_do_not_grind_the_crawl_to_a_halt(seed):
    outcome = simulate(Flaky(0.05, 503, seed), 900, latency=0.3, seed=seed)
    assert outcome.accepted() / (900 * 4 / 0.3) >= 0.35


def test_the_pace_comes_back_after_an_outage(seed):
    outcome = simulate(Outage(30, 330), 700, latency=0.3, seed=seed)
    assert outcome.refused < 20
    assert outcome.accepted(since=600) / (100 * 4 / 0.3) >= 0.85
