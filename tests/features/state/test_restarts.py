"""Stated limits hold through kills, restarts, steps of the clock and edits, and cost no more.

Each seed draws a few runs on one store. SEEDS=1000 runs that many, and SEEDS=17-18 one of them.
"""

import asyncio
import math
import os
import random
import shutil
import time
from dataclasses import dataclass, field

import pytest

from tests.support.crawling import crawl_apart
from tests.support.site import Reply
from tests.support.virtual import Web

HOST = "api.example"
_FIRST, _, _LAST = os.environ.get("SEEDS", "12").rpartition("-")
SEEDS = range(int(_FIRST or 0), int(_LAST))
MAX_WAIT = 100
# For each length of a window, the numbers of requests that it may be given.
WINDOWS = {1: (2, 5, 10), 5: (3, 10), 60: (6, 15, 200), 3600: (10, 25, 500), 86_400: (30, 100_000)}
MONTH = 30 * 86_400


@dataclass
class Episode:
    """One run, with times as the server has them."""

    rates: list
    began: float
    ended: float = math.inf
    arrivals: list = field(default_factory=list)
    was_cut_short: bool = False
    """It failed requests, since it found the wait for them too long."""
    was_killed: bool = False


def draw_rates(luck):
    lengths = luck.sample(sorted(WINDOWS), luck.choice([1, 1, 2]))
    rates = [(luck.choice(WINDOWS[seconds]), seconds) for seconds in lengths]
    return rates + [(100_000, MONTH)] * (luck.random() < 0.15)


async def play(web, luck, directory):
    def now():
        return time.monotonic() + web.clock.slept

    def respond(hit):
        run = runs[-1]
        if not run.was_killed:  # A process that was killed sends nothing more.
            run.arrivals.append(now())
        return Reply(delay=latency)

    latency = luck.choice([0, 0.1, 2])
    site, runs, rates = web.serve(respond, host=HOST), [], draw_rates(luck)
    stores = luck.choice([["PUSHBACK_STATE"], ["JOBDIR"], ["PUSHBACK_STATE", "JOBDIR"]])
    # After a reboot only the wall clock is left, and nobody could tell that it had been stepped.
    events = luck.choice([["back", "forward"], ["back", "forward"], ["reboot"]])
    live = directory / "0"
    live.mkdir()
    for number in range(1, luck.randint(3, 5)):
        settings = {name: live / name for name in stores}
        settings["PUSHBACK_LIMITS"] = {HOST: "; ".join(f"{n} per {s} seconds" for n, s in rates)}
        runs.append(run := Episode(rates, now()))
        has_company = stores == ["PUSHBACK_STATE"] and luck.random() < 0.2
        crawls = [
            crawl_apart(
                site.urls(luck.randint(3, 20), f"/{number}/{each}/"),
                PUSHBACK_MAX_WAIT=MAX_WAIT,
                **settings,
            )
            for each in range(1 + has_company)
        ]
        ending = asyncio.gather(*crawls)
        patience = luck.choice([0.01, 0.3, 3, 20]) * luck.uniform(1, 2)
        await asyncio.wait([ending], timeout=patience if luck.random() < 0.6 else 130)
        if not ending.done() and luck.random() < 0.7:
            # The copy is the store as SIGKILL would leave it.
            live, run.was_killed = shutil.copytree(live, directory / str(number)), True
        run.ended = now()
        run.was_cut_short = any(each.spider and each.spider.failures for each in crawls)
        for each in crawls:
            if each.crawler.crawling:
                each.stop()
        await ending

        web.clock.skip(luck.choice([0, 0, 2, 40, 1000, 4000, 90_000]))
        event = luck.choice(["", "sleep", *events])
        if event in {"back", "forward"}:
            web.clock.jump(luck.choice([3, 900, 100_000]) * (-1 if event == "back" else 1))
        elif event == "sleep":
            web.clock.suspend(luck.choice([30, 7200]))
        elif event == "reboot":
            web.clock.reboot()
        web.clock.restart()
        if luck.random() < 0.5:
            rates = draw_rates(luck)
    return runs


def needed(rates, earlier, *, slack):
    """Return when the limits let the next request arrive. `slack` adds what caution may cost."""
    due = -math.inf
    for requests, seconds in rates:
        if len(earlier) >= requests:
            due = max(due, earlier[-requests] + seconds * (1.16 if slack else 1))
        if slack and earlier and seconds <= 10:  # A short window is spread evenly.
            due = max(due, earlier[-1] + 1.03 * seconds / requests)
    return due


@pytest.mark.parametrize("seed", SEEDS)
def test_no_limit_is_exceeded_and_no_wait_is_needless(seed, tmp_path, caplog):
    with Web(seed) as web:
        runs = web.run(play(web, random.Random(seed), tmp_path))
    seen, paid = [], []
    for run in runs:
        previous = run.began
        for arrival in run.arrivals:
            assert arrival >= needed(run.rates, seen, slack=False)
            assert arrival <= max(previous, needed(run.rates, paid, slack=True)) + 4.5
            seen.append(previous := arrival)
            paid.append(arrival)
        if run.was_cut_short:
            assert needed(run.rates, paid, slack=True) + 4.5 > previous + MAX_WAIT
        else:
            assert run.ended <= max(previous, needed(run.rates, paid, slack=True)) + 4.5
        if run.was_killed:
            paid.append(run.ended)  # One request may have been paid for, and not have arrived.
    assert not [each for each in caplog.records if each.exc_info or "bug" in each.getMessage()]
