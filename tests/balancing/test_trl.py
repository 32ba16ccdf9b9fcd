"""TRL's trainers, balanced, against TRL's own in one process: the weights and each of its metrics."""

import random

import datasets
import pytest

from ..post_training.runs import assert_resumes_exactly, assert_same, build, classes, job_for, rows
from ..support.marks import sim, slow
from ..trainer.compare import one_process
from .runs import DEALS, sized, watched
from .test_training import CELLS, replicas

QUICK = {("SFT", "fsdp2", 2, False), ("DPO", "ddp", 2, True)}
CASES = [(name, *cell, lora) for name in ("SFT", "DPO") for cell in CELLS for lora in (False, True)]
SETTINGS = {"gradient_accumulation_steps": 4, "max_steps": -1, "num_train_epochs": 1, "logging_steps": 2}


def uneven(name, count):
    """A quarter of the prompts are four times as long."""
    generator = random.Random(0)
    longer = [row | {"prompt": row["prompt"] * generator.choice([1, 1, 1, 4])} for row in rows(name, count)]
    return datasets.Dataset.from_list(longer)


def run(job, name, batch, stock=False, **keywords):
    """The last step has two full micro-batches, and one with a single example."""
    job = sized(job.but(**SETTINGS | job.args), batch)
    return watched(build(job, name, stock, train_dataset=uneven(name, 14 * batch + 1), **keywords))


_oracles = {}


def oracle(job, name, batch):
    if (key := repr((job, name, batch))) not in _oracles:
        _oracles[key] = one_process(run, job, name, batch)
    return _oracles[key]


@pytest.mark.parametrize(("name", "layout", "count", "lora"), [c if c in QUICK else slow(*c) for c in CASES])
def test_every_layout_trains_as_trl_does_in_one_process(job, on_layout, name, layout, count, lora):
    batch, trained = replicas(layout, count), job_for(job, name, lora)
    results = on_layout(layout, run, trained, name, batch, count=count)
    assert_same(results, oracle(trained, name, batch))
    assert DEALS in results[0].said


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        sim("DPO", {"precompute_ref_log_probs": True}, {"shape_buckets": True}),
        slow("DPO", {"loss_type": ["ipo", "robust"], "ld_alpha": 0.5, "use_weighting": True}, {}),
        slow("DPO", {}, {"skip_padding": False}),
        slow("SFT", {"loss_type": "dft"}, {"shape_buckets": True}),
        slow("SFT", {"pad_to_multiple_of": 8}, {"chunked_loss": False}),
    ],
    ids=str,
)
def test_their_options(job, name, theirs, ours):
    result = run(job_for(job, name, **theirs | ours), name, 2)
    assert_same([result], oracle(job_for(job, name, **theirs), name, 2))
    assert DEALS in result.said


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "kind", "settings", "reason"),
    [
        ("DPO", "untied", {"loss_type": ["sigmoid", "sft"]}, "loss_type=sft depends on its batch"),
        slow("DPO", "untied", {"loss_type": "aot"}, "loss_type=aot depends on its batch"),
        slow("SFT", "mixtral", {}, "router's auxiliary loss"),
        slow("SFT", "untied", {"padding_free": True, "max_length": None}, "other inputs"),
        slow("KTO", "untied", {}, "only those of SFTTrainer and DPOTrainer"),
    ],
)
def test_a_loss_that_relates_rows_leaves_it_off(job, name, kind, settings, reason):
    result = run(job(kind, **settings), name, 2)
    assert_same([result], oracle(job(kind, **settings), name, 2))
    assert reason in result.said and DEALS not in result.said


@pytest.mark.host
@pytest.mark.slow
def test_a_subclass_with_its_own_loss_cannot_insist(job):
    class Own(classes("SFT", stock=False)[0]):
        def compute_loss(self, *positional, **keywords):
            return super().compute_loss(*positional, **keywords)

    with pytest.raises(ValueError, match="own compute_loss, beside which TRL's metrics cannot be kept"):
        run(job(balance_steps=True), "SFT", 2, trainer_class=Own)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_run_resumes_exactly_between_two_logs(job, on_layout, tmp_path, name):
    trained = job_for(job, name, gradient_accumulation_steps=3, logging_steps=3, per_device_train_batch_size=1)
    # As under stock, the logged loss begins anew at the checkpoint.
    assert_resumes_exactly(
        on_layout, "fsdp2", trained, name, tmp_path, ignored=["loss"], train_dataset=uneven(name, 24)
    )
