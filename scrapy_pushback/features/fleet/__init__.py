"""Share each host's pace between processes, through Redis.

Begin with worker.py, which says when a request may go. lease_table.py gets it the leases, and
shared_pace.py is the pace that comes with one. The rest is the way to Redis: membership.py,
connection.py, script.py and, for what is sent, wire.py.
"""

from __future__ import annotations

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.features.fleet.connection import Connection, OtherProtocol
from scrapy_pushback.features.fleet.server import Server
from scrapy_pushback.features.fleet.worker import Worker


def install(core: Core) -> Worker:
    server = Server(core.crawler.settings)
    _check(server)
    return Worker(core, server)


def _check(server: Server) -> None:
    """This blocks, as it must: once the crawl runs, an error would only be logged."""
    try:
        Connection(server, lambda *_: None).check()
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
