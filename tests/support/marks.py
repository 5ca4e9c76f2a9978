"""Mark some of a test's cases as running only with --slow."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
