"""A JOBDIR that survives any crash.

Begin with job.py, which is one run, and scheduler.py, which is how requests enter and leave
store.py. checkpoints.py has the order of writing that makes a crash safe.
"""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path

from scrapy.crawler import Crawler

from scrapy_pushback.adapter.components import add_outermost, override
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.storage.database import STORE_ERRORS
from scrapy_pushback.core.storage.paths import JOB_FILE
from scrapy_pushback.features.jobs import stock_job
from scrapy_pushback.features.jobs.job import Job
from scrapy_pushback.features.jobs.opening import LoginWatcher
from scrapy_pushback.features.jobs.plan import Plan, read_plan
from scrapy_pushback.features.jobs.scheduler import JobScheduler
from scrapy_pushback.features.jobs.store import WRITE_ERRORS, Store, explain

logger = logging.getLogger(__name__)


def install(core: Core) -> Job:
    settings = core.crawler.settings
    plan = read_plan(settings)
    try:
        job = core.traits.saved_work = _open_job(core, plan)
    except STORE_ERRORS as error:
        raise explain(plan.directory, error) from None
    if plan.order:
        override(settings, "SCHEDULER", JobScheduler)
        if job.is_resumed:
            add_outermost(settings, "SPIDER_MIDDLEWARES", LoginWatcher)
    else:
        core.decisions.say(
            logging.WARNING,
            "This crawl has its own scheduler or queue, so whether its requests survive a crash "
            "is up to that. JOBDIR still keeps the hosts' paces and holds.",
        )
    return job


def hand_back(crawler: Crawler) -> None:
    """Let a crawl that has the package switched off go on with a job of ours."""
    directory = Path(crawler.settings["JOBDIR"])
    # The shell has no spider yet, and a request can't be read without one.
    if crawler.spider is None or not (directory / JOB_FILE).exists():
        return
    try:
        if stock_job.has_stock_queue(directory):
            return
        with closing(Store(directory)) as store:
            requests = stock_job.hand_back(crawler, directory, store)
            lost = store.count_requests()
    except WRITE_ERRORS as error:
        raise explain(directory, error) from None
    logger.warning(
        "Handed the job in %s back to Scrapy, with %d requests. Scrapy waits for no hold, limit "
        "or pushback_delay. The paces and %d lost requests stay in the store, for a run in "
        "which the package is switched on.",
        directory,
        requests,
        lost,
    )


def _open_job(core: Core, plan: Plan) -> Job:
    store = Store(plan.directory)
    try:
        return Job(core, plan, store)
    except BaseException:
        store.close()
        raise
