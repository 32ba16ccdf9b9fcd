"""One job writes into a folder, and it deletes nothing of the user's."""

import json
import os
import shutil
import signal
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import transformers as hf

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.checkpoints.damage import verify

from ..support.internals import take_silent_jobs_for_dead_after
from ..support.marks import slow
from ..support.ranks import Ranks, RanksFailed, on_ranks
from ..support.runs import forget_earlier_runs, train
from .support import At, assert_same_weights, trained


def put(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize("async_save", [False, slow(True)])
def test_the_users_files_stay_as_with_stock(job, tmp_path, async_save):
    kept = []
    for base in (hf.Trainer, GaudiTrainer):

        class Own(base):
            def save_model(self, output_dir=None, _internal_call=False):
                super().save_model(output_dir, _internal_call)
                final = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
                put(Path(output_dir), "given.txt")
                put(final, "head/by_name.txt")
                put(final, "generation_config.json", '{"note": "mine"}')

        folder, stock = tmp_path / base.__name__, base is hf.Trainer
        run = job(eval_strategy="steps", eval_steps=1, **({} if stock else {"async_save": async_save})).saving(folder)
        before = At("on_evaluate", lambda folder, **_: put(folder, "before.txt"))
        after = At("on_save", lambda folder, **_: put(folder, "after.txt"))
        trained(run, stock=stock, trainer_class=Own, callbacks=[before, after])
        kept.append({str(p.relative_to(folder)) for p in folder.rglob("*.*") if b"mine" in p.read_bytes()[:20]})
        forget_earlier_runs()
    assert kept[0] == kept[1] and len(kept[0]) == 12
    assert verify(folder / "checkpoint-2") is None


def test_the_limit_spares_a_folder_that_is_no_checkpoint(job, tmp_path):
    put(tmp_path, "checkpoint-1/predictions.txt")
    train(job().saving(tmp_path, save_total_limit=2))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]


@pytest.mark.slow
def test_a_users_file_stays_even_if_a_trainer_might_have_written_it(job, tmp_path):
    merged = At("on_step_end", lambda folder, **_: put(folder, "model.safetensors"), 2)
    train(job(lora=True, max_steps=2).saving(tmp_path), callbacks=[merged])
    assert (tmp_path / "checkpoint-2/model.safetensors").read_text() == "mine"


@pytest.mark.parametrize("async_save", [slow(False), slow(True)])
def test_callbacks_find_the_folder_as_under_stock(job, tmp_path, async_save):
    run, seen = job().saving(tmp_path, save_total_limit=1, async_save=async_save), []

    class Looking(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.extend(path.parent.name for path in Path(args.output_dir).rglob("*l.safetensors"))

        def on_epoch_end(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "notes.txt").write_text("mine")

        def on_train_end(self, *args, **_):
            seen.append(len(train(run.but(max_steps=1, save_total_limit=None)).losses))

    train(run, callbacks=[Looking()])
    assert seen == ["checkpoint-2", "checkpoint-4", 1]


def test_a_replaced_checkpoint_keeps_the_users_files_and_none_of_its_own(job, tmp_path):
    train(job(fp8=True, max_steps=2).saving(tmp_path))
    put(tmp_path, "checkpoint-2/notes.txt")
    train(job(max_steps=2).saving(tmp_path, save_only_model=True))
    listed = json.loads((tmp_path / "checkpoint-2/gaudi_checkpoint.json").read_text())["files"]
    assert set(os.listdir(tmp_path / "checkpoint-2")) == {*listed, "gaudi_checkpoint.json", "notes.txt"}
    assert "optimizer.pt" not in listed


class Interrupted(BaseException):
    pass


@pytest.mark.slow
def test_a_replacement_that_is_cut_short_at_any_file_is_finished_by_the_next_job(job, tmp_path, monkeypatch):
    run, replace, expected = job(max_steps=2), os.replace, trained(job(max_steps=2))
    for count in range(9):
        folder, moves = tmp_path / str(count), iter(range(count, -1, -1))
        train(run.saving(folder, learning_rate=1.0))

        def move(source, target, moves=moves):
            if "_incomplete" not in str(target) and next(moves) == 0:
                raise Interrupted
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(os, "replace", move)
            train(run.saving(folder))
        assert_same_weights(trained(run.saving(folder), True), expected)


def test_old_checkpoints_return_if_the_new_one_does_not_reach_the_disk(job, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("Input/output error")

    bad_disk = At("on_step_begin", lambda *_, **__: (time.sleep(0.3), monkeypatch.setattr(os, "fsync", fail)), 3)
    with pytest.raises(RuntimeError, match=r"checkpoint-4 could not be saved.*Input/output error"):
        train(job().saving(tmp_path, save_total_limit=1), callbacks=[bad_disk])
    assert verify(tmp_path / "checkpoint-2") is None


def test_nothing_is_published_from_a_staging_folder_that_was_cleared(job, tmp_path):
    class Cleared(GaudiTrainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            if self.state.global_step == 4:
                shutil.rmtree(tmp_path / "_incomplete")

    with pytest.raises(RuntimeError, match="Files were removed"):
        train(job().saving(tmp_path, save_total_limit=1), trainer_class=Cleared)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_a_second_job_is_refused_by_the_name_of_the_first(job, tmp_path):
    run, refusals = job().saving(tmp_path), []

    def second_job(*_, **__):
        with pytest.raises(RuntimeError) as raised:
            train(run)
        refusals.append(str(raised.value))
        train(run.but(save_strategy="no"))  # this one writes nothing

    train(run, callbacks=[At("on_step_end", second_job, 3)])
    assert f"process {os.getpid()} on {socket.gethostname()}" in refusals[0]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4"]


def claim_from_another_host(folder, clock_offset=0):
    put(folder, "_claim.json", json.dumps({"token": "theirs", "name": "train.py on node-7", "processes": ["node-7 1"]}))
    os.utime(folder / "_claim.json", (time.time() + clock_offset,) * 2)


@pytest.mark.parametrize("clock_offset", [3600, slow(-3600)])
def test_a_job_on_another_host_is_judged_by_its_signs_of_life(job, tmp_path, monkeypatch, clock_offset):
    take_silent_jobs_for_dead_after(1, monkeypatch)
    run, done = job(max_steps=2).saving(tmp_path), threading.Event()

    def live():
        while not done.wait(0.2):
            os.utime(tmp_path / "_claim.json", (time.time() + clock_offset,) * 2)

    claim_from_another_host(tmp_path, clock_offset)
    (other := threading.Thread(target=live)).start()
    try:
        with pytest.raises(RuntimeError, match=r"Another job is writing.*train\.py on node-7"):
            train(run)
    finally:
        done.set()
        other.join()
    train(run)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_a_job_that_was_taken_for_dead_changes_nothing(job, tmp_path):
    taken_over = At("on_step_end", lambda *_, **__: claim_from_another_host(tmp_path), 3)
    with pytest.raises(RuntimeError, match=r"Another job has taken over .*node-7"):
        train(job().saving(tmp_path, save_total_limit=1), callbacks=[taken_over])
    assert sorted(os.listdir(tmp_path)) == ["_claim.json", "checkpoint-2"]


def _until_stopped(job):
    train(job, callbacks=[At("on_step_end", lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP), 3)])


@pytest.mark.slow
@pytest.mark.host
def test_a_suspended_job_keeps_its_folder_and_a_killed_one_frees_it_at_once(job, tmp_path, caplog):
    run = job().saving(tmp_path)

    def run_first():
        with suppress(RanksFailed):
            first.run(_until_stopped, run)

    with closing(Ranks(1)) as first:
        pid = first.processes[0].pid
        (waiter := threading.Thread(target=run_first)).start()
        while not (tmp_path / "checkpoint-2").exists():
            time.sleep(0.1)
        time.sleep(2)
        with pytest.raises(RanksFailed, match=f"Another job is writing.*process {pid}"):
            on_ranks(2, train, run)
        os.kill(pid, signal.SIGKILL)
        waiter.join()
    assert len(train(run, resume=True).losses) == 4
    assert "Waiting" not in caplog.text
