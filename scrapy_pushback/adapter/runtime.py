"""Differences between Scrapy's versions, and between the event loops that it runs on."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any, TypeVar, cast

from scrapy import signals
from scrapy.resolver import dnscache
from scrapy.settings import default_settings
from scrapy.utils.asyncio import call_later, is_asyncio_available
from scrapy.utils.defer import maybe_deferred_to_future
from scrapy.utils.reactor import is_reactor_installed
from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThread

T = TypeVar("T")

robots_parsed: object = getattr(signals, "robots_parsed", object())
"""Scrapy's signal or, in a version that has none, one that nobody listens to."""


def can_run_without_reactor() -> bool:
    return hasattr(default_settings, "TWISTED_REACTOR_ENABLED")


async def run_in_thread(function: Callable[[], T]) -> T:
    if is_asyncio_available():
        return await asyncio.to_thread(function)
    return await maybe_deferred_to_future(deferToThread(function))  # type: ignore[no-untyped-call]


def thread_bridge() -> Callable[..., object]:
    """Return a function with which any thread can have a call made on this thread's event loop.

    It raises RuntimeError once that loop has been closed.
    """
    if is_asyncio_available():
        return asyncio.get_event_loop().call_soon_threadsafe
    from twisted.internet import reactor  # noqa: PLC0415 - Importing it installs one.

    return reactor.callFromThread  # type: ignore[attr-defined,no-any-return]


async def sleep(seconds: float) -> None:
    over: Deferred[None] = Deferred()
    call_later(seconds, over.callback, None)
    await maybe_deferred_to_future(over)


async def resolve(host: str) -> str:
    """Return the address that a download from `host` would connect to."""
    if host in dnscache and isinstance(address := dnscache[host], str):
        return address
    if is_reactor_installed():  # The crawl's own resolver is installed in the reactor.
        from twisted.internet import reactor  # noqa: PLC0415 - Importing it installs one.

        return str(await maybe_deferred_to_future(cast("Any", reactor).resolve(host)))
    return str((await run_in_thread(lambda: socket.getaddrinfo(host, None)))[0][4][0])
