"""Whatever happens during a save, automatic resume gives the unbroken run."""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
import safetensors.torch
import torch
import transformers as hf

from ..support.internals import before_each_call, before_each_exchange
from ..support.marks import slow
from ..support.ranks import RanksFailed, on_ranks, rank
from ..support.runs import oracle, train


def saving(job, folder, **args):
    return job.saving(folder, **{"save_total_limit": 1, "max_steps": 5} | args)


class Stages(hf.TrainerCallback):
    """Numbers what a rank does while it saves step 4: each meeting with the others, and each change to a file."""

    def __init__(self, fatal=None):
        self.fatal, self.seen, self.saving = fatal, [], False
        before_each_exchange(lambda: self.reach("exchange"))
        sys.addaudithook(self.audit)
        # These write in native code, which the audit hook does not see.
        before_each_call(safetensors.torch, "serialize_file", lambda: self.reach("write"))
        before_each_call(torch, "save", lambda: self.reach("write"))

    def audit(self, event, details):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
            event == "open" and details[2] & os.O_WRONLY
        ):
            self.reach(event)

    def reach(self, stage):
        if self.saving:
            if len(self.seen) == self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            self.seen.append(stage)

    def on_log(self, args, state, control, **_):
        self.saving = state.global_step == 4

    def on_save(self, *args, **_):
        if self.saving and self.fatal is not None:  # the ranks race to make folders, so a run can have a stage fewer
            os.kill(os.getpid(), signal.SIGKILL)
        self.saving = False


def _train_until(job, victim=None, stage=None):
    stages = Stages(stage if rank() == victim else None)
    return train(job, callbacks=[stages]), stages.seen


@pytest.mark.host
@pytest.mark.parametrize(("who", "stride"), [("rank 0", 41), slow("rank 0", 1), slow("rank 1", 1), slow("all", 1)])
def test_a_kill_at_each_stage_of_a_save(job, on_layout, tmp_path, who, stride):
    run = job(fsdp=True, fp8=True, config={"attention_dropout": 0.1})
    victim = int(who == "rank 1")
    unbroken, stages = on_ranks(2, _train_until, saving(run, tmp_path / "unbroken"))[victim]
    assert "exchange" in stages and stages.count("write") >= 3  # optimizer shard, FP8 state, random state
    assert ("os.rename" in stages) == (victim == 0)
    for stage in range(len(who) % stride, len(stages), stride):
        broken = saving(run, tmp_path / str(stage))
        with pytest.raises(RanksFailed):
            on_ranks(2, _train_until, broken, victim, stage, grace=0 if who == "all" else 0.3)
        resumed = on_layout("fsdp2", train, broken, resume=True)[victim]
        assert resumed == unbroken, f"killed before {stages[stage]} ({stage})"
        assert os.listdir(tmp_path / str(stage)) == ["checkpoint-5"]
    print(f"{who}: {len(stages)} stages")


class Timebomb(hf.TrainerCallback):
    """Times one step with its save, and goes off after `share` of that time again, whatever the machine's speed."""

    def __init__(self, share):
        self.share, self.times = share, []

    def on_step_begin(self, *args, **_):
        self.times.append(time.monotonic())
        if len(self.times) == 2:
            seconds = self.share * (self.times[1] - self.times[0])
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()


def _train_with_timebomb(job, resume, victim, share):
    return train(job, resume=resume, callbacks=[Timebomb(share)] * (rank() == victim))


@pytest.mark.slow
@pytest.mark.host
def test_fifty_kills_at_random_moments(job, tmp_path):
    rng = random.Random(0)
    run = job(fsdp=True, fp8=True, config={"attention_dropout": 0.1})
    unbroken = on_ranks(2, train, run.but(max_steps=300), deadline=600)[0]
    run, during_saves = saving(run, tmp_path, save_steps=1, max_steps=300), 0
    for _ in range(50):
        resume = any(tmp_path.glob("checkpoint-*"))
        with pytest.raises(RanksFailed, match=r"died|Connection|could not be saved"):
            on_ranks(2, _train_with_timebomb, run, resume, rng.randrange(2), rng.random(), grace=rng.choice([0, 0.3]))
        during_saves += (tmp_path / "_incomplete").exists()
        assert any(tmp_path.glob("checkpoint-*"))
    assert on_ranks(2, train, run.but(save_strategy="no"), resume=True, deadline=600)[0] == unbroken
    print(f"{during_saves} of 50 kills left a save unfinished")


class FullDisk(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def _train_on_a_full_disk(job, victim):
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (the limit would hit captured output too)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RuntimeError) as raised:
        train(job, callbacks=[FullDisk()] * (rank() == victim))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)  # the rank may have coverage data to save
    return str(raised.value)


@pytest.mark.parametrize(("fsdp", "victim"), [(False, 0), slow(False, 1), slow(True, 0), (True, 1)])
def test_a_full_disk_stops_every_rank_and_spares_the_last_checkpoint(job, tmp_path, fsdp, victim):
    run = saving(job(fsdp=fsdp), tmp_path)
    for message in on_ranks(2, _train_on_a_full_disk, run, victim, deadline=60):
        assert "checkpoint-4 could not be saved" in message
        assert "Earlier checkpoints are untouched" in message
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("name", "damage"), [("trainer_state.json", os.remove), ("model.safetensors", halve), ("optimizer.pt", halve)]
)
def test_a_damaged_checkpoint_is_passed_over_and_replaced(job, tmp_path, caplog, stock, name, damage):
    run = saving(job(), tmp_path, max_steps=4, save_total_limit=None)
    unbroken = oracle(run) if stock else train(run)
    damage(tmp_path / "checkpoint-4" / name)
    with pytest.raises(ValueError, match=f"checkpoint-4 cannot be resumed: {name}"):
        train(run, resume=str(tmp_path / "checkpoint-4"))
    assert train(run, resume=True).losses == pytest.approx(unbroken.losses, abs=1e-5)
    assert f"checkpoint-4: {name}" in caplog.text
    assert f"Resuming from {tmp_path / 'checkpoint-2'}" in caplog.text
    assert len(train(run.but(max_steps=5), resume=str(tmp_path / "checkpoint-4")).losses) == 5


def test_a_damaged_later_checkpoint_does_not_push_out_whole_ones(job, tmp_path):
    (tmp_path / "checkpoint-90").mkdir()
    train(saving(job(), tmp_path, save_total_limit=2, max_steps=4))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4"]


def test_a_kill_between_the_two_renames_of_a_replacement(job, tmp_path):
    run = saving(job(), tmp_path, max_steps=2)
    train(run)
    os.renames(tmp_path / "checkpoint-2", tmp_path / "_incomplete/checkpoint-2")
    assert len(train(run.but(max_steps=3), resume="True").losses) == 3


def test_a_newer_format_and_an_empty_folder_are_refused(job, tmp_path):
    run = saving(job(), tmp_path, max_steps=4, save_total_limit=None)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(run, resume=True)
    train(run)
    (tmp_path / "checkpoint-4/gaudi_checkpoint.json").write_text(json.dumps({"format": 2, "written_by": "9.0"}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade to 9\.0"):
        train(run, resume=True)


class Preempt(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def _train_until_preempted(job):
    with suppress(SystemExit):
        train(job, callbacks=[Preempt()])
        return "went on"
    return signal.getsignal(signal.SIGTERM)


def test_sigterm_to_one_rank_makes_all_save_one_finished_step(job, on_layout, tmp_path):
    run = job(fsdp=True, gradient_accumulation_steps=2, max_steps=5, enable_jit_checkpoint=True)
    assert on_ranks(2, _train_until_preempted, run.but(output_dir=str(tmp_path))) == [signal.SIG_DFL] * 2
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    resumed = on_layout("fsdp2", train, run.but(output_dir=str(tmp_path)), resume=True)
    assert resumed == on_layout("fsdp2", train, run)


PREEMPTED = """
import sys
from tests.support.runs import Job, train
run = Job("llama", sys.argv[1]).but(output_dir=sys.argv[2], fsdp=True, max_steps=10**6, enable_jit_checkpoint=True)
train(run)
"""


@pytest.mark.slow
@pytest.mark.host
def test_sigterm_to_the_launcher(job, tmp_path, pytestconfig):
    import subprocess

    (tmp_path / "train.py").write_text(PREEMPTED)
    command = [sys.executable, "-m", "optimum_gaudi.cli.spawn", "--world_size", "2", tmp_path / "train.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
    with subprocess.Popen(
        [*command, job().folder, tmp_path / "out"], stdout=subprocess.PIPE, env=environment
    ) as launcher:
        deadline = threading.Timer(240, launcher.kill)
        deadline.start()
        next(line for line in launcher.stdout if b"'loss'" in line)
        launcher.terminate()
        launcher.communicate()
        deadline.cancel()
    (saved,) = (tmp_path / "out").iterdir()
    assert launcher.returncode == 128 + signal.SIGTERM
    assert {"rng_state_0.pth", "rng_state_1.pth"} < json.loads((saved / "gaudi_checkpoint.json").read_text())[
        "files"
    ].keys()
