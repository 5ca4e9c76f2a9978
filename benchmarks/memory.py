"""Weigh the paces that a crawl ends with."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from enum import Enum
from types import FunctionType, ModuleType

from scrapy.crawler import Crawler

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Limits

_SHARED = (type, ModuleType, FunctionType, Enum, Limits, bool, type(None))


def bytes_a_pace(crawler: Crawler) -> float:
    paces = Core.of(crawler).scopes.paces
    return deep_size(paces.values(), shared=_constants()) / max(1, len(paces))


def deep_size(objects: Iterable[object], shared: Iterable[object] = ()) -> int:
    """The bytes of all that the objects refer to, each counted once, less what all hosts share."""
    free = {id(item) for item in shared}
    return sum(sys.getsizeof(item) for key, item in _reachable(objects).items() if key not in free)


def _constants() -> list[object]:
    """Objects that exist once however many hosts there are: defaults and small integers."""
    one, another = (_reachable([HostPace(Limits())]) for _ in range(2))
    return [*(item for key, item in one.items() if key in another), *range(-5, 257)]


def _reachable(objects: Iterable[object]) -> dict[int, object]:
    pending, found = list(objects), {}
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, _SHARED):
            found[id(item)] = item
            pending += gc.get_referents(item)
    return found
