"""Runs one script on ranks and under stock Trainer in one process, and compares the weights and all numbers."""

import tempfile
from pathlib import Path

import transformers as hf
from safetensors.torch import load_file

from optimum_gaudi import GaudiTrainerMixin

from ..layouts.script import number_differences, weight_differences
from ..support.models import examples
from ..support.runs import leaving_no_state


def rows_of(job, count):
    rows = examples(job.task, count)
    if job.task == "seq2seq":  # its usual labels all have one length
        return [row | {"labels": row["input_ids"][:0:-1]} for row in rows]
    return rows


def mixed(kind, stock):
    return kind if stock else type("Mixed", (GaudiTrainerMixin, kind), {})


def outcome(trainer, resume=None):
    """Trains, and returns the log and the saved weights. Only rank 0 has the latter."""
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_model(folder)
        return trainer.state.log_history, [load_file(file) for file in Path(folder).glob("*.safetensors")]


def one_process(script, job, *args, **kwargs):
    with leaving_no_state():
        return script(job, *args, stock=True, **kwargs)


def assert_same(results, expected):
    (log, weights), found = expected, []
    for rank, result in enumerate(results):
        found += number_differences(result[0], log, f"rank {rank}'s log")
    for ours, theirs in zip(results[0][1], weights, strict=True):
        found += weight_differences(ours, theirs, "the weights")
    assert not found, "\n".join(found)
