"""Predict which of a host's named quotas a request will draw on.

A server says so only in its answer, as with ``x-ratelimit-resource: search``. So each answer
teaches the shortest start of its path that is not yet known to mean something else.
"""

from __future__ import annotations

from collections import Counter

from scrapy_pushback.protocol.paths import templates_of

_MOST_TEMPLATES = 1000
# Each quota is a scope, so a server must not be able to name a new one in every answer.
_MOST_QUOTAS = 100
# A quota that this many sections of a site draw on is expected of the unknown ones too.
_SECTIONS_OF_A_USUAL_QUOTA = 3


class NamedQuotas:
    """The quotas of one host."""

    def __init__(self) -> None:
        self._quotas: dict[tuple[str, str], str] = {}
        self._names = {""}
        self._sections: Counter[str] = Counter()
        self._usual = ""

    def __contains__(self, quota: str) -> bool:
        return quota in self._names

    def predict(self, method: str, path: str) -> str:
        """Return the name of a quota, or "" for none."""
        if not self._quotas:
            return ""
        keys = ((method, template) for template in reversed(templates_of(path)))
        return next((self._quotas[key] for key in keys if key in self._quotas), self._usual)

    def learn(self, method: str, path: str, quota: str) -> bool:
        """Return whether the prediction for this request has changed."""
        if self.predict(method, path) == quota or len(self._quotas) >= _MOST_TEMPLATES:
            return False
        if quota not in self._names and len(self._names) > _MOST_QUOTAS:
            return False
        keys = [(method, template) for template in templates_of(path)]
        known = [index for index, key in enumerate(keys) if key in self._quotas]
        self._quotas[keys[min(known[-1] + 1, len(keys) - 1) if known else 0]] = quota
        self._names.add(quota)
        self._sections[quota] += not known
        usual, sections = self._sections.most_common(1)[0]
        self._usual = usual if sections >= _SECTIONS_OF_A_USUAL_QUOTA else ""
        return True
