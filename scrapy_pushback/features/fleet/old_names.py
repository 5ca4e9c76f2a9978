"""Give what earlier releases left in Redis the names of today, which hide keys."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from scrapy_pushback.core.scopes.names import current_name, current_rule_key


def hide_old_names(client: Any, prefix: str) -> None:
    """This blocks. If a scope is there under both names, the newer entry stays."""
    from redis import ResponseError  # noqa: PLC0415 - an optional dependency

    # An ACL may forbid these commands, and another worker may be doing the same.
    with suppress(ResponseError):
        start = f"{prefix}:pace:"
        for key in client.scan_iter(f"{start}*", 1000):
            old = key.removeprefix(start)
            # Only this release writes floors. A host of one word can look like a key.
            if current_name(old) != old and '"floors":' not in (client.hget(key, "state") or ""):
                _rename_pace(client, prefix, old)
        for old, value in client.hgetall(rules := f"{prefix}:rules").items():
            if current_rule_key(old) != old:
                client.hsetnx(rules, current_rule_key(old), value)
                client.hdel(rules, old)


def _rename_pace(client: Any, prefix: str, old: str) -> None:
    for table in ("pace", "news", "line"):
        if client.exists(key := f"{prefix}:{table}:{old}"):
            client.renamenx(key, f"{prefix}:{table}:{current_name(old)}")
            client.delete(key)
