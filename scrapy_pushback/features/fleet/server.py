"""Where Redis is, and what time it is there."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from scrapy.settings import BaseSettings

from scrapy_pushback.core.config import bad_setting, read_value
from scrapy_pushback.features.fleet.script import KEY_LAYOUT

if TYPE_CHECKING:
    from redis import Redis

TIMEOUT = 2.0
# Two healthy clocks drift apart by at most this many seconds each second.
_DRIFT = 1e-4
# A larger change of the offset, in seconds, means that a clock was set.
_JUMP = 0.05
_BAD_URL = (
    "PUSHBACK_REDIS_URL is not a Redis URL. Set it to one such as "
    "redis://:password@localhost:6379/0, with any special characters percent-encoded."
)


class Server:
    def __init__(self, settings: BaseSettings) -> None:
        try:
            from redis.connection import parse_url  # noqa: PLC0415 - an optional dependency
        except ImportError:
            raise ValueError(
                "PUSHBACK_REDIS_URL needs the redis extra. Add it with: pip install redis"
            ) from None
        self._url = str(settings["PUSHBACK_REDIS_URL"]).strip()
        # A parser's message may quote the password, and so may a misread host or port.
        try:
            parts = urlsplit(self._url)
            options: dict[str, Any] = dict(parse_url(self._url))  # type: ignore[no-untyped-call]
        except ValueError:
            raise ValueError(_BAD_URL) from None
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(_BAD_URL)
        self._password = options.get("password")
        self._database: int = options.get("db", 0)
        self.address: str = options.get("path") or (
            f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        )
        name = "PUSHBACK_REDIS_NAMESPACE"
        namespace = str(read_value(settings, name))
        if not re.fullmatch(r"[\w.:-]+", namespace):
            raise bad_setting(name, namespace, "a name of letters, digits and _ . : -")
        self.prefix = f"{namespace}:v{KEY_LAYOUT}"
        self.clock = RedisClock()

    def client(self) -> Redis:
        from redis import Redis  # noqa: PLC0415
        from redis.backoff import NoBackoff  # noqa: PLC0415
        from redis.retry import Retry  # noqa: PLC0415

        # A silent retry could repeat an operation, and a silent reconnection lose a message.
        client = Redis.from_url(
            self._url,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
        )
        # The URL may be shared with other code, and its options would win over an argument.
        client.connection_pool.connection_kwargs.update(decode_responses=True, encoding="utf-8")
        return client

    def broadcast_channel(self, prefix: str) -> str:
        # Unlike keys, channels are common to all of a server's databases.
        return f"{prefix}:all:{self._database}"

    def explain(self, error: Exception) -> str:
        # Redis ends a script's error with the script's hash and line.
        text = f"{type(error).__name__}: {error}".partition(" script: ")[0].rstrip(". ")
        return text.replace(self._password, "***") if self._password else text


class RedisClock:
    """How far Redis's clock is ahead of ours.

    Redis reads its clock between our asking and its answer, so each round trip gives a lower
    and an upper bound. The tightest bounds so far are kept, as in Cristian's algorithm.
    """

    def __init__(self) -> None:
        self._bounds = (-math.inf, math.inf)
        self._read_at = 0.0

    def read(self, asked: float, theirs: float, answered: float) -> bool:
        """Take in one round trip. Return whether it shows that a clock has jumped."""
        drift = _DRIFT * abs(answered - self._read_at)
        least, most = theirs - answered, theirs - asked
        low, high = max(least, self._bounds[0] - drift), min(most, self._bounds[1] + drift)
        self._bounds, self._read_at = (low, high) if low <= high else (least, most), answered
        return low - high > _JUMP

    @property
    def offset(self) -> float:
        return sum(self._bounds) / 2

    @property
    def uncertainty(self) -> float:
        """The seconds by which `offset` may be wrong, either way."""
        low, high = self._bounds
        return (high - low) / 2
