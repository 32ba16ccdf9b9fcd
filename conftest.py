"""Settings that must be in place before torch is imported."""

import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(autouse=True)
def _fresh_process_state():
    """accelerate and the arguments keep state per process; no test may see another's."""
    environment = dict(os.environ)
    yield
    from tests.support.runs import forget_earlier_runs

    forget_earlier_runs()
    os.environ.clear()
    os.environ.update(environment)
