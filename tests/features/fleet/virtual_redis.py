"""Let crawls on the virtual clock use a real Redis.

The script is the real one, but is handed the virtual time. Each call is made on the spot, a
virtual half millisecond after it was asked for, and then all that it published is delivered.
"""

import asyncio
import json
import time
from contextlib import ExitStack

from scrapy_pushback.features.fleet import connection

_LATENCY = 0.0005


class VirtualLink:
    def __init__(self, monkeypatch):
        self.clock_error = 0.0
        """Seconds by which Redis's clock is ahead. Change it to make that clock jump."""
        self.is_down = False
        self.open = []
        link = self

        class Inline(InlineConnection):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.link = link

        script = connection.SCRIPT.replace(
            "call('TIME')", "{table.remove(ARGV), table.remove(ARGV)}"
        )
        monkeypatch.setattr(connection, "SCRIPT", script)
        monkeypatch.setattr("scrapy_pushback.features.fleet.Connection", Inline)

    def timed(self, script):
        def call(keys, arguments):
            if self.is_down:
                raise ConnectionError("Redis is down")
            seconds, fraction = divmod(time.time() + self.clock_error, 1)
            reply = script(keys, [*arguments, int(fraction * 1e6), int(seconds)])
            for each in self.open:
                each.drain()
            return reply

        return call


class InlineConnection(connection.Connection):
    def start(self, former_id):
        self._stack = ExitStack()
        self._script, self._channel = self._stack.enter_context(self._connected())
        self.link.open.append(self)
        self._queue = []
        self.send([connection.Operation("join", former_id)])

    def send(self, operations):
        self._queue.append(operations)
        asyncio.get_running_loop().call_later(_LATENCY, self._work)

    def end(self):
        if self in self.link.open:
            self._work()
        if self in self.link.open:
            self.link.open.remove(self)
            self._stack.close()
        self._over.set()

    def drain(self):
        self._channel.ping()
        while (packet := self._channel.get_message(timeout=60))["type"] != "pong":
            message = json.loads(packet["data"])
            self._echo.set() if message == ["echo"] else self._deliver(self, message)

    def _work(self):
        batches, self._queue = self._queue, []
        if batches and not self._over.is_set():
            with self._reporting_faults():
                self._exchange(self._script, [each for batch in batches for each in batch])

    def _call(self, script, operations, prefix):
        return super()._call(self.link.timed(script), operations, prefix)
