"""Marks for single cases of a parametrized test. A case without one runs in the quick pass on the CPU."""

import pytest


def slow(*values):
    """A case whose code path a quick case takes too. `make test-slow` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sim(*values):
    """A case that the quick pass runs on the simulated HPU as well."""
    return pytest.param(*values, marks=pytest.mark.sim)
