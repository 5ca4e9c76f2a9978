import pytest

from scrapy_pushback.features.proxies.pool import Pool
from scrapy_pushback.features.proxies.proxy_attribution import BlockAttribution, Page
from scrapy_pushback.features.proxies.proxy_list import read_proxies
from scrapy_pushback.pacing.records import AtFault


@pytest.fixture
def pool():
    return Pool(read_proxies([["a.example:1", "b.example:1"], ["c.example:1"]]), failure_budget=900)


def chosen(pool, site, now):
    return {pool.choose(site, now).number for _ in range(6)}


def test_each_cooldown_is_longer_up_to_a_cap_and_the_proxy_is_then_tried_again(pool):
    site, now, cooldowns = pool.new_site(), 0, []
    for _ in range(12):
        cooldowns.append(pool.cool_down_blocked(site, pool.proxies[1], now))
        now += cooldowns[-1]
        assert chosen(pool, site, now - 1) == {2}
        assert chosen(pool, site, now) == {1, 2}
    assert cooldowns[:3] == [10, 20, 40]
    assert cooldowns[-1] == cooldowns[-2] < 3600


def test_a_dead_proxy_cools_down_for_all_sites_and_once_for_all_that_was_in_flight(pool):
    assert [pool.cool_down_dead(pool.proxies[1], sent=0, now=1) for _ in range(3)] == [
        2,
        None,
        None,
    ]
    assert chosen(pool, pool.new_site(), 2) == {2}


def test_a_proxy_that_no_site_answers_counts_as_dead(pool):
    for _ in range(3):
        site = pool.new_site()
        assert chosen(pool, site, 1) == {1, 2}
        pool.cool_down_silent(site, pool.proxies[1], sent=0, now=1)
    assert chosen(pool, pool.new_site(), 1) == {2}


def test_a_proxy_on_trial_gets_one_request_while_a_dearer_one_works(pool):
    site = pool.new_site()
    pool.cool_down_blocked(site, pool.proxies[2], 0)
    site.of(pool.proxies[1]).open = 1
    assert chosen(pool, site, 1) == {1}
    pool.served(site, pool.proxies[3], 0, 1)
    assert chosen(pool, site, 1) == {3}


def test_a_page_that_comes_through_convicts_the_proxies_that_it_had_not_stopped(pool):
    attribution, (a, b, c) = BlockAttribution(pool, site := pool.new_site()), pool.proxies.values()
    assert attribution.blocked(a, Page("/"), 0, 1).cooldown == 10
    assert attribution.blocked(b, Page("/", [1], 1), 2, 3).cooldown is None
    assert attribution.served(c, Page("/", [1, 2], 3), 4, 5) == {b: 10}
    assert chosen(pool, site, 6) == {3}


def test_on_a_site_with_forbidden_pages_it_takes_a_run_of_blocks_to_stop_a_proxy(pool):
    attribution, (a, b, _) = BlockAttribution(pool, site := pool.new_site()), pool.proxies.values()
    attribution.blocked(a, Page("/1"), 0, 1)
    attribution.served(b, Page("/2"), 1, 2)
    assert attribution.blocked(b, Page("/1", [1], 1), 2, 3).fault is AtFault.PAGE
    assert chosen(pool, site, 3) == {1, 2}
    assert not attribution.blocked(b, Page("/3"), 3, 4).retires_session
    assert attribution.blocked(b, Page("/4"), 4, 5).cooldown == 10
