"""Each of TRL's trainers, in full and with LoRA, under each layout."""

from itertools import product

import pytest
import torch

from ..support.marks import sim, slow
from ..support.observe import fp8_state
from .runs import TRAINERS, assert_resumes_exactly, assert_same, job_for, numbers, oracle, run

CELLS = list(product(("ddp", "fsdp1", "fsdp2", "zero3"), TRAINERS, (False, True)))


def cells(quick, simulated):
    return [(sim if cell in simulated else pytest.param if cell in quick else slow)(*cell) for cell in CELLS]


@pytest.mark.parametrize(
    ("layout", "name", "lora"),
    cells(
        quick=[("ddp", "SFT", True), ("fsdp2", "KTO", False), ("fsdp2", "Reward", True), ("zero3", "DPO", False)],
        simulated=[("fsdp1", "DPO", True), ("fsdp1", "GRPO", False)],
    ),
)
def test_it_logs_and_learns_as_trl_does_in_one_process(job, on_layout, layout, name, lora):
    planned = job_for(job, name, lora, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=3)
    # GRPO logs these as means over micro-batches, into which each rank sorts its own rows.
    ignored = ["kl", "entropy"] if name == "GRPO" else []
    assert_same(on_layout(layout, run, planned, name, length=16), oracle(planned, name, length=16), ignored)


@pytest.mark.parametrize(("layout", "name", "lora"), cells(quick=[], simulated=[("fsdp1", "DPO", False)]))
def test_it_trains_in_fp8_and_resumes_exactly(job, on_layout, tmp_path, layout, name, lora):
    planned = job_for(job, name, lora)
    log = assert_resumes_exactly(on_layout, layout, planned.but(fp8=True, fp8_config={"interval": 2}), name, tmp_path)
    assert len(fp8_state(tmp_path / "a" / "checkpoint-2")) == 14
    ours, exact = ([entry["grad_norm"] for entry in side[:-1]] for side in (log, numbers(oracle(planned, name)[0])))
    assert ours != pytest.approx(exact, rel=1e-4)
    torch.testing.assert_close(ours, exact, rtol=0.25, atol=0)


@pytest.mark.parametrize(("layout", "name", "lora"), cells(quick=[], simulated=[]))
def test_it_resumes_exactly(job, on_layout, tmp_path, layout, name, lora):
    """Also between two logs, although stock's own `loss` then covers only the steps since the checkpoint."""
    planned = job_for(job, name, lora, logging_steps=4)
    assert_resumes_exactly(on_layout, layout, planned, name, tmp_path, ignored=["loss"])
