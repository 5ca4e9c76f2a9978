from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.proxies import tinyproxy


@pytest.fixture
def proxy(tmp_path, _web_if_virtual):
    """Start proxies by name: tinyproxy on the wire, and the virtual network's own otherwise."""
    with ExitStack() as stack:

        def start(name, *login):
            if _web_if_virtual:
                return SimpleNamespace(url=_web_if_virtual.proxy(host=name, port=3128).url(""))
            return stack.enter_context(tinyproxy(tmp_path, name, *login))

        yield start
