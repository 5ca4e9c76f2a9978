"""One worker's link to Redis, from joining under a new ID until the first fault.

Two threads do the I/O, so the event loop is never blocked. One sends operations, as many at
a time as have queued up, and the other listens for messages. Redis echoes each batch on the
worker's channel, which proves that no message was lost. A connection is never repaired:
after a fault the worker opens a new one, and so starts with no leases.
"""

from __future__ import annotations

import json
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from scrapy_pushback.adapter.runtime import run_in_thread
from scrapy_pushback.core import clock
from scrapy_pushback.features.fleet.link import CONFIRMED_FOR, MEMBER_TTL, Deliver
from scrapy_pushback.features.fleet.script import PROTOCOL, SCRIPT, Operation
from scrapy_pushback.features.fleet.server import TIMEOUT, Server

_LONGEST_BATCH = 200
_LISTENER_POLL = 0.5
# Between them, these make the script run each of its commands.
_TRIAL = [
    Operation(verb, "trial", "0", ttl=1)
    for verb in ("join", "offer override", "acquire", "publish", "release", "leave")
]


class OtherProtocol(Exception):
    """Workers that can't share a pace with us are running. The message names their release."""


class Connection:
    """A `Link`."""

    def __init__(self, server: Server, deliver: Deliver) -> None:
        self.id = secrets.token_hex(5)
        self.valid_until = -math.inf
        self.round_trips = 0
        self._server = server
        self._deliver = deliver
        self._batches: SimpleQueue[list[Operation] | None] = SimpleQueue()
        self._echo, self._over = Event(), Event()
        self._sender: Thread | None = None

    def check(self) -> None:
        """Try all that a worker needs of Redis, without joining. This blocks, and may raise."""
        with self._connected() as (script, _):
            _require_one_node(script.registered_client)
            trial = f"{self._server.prefix}:trial:{self.id}"
            self._call(script, _TRIAL, trial)
            script.registered_client.delete(f"{trial}:pace:trial", f"{trial}:news:trial")
            self._call(script, [], self._server.prefix)

    def start(self, former_id: str) -> None:
        self._sender = Thread(target=self._run, args=[former_id], name="pushback", daemon=True)
        self._sender.start()

    def send(self, operations: list[Operation]) -> None:
        for start in range(0, len(operations) or 1, _LONGEST_BATCH):
            self._batches.put(operations[start : start + _LONGEST_BATCH])

    def end(self) -> None:
        self._batches.put(None)

    async def wait(self) -> None:
        if self._sender:
            await run_in_thread(partial(self._sender.join, 2 * TIMEOUT))

    @contextmanager
    def _connected(self) -> Iterator[tuple[Any, Any]]:
        client: Any = self._server.client()
        channel, prefix = client.pubsub(), self._server.prefix
        try:
            names = [f"{prefix}:worker:{self.id}", self._server.broadcast_channel(prefix)]
            channel.subscribe(*names)
            if not all(channel.get_message(timeout=TIMEOUT) for _ in names):
                raise TimeoutError("no answer to SUBSCRIBE")
            yield client.register_script(SCRIPT), channel
        finally:
            channel.close()
            client.close()

    def _run(self, former_id: str) -> None:
        with self._reporting_faults(), self._connected() as (script, channel):
            listener = Thread(target=self._listen, args=[channel], name="pushback", daemon=True)
            listener.start()
            try:
                self._exchange(script, [Operation("join", former_id)])
                for operations in self._queued():
                    self._exchange(script, operations)
            finally:
                self._over.set()
                with suppress(Exception):
                    channel.unsubscribe()  # wakes the listener
                listener.join()

    def _queued(self) -> Iterator[list[Operation]]:
        while (operations := self._batches.get()) is not None and not self._over.is_set():
            with suppress(Empty):
                while len(operations) < _LONGEST_BATCH:
                    if (more := self._batches.get_nowait()) is None:
                        self.end()
                        break
                    operations += more
            yield operations

    def _exchange(self, script: Any, operations: list[Operation]) -> None:
        self._echo.clear()
        began = clock.now()
        if not self._call(script, operations, self._server.prefix):
            self._finish("expired")
        elif not self._echo.wait(TIMEOUT):
            raise TimeoutError("Redis's messages no longer arrive")
        else:
            old, self.valid_until = self.valid_until, began + CONFIRMED_FOR
            if old <= clock.now():
                self._deliver(self, ["renewed" if old > -math.inf else "joined"])

    def _call(self, script: Any, operations: list[Operation], prefix: str) -> bool:
        """Run the script, and return whether this worker may go on under its ID."""
        keys = [f"{prefix}:members", f"{prefix}:workers"]
        arguments = [prefix, self._server.broadcast_channel(prefix), PROTOCOL, self.id, MEMBER_TTL]
        arguments += [part for operation in operations for part in operation]
        asked = clock.now()
        protocol, is_member, seconds, microseconds = script(keys, arguments)
        theirs = int(seconds) + int(microseconds) / 1e6
        has_jumped = self._server.clock.read(asked, theirs, clock.now())
        self.round_trips += 1
        if int(protocol) != PROTOCOL:
            release = "scrapy-pushback 0.1" if int(protocol) < PROTOCOL else "a later release"
            raise OtherProtocol(release)
        # After a jump the stored times are wrong, and joining again makes us correct them.
        return bool(is_member) and not has_jumped

    def _listen(self, channel: Any) -> None:
        with self._reporting_faults():
            while not self._over.is_set():
                packet = channel.get_message(timeout=_LISTENER_POLL)
                if packet is None or packet["type"] != "message":
                    continue
                message = json.loads(packet["data"])
                if message == ["echo"]:
                    self._echo.set()
                else:
                    self._deliver(self, message)

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except OtherProtocol as error:
            self._finish("excluded", str(error))
        except Exception as error:
            self._finish("failed", self._server.explain(error))

    def _finish(self, *message: str) -> None:
        self._over.set()
        self.end()
        self._deliver(self, list(message))


def _require_one_node(client: Any) -> None:
    from redis import ResponseError  # noqa: PLC0415 - an optional dependency

    # An ACL may forbid INFO. A cluster then fails the trial instead, with CROSSSLOT.
    with suppress(ResponseError):
        if client.info("cluster").get("cluster_enabled"):
            raise ValueError("it is in cluster mode, and a fleet needs a single server")
