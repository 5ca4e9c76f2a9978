"""Read the quotas that a response declares in its headers. Malformed fields are skipped.

Each form of header is first read as a `_Reading`, in which any part may be missing.
`_quotas` then decides what can be made of the parts that are there.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from scrapy_pushback.protocol.masking import looks_secret
from scrapy_pushback.protocol.quota_forms import (
    CONCURRENCY_HEADERS,
    FORMS,
    RESOURCE_HEADERS,
    SHOPIFY_BUCKET,
    SHOPIFY_DRAIN_SECONDS,
    Form,
)
from scrapy_pushback.protocol.waits import (
    FOREVER,
    Headers,
    list_members,
    parse_number,
    seconds_until,
    server_time,
)

MAX_QUOTAS = 8
SHORT_WINDOW = 62.0
"""The seconds in a minute whose end is rounded up, measured from a Date that is rounded down."""

_POLICY_HEADERS = ("ratelimit-policy", "x-ratelimit-policy")
_FORMS_BY_HEADER = {
    name: form for form in FORMS for name in (form.remaining, *form.sizes, *form.resets)
}
QUOTA_HEADERS = frozenset(
    ["ratelimit", SHOPIFY_BUCKET, *CONCURRENCY_HEADERS, *_POLICY_HEADERS, *_FORMS_BY_HEADER]
)

# A window of unknown length is taken for the shortest in use. If it is longer, one refusal says so.
_UNKNOWN_WINDOW = 1.0
_WINDOW = re.compile(r";\s*w(?:indow)?=([0-9]+)")
_UNLIMITED = re.compile(r"\s*(?:0+(?:\.0+)?|-1)\s*")
_READABLE_NAME = re.compile(r"[A-Za-z0-9_.:/+-]{1,40}")


class Quota(NamedTuple):
    """The host accepts `requests` more requests in the next `seconds`."""

    name: str
    requests: float
    seconds: float
    is_policy: bool = False
    """The host gave only the size of its window, not what is left of it.

    A policy of no seconds is a limit on the requests that are open at once.
    """
    resource: str = ""
    """The host's name for the quota, if it has several. It is short and safe to log."""
    lacks_reset: bool = False
    """The host did not say when the window ends, so `seconds` is the window's whole length."""


class _Reading(NamedTuple):
    name: str
    size: float | None = None
    window: float | None = None
    remaining: float | None = None
    reset: float | None = None


def declared_quotas(headers: Headers, now: float, *, refused: bool = False) -> tuple[Quota, ...]:
    """Return the quotas, the tightest first. `refused` says that the response is a 429."""
    if QUOTA_HEADERS.isdisjoint(headers) or _is_from_a_cache(headers):
        return ()
    readings = [
        *_structured_balances(headers),
        *_separate_headers(headers, server_time(headers, now)),
        *_shopify_bucket(headers),
        *_policies(headers),
    ]
    quotas = [quota for reading in _merged(readings) for quota in _quotas(reading, refused)]
    quotas += _concurrency(headers)
    quotas.sort(key=lambda quota: quota.requests)
    resource = _resource(headers)
    return tuple(quota._replace(resource=resource) for quota in quotas[:MAX_QUOTAS])


def _merged(readings: list[_Reading]) -> list[_Reading]:
    """Join the readings of one name, since a quota is often declared in two forms at once."""
    merged: dict[str, _Reading] = {}
    # The reading that says most goes first, and the others fill in its size and window.
    readings.sort(key=lambda r: (r.remaining is None, r.reset is None, r.remaining or 0))
    for other in readings:
        best = merged.get(other.name, other)
        merged[other.name] = best._replace(
            size=best.size or other.size, window=best.window or other.window
        )
    return list(merged.values())


def _quotas(reading: _Reading, refused: bool) -> Iterator[Quota]:
    name, size, window, remaining, reset = reading
    if remaining is None and refused and reset is not None:
        remaining = 0.0
    if remaining is not None and reset is not None:
        if reset > -2:  # A reset that is long past describes some earlier window.
            yield Quota(name, remaining, max(reset, 0.0))
    elif remaining is None:
        if size and window:
            yield Quota(name, size, window, is_policy=True)
    elif window:
        is_short = window <= SHORT_WINDOW
        if size and is_short:
            yield Quota(name, size, window, is_policy=True)
        # After a refusal, a short window is waited out in full.
        is_waited_out = refused and is_short and remaining < 1
        yield Quota(name, remaining, window, lacks_reset=not is_waited_out)
    elif not refused:  # A refusal that names no time at all is left for the pace to learn from.
        yield Quota(name, remaining, _UNKNOWN_WINDOW, lacks_reset=True)


def _is_from_a_cache(headers: Headers) -> bool:
    """A cached response repeats what was left when someone else asked for it."""
    return any(map(parse_number, list_members(headers, "age")))


def _resource(headers: Headers) -> str:
    """Name what the request drew on. In the IETF's form, that is all the policies it reports on."""
    name = next((value.strip() for key in RESOURCE_HEADERS for value in headers.get(key, ())), "")
    if not name:
        items = (item for item, _ in _structured(headers, "ratelimit", "list") or ())
        name = "+".join(sorted({item for item in items if isinstance(item, str)} - {"default"}))
    if not name or (_READABLE_NAME.fullmatch(name) and not looks_secret(name)):
        return name
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def _policies(headers: Headers) -> Iterator[_Reading]:
    for field in _POLICY_HEADERS:
        for item, parameters in _structured(headers, field, "list") or ():
            if parameters.get("qu", "requests") == "requests":
                size, window = _amount(parameters.get("q", item)), _amount(parameters.get("w"))
                yield _Reading(_name(item), size, window)


def _concurrency(headers: Headers) -> list[Quota]:
    limits: list[object] = [
        each for key in CONCURRENCY_HEADERS for each in list_members(headers, key)
    ]
    for field in _POLICY_HEADERS:
        for _, parameters in _structured(headers, field, "list") or ():
            if parameters.get("qu") == "concurrent-requests":
                limits.append(parameters.get("q"))
    least = min((limit for limit in map(_amount, limits) if limit and limit >= 1), default=None)
    return [Quota("concurrency", least, 0.0, is_policy=True)] if least else []


def _structured_balances(headers: Headers) -> Iterator[_Reading]:
    """Read ``"name";r=50;t=30`` and ``limit=100, remaining=50, reset=5``."""
    found = [
        (item, fields.get("r", fields.get("a")), fields.get("t", fields.get("w")))
        for item, fields in _structured(headers, "ratelimit", "list") or ()
    ]
    if not found and (members := _structured(headers, "ratelimit", "dictionary")):
        values = {key: value for key, (value, _) in members.items()}
        if not _UNLIMITED.fullmatch(str(values.get("limit"))):
            found = [(values.get("limit"), values.get("remaining"), values.get("reset"))]
    for label, remaining, reset in found:
        yield _Reading(_name(label), remaining=_amount(remaining), reset=_amount(reset))


def _separate_headers(headers: Headers, now: float) -> Iterator[_Reading]:
    """Read each form that is present. Its headers may be lists, with one member for each quota."""
    for form in dict.fromkeys(filter(None, map(_FORMS_BY_HEADER.get, headers))):
        columns = [
            _members(headers, names)
            for names in (form.sizes, form.windows, (form.remaining,), form.resets)
        ]
        for index in range(max(map(len, columns))):
            texts = [column[index] if index < len(column) else "" for column in columns]
            if reading := _read_form(form, index, texts, now):
                yield reading


def _read_form(form: Form, index: int, texts: list[str], now: float) -> _Reading | None:
    size_text, window_text, remaining_text, reset_text = texts
    if _UNLIMITED.fullmatch(size_text.partition(";")[0]) or remaining_text == "-1":
        return None
    size, remaining = _leading_amount(size_text), _leading_amount(remaining_text)
    if parameter := _WINDOW.search(remaining_text) or _WINDOW.search(size_text):
        window_text = parameter[1]
    window = seconds_until(window_text, now) or form.seconds
    return _Reading(
        f"{form.remaining.removesuffix('remaining')}{index}" if size is None else _name(size),
        size,
        window if window and window > 0 else None,
        remaining,
        seconds_until(reset_text, now),
    )


def _shopify_bucket(headers: Headers) -> Iterator[_Reading]:
    """Read ``32/40``, the level and size of a leaky bucket, which is whole again once drained."""
    for value in headers.get(SHOPIFY_BUCKET, ()):
        used, size = map(_amount, value.partition("/")[::2])
        if used is not None and size:
            drained = min(used / size, 1.0) * SHOPIFY_DRAIN_SECONDS
            yield _Reading(_name(size), remaining=max(size - used, 0.0), reset=drained)


def _members(headers: Headers, names: tuple[str, ...]) -> list[str]:
    """Return the members of the first header that is present, with the unit in its name."""
    name = next((name for name in names if name in headers), "")
    unit = "ms" if name.endswith(("-ms", "-milliseconds")) else ""
    return [member.strip() + unit for member in list_members(headers, name)]


def _structured(headers: Headers, name: str, kind: str) -> Any:
    if name not in headers:
        return None
    import http_sf  # noqa: PLC0415 - Few sites send these fields.

    try:
        return http_sf.parse(", ".join(headers[name]).encode(), tltype=kind)
    except Exception:  # Some versions of http-sf raise IndexError and others on malformed fields.
        return None


def _leading_amount(member: str) -> float | None:
    return _amount(member.partition(";")[0])


def _amount(value: object) -> float | None:
    number = parse_number(str(value))
    return None if number is None else min(number, FOREVER)


def _name(label: object) -> str:
    """Name a quota. Most forms have no names, so there its size stands in."""
    size = _amount(label)
    return str(label)[:40] if size is None else f"{size:g}"
