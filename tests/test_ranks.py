"""Ranks that reach different calls get an error that names both, instead of each other's values."""

import os
import time

import pytest
import torch.distributed as dist

from optimum_gaudi import ranks

from .support.ranks import on_ranks

pytestmark = pytest.mark.host


def _error_of(action):
    try:
        action()
    except ranks.RankError as error:
        return str(error)


def _agree_then_disagree():
    dist.init_process_group("gloo")
    if ranks.rank() == 2:  # it is still reading one round while the others fail in the next
        store = ranks.default_store
        ranks.default_store = lambda: time.sleep(0.1) or store()
    agreed = ranks.all_gather_json("ranks", ranks.rank()), ranks.broadcast_json("first", ranks.rank() + 7)
    return agreed, _error_of(lambda: ranks.all_gather_json("odd one" if ranks.rank() == 1 else "usual", None))


def test_every_rank_names_both_calls():
    for agreed, error in on_ranks(3, _agree_then_disagree):
        assert agreed == ([0, 1, 2], 7)
        assert "'odd one'" in error and "'usual'" in error and "Every rank must" in error


def _ask_then_fail(failing):
    dist.init_process_group("gloo")
    answers = [ranks.ask_rank_zero("sums", ranks.rank() + at, lambda all: [sum(all) * n for n in all]) for at in (0, 1)]
    if ranks.rank() == failing:
        return answers, ranks.share_failure(OSError("disk full"))
    return answers, _error_of(lambda: ranks.ask_rank_zero("sums", 0, list))


@pytest.mark.parametrize("failing", [0, 2])
def test_rank_zero_answers_each_rank_and_passes_a_failure_on(failing):
    for rank, (answers, error) in enumerate(on_ranks(3, _ask_then_fail, failing)):
        assert answers == [3 * rank, 6 * (rank + 1)]
        assert rank == failing or "disk full" in error


def _save_on_one_rank_only(job):
    trainer = job.trainer()
    return _error_of(trainer.save_model if ranks.rank() == 0 else trainer.evaluate)


def test_a_script_that_saves_on_one_rank_is_told(job):
    for error in on_ranks(2, _save_on_one_rank_only, job(fsdp=True)):
        assert "'save_model'" in error and "'preparing the model'" in error


@pytest.mark.parametrize("address", [None, "localhost", "127.0.1.1", "a.invalid"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_mpirun_on_several_nodes_needs_an_address_that_they_can_reach(monkeypatch, nodes, address):
    for name, value in {"SIZE": 2 * nodes, "RANK": 0, "LOCAL_RANK": 0, "LOCAL_SIZE": 2}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    monkeypatch.setenv("MASTER_ADDR", address) if address else monkeypatch.delenv("MASTER_ADDR", raising=False)
    if nodes > 1 and address != "a.invalid":
        with pytest.raises(RuntimeError, match="-x MASTER_ADDR="):
            ranks.export_mpi_variables()
    else:
        ranks.export_mpi_variables()
        assert os.environ["MASTER_ADDR"] == (address or "127.0.0.1")
