"""When a page that keeps failing is taken to be bad, and when it is worth another try."""

import pytest

from scrapy_pushback.pacing.attribution import Attribution
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.protocol.verdict import Answer, Verdict

BAD_GATEWAY = Answer(Verdict.SLOW_DOWN, "http_502", 502)
BUSY = Answer(Verdict.SLOW_DOWN, "http_503", 503)


def host_with_pages(count):
    attribution = Attribution()
    for number in range(count):
        attribution.served(Attempt(sent=number))
    return attribution


@pytest.mark.parametrize("is_flaky", [True, False])
def test_a_host_whose_other_errors_pass_gets_another_try(is_flaky):
    host = host_with_pages(80)
    host.evidence(BAD_GATEWAY)
    host.served(Attempt(sent=80, failed_with=BAD_GATEWAY.cause if is_flaky else ""))
    again = Attempt(sent=81, failed_at=10, failed_with=BUSY.cause)
    assert host.may_pass(again, BUSY) is is_flaky


@pytest.mark.parametrize(("tests", "repeats"), [(0, 2), (1, 1)], ids=["in its turn", "as a test"])
def test_a_retry_that_tests_the_limit_does_not_count_against_its_page(tests, repeats):
    host = host_with_pages(80)
    host.found_limit(BUSY)
    again = Attempt(sent=81, failed_at=10, failed_with=BUSY.cause, repeats=1, tests=tests)
    assert host.repeats(again, BUSY) == repeats
    assert host.is_the_page(again, BUSY) is not bool(tests)


def test_a_page_that_fails_in_another_way_starts_a_new_count():
    host = host_with_pages(300)
    host.evidence(BAD_GATEWAY).passed = 1
    attempt = Attempt(sent=301)
    for number, answer in enumerate([BUSY, BUSY, BAD_GATEWAY, BAD_GATEWAY]):
        assert host.may_pass(attempt, answer) or answer is BUSY
        repeats = host.repeats(attempt, answer)
        attempt = Attempt(failed_at=number, failed_with=answer.cause, repeats=repeats)
    assert repeats == 1
