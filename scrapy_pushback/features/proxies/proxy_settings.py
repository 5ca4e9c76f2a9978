"""Read and check the settings for proxies and cookie sessions."""

from __future__ import annotations

from dataclasses import dataclass

from scrapy.settings import BaseSettings

from scrapy_pushback.adapter.components import http_handler_names
from scrapy_pushback.core.config import read_flag, read_proxy_encoding, read_value
from scrapy_pushback.features.proxies.proxy_list import read_proxies
from scrapy_pushback.protocol.proxy_url import Proxy


@dataclass(frozen=True)
class ProxySettings:
    tiers: list[list[Proxy]]
    rotate_sessions: bool
    auth_encoding: str


def read_proxy_settings(settings: BaseSettings) -> ProxySettings:
    encoding = read_proxy_encoding(settings)
    handlers = http_handler_names(settings)
    schemes = ["http", "https"]
    # Of Scrapy's own handlers, these two would speak HTTP to a SOCKS proxy.
    if handlers and not handlers & {"HTTP11DownloadHandler", "AiohttpDownloadHandler"}:
        schemes += ["socks4", "socks5", "socks5h"]
    return ProxySettings(
        tiers=read_proxies(read_value(settings, "PUSHBACK_PROXIES"), schemes, encoding),
        rotate_sessions=read_flag(settings, "PUSHBACK_ROTATE_SESSIONS"),
        auth_encoding=encoding,
    )
