"""Lazy or eager. As on a card, the environment is read once, at import."""

import contextlib
import os

_lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def is_lazy():
    return _lazy


@contextlib.contextmanager
def lazy_mode(enabled=True):
    """Changes the mode within a process, which a card does not allow."""
    global _lazy
    before, _lazy = _lazy, enabled
    try:
        yield
    finally:
        _lazy = before
