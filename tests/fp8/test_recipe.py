"""When scales are updated and weights are cast, and which recipe a resumed run has."""

import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.checkpoints.trees import load_tree
from optimum_gaudi.fp8 import emulation

from ..checkpoints.support import assert_same_weights, trained
from ..devices.events import calls, recorded
from ..support.marks import sim, slow
from ..support.runs import train

ACCUMULATING = {"fp8": True, "gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}


def shrink(model):
    for weight in model.parameters():
        weight.data *= 0.7


class ShrinkingCallback(hf.TrainerCallback):
    def on_substep_end(self, *_, model, **__):
        shrink(model)


class ShrinkingTrainer(GaudiTrainer):
    def training_step(self, model, *rest):
        shrink(model)
        return super().training_step(model, *rest)


@pytest.mark.parametrize(
    ("kind", "args", "keywords"),
    [
        sim("llama", {}, {}),
        slow("llama", {"activation_checkpointing": True}, {}),
        slow("mixtral", {}, {}),
        slow("llava", {}, {}),  # some micro-batches skip the tower
        ("llama", {"max_steps": 1}, {"callbacks": [ShrinkingCallback()]}),
        slow("llama", {"max_steps": 1}, {"trainer_class": ShrinkingTrainer}),
    ],
)
def test_kept_casts_change_no_weight(job, tmp_path, kind, args, keywords):
    # Fast updates and short intervals, so that scales do change in the middle of a step.
    run = job(kind, **ACCUMULATING | {"fp8_config": {"interval": 5}, "learning_rate": 0.05, "max_steps": 3} | args)
    for folder, minimize_memory in (("kept", False), ("fresh", True)):
        train(run.but(minimize_memory=minimize_memory), save=tmp_path / folder, **keywords)
    assert (tmp_path / "kept/model.safetensors").read_bytes() == (tmp_path / "fresh/model.safetensors").read_bytes()


@pytest.mark.host
def test_the_emulation_casts_each_weight_once_a_step(job, monkeypatch):
    def to_fp8(tensor, scale, dtype, limit):
        casts.append((tensor.shape, dtype))
        return cast(tensor, scale, dtype, limit)

    casts, cast = [], emulation.to_fp8
    monkeypatch.setattr(emulation, "to_fp8", to_fp8)
    train(job(config={"intermediate_size": 200}, max_steps=2, **ACCUMULATING))
    assert casts.count(((32, 200), torch.float8_e4m3fn)) == 2 * 2


def _casts_and_copies(job):
    events = recorded(job, first=2)
    layers = calls(events, "te.Linear")
    kept = {(call["is_first_microbatch"] is not None, not call["minimize_memory"]) for call in layers}
    return len(calls(events, "te.cast_weight")) // 14, kept


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["one", "fsdp2", slow("ddp"), slow("fsdp1"), slow("zero2"), slow("zero3")])
def test_the_engine_casts_whole_weights_once_a_step_and_keeps_no_copy_of_shards(job, on_layout, name):
    expected = (8, {(False, False)}) if name in ("fsdp1", "fsdp2", "zero3") else (2, {(True, True)})
    assert on_layout(name, _casts_and_copies, job(max_steps=3, balance_steps=False, **ACCUMULATING))[0] == expected


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("recipe", [{"interval": 3}, {"interval": 4, "amax_history_len": 2}])
def test_the_engine_and_the_emulation_update_scales_at_the_same_steps(job, on_layout, recipe):
    run = job(fp8=True, fp8_config=recipe | {"margin": 0}, max_steps=8, use_fused_kernels=False, shape_buckets=True)
    assert train(run).losses == pytest.approx(on_layout("one", train, run.but(use_cpu=True))[0].losses, abs=1e-4)


@pytest.mark.parametrize(
    "written", [sim({"interval": 3, "margin": 0}), slow({"fp8_format": "E5M2", "amax_history_len": 4, "interval": 1})]
)
def test_a_checkpoint_keeps_its_recipe(job, tmp_path, caplog, written):
    run = job(fp8=True, max_steps=6).saving(tmp_path)
    unbroken, checkpoint = trained(run.but(fp8_config=written)), str(tmp_path / "checkpoint-2")
    assert_same_weights(trained(run, checkpoint), unbroken)
    assert f"interval={written['interval']}" in caplog.text and "measured again" not in caplog.text
    trained(run.but(fp8_config={"margin": 5}), checkpoint)
    setup = load_tree(tmp_path / "checkpoint-6/fp8_state_0.safetensors")["setup"]
    assert (written | {"margin": 5}).items() <= setup.items() and "measured again" in caplog.text
