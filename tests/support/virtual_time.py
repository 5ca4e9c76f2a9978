"""A clock that moves only when the program would wait, and an event loop that runs on it."""

import asyncio
import selectors
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import twisted.internet
from twisted.internet.asyncioreactor import AsyncioSelectorReactor
from twisted.python.failure import Failure

from scrapy_pushback.core import clock as package_clock

NEW_YEAR = 1_767_225_600.0
"""Every clock starts at 2026-01-01 00:00 UTC."""
_UPTIME = 1000.0
_LOOP_PASS = 1e-5
"""Each pass of the loop takes this long, so that code which polls still sees time go by."""
_PACKAGES = ("scrapy", "twisted", "limits", "tests", "benchmarks")

_real = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=time.sleep)
_clocks = []


class VirtualClock:
    def __init__(self):
        self.elapsed = 0.0
        self.limit = 7 * 86_400.0
        """The loop fails once it has waited this long in all, so that a stuck crawl ends."""
        self._wall_offset = NEW_YEAR
        self._boots = 0
        self.slept = 0.0

    def monotonic(self):
        return _UPTIME + self.elapsed

    def time(self):
        return self._wall_offset + self.elapsed

    def skip(self, seconds):
        """Let time pass at once: between two runs, or as a stall of the whole process."""
        self.elapsed += seconds
        self.limit += seconds

    def jump(self, seconds):
        """Set the wall clock forward or back, as NTP or an operator does. Timers don't notice."""
        self._wall_offset += seconds

    def suspend(self, seconds):
        """Let the machine sleep. Time passes for the world, but not for timers or `elapsed`."""
        self.slept += seconds
        self._wall_offset += seconds

    def uptime(self):
        return f"boot {self._boots}", self.monotonic() + self.slept

    def reboot(self):
        """Start the machine anew, so that only the wall clock says how much time has passed."""
        self._boots += 1
        self.restart()

    def restart(self):
        """Have the package read the wall clock afresh, as it does in a new process."""
        package_clock._EPOCH = self._wall_offset - _UPTIME

    def wait(self, seconds):
        if seconds is None:
            raise TimeoutError("Everything waits, and no timer is left to wake it.")
        self.elapsed += seconds + _LOOP_PASS
        if self.elapsed > self.limit:
            raise TimeoutError(f"Still running after {self.elapsed:.0f} virtual seconds.")


def is_virtual():
    return bool(_clocks)


# A module that is first imported on virtual time keeps these three for good, so each
# falls back on the real function.
def _time():
    return _clocks[-1].time() if _clocks else _real.time()


def _monotonic():
    return _clocks[-1].monotonic() if _clocks else _real.monotonic()


def _sleep(seconds):
    if _clocks and threading.current_thread() is threading.main_thread():
        _clocks[-1].skip(seconds)
    else:
        _real.sleep(seconds)


@contextmanager
def installed(clock):
    """Make `clock` the time of the `time` module, and of those who imported names from it."""
    modules = [time, *(m for name, m in list(sys.modules.items()) if name.startswith(_PACKAGES))]
    with ExitStack() as stack:
        for name, virtual in {"time": _time, "monotonic": _monotonic, "sleep": _sleep}.items():
            for module in modules:
                if getattr(module, "__dict__", {}).get(name) is getattr(_real, name):
                    stack.enter_context(patch.object(module, name, virtual))
        stack.enter_context(patch.object(package_clock, "_EPOCH", None))
        stack.enter_context(patch.object(package_clock, "uptime", clock.uptime))
        clock.restart()
        _clocks.append(clock)
        stack.callback(_clocks.pop)
        yield


class _SkippingSelector(selectors.SelectSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        self._clock.wait(timeout)
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    """Work meant for a thread is done on the spot: hours would pass while a real one ran."""

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        try:
            self.call_soon(_resolve, future, func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def _resolve(future, result):
    if not future.cancelled():
        future.set_result(result)


class _InlinePool:
    """The same for Twisted's threads."""

    def callInThreadWithCallback(self, on_result, func, *args, **kwargs):
        try:
            outcome = True, func(*args, **kwargs)
        except Exception:
            outcome = False, Failure()
        if on_result:
            on_result(*outcome)

    def callInThread(self, func, *args, **kwargs):
        func(*args, **kwargs)


@contextmanager
def event_loop(clock):
    """Yield a new loop and a reactor on it. They stand in for the process's own in the block.

    Twisted allows one reactor a process, but Scrapy looks it up at each use, so it can be swapped.
    """
    outer_loop = asyncio._get_running_loop()
    loop = _VirtualLoop(_SkippingSelector(clock))
    reactor = AsyncioSelectorReactor(loop)
    reactor.seconds = clock.monotonic
    reactor.getThreadPool = _InlinePool
    outer_reactor = sys.modules.get("twisted.internet.reactor")
    asyncio._set_running_loop(None)
    _install(reactor)
    try:
        reactor.startRunning(installSignalHandlers=False)
        yield loop, reactor
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        clock.limit = float("inf")
        loop.run_until_complete(loop.shutdown_asyncgens())
        reactor.removeReader(reactor.waker)
        reactor.waker.connectionLost(None)
        loop.close()
        _install(outer_reactor)
        asyncio._set_running_loop(outer_loop)


def _install(reactor):
    if reactor is None:
        del sys.modules["twisted.internet.reactor"], twisted.internet.reactor
    else:
        sys.modules["twisted.internet.reactor"] = twisted.internet.reactor = reactor
