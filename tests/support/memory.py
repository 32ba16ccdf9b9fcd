import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

STATUS = Path("/proc/self/status")
needs_linux = pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's memory accounting")


def _anonymous_mib():
    return int(STATUS.read_text().partition("RssAnon:")[2].split()[0]) / 1024


@contextmanager
def anonymous_peak():
    """How far this process's own memory rises within the block."""
    peak, idle, done = SimpleNamespace(mib=0), _anonymous_mib(), threading.Event()

    def watch():
        while not done.wait(0.002):
            peak.mib = max(peak.mib, _anonymous_mib() - idle)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
