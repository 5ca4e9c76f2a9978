"""Serve a crawl's rates, limits, holds, waiting, refusals and losses to Prometheus."""

from __future__ import annotations

from importlib.util import find_spec

from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.observation import Observation


def install(core: Core | Observation) -> object:
    if find_spec("prometheus_client") is None:
        raise ValueError(
            "PUSHBACK_METRICS_PORT needs prometheus-client: "
            'pip install "scrapy-pushback[prometheus]"'
        )
    from scrapy_pushback.features.metrics.exporter import Exporter  # noqa: PLC0415

    return Exporter(core)
