"""Record responses in Scrapy's HTTP cache, and replay them.

A hit never reaches the gate, so it waits for nothing and teaches the pace nothing, and
the gate keeps refusals out of the cache. This feature adds what the cache lacks: the meta
of the live download, retries that get a fresh answer, and a mode with no network.
"""

from __future__ import annotations

import logging
from pathlib import Path

from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.exceptions import NotConfigured
from scrapy.extensions.httpcache import DummyPolicy, RFC2616Policy
from scrapy.utils.misc import load_object
from scrapy.utils.project import data_path

from scrapy_pushback.adapter.components import MIDDLEWARES, add_component, override, position
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.config import bad_setting
from scrapy_pushback.core.gate.middleware import PushbackMiddleware
from scrapy_pushback.features.replay.recordings import USERS_STORAGE, Recordings, ReplayMiddleware


def install(core: Core) -> None:
    settings = core.crawler.settings
    value = settings["PUSHBACK_REPLAY"]
    mode = str(value).lower()
    if mode not in {"auto", "offline"}:
        raise bad_setting("PUSHBACK_REPLAY", value, '"auto", "offline" or None')
    core.traits.is_offline = mode == "offline"
    core.traits.cache_knows_retries = True
    cache = position(settings, MIDDLEWARES, HttpCacheMiddleware)
    if cache is None:
        wanted = f"None, or enable Scrapy's HttpCacheMiddleware in {MIDDLEWARES}"
        raise bad_setting("PUSHBACK_REPLAY", mode, wanted)
    gate = position(settings, MIDDLEWARES, PushbackMiddleware)
    add_component(settings, MIDDLEWARES, ReplayMiddleware, min(cache + 1, (cache + gate) / 2))
    try:
        data_path(settings["HTTPCACHE_DIR"])
    except NotConfigured:
        # A project that has no scrapy.cfg, such as a deployed one, has no data directory, and
        # Scrapy would turn its cache off. This is the directory that it uses outside a project.
        override(
            settings, "HTTPCACHE_DIR", str(Path(".scrapy", settings["HTTPCACHE_DIR"]).resolve())
        )
    override(settings, "HTTPCACHE_ENABLED", True)
    override(settings, USERS_STORAGE, settings["HTTPCACHE_STORAGE"])
    override(settings, "HTTPCACHE_STORAGE", f"{Recordings.__module__}.{Recordings.__name__}")
    override(settings, "HTTPCACHE_IGNORE_MISSING", False)
    if load_object(settings["HTTPCACHE_POLICY"]) is RFC2616Policy:
        override(settings, "HTTPCACHE_POLICY", DummyPolicy)
    if mode == "offline":
        override(settings, "HTTPCACHE_EXPIRATION_SECS", 0)
    core.decisions.say(
        logging.WARNING,
        "PUSHBACK_REPLAY is %r: pages come from the recordings in %s, however the site has "
        "changed, and %s. This is for development.",
        mode,
        settings["HTTPCACHE_DIR"],
        "nothing is downloaded" if mode == "offline" else "only missing ones are downloaded",
    )
