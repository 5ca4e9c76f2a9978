"""Which names are one host, and which hosts belong together."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from ipaddress import IPv6Address
from typing import Any
from urllib.parse import unquote, urlsplit

HOSTNAME = re.compile(r"(?:[\w-]+\.)+[\w-]*")


@lru_cache(maxsize=4096)
def canonical_host(authority: str) -> str:
    """Return one spelling for all that DNS takes for the same name, without user or port."""
    host = unquote(urlsplit(f"//{authority}").hostname or "")
    with suppress(ValueError):  # What is no valid name or address stays as it is.
        host = str(IPv6Address(host)) if ":" in host else host.encode("idna").decode()
    return host.lower().removesuffix(".")


@lru_cache(maxsize=4096)
def site_of(host: str) -> str:
    """Return a host's registrable domain, such as example.co.uk, or an IP address unchanged."""
    parts = _splitter()(host)
    if parts.suffix:
        return f"{parts.domain}.{parts.suffix}".lstrip(".")
    return host if host[-1:].isdigit() else ".".join(host.split(".")[-2:])


@cache
def _splitter() -> Callable[[str], Any]:
    from tldextract import TLDExtract  # noqa: PLC0415 - A crawl that is never refused needs none.

    # It is told to use its bundled public suffix list, so that it downloads nothing.
    return TLDExtract(suffix_list_urls=(), cache_dir=None, include_psl_private_domains=True)


def load_suffix_list() -> None:
    """Read the list now, so that the first `site_of` of a crawl does not wait for the disk."""
    site_of("example.com")
