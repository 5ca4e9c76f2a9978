"""List and forget the paces in Redis, for `scrapy pushback hosts` and `forget`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from scrapy.settings import BaseSettings

from scrapy_pushback.core.scopes.names import subject_of_rule
from scrapy_pushback.features.fleet import wire
from scrapy_pushback.features.fleet.old_names import hide_old_names
from scrapy_pushback.features.fleet.server import Server


class RedisPlace:
    def __init__(self, settings: BaseSettings) -> None:
        self._server = Server(settings)
        self._prefix = self._server.prefix
        self.title = f"Redis at {self._server.address}"

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        with self._connected() as client:
            for name in self._names(client):
                if text := client.hget(f"{self._prefix}:pace:{name}", "state"):
                    state = wire.parse_state(text)
                    yield "pace", name, state.get("pace")
                    if state.get("budget"):
                        yield "budget", name, state["budget"]
            for table in ("rules", "overrides"):
                for key, text in client.hgetall(f"{self._prefix}:{table}").items():
                    yield "rule", key, json.loads(text)

    def forget(self, matches: Callable[[str], bool]) -> int:
        """Running workers are told too, since they would otherwise save their copies again."""
        prefix, channel = self._prefix, self._server.broadcast_channel(self._prefix)
        with self._connected() as client, client.pipeline() as transaction:
            names = [name for name in self._names(client) if matches(name)]
            for name in names:
                transaction.hdel(f"{prefix}:pace:{name}", "state")
                transaction.delete(f"{prefix}:news:{name}")
                transaction.publish(channel, json.dumps(["forgotten", name]))
            keys = client.hkeys(f"{prefix}:rules")
            keys = [key for key in keys if matches(subject_of_rule(key))]
            for key in keys:
                transaction.hdel(f"{prefix}:rules", key)
                transaction.publish(channel, json.dumps(["rules", [key, "null"]]))
            transaction.execute()
        return len(names) + len(keys)

    def _names(self, client: Any) -> set[str]:
        start = f"{self._prefix}:pace:"
        return {key[len(start) :] for key in client.scan_iter(f"{start}*", 1000)}

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        from redis import RedisError  # noqa: PLC0415 - an optional dependency

        try:
            with self._server.client() as client:
                hide_old_names(client, self._prefix)
                yield client
        except (RedisError, ValueError) as error:
            raise ValueError(
                f"{self.title} can't be used ({self._server.explain(error)})."
            ) from None
