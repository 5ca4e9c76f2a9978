import json
from dataclasses import fields, is_dataclass

import pytest

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.stored import VERSION, restore, snapshot, take_over
from tests.support.crawling import crawl
from tests.support.models import Bucket, ConnectionCap, FixedWindow, Flaky, Outage, behind
from tests.support.score import BUDGET

pytestmark = pytest.mark.virtual
# Each process keeps these for itself.
NOT_HANDED_OVER = {"limits", "probe", "in_flight", "last_latency"}


def declaring(window):
    return lambda hit: window.declare(hit, behind(window)(hit))


async def pace_after(site, seconds):
    spider = await crawl(site.urls(400), stop_after=seconds, **BUDGET)
    return Core.of(spider.crawler).scopes.paces[site.host]


def through_json(saved, **options):
    return json.loads(json.dumps(saved, **options))


def reborn(pace):
    successor = HostPace(pace.limits)
    restore(successor, through_json(snapshot(pace), allow_nan=False))
    return successor


def contents(value, path=""):
    """Return every value under a pace by its path, whatever fields its classes have."""
    if is_dataclass(value):
        parts = {f.name: getattr(value, f.name) for f in fields(value)}
    elif isinstance(value, dict):
        parts = value
    else:
        return {path: value}
    nested = (contents(v, f"{path}.{k}") for k, v in parts.items() if k not in NOT_HANDED_OVER)
    return {key: item for each in nested for key, item in each.items()}


@pytest.mark.parametrize(
    "respond",
    [
        lambda: behind(Bucket(5)),
        lambda: behind(Bucket(5, refusal=403)),
        lambda: behind(ConnectionCap(2), latency=0.3),
        lambda: behind(Outage(5, 99), latency=0.2),
        lambda: behind(Flaky(0.1, 503), latency=0.3),
        lambda: declaring(FixedWindow(40, 5)),
    ],
)
async def test_a_fleet_hands_over_every_field(serve, respond):
    """This fails when a field is added to the pace but not to its stored form."""
    pace = await pace_after(serve(respond()), 20)
    copy = HostPace(pace.limits)
    take_over(copy, through_json(snapshot(pace, 1024.0, running=True)), 1024.0)
    assert contents(copy) == contents(pace)


async def test_a_hold_and_a_learned_rate_survive(serve):
    pace = await pace_after(serve(behind(Bucket(6, 5))), 60)
    pace.hold(500, "retry_after", pace.last_send)
    successor = reborn(pace)
    assert successor.due() == pace.last_send + 500
    assert 1 / successor.gap == pytest.approx(6, rel=0.2)


async def test_a_concurrency_cap_survives(serve):
    pace = await pace_after(serve(behind(ConnectionCap(2), latency=0.3)), 40)
    assert reborn(pace).concurrency == pace.concurrency < 4


async def test_a_new_pace_stays_new(serve):
    pace = HostPace((await pace_after(serve(), 1)).limits)
    assert contents(reborn(pace)) == contents(pace)


@pytest.mark.parametrize(
    "damage",
    [{"version": VERSION + 1}, {"version": None}, {"ceiling": "4"}, {"quotas": {"windows": 3}}],
)
async def test_a_damaged_or_later_form_is_refused_and_changes_nothing(serve, damage):
    pace = await pace_after(serve(), 1)
    before = contents(pace)
    with pytest.raises(ValueError, match=r"format|expected"):
        restore(pace, {"version": VERSION, "held_until": 4e9, **damage})
    assert contents(pace) == before
