"""Account for every request: see that each one ends in exactly one way, and say which were lost."""

from __future__ import annotations

from scrapy import signals
from scrapy.crawler import Crawler

from scrapy_pushback.adapter import observers
from scrapy_pushback.core.config import Config
from scrapy_pushback.core.hooks import Hooks
from scrapy_pushback.core.ledger.block_redirects import BlockRedirects
from scrapy_pushback.core.ledger.files import FailedFiles
from scrapy_pushback.core.ledger.ledger import Ledger
from scrapy_pushback.core.ledger.losses import Losses
from scrapy_pushback.core.ledger.shared_targets import SharedTargets
from scrapy_pushback.core.ledger.tally import Tally
from scrapy_pushback.core.public.decisions import Decisions
from scrapy_pushback.core.queue.dispatch import Dispatch
from scrapy_pushback.core.queue.parking import Parking
from scrapy_pushback.core.retries.outages import Outages
from scrapy_pushback.core.retries.retrier import Retrier


class Accounting:
    def __init__(
        self,
        crawler: Crawler,
        config: Config,
        decisions: Decisions,
        hooks: Hooks,
        parking: Parking,
        dispatch: Dispatch,
        retrier: Retrier,
        tally: Tally,
    ) -> None:
        self._crawler = crawler
        self.losses = Losses(crawler, decisions, tally)
        self.outages = Outages(config, decisions, hooks, parking, dispatch, retrier)
        self.block_redirects = BlockRedirects(crawler, hooks, retrier)
        targets = SharedTargets(hooks, parking, dispatch, self.block_redirects.is_block_page)
        self.ledger = Ledger(
            crawler, retrier.policy, hooks, self.losses, self.outages, targets, self.block_redirects
        )
        self._files = FailedFiles(self.ledger)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)

    def _spider_opened(self) -> None:
        self.ledger.open()
        observers.revise_close_reason(self._crawler, self.losses.finish_reason)
        if observers.watch_files(self._crawler, self._files):
            self.ledger.on_lost_download.append(self._files.download_lost)
