"""Hold one request back until a time of its own, as before a retry or for `pushback_delay`."""

from __future__ import annotations

import logging
import math
from typing import Any

from scrapy import Request

from scrapy_pushback.core import clock
from scrapy_pushback.core.request.state import Field, RequestState, has_state

logger = logging.getLogger(__name__)

_META_KEY = "pushback_delay"


class _DelayState(RequestState):
    __slots__ = ()

    until = Field("held_back_until", 0.0)
    retry_at = Field("not_before", 0.0)
    retry_wait = Field("wait", 60.0)
    """In a job of release 0.2 or earlier, these two are a retry's time and its longest wait."""


def hold_back(request: Request, until: float) -> None:
    """Keep a request in the scheduler until then. It delays no other request meanwhile."""
    _DelayState(request).until = until


def held_back_until(request: Request) -> float:
    """Return when a request may go on, or 0 if it may now.

    The first call turns the meta key into a time, and takes it out, so that no copy of the
    meta has it.
    """
    if _META_KEY in request.meta:
        _start_delay(request, request.meta.pop(_META_KEY))
    if not has_state(request):
        return 0.0
    state = _DelayState(request)
    if state.retry_at:
        state.until = min(state.retry_at, clock.now() + state.retry_wait)
        del state.retry_at, state.retry_wait
    return state.until if state.until > clock.now() else 0.0


def _start_delay(request: Request, value: Any) -> None:
    try:
        seconds = float(value or 0)
    except (TypeError, ValueError):
        seconds = math.nan
    if math.isfinite(seconds):
        hold_back(request, clock.now() + seconds)
    else:
        logger.warning("Ignoring the meta key %s: %.40r is no number of seconds", _META_KEY, value)
