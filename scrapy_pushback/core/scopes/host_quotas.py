"""What is known of one host's quotas, for finding the one that a request will draw on."""

from __future__ import annotations

from dataclasses import dataclass, field

from scrapy_pushback.core.scopes.named_quotas import NamedQuotas
from scrapy_pushback.core.scopes.split_quota import SplitQuota
from scrapy_pushback.core.scopes.unnamed_quota import UnnamedQuota
from scrapy_pushback.protocol.paths import resource_of
from scrapy_pushback.protocol.quota_headers import Quota

UNNAMED = "default"
"""The name of a narrow quota that has none. The IETF's headers call it this too."""


@dataclass(slots=True)
class HostQuotas:
    named: NamedQuotas = field(default_factory=NamedQuotas)
    splits: dict[str, SplitQuota] = field(default_factory=dict)
    unnamed: UnnamedQuota = field(default_factory=UnnamedQuota)
    host_wide: dict[str, tuple[tuple[Quota, ...], float]] = field(default_factory=dict)
    """For each account, the last unnamed quotas that bound all its requests, and when they came."""

    def predict(self, method: str, path: str) -> str:
        """Return what tells the quota's scope from the host's others, or "" if it has none."""
        if name := self.named.predict(method, path):
            return self.with_resource(name, path)
        return UNNAMED if self.unnamed.is_narrow and self.unnamed.binds(method, path) else ""

    def with_resource(self, name: str, path: str) -> str:
        is_split = name in self.splits and self.splits[name].is_split
        return f"{name} {resource_of(path)}".rstrip() if is_split else name
