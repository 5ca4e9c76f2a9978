"""Share the rules that decide which scopes a request is in.

Those are the groups and paths that a worker has found to have a limiter of their own, and the
limits that an operator has set while crawling. Redis puts all changes in one order, and every
worker applies them in that order, its own included, so all end up with the same rules.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from typing import Any

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.scopes.names import is_limit_rule
from scrapy_pushback.core.storage.screen import Screen
from scrapy_pushback.features.fleet.script import KNOWLEDGE_TTL, Operation


class SharedRules:
    def __init__(self, core: Core, submit: Callable[[Operation], None]) -> None:
        self._rules, self._apply = core.scopes.rules, core.router.apply_rule
        self._decisions, self._submit = core.decisions, submit
        self._passes = Screen(core).passes_rule
        self._unconfirmed: dict[str, Any] = {}
        """Our changes that have not come back from Redis yet."""
        core.hooks.rule_changed.append(self._changed)

    def _changed(self, key: str, value: Any) -> None:
        self._unconfirmed[key] = value
        self._send("set", key, value)

    def joined(self) -> None:
        """Redis may have lost the rules, or never had those from an earlier run of ours."""
        for key, value in {**self._rules, **self._unconfirmed}.items():
            self._send("set" if key in self._unconfirmed else "offer", key, value)

    def receive(self, keys_and_values: list[str]) -> None:
        for key, text in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            try:
                value = json.loads(text)
                if key in self._unconfirmed:
                    # Our change is later in Redis's order than any other that arrives first.
                    if text == json.dumps(self._unconfirmed[key]):
                        del self._unconfirmed[key]
                elif self._passes(key) and (key not in self._rules or value != self._rules[key]):
                    self._apply(key, value)
            except ValueError as error:
                message = "Ignoring the rule %r that the fleet holds (%s)"
                self._decisions.say(logging.WARNING, message, key, error)

    def _send(self, verb: str, key: str, value: Any) -> None:
        table = "override" if is_limit_rule(key) else "rule"
        self._submit(Operation(f"{verb} {table}", key, json.dumps(value), ttl=KNOWLEDGE_TTL))
