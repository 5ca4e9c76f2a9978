import json

import pytest

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.snapshot import restore, snapshot
from tests.pacing.limiters import Bucket, ConnectionCap
from tests.pacing.simulation import LIMITS, simulate


def reborn(pace):
    successor = HostPace(LIMITS)
    restore(successor, json.loads(json.dumps(snapshot(pace), allow_nan=False)))
    return successor


def test_a_hold_and_a_learned_rate_survive():
    pace = simulate(Bucket(6, 5), 100).pace
    pace.hold(500, "retry_after", 100)
    successor = reborn(pace)
    assert successor.due() == 600
    assert 1 / successor.gap == pytest.approx(6, rel=0.2)


def test_a_concurrency_cap_survives():
    assert reborn(simulate(ConnectionCap(2), 60, latency=0.3).pace).concurrency == 2


def test_a_new_pace_stays_new():
    assert snapshot(reborn(HostPace(LIMITS))) == snapshot(HostPace(LIMITS))
