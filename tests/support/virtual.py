"""Real Scrapy crawls on a virtual clock, where an hour takes a moment and load changes nothing.

Mark a test or a module `virtual`, or ask for the `web` fixture. `serve` then starts sites in
memory, every crawler downloads from those, and time moves only when all would wait. Nothing
else changes. In a `virtual` module, mark a test `wire` to give it real sockets and real time.

    @pytest.mark.virtual
    async def test_retry_after_is_kept(serve):
        site = serve(lambda hit: slow_down(600) if hit.number == 1 else None)
        spider = await crawl(site.urls(5))
        assert 600 <= gaps(site.hits)[0] < spider.seconds < 610

`crawl` sets short delays (see `crawling.SETTINGS`), so pass AUTOTHROTTLE_MAX_DELAY=60 to test
backoff as users get it. A request and its answer each travel for about a millisecond.

Sites:

    web.serve(respond, host="shop.example.com", robots="User-agent: *")   # http and https
    web.serve(respond, host="shop.example.com", port=8080)                # one port of it
    web.serve(respond, host="*.example.com", address="192.0.2.7")         # see hit.host
    web.proxy(respond)                       # for meta["proxy"] or a pool; see proxies.via(hit)

A name that nobody serves fails in DNS, and a port that nobody serves refuses. `respond` may
also give RESET or HANG (from `site`), and REFUSED or DNS_FAILURE (from `virtual_network`).
`models` has limiters, bans, noise and latencies to build it from, and `score` rates a crawl.

Time. The test is an asyncio task, and `time.time`, `time.monotonic` and `time.sleep` are virtual:

    await crawl(urls, JOBDIR=path, stop_after=30)    # Ctrl-C after 30 s
    web.clock.skip(86_400)                           # a day passes before the next run
    web.clock.jump(-3600)                            # the wall clock is set back
    web.clock.restart()                              # the package notices, as a new process would
    web.clock.suspend(7200); web.clock.reboot()      # the machine sleeps, or starts anew
    running = Crawl(urls); await asyncio.sleep(30)   # look at running.spider in mid-crawl
    shutil.copytree(path, other)                     # the job as SIGKILL would leave it now
    running.stop(); spider = await running
    await asyncio.gather(crawl(urls), crawl(urls))   # two crawlers at once, which share their paces

Outside pytest, or for each example of a property test: `with Web(seed) as web: web.run(main())`.

`random` is seeded, and work for threads is done on the spot. Real sockets and processes (Redis,
a browser, `process.Run`) can't take part, and `datetime.now` and files' times stay real.
"""

import random
import socket
from contextlib import ExitStack
from unittest.mock import patch

from scrapy.resolver import dnscache
from scrapy.settings import default_settings
from twisted.internet._resolver import GAIResolver

from tests.support import virtual_time
from tests.support.virtual_network import Network, VirtualHandler


class Web(Network):
    """A network and a clock, which replace the real ones inside a `with` block."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.clock = virtual_time.VirtualClock()
        self._seed = seed

    def __enter__(self):
        handlers = dict.fromkeys(["http", "https"], VirtualHandler)
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            random.seed(self._seed)
            stack.callback(dnscache.clear)
            for replacement in (
                virtual_time.installed(self.clock),
                patch.dict(default_settings.DOWNLOAD_HANDLERS_BASE, handlers),
                patch.object(VirtualHandler, "network", self),
                patch.multiple(socket, getaddrinfo=self.getaddrinfo, gethostbyname=self.resolve),
            ):
                stack.enter_context(replacement)
            self._loop, reactor = stack.enter_context(virtual_time.event_loop(self.clock))
            reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=self.getaddrinfo))
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def run(self, coroutine):
        return self._loop.run_until_complete(coroutine)
