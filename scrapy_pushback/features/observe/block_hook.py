"""Ask the spider's `is_blocked` about a response, without letting it hold up or end the crawl."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from scrapy import Request
from scrapy.exceptions import CloseSpider
from scrapy.http import Response
from scrapy.utils.defer import deferred_from_coro, ensure_awaitable
from twisted.internet.defer import Deferred

from scrapy_pushback.core.observation import Observation
from scrapy_pushback.core.public.spider_hooks import AskSpider, IsBlocked
from scrapy_pushback.core.request.redirects import redirect_target
from scrapy_pushback.protocol.verdict import Answer


class BlockHook(IsBlocked):
    failure_level = logging.WARNING

    def __init__(
        self, observation: Observation, found_block_page: Callable[[str, Answer], None]
    ) -> None:
        super().__init__(observation.crawler, observation.decisions)
        self._shield = observation.shield
        self._found_block_page = found_block_page
        self._longest_refresh = observation.crawler.settings.getint("METAREFRESH_MAXDELAY")
        self._asking: set[Deferred[None]] = set()

    def find(self) -> Callable[..., Any] | None:
        hook = super().find()
        if hook is None:
            return None

        async def without_closing(response: Response) -> Any:
            try:
                return await ensure_awaitable(hook(response))
            except CloseSpider:
                return True

        return without_closing

    def ask_aside(
        self, request: Request, response: Response, answer: Answer, then: Callable[[Answer], None]
    ) -> None:
        """The hook may await something, so the response goes on, and the hook gets a copy."""
        copy = response.replace()

        async def ask() -> None:
            with self._shield:
                then(await self(request, copy, answer, self._judge_redirect))

        asking: Deferred[None] = deferred_from_coro(ask())
        self._asking.add(asking)
        asking.addBoth(lambda _: self._asking.discard(asking))

    def close(self) -> None:
        for asking in list(self._asking):
            asking.cancel()

    async def _judge_redirect(self, request: Request, response: Response, ask: AskSpider) -> None:
        """A block page that the crawl may not download can only be known by its URL."""
        target = redirect_target(request, response, self._longest_refresh)
        if target and (refusal := await ask(response.replace(url=target))):
            self._found_block_page(target, refusal)
