"""What balancing must not cost: a wait for the device, or more of its memory. And parcels of any size arrive."""

import gc

import pytest
import torch
import torch.distributed as dist

from optimum_gaudi.balancing.exchange import Exchange

from ..devices.events import recorded
from ..support.observe import messages
from ..support.ranks import on_ranks, rank
from .runs import DEALS, uneven_rows

SMALL_BATCHES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "logging_strategy": "no"}


def _syncs(job):
    with messages() as said:
        events = recorded(job, first=3, train_dataset=uneven_rows(40))
    return [tuple(event[:3]) for event in events if event.kind == "sync"], "".join(said)


@pytest.mark.simulator
def test_no_step_waits_for_the_device(job, on_layout):
    (syncs, said), (other_syncs, _) = on_layout("fsdp2", _syncs, job(max_steps=5, **SMALL_BATCHES))
    assert DEALS in said and syncs == other_syncs == []


def _peak(job):
    gc.collect()
    lengths, before = [*[60] * 7, 512], torch.hpu.memory_allocated()
    rows = [{"input_ids": [3 + at] * length, "labels": [3 + at] * length} for at, length in enumerate(lengths)]
    trainer = job.trainer(train_dataset=rows)
    torch.hpu.reset_peak_memory_stats()
    with messages() as said:
        trainer.train()
    return torch.hpu.max_memory_allocated() - before, "".join(said)


@pytest.mark.simulator
def test_the_peak_of_device_memory_grows_by_a_shared_rows_masks_at_most(job):
    layers, settings = 4, SMALL_BATCHES | {"gradient_accumulation_steps": 8}
    run = job(config={"vocab_size": 2000, "hidden_size": 256, "num_hidden_layers": layers}, max_steps=1, **settings)
    (unbalanced, _), (ours, said) = _peak(run.but(balance_steps=False)), _peak(run)
    assert DEALS in said and ours <= unbalanced + layers * 512 * 512 * 4


def _swap(length):
    dist.init_process_group("gloo")
    other, exchange = 1 - rank(), Exchange()
    arrived = exchange.swap({other: {"long": {"input_ids": torch.arange(length) + rank()}}}, [other])
    dist.barrier()
    return torch.equal(arrived["long"]["input_ids"], torch.arange(length) + other)


@pytest.mark.host
def test_a_parcel_may_be_larger_than_a_store_takes_at_once():
    assert on_ranks(2, _swap, 1_500_000) == [True, True]
