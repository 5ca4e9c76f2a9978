import random

import pytest

from scrapy_pushback.pacing.candidates import inexact_sizes
from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.limiters import Kind
from scrapy_pushback.pacing.log import Log
from scrapy_pushback.pacing.window_meters import windows
from scrapy_pushback.protocol.verdict import Answer, Verdict

SLOW_DOWN = Answer(Verdict.SLOW_DOWN, "http_429", 429)


def log_of_a_bucket(rate, size, excesses):
    """Each run goes at its factor on the rate until it is refused, and then rests for a minute."""
    log, now = Log(), 1000.0
    for excess in excesses:
        now, tokens = now + 60, size
        while True:
            log.add(now)
            log.settle(now, 1, SLOW_DOWN.cause if tokens < 1 else None)
            if tokens < 1:
                break
            now, tokens = now + 1 / rate / excess, tokens - 1 + 1 / excess
    return log, now


@pytest.mark.parametrize("seed", range(20))
def test_one_bucket_explains_a_refusal_after_a_long_run_just_above_its_rate(seed):
    rate = random.Random(seed).uniform(1, 8)
    log, now = log_of_a_bucket(rate, 6, [20, 2.4, 1.03])
    [weighed] = Fit(log, SLOW_DOWN, now, latency=0.05).lists
    best = max(weighed, key=lambda each: each.weight)
    assert (best.limiter.kind, best.candidate.explains) == (Kind.BUCKET, 0b111)
    assert 1 / best.limiter.gap == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize("rate", [1.3, 2.1, 2.8])
def test_a_log_that_begins_with_a_refusal_shows_the_rate_of_a_spent_bucket(rate):
    log, tokens = Log(), 0.3
    for number in range(20):
        now, tokens = 1000 + number * 0.3, tokens + 0.3 * rate * bool(number)
        log.add(now)
        log.settle(now, 1, SLOW_DOWN.cause if tokens < 1 else None)
        tokens -= tokens >= 1
    [weighed] = Fit(log, SLOW_DOWN, now, latency=0.05, limiters=[SLOW_DOWN.cause]).lists
    near = (each for each in weighed if each.limiter.gap == pytest.approx(1 / rate, rel=0.1))
    assert sum(each.weight for each in near) > 0.5


@pytest.mark.parametrize(("refused_in", "is_found"), [([4, 4, 4, 4], False), ([1, 2, 3, 4], True)])
def test_a_count_is_only_overruled_by_several_full_windows(refused_in, is_found):
    log = Log()
    for second, count in enumerate([6, 4, 4, 4, 4]):
        for number in range(count + refused_in.count(second)):
            log.add(now := 1000 + 2 * second + number / 20)
            log.settle(now, 1, SLOW_DOWN.cause if number >= count else None)
    found = windows(Fit(log, SLOW_DOWN, now, latency=0.05).sample, named_wait=0)
    shapes = {(each.limiter.kind, each.limiter.size, each.limiter.seconds) for each in found}
    assert ((Kind.FIXED_WINDOW, 4, 1) in shapes) == is_found


@pytest.mark.parametrize("rate", [1, 2.5, 10, 13.3, 37, 78])
@pytest.mark.parametrize("seed", range(3))
def test_no_limiter_at_our_own_steady_pace_explains_stray_failures(rate, seed):
    chance, log = random.Random(seed), Log()
    for number in range(900):
        log.add(now := 1000 + number / rate + chance.uniform(0, 0.002))
        log.settle(now, 1, SLOW_DOWN.cause if chance.random() < 0.04 or number == 899 else None)
    assert Fit(log, SLOW_DOWN, now, latency=0.05).refusal < 0.5


def test_a_log_from_before_the_machine_started_is_evidence_like_any_other():
    def fit(start):
        log = Log()
        for number in range(66):
            sent = start + number // 22 * 10 + number % 22 / 8
            log.add(sent)
            log.settle(sent, 1, "http_429" if number % 22 >= 20 else None)
        return Fit(log, SLOW_DOWN, start + 23, 0.05, {"http_429"})

    before, after = fit(-4096.0), fit(4096.0)
    assert len(before.sample.failed) == len(after.sample.failed) == 6
    assert before.refusal == pytest.approx(after.refusal, abs=0.01)
    assert before.refusal > 0.5


@pytest.mark.parametrize("burst", [3, 5])
def test_a_burst_of_refusals_does_not_hide_the_low_rate_of_a_load_shedder(burst):
    size, served, refused = 0.4, [], []
    for load, count in ((0.6, 30), (burst, 40)):
        served += [load] * (accepted := round(count * size / load))
        refused += [load] * (count - accepted)
    explaining_all = [
        (likelihood, found)
        for found, _, likelihood, explains, _ in inexact_sizes(served, refused, [1])
        if explains.bit_count() == len(refused)
    ]
    assert max(explaining_all)[1] == pytest.approx(size, rel=0.2)
