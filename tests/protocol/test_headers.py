import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_pushback.protocol.quota_headers import QUOTA_HEADERS, declared_quotas
from scrapy_pushback.protocol.verdict import Verdict, judge
from scrapy_pushback.protocol.waits import FOREVER, retry_after

NOW = 1746136878.0  # Thu, 01 May 2025 22:01:18 GMT


def headers(text):
    parsed = {}
    for line in filter(None, text.split("\n")):
        name, _, value = line.partition(":")
        parsed.setdefault(name.lower(), []).append(value.strip())
    return parsed


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120", 120),
        ("2.0", 2),
        ("0.503", 0.503),
        ("Thu, 01 May 2025 22:02:18 GMT", 60),
        ("Thursday, 01-May-25 22:02:18 GMT", 60),
        ("Thu May  1 22:02:18 2025", 60),
        ("Sun, 06 Nov 1994 08:49:37 GMT\nDate: Sun, 06 Nov 1994 08:49:07 GMT", 30),
        ("1746136938", 60),
        ("9" * 20, FOREVER),
        ("9" * 5000, FOREVER),
        ("5\nRetry-After: 9", 9),
        ("9, 5", 9),
        *[(junk, None) for junk in ("0", "-1", "nan", "inf", "", "soon", "1746130000")],
        ("Thu, 01 May 2025 22:00:00 GMT", None),
    ],
)
def test_retry_after(value, seconds):
    assert retry_after(headers(f"Retry-After: {value}"), NOW) == seconds


@pytest.mark.parametrize(
    ("text", "quotas"),
    [
        (
            "RateLimit-Limit: 100\nRateLimit-Remaining: 50\nRateLimit-Reset: 5\n"
            "RateLimit-Policy: 100;w=10",
            [(50, 5)],
        ),
        ("RateLimit: limit=100, remaining=50, reset=5", [(50, 5)]),
        ('RateLimit: "default";r=50;t=30', [(50, 30)]),
        ('RateLimit: "default";a=50;w=30', [(50, 30)]),
        (
            'RateLimit: "burst";r=7\nRateLimit-Policy: "burst";q=100;w=60,"daily";q=1000;w=86400',
            [(7, 60), (100, 60), (1000, 86400)],
        ),
        ('RateLimit-Policy: "bytes";q=65535;qu="content-bytes";w=10', []),
        ("x-ratelimit-remaining: 9\nx-ratelimit-reset: 1746136938", [(9, 60)]),
        ("x-ratelimit-remaining: 999.0\nx-ratelimit-reset: 400", [(999, 400)]),
        (
            "X-RateLimit-Remaining: 1\nX-RateLimit-Reset: 1746136938\nX-RateLimit-Reset-After: 1.5",
            [(1, 1.5)],
        ),
        ("x-rate-limit-remaining: 9\nx-rate-limit-reset: 1746136938", [(9, 60)]),
        ("X-RateLimit-Remaining: 9\nX-RateLimit-Reset: 1746136938000", [(9, 60)]),
        ("RateLimit-Remaining: 9\nRateLimit-Reset: 1746136938", [(9, 60)]),
        ("ratelimit-limit: 100;w=21600\nratelimit-remaining: 76;w=21600", [(76, 21600)]),
        (
            "X-RateLimit-Limit: 1, 15000\nX-RateLimit-Remaining: 0, 14000\n"
            "X-RateLimit-Reset: 1, 1419704",
            [(0, 1), (14000, 1419704)],
        ),
        ("X-RateLimit-Remaining: -1\nX-RateLimit-Reset: 5", []),
        ("X-RateLimit-Remaining: 0", [(0, 1)]),
        ("X-RateLimit-Reset: 30", []),
        ("X-RateLimit-Limit: 60", []),
        (
            "X-RateLimit-Limit: 50, 0\nX-RateLimit-Remaining: 49, 0\nX-RateLimit-Reset: 1, 1419704",
            [(49, 1)],
        ),
        *[
            (f"X-RateLimit-Limit: {limit}\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset: 9", [])
            for limit in (0, -1)
        ],
        ("RateLimit: limit=0, remaining=0, reset=5", []),
        *[
            (f"X-RateLimit-Remaining: 9\nX-RateLimit-Reset: {reset}", [(9, seconds)])
            for reset, seconds in [
                ("2025-05-01T22:02:18.500000Z", 60.5),
                ("2025-05-01T22:02Z", 42),
                ("2025-05-02T00:02:18+0200", 60),
                ("2025-05-01 22:02:18 UTC", 60),
                ("Thu, 01 May 2025 22:02:18 GMT", 60),
                ("1h2m3.5s", 3723.5),
                ("250ms", 0.25),
            ]
        ],
        ("X-RateLimit-Remaining: 1, 9\nX-RateLimit-Reset: 1s, 1m", [(1, 1), (9, 60)]),
        ("X-RateLimit-Remaining: 9\nX-RateLimit-Reset-In: 7", [(9, 7)]),
        ("x-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 6m0s", [(59, 360)]),
        (
            "anthropic-ratelimit-requests-remaining: 49\n"
            "anthropic-ratelimit-requests-reset: 2025-05-01T22:01:20Z",
            [(49, 2)],
        ),
        ("X-Rate-Limit-Limit: 5\nX-Rate-Limit-Interval: 1s", [(5, 1)]),
        ("X-Rate-Limit-Requests-Left: 35\nX-Rate-Limit-Time-Reset-Ms: 15000", [(35, 15)]),
        ("X-Shopify-Shop-Api-Call-Limit: 32/40", [(8, 16)]),
        ("X-RateLimit-Limit-Hour: 90\nX-RateLimit-Remaining-Hour: 4", [(4, 3600)]),
        (
            "X-RateLimit-Limit-Minute: 9\nX-RateLimit-Remaining-Minute: 4\n"
            "RateLimit-Limit: 9\nRateLimit-Remaining: 4\nRateLimit-Reset: 17",
            [(4, 17)],
        ),
        (
            "X-Limit-Per-Second: 10\nX-Remaining-This-Second: 9\n"
            "X-Limit-Per-Day: 10000\nX-Remaining-Today: 9998",
            [(9, 1), (10, 1), (9998, 86400)],
        ),
        ("X-Discogs-Ratelimit: 25\nX-Discogs-Ratelimit-Remaining: 3", [(3, 60), (25, 60)]),
        (
            "X-RateLimit-Limit: 240\nX-RateLimit-Remaining: 200\n"
            "X-RateLimit-FillRate: 10\nX-RateLimit-Interval-Seconds: 5",
            [(10, 5), (200, 5)],
        ),
        ("Age: 86400\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset: 3000", []),
        ("Age: 0\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset: 3000", [(0, 3000)]),
        ("RateLimit: @", []),
        ('RateLimit: "open;r=', []),
        ("RateLimit-Policy: 0;w=0", []),
    ],
)
def test_declared_quotas(text, quotas):
    assert [(q.requests, q.seconds) for q in declared_quotas(headers(text), NOW)] == quotas


@pytest.mark.parametrize(
    ("text", "quotas"),
    [
        ("X-RateLimit-Reset: 30", [(0, 30)]),
        ("X-RateLimit-Remaining: 7\nX-RateLimit-Reset: 30", [(7, 30)]),
        ("X-RateLimit-Remaining: 0", []),
    ],
)
def test_the_quotas_of_a_refusal(text, quotas):
    found = declared_quotas(headers(text), NOW, refused=True)
    assert [(q.requests, q.seconds) for q in found] == quotas


@pytest.mark.parametrize(
    ("line", "resource"),
    [
        ("", ""),
        ("x-ratelimit-resource: search", "search"),
        ('RateLimit: "default";r=1;t=1', ""),
        ('RateLimit: "search";r=1;t=1, "daily";r=9;t=900', r"daily\+search"),
        ("RateLimit-Name: throttle_unauthenticated_api", "throttle_unauthenticated_api"),
        ("X-RateLimit-Bucket: 80c17d2f203122d936070c88c8d10f33", "[0-9a-f]{12}"),
        ("X-RateLimit-Bucket: two words] \x1b[2J\xff", "[0-9a-f]{12}"),
    ],
)
def test_a_named_quota_is_safe_to_log(line, resource):
    text = f"X-RateLimit-Remaining: 1\nX-RateLimit-Reset: 1\n{line}"
    [name] = {quota.resource for quota in declared_quotas(headers(text), NOW)}
    assert re.fullmatch(resource, name)


@pytest.mark.parametrize(
    ("status", "text", "verdict"),
    [
        (200, "", Verdict.HEALTHY),
        (304, "", Verdict.HEALTHY),
        (302, "", Verdict.HOP),
        (404, "", Verdict.ERROR),
        (500, "", Verdict.ERROR),
        (407, "", Verdict.PROXY_FAULT),
        (429, "", Verdict.SLOW_DOWN),
        (522, "", Verdict.SLOW_DOWN),
        (403, "Retry-After: 5", Verdict.SLOW_DOWN),
        (403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 9", Verdict.SLOW_DOWN),
        (404, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 9", Verdict.ERROR),
        (403, "", Verdict.BLOCKED),
        (429, "cf-mitigated: challenge", Verdict.BLOCKED),
        (202, "x-amzn-waf-action: challenge", Verdict.BLOCKED),
        (405, "x-amzn-waf-action: captcha", Verdict.BLOCKED),
        (429, "x-vercel-mitigated: challenge", Verdict.BLOCKED),
        (200, "server: cloudflare\nx-iinfo: 1\nx-datadome: protected", Verdict.HEALTHY),
    ],
)
def test_verdict(status, text, verdict):
    assert judge(status, headers(text), {403}, NOW).verdict is verdict


NAMES = ["retry-after", "date", "age", "x-ratelimit-interval", *sorted(QUOTA_HEADERS)]
PIECES = [*'";=, ()?:@%-./0179rtqwams\xff', "9" * 400, "remaining=", "Thu, 01 May ", "99:99"]
PIECES += ["+9999", "0000-01-01T00:00", "9999-12-31T23:59:59"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@given(st.dictionaries(st.sampled_from(NAMES), st.lists(VALUES, min_size=1, max_size=2)))
def test_no_header_raises_or_gives_an_unusable_number(junk):
    answer = judge(429, junk, {403}, NOW)
    assert answer.retry_after is None or 0 < answer.retry_after <= FOREVER
    assert all(q.requests >= 0 and 0 <= q.seconds <= FOREVER for q in answer.quotas)
