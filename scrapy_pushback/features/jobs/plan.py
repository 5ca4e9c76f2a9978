"""Which parts of a job are ours to keep, and which the user has components for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from scrapy.core.scheduler import Scheduler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.extensions.spiderstate import SpiderState
from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from scrapy_pushback.adapter.components import is_enabled_as_is
from scrapy_pushback.core.config import read_flag
from scrapy_pushback.core.queue.priority_queue import DueHostQueue
from scrapy_pushback.features.jobs.stored_queue import QueueOrder, read_order


@dataclass(frozen=True)
class Plan:
    directory: Path
    order: QueueOrder | None = None
    """None if the user's own scheduler or queue keeps the requests."""
    keeps_seen: bool = False
    keeps_state: bool = False
    only_lost: bool = False
    """The run sends nothing but the requests that earlier runs lost."""


def read_plan(settings: BaseSettings) -> Plan:
    directory = Path(settings["JOBDIR"])
    only_lost = read_flag(settings, "PUSHBACK_RETRY_LOST")
    if (
        load_object(settings["SCHEDULER"]) is not Scheduler
        or load_object(settings["SCHEDULER_PRIORITY_QUEUE"]) is not DueHostQueue
        or (order := read_order(settings)) is None
    ):
        if only_lost:
            raise ValueError(
                "PUSHBACK_RETRY_LOST is on, but a job with its own scheduler or queue keeps no "
                "lost requests. Turn it off, or remove those SCHEDULER* settings."
            )
        return Plan(directory)
    return Plan(
        directory,
        order,
        keeps_seen=load_object(settings["DUPEFILTER_CLASS"]) is RFPDupeFilter,
        keeps_state=is_enabled_as_is(settings, "EXTENSIONS", SpiderState),
        only_lost=only_lost,
    )
