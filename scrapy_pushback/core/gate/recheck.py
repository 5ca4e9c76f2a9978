"""Check a request again just before the wire, if middlewares beyond the gate took their time.

Such a middleware may hold several requests, as while it renews a token, and let them go together.
"""

from __future__ import annotations

from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.gate.download import Download


class Recheck:
    def __init__(self, core: Core) -> None:
        self._gate = core.gate
        self._scopes = core.scopes
        self._left_at: dict[str, float] = {}
        """When each scope's latest request passed this point."""
        core.hooks.forgotten.append(lambda name: self._left_at.pop(name, None))

    async def wait(self, download: Download) -> None:
        """Send a request through the gate again, if it has lost its permit or its place."""
        if not download.is_open or self._is_too_soon(download, clock.now()):
            self._gate.release(download)
            self._gate.review_route(download.route)
            await self._gate.acquire(download)
        self._left_at[download.route.scope] = self._left_at[download.route.host] = clock.now()

    def _is_too_soon(self, download: Download, now: float) -> bool:
        route, scopes = download.route, self._scopes
        floors = (
            (route.scope, download.pace.limits.delay),
            (route.host, download.host.robots_delay),
        )
        if any(now < self._left_at.get(name, 0.0) + floor for name, floor in floors):
            return True
        if any(now < scopes[name].held_until for name in route.names):
            return True
        self._gate.left_at(download, now)
        budgets = (scopes.budgets[name] for name in download.budgets if name in scopes.budgets)
        return any(used > most for budget in budgets for used, most, _ in budget.usage(now))
