"""See each request pass through Scrapy, and pass it on as it came.

Every method that Scrapy calls does Scrapy's own work outside the shield, and ours inside it.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from functools import partial

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.python import to_unicode

from scrapy_pushback.adapter import observers
from scrapy_pushback.core import clock
from scrapy_pushback.core.gate.answers import answer_for, answer_in
from scrapy_pushback.core.ledger.endings import Result
from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.features.observe.block_hook import BlockHook
from scrapy_pushback.features.observe.findings import report_findings
from scrapy_pushback.features.observe.hosts import Hosts
from scrapy_pushback.features.observe.stock_ledger import Sent, StockEntry, StockLedger
from scrapy_pushback.protocol.robots_text import Delays, clean
from scrapy_pushback.protocol.verdict import REFUSALS, Answer, Verdict

_MAY_NAME_A_DELAY = re.compile("delay|rate", re.IGNORECASE)


class Watcher:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        self._shield, self._tally = observation.shield, observation.tally
        self._hosts = Hosts(observation)
        self._ledger = StockLedger(observation, self._hosts, self._turned_away)
        self._hook = BlockHook(observation, self._ledger.found_block_page)

    def open(self) -> None:
        crawler = self._observation.crawler
        self._ledger.open()
        observers.observe_requests(crawler, self)
        observers.wrap_middlewares(crawler, self._through_middlewares)
        observers.wrap_handlers(crawler, self._through_handlers)
        observers.watch_retries(crawler, self._wants_retry)

    def enqueue(self, request: Request, enqueue: Callable[[Request], bool]) -> bool:
        is_queued = enqueue(request)
        with self._shield:
            self._ledger.enqueued(request, is_queued=is_queued)
        return is_queued

    def dequeued(self, request: Request) -> None:
        with self._shield:
            self._ledger.dequeued(request)

    def ended(self, request: Request) -> None:
        with self._shield:
            self._ledger.ended(request)

    def closing(self) -> None:
        with self._shield:
            self._hook.close()
            self._ledger.closing()
        with self._shield:
            report_findings(self._observation, self._hosts.in_trouble())

    def _wants_retry(self, request: Request) -> None:
        with self._shield:
            self._ledger.wants_retry(request)

    async def _through_middlewares(
        self, middlewares: observers.Middlewares, send: observers.Send, request: Request
    ) -> Response | Request:
        entry = None
        with self._shield:
            entry = self._ledger.fetching(request)
        try:
            result = await middlewares(send, request)
        except (Exception, asyncio.CancelledError) as error:
            self._fetched(entry, error)
            raise
        self._fetched(entry, result)
        return result

    async def _through_handlers(self, download: observers.Handlers, request: Request) -> Response:
        entry = None
        with self._shield:
            entry = self._sending(request)
        try:
            response = await download(request)
        except (Exception, asyncio.CancelledError) as error:
            self._downloaded(entry, error)
            raise
        self._downloaded(entry, response)
        return response

    def _sending(self, request: Request) -> StockEntry | None:
        entry, name = self._ledger.in_downloader(request), route_of(request).host
        if entry is None or not name:
            return None
        host = self._hosts[name]
        entry.sent = Sent(host, host.sent(request.url, clock.now()), host.open)
        return entry

    def _downloaded(self, entry: StockEntry | None, result: Response | BaseException) -> None:
        if entry and entry.sent:
            with self._shield:
                entry.sent.host.open -= 1
                if isinstance(result, Response):
                    self._judge(entry, result, partial(self._count, entry, entry.sent))
                else:
                    self._count(entry, entry.sent, answer_for(entry.request, result))

    def _fetched(self, entry: StockEntry | None, result: Result) -> None:
        if entry is None:
            return
        with self._shield:
            if isinstance(result, Response):
                if not entry.has_verdict_on(result) and entry.scope:
                    self._judge(entry, result, partial(self._ledger.judged, entry))
                if entry.first_url.endswith("/robots.txt") and result.status == 200:
                    self._read_robots(entry, result)
            self._ledger.fetched(entry, result)

    def _judge(self, entry: StockEntry, response: Response, then: Callable[[Answer], None]) -> None:
        request, entry.response = entry.request, response
        answer = entry.answer = answer_in(request, response, self._observation.config.block_codes)
        # A 304 has no page in it to judge, and a proxy's answer is not the site's.
        has_no_page = response.status == 304 or answer.verdict is Verdict.PROXY_FAULT
        if has_no_page or entry.is_robots or not self._hook.find():
            then(answer)
        else:
            self._hook.ask_aside(request, response, answer, then)

    def _count(self, entry: StockEntry, sent: Sent, answer: Answer) -> None:
        request, scopes, sent.answer = entry.request, (sent.host.name,), answer
        self._observation.decisions.count(f"answers/{answer.verdict.value}")
        self._tally.count(scopes, answer.verdict, is_page=not entry.is_robots)
        self._log_answer(entry, sent, answer)
        if entry.is_robots:
            return
        is_retry = "retry_times" in request.meta
        sent.host.judged(request.url, answer, clock.now(), is_retry=is_retry)
        page = (entry.first_url, hash(request.body))
        if answer.verdict in REFUSALS:
            self._tally.page_refused(page, scopes, answer.cause)
        elif answer.verdict is Verdict.HEALTHY:
            self._tally.page_served(page)
        if not isinstance(entry.result, Response) or entry.result.status == answer.status:
            self._ledger.judged(entry, answer)

    def _log_answer(self, entry: StockEntry, sent: Sent, answer: Answer) -> None:
        log, hop = sent.host.traffic.log, entry.origin and entry.origin.hop
        if answer.status is None:
            log.discard(sent.time)
        elif hop and answer.verdict is Verdict.BLOCKED:
            log.discard(sent.time)  # The redirect to this block page was the refusal.
            hop.host.traffic.log.settle(hop.time, hop.level, answer.cause)
        else:
            is_refusal = answer.verdict in REFUSALS and not entry.is_robots
            log.settle(sent.time, sent.level, answer.cause if is_refusal else None)

    def _turned_away(self, hop: Sent, refusal: Answer) -> None:
        """Count a redirect as the refusal, since the block page that it led to was not fetched."""
        if hop.answer and hop.answer.verdict not in REFUSALS:
            for verdict, amount in ((hop.answer.verdict, -1), (refusal.verdict, 1)):
                self._observation.decisions.count(f"answers/{verdict.value}", amount)
                self._tally.count((hop.host.name,), verdict, amount)
            hop.answer = refusal
            hop.host.judged("", refusal, clock.now(), is_retry=False)
            hop.host.traffic.log.settle(hop.time, hop.level, refusal.cause)

    def _read_robots(self, entry: StockEntry, response: Response) -> None:
        text = clean(response.body)
        if not _MAY_NAME_A_DELAY.search(text):
            return
        settings = self._observation.crawler.settings
        sent = entry.request.headers.get(b"User-Agent") or settings["USER_AGENT"] or ""
        agent = settings["ROBOTSTXT_USER_AGENT"] or to_unicode(sent, errors="replace")
        if delay := Delays(text).for_agent(agent):
            host = self._hosts[route_of(Request(entry.first_url)).host]
            host.robots_delay = max(host.robots_delay, delay)
            self._observation.robots_delays[host.name] = host.robots_delay
