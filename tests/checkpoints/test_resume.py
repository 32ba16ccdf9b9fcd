import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from optimum_gaudi import GaudiTrainingArguments, ranks
from optimum_gaudi.checkpoints import export

from ..support.layouts import layout
from ..support.memory import anonymous_peak, needs_linux
from ..support.ranks import RanksFailed, on_ranks
from ..support.runs import DEFAULTS, Job, assert_same_run, oracle, train

FIXTURE = Path(__file__).parent / "format_1"


def saving(job, folder, **args):
    return job.but(output_dir=str(folder), save_strategy="steps", save_steps=2, **args)


def _unbroken_and_resumed(job, checkpoint):
    return train(job), train(job, resume=checkpoint)


@pytest.mark.parametrize("lora", [False, {"dropout": 0.2}], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["one", "ddp", "fsdp1", "fsdp2", "zero3", "2x2"])
def test_resume_is_exact_with_fp8_and_dropout(job, tmp_path, name, lora):
    count, args = layout(name)
    run = saving(job(lora=lora, config={"attention_dropout": 0.2}, fp8=True, max_steps=5, **args), tmp_path)
    for unbroken, resumed in on_ranks(count, _unbroken_and_resumed, run, str(tmp_path / "checkpoint-2")):
        assert resumed == unbroken


@pytest.mark.parametrize(
    ("before", "after", "lora"),
    [
        ("fsdp2", (3, "fsdp2"), False),
        ("fsdp2", (1, "fsdp2"), True),
        ("fsdp1", (3, "fsdp1"), False),
        ("fsdp1", (1, "one"), False),
        ("tp", (3, "fsdp2"), True),
        ("2x2", (1, "one"), False),
        ("one", (2, "tp"), False),
    ],
)
def test_resume_on_another_number_of_ranks(job, tmp_path, before, after, lora):
    run = job(lora=lora, config={"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 24}, max_steps=5)
    count, args = layout(before)
    on_ranks(count, train, saving(run, tmp_path, **args))
    resumed = on_ranks(after[0], train, run.but(**layout(after[1])[1]), resume=str(tmp_path / "checkpoint-2"))[0]
    assert_same_run(resumed, oracle(run))


def test_deepspeed_names_its_conversion_tool(job, tmp_path):
    run = saving(job(max_steps=2, **layout("zero2")[1]), tmp_path)
    on_ranks(2, train, run)
    with pytest.raises(RanksFailed, match=r"for 2 ranks, and this job has 1.*ds_to_universal"):
        on_ranks(1, train, run, resume=True)
    with pytest.raises(ValueError, match="saved with DeepSpeed's state"):
        train(job(output_dir=str(tmp_path)), resume=True)


@pytest.mark.parametrize("fp8_first", [False, True])
def test_fp8_can_be_turned_on_or_off(job, tmp_path, fp8_first):
    train(saving(job(fp8=fp8_first, max_steps=5), tmp_path))
    trainer = job(fp8=not fp8_first, max_steps=5).trainer()
    trainer.train(str(tmp_path / "checkpoint-2"))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(oracle(job(max_steps=5)).losses, rel=0.01)
    assert fp8_first or len(trainer._prepared.fp8.state()) == 14


@pytest.mark.parametrize(("name", "lora"), [("one", False), ("one", True), ("fsdp2", False), ("fsdp1", True)])
def test_checkpoints_of_stock_trainer(job, tmp_path, name, lora):
    count, args = layout(name)
    expected = oracle(saving(job(lora=lora), tmp_path))
    resumed = on_ranks(count, train, job(lora=lora, **args), resume=str(tmp_path / "checkpoint-2"))[0]
    assert_same_run(resumed, expected)


def _with_prompt_encoder(job, resume=None):
    from peft import PromptEncoderConfig, get_peft_model

    settings = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    return train(job, args=job.arguments(), model=get_peft_model(job.model(), settings), resume=resume)


@pytest.mark.parametrize("name", ["one", "fsdp2"])
def test_weights_that_pefts_file_leaves_out(job, tmp_path, name):
    count, args = layout(name)
    run = saving(job(**args), tmp_path)
    unbroken = on_ranks(count, _with_prompt_encoder, run)[0]
    assert on_ranks(count, _with_prompt_encoder, run, str(tmp_path / "checkpoint-2"))[0] == unbroken


def _on_its_own_disk(job, resume=None):
    run = job.but(output_dir=f"{job.args['output_dir']}/node{ranks.rank()}")
    return train(run, resume=resume)


@pytest.mark.parametrize("name", ["ddp", "fsdp1"])
def test_each_node_saves_to_its_own_disk(job, tmp_path, name):
    run = saving(job(**layout(name)[1]), tmp_path, save_on_each_node=True, save_total_limit=2)
    unbroken = on_ranks(2, _on_its_own_disk, run, per_node=1)
    shutil.rmtree(tmp_path / "node1/checkpoint-4")
    assert on_ranks(2, _on_its_own_disk, run, resume=True, per_node=1) == unbroken
    assert sorted(os.listdir(tmp_path / "node1")) == ["checkpoint-2", "checkpoint-4"]


def _best_model(job, stock=False):
    trainer = job.trainer(stock)
    trainer.train()
    return Path(trainer.state.best_model_checkpoint).name, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("name", ["one", "fsdp2", "zero3"])
def test_the_best_model_is_kept_and_loaded(job, tmp_path, name):
    count, args = layout(name)
    run = job(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, greater_is_better=True, max_steps=6)
    best, loss = _best_model(saving(run, tmp_path / "stock", save_total_limit=1), stock=True)
    ours = on_ranks(count, _best_model, saving(run, tmp_path / "ours", save_total_limit=1, **args))[0]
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
    train(saving(job(), tmp_path, push_to_hub=True, hub_strategy="checkpoint"))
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

    run = saving(job(fp8=True), tmp_path)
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


@pytest.mark.parametrize("kind", ["llama", "untied"])
def test_an_export_after_fp8_and_compile_is_a_plain_model(job, tmp_path, kind):
    settings = {"torch_compile_backend": "eager", "fp8": kind == "untied", "fsdp": True, "max_steps": 2}
    run = saving(job(kind, **settings), tmp_path, torch_compile=kind == "llama")
    run = run if kind == "llama" else run.but(torch_compile_backend=None)
    logits = on_ranks(2, _train_and_export, run, tmp_path / "final")[0]
    row = run.trainer(stock=True, args=hf.TrainingArguments(tmp_path, use_cpu=True)).eval_dataset[0]["input_ids"]
    for folder in (tmp_path / "final", tmp_path / "checkpoint-2"):
        assert load_file(folder / "model.safetensors").keys() == load_file(f"{run.folder}/model.safetensors").keys()
        expected = hf.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([row])).logits
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)


def _export_through_scratch_files(job, folder):
    export.IN_MEMORY_BYTES, export.FILE_SIZE = 0, "40MB"
    trainer = job.trainer()
    trainer._prepare_model()
    with anonymous_peak() as peak:
        trainer.save_model(folder)
    return peak.mib


@pytest.mark.host
@needs_linux
def test_a_large_export_is_never_whole_in_memory(job, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 24, "tie_word_embeddings": True}
    run = job("mixtral", config=sizes, fsdp=True)  # 235 MiB, of experts that transformers fuses
    assert max(on_ranks(2, _export_through_scratch_files, run, tmp_path)) < 60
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


def test_zero2_with_subclassed_arguments(job, tmp_path):
    run = saving(job(**layout("zero2")[1]), tmp_path)
    unbroken = on_ranks(2, _with_own_arguments, run)
    _, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2", output_loading_info=True)
    assert not any(report.values())
    assert on_ranks(2, _with_own_arguments, run, str(tmp_path / "checkpoint-2")) == unbroken
