"""The names under which APIs declare a quota in separate headers. docs/apis.md has examples."""

from __future__ import annotations

from typing import NamedTuple

_SECOND, _MINUTE, _HOUR, _DAY = 1.0, 60.0, 3600.0, 86400.0
_PERIODS = {"second": _SECOND, "minute": _MINUTE, "hour": _HOUR, "day": _DAY, "month": 31 * _DAY}


class Form(NamedTuple):
    """The headers that describe one quota. A server may leave any of them out."""

    remaining: str
    sizes: tuple[str, ...]
    """The number of requests in a window. Here and below, the first that is present counts."""
    resets: tuple[str, ...] = ()
    """When the window ends. A name that ends in "-ms" or "-milliseconds" gives the unit."""
    windows: tuple[str, ...] = ()
    """How long a window is."""
    seconds: float | None = None
    """The length of the window, where the headers' names or the API's documentation give it."""


def _usual(prefix: str) -> Form:
    return Form(
        f"{prefix}remaining",
        # Jira's limit is the depth of a token bucket, and its fill rate is what a window adds.
        sizes=(f"{prefix}fillrate", f"{prefix}limit"),
        resets=(f"{prefix}reset-after", f"{prefix}reset-in", f"{prefix}reset"),
        windows=(f"{prefix}interval", f"{prefix}interval-seconds"),
    )


FORMS = (
    *map(_usual, ["ratelimit-", "rate-limit-", "x-ratelimit-", "x-rate-limit-"]),
    *(
        Form(f"x-ratelimit-remaining-{period}", (f"x-ratelimit-limit-{period}",), seconds=seconds)
        for period, seconds in _PERIODS.items()
    ),
    Form(
        "x-ratelimit-remaining-requests",
        ("x-ratelimit-limit-requests",),
        resets=("x-ratelimit-reset-requests",),
    ),
    Form(
        "anthropic-ratelimit-requests-remaining",
        ("anthropic-ratelimit-requests-limit",),
        resets=("anthropic-ratelimit-requests-reset",),
    ),
    Form(
        "x-rate-limit-requests-left",
        ("x-rate-limit-requests-quota",),
        resets=("x-rate-limit-time-reset-ms",),
    ),
    Form(
        "x-hubspot-ratelimit-remaining",
        ("x-hubspot-ratelimit-max",),
        windows=("x-hubspot-ratelimit-interval-milliseconds",),
    ),
    Form(
        "x-hubspot-ratelimit-secondly-remaining", ("x-hubspot-ratelimit-secondly",), seconds=_SECOND
    ),
    Form("x-hubspot-ratelimit-daily-remaining", ("x-hubspot-ratelimit-daily",), seconds=_DAY),
    Form("x-remaining-this-second", ("x-limit-per-second",), seconds=_SECOND),
    Form("x-remaining-today", ("x-limit-per-day",), seconds=_DAY),
    Form("x-discogs-ratelimit-remaining", ("x-discogs-ratelimit",), seconds=_MINUTE),
)

RESOURCE_HEADERS = ("x-ratelimit-resource", "x-ratelimit-bucket", "ratelimit-name")
"""Each of these says which of a host's several quotas the request drew on."""

CONCURRENCY_HEADERS = ("x-concurrency-limit", "x-concurrency-limit-limit")
"""Each of these gives the most requests that may be open at once."""

SHOPIFY_BUCKET = "x-shopify-shop-api-call-limit"
SHOPIFY_DRAIN_SECONDS = 20.0
"""A bucket of 40 requests leaks two a second, and one of 400 leaks twenty."""
