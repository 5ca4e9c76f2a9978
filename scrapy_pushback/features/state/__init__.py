"""Remember limits, holds and spent budgets from one run to the next, in PUSHBACK_STATE."""

from __future__ import annotations

import logging

from scrapy import signals
from scrapy.utils.asyncio import create_looping_call

from scrapy_pushback.adapter.engine import close_spider_soon
from scrapy_pushback.adapter.runtime import sleep
from scrapy_pushback.core import clock
from scrapy_pushback.core.assembly import Core
from scrapy_pushback.core.storage.database import STORE_ERRORS
from scrapy_pushback.core.storage.keeper import Keeper
from scrapy_pushback.core.storage.paths import state_path
from scrapy_pushback.features.state.state_file import StateFile, explain

# All in seconds.
_SAVE_EVERY = 0.5
_LAST_SAVE_WITHIN = 10.0
_LAST_SAVE_RETRY = 0.05


def install(core: Core) -> Memory:
    return Memory(core)


class Memory:
    """Has the state file open for one crawl, and stops that crawl if the file fails."""

    def __init__(self, core: Core) -> None:
        self._crawler, self._say = core.crawler, core.decisions.say
        self._file = StateFile(state_path(core.crawler.settings))
        self._keeper = Keeper(core, self._file, self._fail)
        try:
            self._keeper.open()
        except STORE_ERRORS as error:
            self._file.close()
            raise ValueError(explain(self._file.path, error)) from None
        self._timer = create_looping_call(self._keeper.save)
        core.crawler.signals.connect(self._spider_opened, signals.spider_opened)
        core.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def _fail(self, error: Exception) -> None:
        self._say(logging.ERROR, "%s", explain(self._file.path, error))
        self._file.close()
        if self._timer.running:
            close_spider_soon(self._crawler, "state_failed")

    def _spider_opened(self) -> None:
        self._say(
            logging.INFO, "Remembering limits, holds and spent budgets in %s", self._file.path
        )
        self._timer.start(_SAVE_EVERY, now=False)
        if not self._keeper.is_open:
            close_spider_soon(self._crawler, "state_failed")

    async def _spider_closed(self) -> None:
        if self._timer.running:
            self._timer.stop()
        deadline = clock.now() + _LAST_SAVE_WITHIN
        while not self._keeper.save_all():
            if clock.now() > deadline:
                message = "PUSHBACK_STATE %s is still locked, so this run's latest changes are lost"
                self._say(logging.WARNING, message, self._file.path)
                break
            await sleep(_LAST_SAVE_RETRY)
        self._keeper.is_open = False
        self._file.close()
