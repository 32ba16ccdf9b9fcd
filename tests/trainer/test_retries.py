"""`auto_find_batch_size`: all ranks start again together, or all stop."""

import signal
import sys
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch

from optimum_gaudi.layouts import recovery

from ..support.ranks import RanksFailed, on_ranks, rank
from .compare import assert_same, one_process, outcome


def short_of_memory(job, where, rows=4, only=None, stock=False):
    """A batch of `rows` fails in a layer's forward or backward pass, and one that is a row smaller fits."""
    trainer = job.but(auto_find_batch_size=True, per_device_train_batch_size=rows).trainer(stock)
    phase, layer = where[rank() % len(where)]

    def fail(_=None):
        raise RuntimeError("CUDA out of memory.")

    def watch(module, inputs, output):
        if output.requires_grad and trainer._train_batch_size == rows and only in (None, rank()):
            fail() if phase == "forward" else output.register_hook(fail)

    trainer.model.model.layers[layer].mlp.register_forward_hook(watch)
    return outcome(trainer)


def fits(job, stock):
    return outcome(job.trainer(stock))


@pytest.mark.slow
@pytest.mark.parametrize("place", [("forward", 1), ("backward", 0), ("backward", 1)], ids=str)
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "2x2", "zero1", "zero2"])
def test_a_retry_trains_as_if_the_batch_had_fitted(job, on_layout, layout, place):
    run = job(gradient_accumulation_steps=1 + place[1])
    assert_same(on_layout(layout, short_of_memory, run, [place], deadline=60), one_process(fits, run))


def refusal(job):
    with pytest.raises(ValueError) as error:
        short_of_memory(job, [("forward", 0)])
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "zero3"])
def test_other_layouts_refuse_at_the_start(job, on_layout, layout):
    assert all("auto_find_batch_size" in text and "FSDP" in text for text in on_layout(layout, refusal, job()))


def impatient(*args, **keywords):
    with patch.object(recovery, "PATIENCE", timedelta(seconds=2)):
        short_of_memory(*args, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("args", [{}, {"fsdp": True}], ids=["ddp", "fsdp2"])
def test_a_rank_that_fails_alone_ends_the_job(job, args):
    with pytest.raises(RanksFailed, match=r"Rank 1 has too little memory for a batch of 4.*Lower per_device"):
        on_ranks(2, impatient, job(**args), [("forward", 1)], only=1, deadline=60)


@pytest.mark.slow
@pytest.mark.host  # on the simulator a collective blocks, so no rank gets ahead
def test_so_do_ranks_that_have_started_different_collectives(job):
    run = job(ddp_bucket_cap_mb=0.001, ddp_find_unused_parameters=True)
    with pytest.raises(RanksFailed, match="not every rank failed at the same point"):
        on_ranks(2, short_of_memory, run, [("forward", 0), ("backward", 0)], deadline=30)


def uncounted(job):
    """Stands in for a card, where `synchronize` waits for the all_reduce that only rank 1 has started."""

    def synchronize():
        if rank() == 1 and sys.exc_info()[1]:
            time.sleep(60)

    with (
        patch.object(recovery, "collectives_started", lambda: None),
        patch.object(recovery, "PATIENCE", timedelta(seconds=10)),
        patch.object(torch.cpu, "synchronize", synchronize),
    ):
        short_of_memory(job, [("forward", 0), ("backward", 0)])


@pytest.mark.slow
@pytest.mark.host
def test_also_where_the_backend_does_not_count_them(job):
    run = job(ddp_bucket_cap_mb=0.001, ddp_find_unused_parameters=True)
    with pytest.raises(RanksFailed, match=r"Rank 0 has too little memory.*not every rank failed at the same point"):
        on_ranks(2, uncounted, run, deadline=45)


def handler_afterwards(job):
    before = signal.getsignal(signal.SIGTERM)
    short_of_memory(job, [("forward", 0)])
    return signal.getsignal(signal.SIGTERM) is before


def test_sigterm_has_its_old_handler_after_a_retry(job):
    assert handler_afterwards(job(enable_jit_checkpoint=True, max_steps=1))
