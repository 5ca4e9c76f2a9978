import inspect
import itertools
from contextlib import ExitStack

import pytest
import pytest_twisted
from hypothesis import settings

from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name, obj):
    """Run every `async def test_*` in the reactor."""
    if name.startswith("test_") and inspect.iscoroutinefunction(obj):
        setattr(collector.obj, name, pytest_twisted.ensureDeferred(obj))


@pytest.fixture
def serve():
    """Start sites on loopback. Each has an address of its own, and so a pace of its own."""
    numbers = itertools.count(1)
    with ExitStack() as stack:

        def start(respond=None, **options):
            return stack.enter_context(Site(f"127.0.0.{next(numbers)}", respond, **options))

        yield start
