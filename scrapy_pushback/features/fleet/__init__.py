"""Share each host's pace between crawls: through Redis, or on one machine without it.

Begin with worker.py, which says when a request may go. lease_table.py gets it the leases, and
shared_pace.py is the pace that comes with one. membership.py keeps it in the fleet, and wire.py
has what is sent. The way to Redis is connection.py and script.py. local.py gathers the crawls of
one machine, whose way is hub_link.py and hub.py.
"""

from __future__ import annotations

from functools import partial

from scrapy import signals
from scrapy.utils.misc import load_object

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.features.fleet.connection import Connection, OtherProtocol
from scrapy_pushback.features.fleet.link import Venue
from scrapy_pushback.features.fleet.old_names import hide_old_names
from scrapy_pushback.features.fleet.server import Server
from scrapy_pushback.features.fleet.worker import Worker

# What a worker may take from a shared queue, besides one request for each host.
_SPARE_REQUESTS = 8


def install(core: Core) -> Worker:
    server = Server(core.crawler.settings)
    _check(server)
    scheduler = load_object(core.crawler.settings["SCHEDULER"])
    if any(cls.__module__.startswith("scrapy_redis.") for cls in scheduler.__mro__):
        core.traits.spare_requests = _SPARE_REQUESTS
    venue = Venue(f"Redis at {server.address}", server.clock, partial(Connection, server))
    worker = Worker(core, venue)
    core.crawler.signals.connect(worker.start, signals.spider_opened)
    core.crawler.signals.connect(worker.stop, signals.spider_closed)
    return worker


def _check(server: Server) -> None:
    """This blocks, as it must: once the crawl runs, an error would only be logged."""
    try:
        Connection(server, lambda *_: None).check()
        with server.client() as client:
            hide_old_names(client, server.prefix)
    except OtherProtocol as release:
        raise ValueError(
            f"PUSHBACK_REDIS_URL names a fleet at {server.address} in which workers of {release} "
            "are running, and this release can't share a pace with them. Stop them all first. "
            "Their holds and learned limits stay in Redis."
        ) from None
    except Exception as error:
        raise ValueError(
            f"PUSHBACK_REDIS_URL names a Redis at {server.address} that can't be used "
            f"({server.explain(error)}). Start it, correct the URL, or unset it to crawl alone."
        ) from None
