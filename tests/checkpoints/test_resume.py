import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from optimum_gaudi import GaudiTrainingArguments

from ..support.internals import export_through_scratch_files, prepare_model
from ..support.layouts import layout
from ..support.marks import sim, slow
from ..support.memory import anonymous_peak, needs_linux
from ..support.observe import fp8_state
from ..support.ranks import RanksFailed, on_ranks, rank
from ..support.runs import DEFAULTS, Job, assert_same_files, assert_same_run, oracle, train

FIXTURE = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        sim("one", False),
        slow("one", True),
        slow("ddp", False),
        ("ddp", True),
        slow("fsdp1", False),
        slow("fsdp1", True),
        ("fsdp2", False),
        slow("fsdp2", True),
        slow("zero3", False),
        ("zero3", True),
        slow("2x2", False),
        slow("2x2", True),
    ],
)
def test_resume_is_exact_with_fp8_and_dropout(job, on_layout, tmp_path, name, lora):
    run = job(lora=lora and {"dropout": 0.2}, config={"attention_dropout": 0.2}, fp8=True, max_steps=5)
    first, second = tmp_path / "unbroken", tmp_path / "resumed"
    unbroken = on_layout(name, train, run.saving(first))
    assert on_layout(name, train, run.saving(second), resume=str(first / "checkpoint-2")) == unbroken
    assert_same_files(second / "checkpoint-5", first / "checkpoint-5", run.weights_file, tolerance=0)


@pytest.mark.parametrize(
    ("before", "after", "lora"),
    [
        ("fsdp2", (3, "fsdp2"), False),
        ("fsdp2", (1, "fsdp2"), True),
        slow("fsdp1", (3, "fsdp1"), False),
        ("fsdp1", (1, "one"), False),
        ("tp", (3, "fsdp2"), True),
        slow("2x2", (1, "one"), False),
        ("one", (2, "tp"), False),
    ],
)
def test_resume_on_another_number_of_ranks(job, on_layout, tmp_path, before, after, lora):
    run = job(lora=lora, config={"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 24}, max_steps=5)
    on_layout(before, train, run.saving(tmp_path))
    (count, name), checkpoint = after, str(tmp_path / "checkpoint-2")
    resumed = on_layout(name, train, run, count=count, resume=checkpoint, save=tmp_path / "ours")[0]
    assert_same_run(resumed, oracle(run, save=tmp_path / "stock"))
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)


def test_deepspeed_names_its_conversion_tool(job, on_layout, tmp_path):
    run = job(max_steps=2).saving(tmp_path)
    on_layout("zero2", train, run)
    with pytest.raises(RanksFailed, match=r"for 2 ranks, and this job has 1.*ds_to_universal"):
        on_layout("zero2", train, run, count=1, resume=True)
    with pytest.raises(ValueError, match="saved with DeepSpeed's state"):
        train(job(output_dir=str(tmp_path)), resume=True)


@pytest.mark.parametrize("fp8_first", [False, True])
def test_fp8_can_be_turned_on_or_off(job, tmp_path, fp8_first):
    train(job(fp8=fp8_first, max_steps=5).saving(tmp_path))
    run = job(fp8=not fp8_first, max_steps=5).saving(tmp_path / "resumed")
    losses = train(run, resume=str(tmp_path / "checkpoint-2")).losses
    assert losses == pytest.approx(oracle(job(max_steps=5)).losses, rel=0.01)
    if fp8_first:
        assert list((tmp_path / "resumed/checkpoint-5").glob("fp8_state*")) == []
    else:
        assert len(fp8_state(tmp_path / "resumed/checkpoint-5")) == 14


@pytest.mark.parametrize(("name", "lora"), [("one", False), ("one", True), ("fsdp2", False), ("fsdp1", True)])
def test_checkpoints_of_stock_trainer(job, on_layout, tmp_path, name, lora):
    run = job(lora=lora)
    expected = oracle(run.saving(tmp_path))
    resumed = on_layout(name, train, run, resume=str(tmp_path / "checkpoint-2"), save=tmp_path / "ours")[0]
    assert_same_run(resumed, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "checkpoint-4", run.weights_file)


def _with_prompt_encoder(job, resume=None):
    from peft import PromptEncoderConfig, get_peft_model

    settings = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    return train(job, args=job.arguments(), model=get_peft_model(job.model(), settings), resume=resume)


@pytest.mark.parametrize("name", ["one", "fsdp2"])
def test_weights_that_pefts_file_leaves_out(job, on_layout, tmp_path, name):
    run = job().saving(tmp_path)
    unbroken = on_layout(name, _with_prompt_encoder, run)[0]
    assert on_layout(name, _with_prompt_encoder, run, str(tmp_path / "checkpoint-2"))[0] == unbroken


def _on_its_own_disk(job, resume=None):
    run = job.but(output_dir=f"{job.args['output_dir']}/node{rank()}")
    return train(run, resume=resume)


@pytest.mark.parametrize("name", [slow("ddp"), "fsdp1"])
def test_each_node_saves_to_its_own_disk(job, tmp_path, name):
    run = job(**layout(name)[1]).saving(tmp_path, save_on_each_node=True, save_total_limit=2)
    unbroken = on_ranks(2, _on_its_own_disk, run, per_node=1)
    shutil.rmtree(tmp_path / "node1/checkpoint-4")
    assert on_ranks(2, _on_its_own_disk, run, resume=True, per_node=1) == unbroken
    assert sorted(os.listdir(tmp_path / "node1")) == ["checkpoint-2", "checkpoint-4"]


def _best_model(job, stock=False):
    trainer = job.trainer(stock)
    trainer.train()
    return Path(trainer.state.best_model_checkpoint).name, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("name", ["one", "fsdp2", "zero3"])
def test_the_best_model_is_kept_and_loaded(job, on_layout, tmp_path, name):
    run = job(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, greater_is_better=True, max_steps=6)
    best, loss = _best_model(run.saving(tmp_path / "stock", save_total_limit=1), stock=True)
    ours = on_layout(name, _best_model, run.saving(tmp_path / "ours", save_total_limit=1))[0]
    assert ours == (best, pytest.approx(loss, abs=1e-5))
    assert os.listdir(tmp_path / "ours") == [best] != ["checkpoint-6"]


def test_only_whole_checkpoints_are_pushed(job, tmp_path, monkeypatch):
    from concurrent.futures import Future

    uploads = []

    class Hub:
        repo_id = "user/model"

        def create_repo(self, *args, **kwargs):
            return self

        def upload_folder(self, folder_path, **kwargs):
            uploads.append((os.path.relpath(folder_path, tmp_path), set(os.listdir(folder_path))))
            (done := Future()).set_result(None)
            return done

    monkeypatch.setattr("transformers.trainer.hf_api", Hub)
    train(job().saving(tmp_path, push_to_hub=True, hub_strategy="checkpoint"))
    assert [folder for folder, _ in uploads] == [".", "checkpoint-2", ".", "checkpoint-4"]
    assert all("model.safetensors" in names for _, names in uploads)
    assert "gaudi_checkpoint.json" in uploads[1][1]


def test_format_1_still_resumes(tmp_path):
    """Written by two FSDP ranks with FP8. Never rewrite the fixture: it stands for users' stored runs."""
    recorded = json.loads((FIXTURE / "run.json").read_text())
    run = Job("llama", str(FIXTURE / "checkpoint-2"), args=recorded["args"] | {"use_cpu": True})
    same_ranks = on_ranks(2, train, run, resume=str(FIXTURE / "checkpoint-2"))[0]
    assert same_ranks.losses == pytest.approx(recorded["losses"], abs=2e-3)
    alone = on_ranks(1, train, run, resume=str(FIXTURE / "checkpoint-2"))[0]
    assert alone.losses == pytest.approx(recorded["losses"], abs=2e-2)


class Explosive:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.mark.parametrize("name", ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"])
def test_no_code_runs_from_a_checkpoint(job, tmp_path, name):
    from contextlib import suppress
    from pickle import UnpicklingError

    run = job(fp8=True).saving(tmp_path)
    train(run)
    torch.save(Explosive(str(tmp_path / "ran")), tmp_path / "checkpoint-2" / name)
    (tmp_path / "checkpoint-2/gaudi_checkpoint.json").unlink()
    with suppress(UnpicklingError):
        train(run, resume=str(tmp_path / "checkpoint-2"))
    assert not (tmp_path / "ran").exists()


def _train_and_export(job, folder):
    trainer = job.trainer()
    trainer.train()
    trainer.save_model(folder)
    return trainer.predict(trainer.eval_dataset[:1]).predictions


@pytest.mark.parametrize("kind", [slow("llama"), "untied"])
def test_an_export_after_fp8_and_compile_is_a_plain_model(job, on_layout, tmp_path, kind):
    settings = {"torch_compile_backend": "eager", "fp8": kind == "untied", "max_steps": 2}
    run = job(kind, **settings).saving(tmp_path, torch_compile=kind == "llama")
    run = run if kind == "llama" else run.but(torch_compile_backend=None)
    logits = on_layout("fsdp2", _train_and_export, run, tmp_path / "final")[0]
    row = run.trainer(stock=True, args=hf.TrainingArguments(tmp_path, use_cpu=True)).eval_dataset[0]["input_ids"]
    for folder in (tmp_path / "final", tmp_path / "checkpoint-2"):
        assert load_file(folder / "model.safetensors").keys() == load_file(f"{run.folder}/model.safetensors").keys()
        expected = hf.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([row])).logits
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)


def _peak_while_exporting(job, folder):
    export_through_scratch_files("40MB")
    trainer = job.trainer()
    prepare_model(trainer)
    with anonymous_peak() as peak:
        trainer.save_model(folder)
    return peak.mib


@pytest.mark.host
@needs_linux
def test_a_large_export_is_never_whole_in_memory(job, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 24, "tie_word_embeddings": True}
    run = job("mixtral", config=sizes, fsdp=True)  # 235 MiB, of experts that transformers fuses
    assert max(on_ranks(2, _peak_while_exporting, run, tmp_path)) < 60
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 4
    saved = {key: value for file in files for key, value in load_file(file).items()}
    torch.testing.assert_close(saved, load_file(f"{run.folder}/model.safetensors"), atol=0, rtol=0)
    assert not list(tmp_path.glob(".scratch*"))


@dataclass
class Arguments(GaudiTrainingArguments):
    note: str = "a script's own field"


def _with_own_arguments(job, resume=None):
    settings = DEFAULTS | job.args
    return train(job, args=Arguments(per_device_train_batch_size=3, **settings), resume=resume)


def test_zero2_with_subclassed_arguments(job, on_layout, tmp_path):
    run = job().saving(tmp_path)
    unbroken = on_layout("zero2", _with_own_arguments, run)
    _, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2", output_loading_info=True)
    assert not any(report.values())
    assert on_layout("zero2", _with_own_arguments, run, str(tmp_path / "checkpoint-2")) == unbroken
