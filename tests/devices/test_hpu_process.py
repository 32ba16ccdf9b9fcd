"""What is settled before a process first uses its card, and what a failure there says."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from optimum_gaudi.devices import hpu_process

from ..cli.starters import needs_deepspeed
from ..support.marks import sim
from ..support.observe import messages
from ..support.ranks import RanksFailed, on_ranks

simulator = pytest.mark.simulator


def _with_modules(modules, action=hpu_process.acquire_card):
    os.environ["HABANA_VISIBLE_MODULES"] = modules
    os.environ.pop("HLS_MODULE_ID", None)
    action()
    return torch.hpu.is_initialized(), os.environ["HLS_MODULE_ID"]


@simulator
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_taken_card_gets_a_cure(ranks):
    modules = ["4", "7"][-ranks:]  # pytest holds the last card
    with pytest.raises(RanksFailed, match=rf"(?s)rank {ranks - 1}:.*HLS_MODULE_ID: 7;.*set HABANA_VISIBLE_MODULES to"):
        on_ranks(ranks, _with_modules, ",".join(modules))
    assert on_ranks(ranks, _with_modules, "5,4") == [(True, "5"), (True, "4")][:ranks]


@simulator
def test_another_error_of_the_bridge_is_not_blamed_on_the_card():
    with (
        patch.object(torch.hpu, "init", side_effect=RuntimeError("driver")),
        pytest.raises(RuntimeError, match=r"^driver$"),
    ):
        hpu_process.acquire_card()


@simulator
def test_the_arguments_take_the_card_and_contain_deepspeed(job):
    with pytest.raises(RanksFailed, match="set HABANA_VISIBLE_MODULES to"):
        on_ranks(1, _with_modules, "7", job().arguments)
    if hpu_process.is_deepspeed_available():
        assert on_ranks(1, _determinism, job().arguments, imported=True, on=True) == [(True, 1)]


def _determinism(action, imported=False, on=False):
    """Whether the flag is on afterwards, and the number of warnings. `imported`: by the script itself."""
    if on:  # otherwise it stays as the import of DeepSpeed in `preload` left it
        torch.use_deterministic_algorithms(True)
    if imported:
        hpu_process._import_deepspeed.cache_clear()
    with messages() as said:
        hpu_process.contain_deepspeed(action) if isinstance(action, bool) else action()
    return torch.are_deterministic_algorithms_enabled(), sum("Deterministic algorithms" in text for text in said)


@simulator
@needs_deepspeed
@pytest.mark.parametrize(
    ("wanted", "state", "expected"),
    [
        (False, {}, (False, 0)),
        (False, {"on": True}, (True, 0)),
        (True, {}, (True, 0)),
        (False, {"imported": True, "on": True}, (True, 1)),
        (False, {"imported": True}, (False, 0)),
        (True, {"imported": True, "on": True}, (True, 0)),
    ],
)
def test_determinism_is_on_only_if_someone_may_want_it(wanted, state, expected):
    assert on_ranks(1, _determinism, wanted, **state) == [expected]


FRESH = """
import sys, peft, torch
from importlib.util import find_spec
from transformers import Trainer
from optimum_gaudi.devices.hpu_process import contain_deepspeed
from tests.support.runs import Job, train
if find_spec("trl"):
    from trl import DPOTrainer, SFTTrainer
run, own = Job("llama", sys.argv[1], True, {"max_steps": 1}), sys.argv[2] == "True"
model = run.model()
torch.use_deterministic_algorithms(own, warn_only=own)
contain_deepspeed(False)
train(run, model=model)
assert "deepspeed" in sys.modules
assert torch.are_deterministic_algorithms_enabled() == torch.is_deterministic_algorithms_warn_only_enabled() == own
"""


@simulator
@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_a_new_process_keeps_the_scripts_own_choice(job, own, pytestconfig):
    command = [sys.executable, "-c", FRESH, job().folder, str(own)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def _notes_of_a_failed_set_up(job):
    trainer = job.trainer()
    broken = patch("optimum_gaudi.layouts.fsdp2.fully_shard", side_effect=NotImplementedError("no such op"))
    with broken, pytest.raises(NotImplementedError) as failure:
        trainer.train()
    return trainer.args.device.type, "".join(getattr(failure.value, "__notes__", ()))


@pytest.mark.parametrize("name", [sim("fsdp2"), pytest.param("tp", marks=[pytest.mark.hpu, pytest.mark.slow])])
def test_a_failure_of_fsdp2_on_an_hpu_names_version_1(job, on_layout, name):
    for device, notes in on_layout(name, _notes_of_a_failed_set_up, job()):
        assert ('fsdp_config={"version": 1}' in notes) == (device == "hpu")
        assert ("tensor_parallel_size" in notes) == (name == "tp")
