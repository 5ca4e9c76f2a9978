"""Change a request for part of its way, and undo the change before the spider can see it."""

from __future__ import annotations

from typing import Any

from scrapy import Request

from scrapy_pushback.core.request.state import Field, RequestState, has_any


class _Overrides(RequestState):
    __slots__ = ()

    old_meta = Field[dict[str, list[Any]]]("lent", {})
    """Each overridden meta key, with a list that holds its old value if it had one."""
    skips_dupefilter = Field("refilter", False)


_KEYS = frozenset({"lent", "refilter"})


def override_meta(request: Request, **values: object) -> None:
    """Set meta keys until `undo_overrides`."""
    state = _Overrides(request)
    old = {key: [request.meta[key]] if key in request.meta else [] for key in values}
    state.old_meta = old | state.old_meta
    request.meta.update(values)


def past_the_dupefilter(request: Request) -> Request:
    """Copy a request so that it can be scheduled again.

    `dont_filter` also skips the offsite check and is inherited by redirects, so
    `undo_overrides` takes it back once the scheduler has been passed.
    """
    copy = request.replace(dont_filter=True)
    if not request.dont_filter:
        _Overrides(copy).skips_dupefilter = True
    return copy


def undo_overrides(request: Request) -> None:
    if not has_any(request, _KEYS):
        return
    state = _Overrides(request)
    if old_meta := state.old_meta:
        for key, old in old_meta.items():
            request.meta.pop(key, None)
            if old:
                request.meta[key] = old[0]
        del state.old_meta
    if state.skips_dupefilter:
        request.dont_filter = False
        del state.skips_dupefilter
