from contextlib import ExitStack

import pytest

from tests.support.proxies import tinyproxy


@pytest.fixture
def proxy(tmp_path):
    with ExitStack() as stack:
        yield lambda name, *login: stack.enter_context(tinyproxy(tmp_path, name, *login))
