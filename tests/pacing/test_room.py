"""When a limit has room for several requests, as a browser's page needs."""

import pytest

from scrapy_pushback.pacing.budget import UNCOUNTED, Budget, Rate
from scrapy_pushback.pacing.limiters import Kind, Limiter
from scrapy_pushback.pacing.log import Log

T = 1_000_000.0


@pytest.mark.parametrize(("requests", "room_at"), [(2, None), (3, 0), (4, 10), (50, 20)])
def test_a_budget_has_room_once_enough_requests_have_left_its_window(requests, room_at):
    budget = Budget([Rate(5, 60)])
    for second in (20, 0, 10):
        assert budget.correct(T + second, UNCOUNTED, T + second)
    due = budget.due_for(requests, unanswered=0, last_sent=0.0)
    assert due <= T + 20 if room_at is None else due == pytest.approx(T + room_at + 61.5, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "requests", "room_at"),
    [
        (Kind.SLIDING_WINDOW, 2, None),
        (Kind.SLIDING_WINDOW, 4, 70.155),
        (Kind.SLIDING_WINDOW, 6, 92.155),
        (Kind.FIXED_WINDOW, 2, None),
        (Kind.FIXED_WINDOW, 3, 60.155),
        (Kind.BUCKET, 5, 36.05),
    ],
)
def test_a_learned_limiter_says_when_it_accepts_the_last_of_several(kind, requests, room_at):
    limiter, log = Limiter(kind, 5, 60), Log()
    for second in (0, 10, 20):
        limiter.count(T + second)
    for second in (20, 0, 10):
        log.add(T + second)
    due = limiter.due(log, "http_429", requests)
    assert due < T if room_at is None else due == pytest.approx(T + room_at, abs=0.001)
