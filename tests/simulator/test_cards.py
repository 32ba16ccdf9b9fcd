"""A simulated card serves one process, and the tests' processes share the cards out."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest
import torch

from tests.support.ranks import Ranks, on_ranks
from tests.support.runs import train

pytestmark = pytest.mark.simulator
TAKEN = "Device acquire failed"


def held():
    from hpusim import native

    return native.load().sim_module()


def take(use="allocate", **variables):
    """The module that this process gets with these variables, or the error. None removes a variable."""
    for name, value in variables.items():
        os.environ.pop(name) if value is None else os.environ.update({name: value})
    assert torch.hpu.is_available() and not torch.hpu.is_initialized()
    try:
        torch.ones(1, device="hpu") if use == "allocate" else getattr(torch.hpu, use)()
    except RuntimeError as error:
        return TAKEN if TAKEN in str(error) else str(error)
    return held()


@pytest.mark.parametrize("use", ["allocate", "get_device_name", "current_device"])
def test_the_card_that_pytest_holds_is_refused(use):
    assert on_ranks(1, take, use, HLS_MODULE_ID=str(held())) == [TAKEN]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HABANA_VISIBLE_MODULES": "7,3"}, 3),
        ({"HABANA_VISIBLE_MODULES": "7"}, TAKEN),
        ({"HABANA_VISIBLE_MODULES": "8", "HLS_MODULE_ID": "8"}, TAKEN),
        ({"HABANA_VISIBLE_MODULES": None, "HLS_MODULE_ID": "7"}, 0),
        ({"HABANA_VISIBLE_MODULES": None, "HLS_MODULE_ID": "7", "WORLD_SIZE": "16"}, TAKEN),
    ],
    ids=["any free one", "none free", "no such card", "no list", "no list on several nodes"],
)
def test_which_card_a_process_gets_while_the_last_is_taken(variables, expected):
    assert on_ranks(1, take, **variables) == [expected]


def _pin(**variables):
    os.environ.pop("HABANA_VISIBLE_MODULES")
    os.environ |= variables
    try:
        torch.hpu.set_device(torch.device("hpu:0"))
    except AssertionError:
        return "refused"
    return os.environ.pop("HLS_MODULE_ID", None), held()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("0", -1)),
        ({"HABANA_VISIBLE_MODULES": "4,5,6"}, ("4", -1)),
        ({"HABANA_VISIBLE_MODULES": "4,5", "HLS_MODULE_ID": "5"}, ("5", -1)),
        ({"HPUSIM_CARDS": "4"}, (None, -1)),
        ({"HABANA_VISIBLE_MODULES": "4,5,6", "HPUSIM_DEVICE_NAME": "GAUDI3"}, "refused"),
    ],
)
def test_set_device_names_a_card_and_takes_none(variables, expected):
    assert on_ranks(1, _pin, **variables) == [expected]


def _take_and_fork():
    take()
    ours, theirs = multiprocessing.Pipe()
    if not (worker := os.fork()):
        theirs.send(None)
        signal.alarm(120)
        signal.pause()
    ours.recv()
    return worker


def test_a_killed_ranks_card_is_free_while_its_worker_lives():
    with closing(Ranks(1)) as first:
        (worker,) = first.run(_take_and_fork)
        try:
            assert on_ranks(1, take, HLS_MODULE_ID="0") == [TAKEN]
            first.processes[0].kill()
            first.processes[0].join()
            assert on_ranks(1, take, HLS_MODULE_ID="0") == [0]
            os.kill(worker, 0)
        finally:
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)


def test_children_get_the_other_cards_after_pytest_has_trained(job):
    train(job(max_steps=1))
    seen = subprocess.check_output(["sh", "-c", "echo $HABANA_VISIBLE_MODULES ${HLS_MODULE_ID-unset}"], text=True)
    assert (held(), seen) == (7, "0,1,2,3,4,5 unset\n")
    assert on_ranks(4, take, per_node=2) == [0, 1, 2, 3]


def test_ranks_that_are_kept_leave_the_cards_to_others():
    with closing(Ranks(2, own_machine=True)) as kept:
        assert kept.run(take) == on_ranks(2, take) == [0, 1]


RESTARTED = """
import os, signal, torch, torch.distributed as dist
dist.init_process_group("hccl")
dist.all_reduce(torch.ones(1, device="hpu"))
if os.environ["GAUDI_SPAWN_RESTART"] == "0":
    os.kill(os.getpid(), signal.SIGKILL if dist.get_rank() else signal.SIGSTOP)
os.write(1, f"<card {os.environ['HLS_MODULE_ID']}>".encode())
"""


@pytest.mark.slow
def test_restarted_ranks_get_their_cards_again(tmp_path):
    (tmp_path / "script.py").write_text(RESTARTED)
    command = [sys.executable, "-m", "optimum_gaudi.cli.spawn", "--world_size", "2", "--max_restarts", "1"]
    done = subprocess.run([*command, tmp_path / "script.py"], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "<card 0>" in done.stdout and "<card 1>" in done.stdout
