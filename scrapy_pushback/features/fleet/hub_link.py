"""A worker's link to a hub. It does its work on the event loop, since no call to a hub waits."""

from __future__ import annotations

import math
import secrets
import time
from threading import RLock

from scrapy.utils.asyncio import CallLaterResult, call_later

from scrapy_pushback.adapter.runtime import sleep
from scrapy_pushback.core import clock
from scrapy_pushback.core.storage.database import STORE_ERRORS, is_locked
from scrapy_pushback.features.fleet.hub import Hub
from scrapy_pushback.features.fleet.link import CONFIRMED_FOR, Deliver
from scrapy_pushback.features.fleet.script import Operation

# All in seconds. Another process can't wake us, so a file is polled, less often the longer it
# has had no message for us.
_QUICKEST_POLL = 0.003
_SLOWEST_POLL = 0.1
_POLL_SHARE = 0.05
# A file that stays locked for this long counts as lost.
_LONGEST_BUSY = 2.0


class MachineClock:
    """A `FleetClock` for `time.monotonic`."""

    uncertainty = 0.0

    def __init__(self) -> None:
        self.offset = time.monotonic() - clock.now()


class HubAccess:
    """The hub in which this process's workers meet. They may run in different threads."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.hub = Hub()
        self.links: dict[str, HubLink] = {}

    def move_to(self, hub: Hub) -> None:
        """Have the workers join another hub, and tell it what they know."""
        with self.lock:
            old, self.hub = self.hub, hub
            for link in list(self.links.values()):
                link.finish("expired")
            old.close()

    def pass_on_messages(self) -> None:
        for worker, message in self.hub.collect(self.links):
            self.links[worker].receive(message)


class HubLink:
    """A `Link`."""

    def __init__(self, access: HubAccess, deliver: Deliver) -> None:
        self.id = secrets.token_hex(5)
        self.valid_until = self._confirmed_until = -math.inf
        self.round_trips = 0
        self._access, self._deliver = access, deliver
        self._unsent: list[Operation] | None = None
        self._busy_since = math.inf
        self._heard_at = clock.now()
        self._timer: CallLaterResult | None = None

    def start(self, former_id: str) -> None:
        with self._access.lock:
            self._access.links[self.id] = self
            self.send([Operation("join", former_id)])

    def send(self, operations: list[Operation]) -> None:
        self._unsent = (self._unsent or []) + operations
        self._work()

    def end(self) -> None:
        if not any(operation.verb == "leave" for operation in self._unsent or ()):
            self._close()

    async def wait(self) -> None:
        while self._unsent and self.id in self._access.links:
            await sleep(_QUICKEST_POLL)
        self._close()

    def receive(self, message: list[object]) -> None:
        self._heard_at = clock.now()
        self._deliver(self, message)

    def finish(self, *message: str) -> None:
        del self._access.links[self.id]
        self.valid_until = -math.inf
        self._deliver(self, list(message))

    def _close(self) -> None:
        self._stop_timer()
        with self._access.lock:
            self._access.links.pop(self.id, None)

    def _work(self) -> None:
        self._stop_timer()
        with self._access.lock:
            if self.id not in self._access.links:
                return
            now = clock.now()
            try:
                self._exchange(now)
                self._busy_since = math.inf
            except STORE_ERRORS as error:
                self._busy_since = min(self._busy_since, now)
                if not is_locked(error) or now - self._busy_since > _LONGEST_BUSY:
                    self.finish("failed", str(error))
            if self._access.hub.path:
                quiet = 0.0 if self._busy_since < math.inf else now - self._heard_at
                seconds = min(max(_QUICKEST_POLL, quiet * _POLL_SHARE), _SLOWEST_POLL)
                self._timer = call_later(seconds, self._poll)

    def _exchange(self, now: float) -> None:
        if self._unsent is not None:
            if not self._access.hub.exchange(self.id, self._unsent):
                self.finish("expired")
                return
            if self._unsent:
                self._heard_at = now  # An answer may follow soon.
            self._unsent = None
            self.round_trips += 1
            self._confirmed_until = now + CONFIRMED_FOR
        # The list of members has to reach a worker before it hears that it has joined.
        self._access.pass_on_messages()
        old, self.valid_until = self.valid_until, self._confirmed_until
        if old <= now < self.valid_until:
            self._deliver(self, ["renewed" if old > -math.inf else "joined"])

    def _poll(self) -> None:
        self._timer = None
        self._work()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
