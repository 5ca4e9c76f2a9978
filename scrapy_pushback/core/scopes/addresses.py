"""Look up hosts' addresses, which with CONCURRENT_REQUESTS_PER_IP are their slots.

Scrapy goes by the hostname until a first download has looked the name up, so the first
requests to the names of one address all leave at once. Here the name is looked up first.
"""

from __future__ import annotations

from contextlib import suppress

from scrapy_pushback.adapter.runtime import resolve
from scrapy_pushback.core.gate.download import Download
from scrapy_pushback.core.scopes.router import Router


async def look_up_address(router: Router, download: Download) -> None:
    host = download.route.host
    # Behind a proxy nothing is looked up on this machine, and the hostname stays the slot.
    if (
        download.route.scope == host
        and host not in router.addresses
        and not download.may_be_proxied
    ):
        with suppress(Exception):  # The download will fail in the same way, and say why.
            router.learn_address(host, await resolve(host))
