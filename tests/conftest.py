import logging
from contextlib import closing

import pytest
import torch  # noqa: F401  (sets the logger up)

# pytest gives a handler to each logger that does not propagate, and with one, torch.compile writes a long trace.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Makes a `Job` on a tiny saved model: `job("llama", lora=True, fp8=True)`."""
    from .support.models import save_tiny
    from .support.runs import Job

    folders = {}

    def make(kind="llama", lora=False, config=None, **args):
        key = (kind, repr(config))
        if key not in folders:
            folders[key] = save_tiny(kind, tmp_path_factory.mktemp(kind), **(config or {}))
        return Job(kind, folders[key], lora, args)

    return make


@pytest.fixture(scope="module")
def on_layout(pytestconfig):
    """Runs a job on ranks that the file's tests share: `on_layout("fsdp2", train, job())` gives each rank's result."""
    from .support.layouts import Launches

    # A rank holds its card for as long as it lives.
    with closing(Launches(keep=pytestconfig.getoption("--device") != "hpu")) as launches:
        yield launches.run
