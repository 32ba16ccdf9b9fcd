"""Settings that must be in place before torch is imported."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each trainer that a test builds

SIMULATOR = str(Path(__file__).parent / "tests" / "simulator" / "site")
XLA_ON_CPU = {
    "PJRT_DEVICE": "CPU",
    "CPU_NUM_DEVICES": "4",
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "sim", "hpu", "xla"], default="cpu", help="what the tests train on")
    parser.addoption("--rebase", action="store_true", help="record the regression baselines of this device")


def pytest_configure(config):
    gc.disable()  # until the tests are collected: imports make millions of objects and little garbage
    if config.getoption("markexpr") == "not slow":  # importing bitsandbytes would ask the Hub for a kernel
        os.environ.setdefault("HF_HUB_OFFLINE", "1")
    device, config.unavailable = config.getoption("--device"), None
    if device == "xla":
        os.environ |= XLA_ON_CPU
        import transformers.trainer  # noqa: F401  (decides on XLA now; the oracle's processes must not)

        os.environ["USE_TORCH_XLA"] = "0"
        return
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0"}
    if device == "sim":
        sys.path.insert(0, SIMULATOR)
        from hpusim.build import unavailable_reason

        config.unavailable = unavailable_reason()
        if config.unavailable:
            sys.path.remove(SIMULATOR)
            if os.environ.get("CI"):
                raise pytest.UsageError(f"The simulated HPU must run in CI: {config.unavailable}")
            return
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SIMULATOR, os.environ.get("PYTHONPATH")]))
        machine = tempfile.TemporaryDirectory(prefix="hpusim-")  # so that no two pytest processes share cards
        config.add_cleanup(machine.cleanup)
        os.environ["HPUSIM_MACHINE"] = machine.name
    from transformers.utils import is_torch_hpu_available

    if is_torch_hpu_available() != (device != "cpu"):
        found = "an" if is_torch_hpu_available() else "no"
        raise pytest.UsageError(f"--device {device} does not fit this environment, which has {found} HPU.")
    if config.getoption("numprocesses", None):  # this process only hands tests to xdist's workers
        if device == "hpu":
            raise pytest.UsageError("With --device hpu, workers would ask for the same cards. Drop --numprocesses.")
    elif device != "cpu":
        from tests.support.cards import keep_one_card

        keep_one_card()


def pytest_collection_finish():
    gc.freeze()  # each trainer collects garbage, which would otherwise walk all that the imports made
    gc.enable()


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")
    unfit = {"cpu": {"hpu", "simulator"}, "sim": {"host"}, "hpu": {"host", "simulator"}, "xla": set()}[device]
    marks = [{mark.name for mark in item.iter_markers()} for item in items]
    items[:] = [i for i, m in zip(items, marks, strict=True) if not unfit & m and ("xla" in m) == (device == "xla")]
    for item in items if device == "sim" else ():
        if not any(map(item.get_closest_marker, ("hpu", "simulator", "sim"))):
            item.add_marker(pytest.mark.slow)  # the quick pass on the CPU has run it
    for item in items if config.unavailable else ():
        item.add_marker(pytest.mark.skip(reason=config.unavailable))


@pytest.fixture(autouse=True)
def _fresh_process_state():
    from tests.support.runs import leaving_no_state

    with leaving_no_state():
        yield
