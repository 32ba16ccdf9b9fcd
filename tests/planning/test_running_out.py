"""Without a budget, a job that cannot fit on its card is told so, and what would help."""

import gc
import re
from contextlib import contextmanager

import datasets
import pytest
import torch

from ..support.observe import messages
from ..support.runs import leaving_no_state
from .runs import WIDE, long_rows

pytestmark = pytest.mark.simulator


@contextmanager
def card_of(mebibytes):
    import hpusim

    gc.collect()
    hpusim.set_memory_limit(torch.hpu.memory_allocated() + int(mebibytes * 2**20))
    try:
        with leaving_no_state(), messages() as said:
            yield said
    finally:
        hpusim.set_memory_limit(96 * 2**30)


def advised(text):
    words = re.search(r"With these flags.*\n  (.*)", text)[1].split()
    return {
        flag[2:]: int(value) if value.isdigit() else value for flag, value in zip(words[::2], words[1::2], strict=True)
    }


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "table"])
def test_the_warning_comes_first_and_the_errors_advice_works(job, kind):
    run, rows = job(config=WIDE, max_steps=2), kind(long_rows())
    with (
        card_of(10) as said,
        pytest.raises(torch.OutOfMemoryError, match=r"(?s)Allocation failed.*activations") as error,
    ):
        run.trainer(train_dataset=rows).train()
    assert re.search(r"(?s)will not fit on the card.*6 x 128 tokens.*With these flags", said[0]) and "Set-up" in said[1]
    flags = advised(str(error.value))
    del error
    with card_of(10) as said:
        assert run.but(**flags).trainer(train_dataset=rows).train().global_step == 2
    assert not any("will not fit" in line for line in said)


def test_weights_that_do_not_fit_get_the_plan_too(job):
    with card_of(0.3), pytest.raises(torch.OutOfMemoryError, match=r"(?s)weights .*optimizer "):
        job(config=WIDE).trainer()


def test_a_failure_that_the_plan_did_not_foresee_still_gets_advice(job):
    with card_of(64), pytest.raises(torch.OutOfMemoryError, match=r"(?s)cannot see.*--per_device_train_batch_size"):
        workspace = torch.empty(54 * 2**20, dtype=torch.uint8, device="hpu")
        job(config=WIDE).trainer(train_dataset=long_rows()).train()
    del workspace


def test_an_evaluation_alone_gets_no_warning_about_training(job):
    with card_of(2.5) as said:
        job(config=WIDE, per_device_eval_batch_size=1).trainer(train_dataset=long_rows()).evaluate()
    assert not any("will not fit" in line for line in said)
