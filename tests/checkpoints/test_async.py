"""`async_save` writes the checkpoint that a blocking save would have, while training goes on."""

import json
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.checkpoints.damage import verify

from ..support.internals import export_through_scratch_files
from ..support.layouts import layout
from ..support.marks import sim, slow
from ..support.ranks import on_ranks, rank
from ..support.runs import assert_same_files, train
from .support import At, Crash, assert_same_weights, crash, trained

WIDE = {"hidden_size": 128, "intermediate_size": 160, "attention_dropout": 0.1}  # so that buffers are used again


class SlowDisk(hf.TrainerCallback):
    """On one rank, a save's thread starts its work only when the next step has changed the weights, or at the end."""

    def __init__(self, patch, on_rank=0):
        self.free, self.seen, start = threading.Event(), {}, threading.Thread.start

        def start_late(thread):
            if thread.name == "checkpoint writer" and rank() == on_rank:
                self.free.clear()
                run, thread.run = thread.run, lambda: (self.free.wait(1 if self.last else 60), run())
            start(thread)

        patch.setattr(threading.Thread, "start", start_late)

    def on_step_end(self, args, state, control, **_):
        self.last = state.global_step == state.max_steps
        self.seen[state.global_step] = sorted(path.name for path in Path(args.output_dir).glob("checkpoint-*"))
        self.free.set()


def _train_on_a_slow_disk(job, on_rank=0, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        disk = SlowDisk(patch, on_rank)
        return train(job, callbacks=[disk], **keywords), disk.seen


def assert_same_checkpoint(ours, theirs):
    sums = [json.loads((folder / "gaudi_checkpoint.json").read_text())["checksums"] for folder in (ours, theirs)]
    assert sums[0].keys() == sums[1].keys() and verify(ours) is None
    for name in sums[0]:
        if name.endswith(".safetensors"):
            assert_same_files(ours, theirs, name, tolerance=0)
        elif name.endswith("config.json"):
            assert sums[0][name] == sums[1][name]


@pytest.mark.parametrize(
    ("name", "kind", "lora"),
    [
        sim("one", "llama", False),
        ("fsdp2", "llama", False),
        *(slow(name, "llama", False) for name in ("ddp", "fsdp1", "tp", "2x2", "zero2", "zero3")),
        *(slow(name, "llama", True) for name in ("one", "fsdp2", "zero3")),
        *(slow(name, "mixtral", False) for name in ("one", "fsdp1", "fsdp2")),
    ],
)
def test_it_is_the_checkpoint_of_its_step(job, on_layout, tmp_path, name, kind, lora):
    run = job(kind, lora=lora, config=WIDE, fp8=True, max_steps=6)
    blocking = on_layout(name, train, run.saving(tmp_path / "blocking"))
    late = run.saving(tmp_path / "async", async_save=True)
    results, seen = zip(*on_layout(name, _train_on_a_slow_disk, late, layout(name)[0] - 1), strict=True)
    assert list(results) == blocking
    assert seen[-1][3] == [] and seen[-1][5] == ["checkpoint-2"]  # training went on, and the others waited for one rank
    for step in (2, 4, 6):
        assert_same_checkpoint(tmp_path / f"async/checkpoint-{step}", tmp_path / f"blocking/checkpoint-{step}")
    assert on_layout(name, train, run, resume=str(tmp_path / "async/checkpoint-4")) == blocking
    assert sorted(os.listdir(tmp_path / "async")) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def _as_a_large_model(job):
    export_through_scratch_files("200KB")
    train(job.but(output_dir=f"{job.args['output_dir']}/node{rank()}"))


@pytest.mark.slow
def test_a_large_model_on_nodes_with_disks_of_their_own(job, tmp_path):
    run = job("mixtral", config=WIDE, fsdp=True, save_on_each_node=True)
    for route in ("blocking", "async"):
        on_ranks(2, _as_a_large_model, run.saving(tmp_path / route, async_save=route == "async"), per_node=1)
    assert (tmp_path / "async/node0/checkpoint-2/model.safetensors.index.json").exists()
    for node in ("node0", "node1"):
        assert_same_checkpoint(tmp_path / f"async/{node}/checkpoint-2", tmp_path / f"blocking/{node}/checkpoint-2")


def test_pruning_uploads_and_callbacks_wait_for_the_whole_checkpoint(job, tmp_path, monkeypatch, caplog):
    events = []

    class Hub:
        repo_id = "user/model"

        def create_repo(self, *args, **kwargs):
            return self

        def upload_folder(self, folder_path, commit_message, **kwargs):
            if "checkpoint" in commit_message:
                events.append((commit_message, verify(Path(folder_path))))
            (done := Future()).set_result(None)
            return done

    class Reader(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            events.append((state.global_step, verify(Path(args.output_dir, f"checkpoint-{state.global_step}"))))

    monkeypatch.setattr("transformers.trainer.hf_api", Hub)
    run = job(max_steps=6).saving(tmp_path, async_save=True, save_total_limit=1, push_to_hub=True)
    train(run.but(hub_strategy="checkpoint"), callbacks=[disk := SlowDisk(monkeypatch), Reader()])
    assert disk.seen[5] == ["checkpoint-2"]
    steps = [(f"Training in progress, step {step}, checkpoint", step) for step in (2, 4, 6)]
    assert events == [(event, None) for step in steps for event in step]
    assert caplog.text.count("Reader.on_save is called once the checkpoint is whole") == 1


class SavesWeights(hf.TrainerCallback):
    def on_save(self, args, state, control, **given):
        self.dump(given, f"{args.output_dir}/checkpoint-{state.global_step}/mine")

    def dump(self, given, folder):
        given["model"].save_pretrained(folder)


class CopiesAfterSaveModel(GaudiTrainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        os.mkdir(f"{output_dir}/mine")
        os.link(f"{output_dir}/model.safetensors", f"{output_dir}/mine/model.safetensors")


class CopiesAfterCheckpoint(GaudiTrainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        os.mkdir(f"{folder}/mine")
        os.link(f"{folder}/model.safetensors", f"{folder}/mine/model.safetensors")


@pytest.mark.parametrize(
    ("own", "remark"),
    [
        ({"callbacks": [SavesWeights()]}, "saves block, since SavesWeights.on_save uses `model`"),
        ({"trainer_class": CopiesAfterSaveModel}, "training waits for the model's files"),
        ({"trainer_class": CopiesAfterCheckpoint}, "saves block, since this trainer's own _save_checkpoint"),
    ],
)
def test_code_that_needs_the_saved_step_gets_it(job, tmp_path, caplog, own, remark):
    train(job().saving(tmp_path, async_save=True), **own)
    assert_same_files(tmp_path / "checkpoint-2/mine", tmp_path / "checkpoint-2", tolerance=0)
    assert caplog.text.count(remark) == 1


def test_the_best_model_is_loaded_after_its_write(job, tmp_path, monkeypatch):
    run = job(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True).saving(tmp_path, save_total_limit=1)
    trainer = trained(run.but(async_save=True), callbacks=[SlowDisk(monkeypatch)])
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert os.listdir(tmp_path) == ["checkpoint-4"]
    saved = load_file(tmp_path / "checkpoint-4/model.safetensors")
    assert torch.equal(trainer.model.model.norm.weight.cpu(), saved["model.norm.weight"])


def test_a_crash_waits_for_the_checkpoint_that_is_on_its_way(job, tmp_path, monkeypatch):
    run = job().saving(tmp_path, async_save=True)
    with pytest.raises(Crash):
        train(run, callbacks=[SlowDisk(monkeypatch), At("on_step_end", crash, 3)])
    monkeypatch.undo()
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert_same_weights(trained(run, True), trained(job()))


def _train_until_a_write_fails(job, victim):
    fsync = os.fsync

    def fail(descriptor):
        if rank() == victim and "checkpoint-4" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError("No space left on device")
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError) as raised:
        patch.setattr(os, "fsync", fail)
        train(job)
    return str(raised.value)


@pytest.mark.parametrize(("name", "victim", "steps"), [("fsdp2", 1, 8), slow("fsdp2", 0, 4), slow("ddp", 1, 4)])
def test_a_late_failure_stops_every_rank_with_its_cause(job, on_layout, tmp_path, name, victim, steps):
    run = job(max_steps=steps).saving(tmp_path, async_save=True, save_total_limit=1)
    for message in on_layout(name, _train_until_a_write_fails, run, victim):
        assert "checkpoint-4 could not be saved" in message and "No space left" in message
    assert os.listdir(tmp_path) == ["checkpoint-2"]
