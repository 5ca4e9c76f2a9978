"""The benchmark's scoring, and the sites that it scores against."""

import http.client
import json
import random
import subprocess
import sys
import xml.etree.ElementTree as ET
from dataclasses import asdict

import pytest

from benchmarks import chart, publishing
from benchmarks.environments import ROOT
from benchmarks.limiters import Ban, MovingBucket, Window
from benchmarks.memory import deep_size
from benchmarks.results import Results
from benchmarks.scoring import (
    Hit,
    account,
    count_early,
    is_refusal,
    mean_in_flight,
    parse_log,
    peak_in_flight,
    score,
)
from benchmarks.servers import serve
from benchmarks.sites import SITES
from benchmarks.worlds import WORLDS
from tests.support.process import wait_until
from tests.support.programs import require

ROBOTS = Hit(100, 100, "/robots.txt")


def hit(moment, status=200, path="/page/1", took=0.0, **fields):
    return Hit(100 + moment, 100 + moment + took, path, status, **fields)


def path_with(site, status):
    return next(p for n in range(1000) if site.status_of(p := f"/page/{n}") == status)


def test_the_log_is_read_in_order_of_arrival():
    log = (
        "127.0.1.1 10.200 0.000 /page/2 429 REJECTED 3\n"
        "127.0.1.1 10.300 0.300 /page/1 200 PASSED -\n"
        "127.0.1.1 10.4"
    )
    assert parse_log(log) == {
        "127.0.1.1": [Hit(10.0, 10.3, "/page/1"), Hit(10.2, 10.2, "/page/2", 429, True, 3.0)]
    }


def test_a_crawl_is_scored_from_its_first_request_for_its_duration():
    hits = [ROBOTS, hit(0.5), hit(1.1), hit(1.2, 429), hit(1.9), hit(2), hit(2.1, 429)]
    result = score(SITES["nginx-10"], hits, duration=2)
    assert (result.share, result.refused_share) == (3 / 20, 1 / 4)
    assert (result.accepted_by_second, result.refused_by_second) == ([1, 2], [0, 1])
    assert result.misses(SITES["nginx-10"]) == ["share", "refused"]


def test_a_captcha_is_a_refusal_and_no_page():
    result = score(SITES["captcha"], [ROBOTS, hit(0.1, over_rate=True)], duration=1)
    assert (result.share, result.refused) == (0, 1)


def test_a_page_that_is_always_forbidden_is_neither_refused_nor_fetched():
    site = SITES["forbidden"]
    forbidden, banned = (hit(0.1, 403, path_with(site, status)) for status in (403, 200))
    result = score(site, [ROBOTS, forbidden], duration=1)
    assert (result.share, result.refused) == (0, 0)
    assert is_refusal(site, banned)


def test_dead_links_and_redirects_count_as_work():
    result = score(SITES["dead-links"], [ROBOTS, hit(0, 301), hit(1), hit(2, 404)], duration=3)
    assert result.share == pytest.approx(3 / 40)


def test_a_moving_limit_allows_its_mean():
    site = SITES["moving"]
    assert [site.rate_at(moment, 120) for moment in (39, 40, 79, 80, 125)] == [15, 5, 5, 15, 15]
    assert site.allowed_in(120) == pytest.approx(1400)


@pytest.mark.parametrize(("gap", "early"), [(0.5, 1), (0.98, 1), (0.999, 0), (1.5, 0)])
def test_arrivals_inside_a_crawl_delay(gap, early):
    assert count_early(SITES["crawl-delay"], [ROBOTS, hit(0.1), hit(0.1 + gap)]) == early


@pytest.mark.parametrize(("moment", "early"), [(0.02, 0), (0.1, 1), (2.9, 1), (3, 0)])
def test_arrivals_inside_a_retry_after(moment, early):
    assert count_early(SITES["window"], [hit(0, 429, retry_after=3), hit(moment)]) == early


def test_a_shorter_retry_after_does_not_end_a_longer_one():
    hits = [hit(0, 429, retry_after=5), hit(0.01, 429, retry_after=1), hit(3)]
    assert count_early(SITES["window"], hits) == 1


def test_requests_in_flight_count_up_to_the_limit_and_the_end():
    hits = [hit(0, took=1)] * 6 + [hit(1, took=5)]
    assert mean_in_flight(hits, start=100, duration=2, most=4) == (4 + 1) / 2
    assert peak_in_flight(hits) == 6


@pytest.mark.parametrize(
    ("status", "served", "reached", "outcome"),
    [
        (200, True, "callback", "fetched"),
        (301, True, "callback", "fetched"),
        (404, False, "errback", "errback"),
        (200, False, "errback", "lost"),
        (200, False, "callback", "lost"),
        (200, True, None, "lost"),
        (404, False, None, "lost"),
    ],
)
def test_what_became_of_a_url(status, served, reached, outcome):
    site = SITES["dead-links"]
    path = path_with(site, status)
    final = path + "/moved" * (status == 301)
    hits = [hit(0, path=final)] if served else []
    urls = [[f"http://site{final}"] * (reached == name) for name in ("callback", "errback")]
    expected = {"fetched": 0, "errback": 0, "lost": 0, outcome: 1}
    assert account(site, [path], hits, *urls) == expected


def test_a_window_names_the_wait_for_the_next():
    window = Window(2, 5, declared=True)
    rulings = [window.rule(now, over_rate=False) for now in (0, 1, 1.5, 5)]
    assert [ruling.status for ruling in rulings] == [200, 200, 429, 200]
    assert [dict(ruling.headers)["X-RateLimit-Remaining"] for ruling in rulings] == [1, 0, 0, 1]
    assert dict(rulings[2].headers)["Retry-After"] == 4


def test_a_moving_bucket_accepts_its_rate_and_its_burst():
    bucket = MovingBucket(lambda now: 15 if now < 10 else 5, burst=5)
    accepted = [bucket.rule(tick / 100, over_rate=False).status == 200 for tick in range(2000)]
    assert sum(accepted[:1000]) == pytest.approx(155, abs=1)
    assert sum(accepted[1000:]) == pytest.approx(50, abs=1)


@pytest.mark.parametrize(("spacing", "status"), [(1, 403), (2, 200)])
def test_only_refusals_close_together_earn_a_ban(spacing, status):
    ban = Ban(strikes=8, within=10, seconds=20)
    assert {ban.rule(n * spacing, over_rate=True).status for n in range(8)} == {429}
    assert ban.rule(26, over_rate=False).status == status
    assert ban.rule(27, over_rate=False).status == 200


def test_a_shared_object_is_weighed_once():
    shared = bytes(1000)
    assert 1000 < deep_size([[shared], [shared]]) < 1500


def keep(results, crawler, hits):
    row = {"version": crawler, "machine": "a machine", "duration": 1, "cpu_wait": 0}
    row["score"] = asdict(score(SITES["nginx-10"], [ROBOTS, *hits], duration=1))
    results.update("limits", {"nginx-10": row}, crawler)


PAGE = "".join(f"<!-- {name} -->\n<!-- /{name} -->\n" for name in ("limits", "wins"))


def test_the_page_marks_targets_and_names_a_peer_that_wins(tmp_path):
    results = Results(tmp_path)
    keep(results, "pushback", [hit(0.5)] * 9)
    keep(results, "scrapling", [hit(0.5)] * 10 + [hit(0.6, 429)] * 10)
    keep(results, "crawlee", [hit(0.5)] * 10)
    page = publishing.fill(PAGE, results)
    assert "| ✓ 90.0% / 0 |  | ✗ 100.0% / 50.0% | ✓ 100.0% / 0 |" in page
    assert "Crawlee has 100.0% / 0, against 90.0% / 0" in page
    assert "Scrapling has 100" not in page
    assert "†" not in page
    assert publishing.fill(page, results) == page
    assert len(ET.fromstring(chart.draw(results)).findall("{*}g")) == 3


def test_a_figure_that_was_not_measured_again_stays_and_is_marked(tmp_path):
    earlier, later = Results(tmp_path / "earlier"), Results(tmp_path / "later")
    keep(earlier, "pushback", [hit(0.5)] * 5)
    keep(earlier, "crawlee", [hit(0.5)] * 10)
    keep(later, "pushback", [hit(0.5)] * 9)
    page = publishing.fill(publishing.fill(PAGE, earlier), later)
    assert "| ✓ 90.0% / 0 |  |  | ✓ 100.0% / 0 † |" in page
    assert "Crawlee has 100.0% / 0 †, against 90.0% / 0" in page
    assert page.count(publishing.FOOTNOTE) == 1
    assert publishing.fill(page, later) == page
    assert len(ET.fromstring(chart.draw(later, chart.draw(earlier))).findall("{*}g")) == 2


def test_a_chance_error_is_no_refusal_and_a_forbidden_run_is_sixty_pages():
    assert not is_refusal(SITES["flaky"], hit(1, 503))
    assert sum(SITES["forbidden-run"].status_of(f"/page/{n}") == 403 for n in range(999)) == 60


@pytest.mark.parametrize("name", WORLDS)
def test_a_world_is_drawn_from_its_seed(name):
    def draw(seed):
        random.seed(seed)
        world = WORLDS[name]()
        assert set(world.broken) < set(world.urls)
        assert len(set(world.urls)) == len(world.urls)
        return world.urls, world.ideal

    assert draw(1) == draw(1) != draw(5)


@pytest.mark.parametrize(
    ("name", "statuses"),
    [("nginx-3", {503}), ("nginx-10", {429}), ("captcha", {200}), ("ban", {429, 403})],
)
def test_nginx_refuses_a_burst_and_its_log_says_so(name, statuses):
    require("nginx")
    with serve([SITES[name]]) as servers:
        clients = [
            http.client.HTTPConnection(servers.addresses[0], servers.port) for _ in range(60)
        ]
        for client in clients:
            client.request("GET", "/page/1")
        pages = sum(b"A page" in client.getresponse().read() for client in clients)
        for client in clients:
            client.close()
        wait_until(lambda: len(servers.hits()[0]) == len(clients))
        (hits,) = servers.hits()
    refused = [found for found in hits if is_refusal(SITES[name], found)]
    assert {found.status for found in refused} == statuses
    assert 0 < pages == sum(found.is_page for found in hits) == len(clients) - len(refused)


@pytest.mark.slow
def test_the_command_accounts_for_a_real_crawl(tmp_path):
    require("nginx")
    options = ["--parts", "finite", "--sites", "dead-links", "--duration", "3"]
    command = [sys.executable, "-m", "benchmarks", *options, "--results", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    row = json.loads((tmp_path / "pushback" / "finite.json").read_text())["rows"]["dead-links"]
    assert (row["reason"], row["lost"]) == ("finished", 0)
    assert row["fetched"] > 0 < row["errback"]
