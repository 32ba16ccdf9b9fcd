"""A run that is stopped and resumed ends as the unbroken run of stock Trainer does."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models

from optimum_gaudi import GaudiTrainer

from ..support.internals import as_start_of_job
from ..support.marks import sim, slow
from ..support.models import VOCABULARY, collate, examples
from ..support.runs import assert_same_files, forget_earlier_runs, train
from .support import At, Crash, assert_same_weights, crash, trained, zero_a_block

DROPOUT = {"attention_dropout": 0.1}
ROWS = examples("causal", 200)


def masking(**options):
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "3"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", mask_token="1")
    return hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, **options)


class Augmented:
    """Draws from Python's and NumPy's global generators, and from one of its own."""

    def __init__(self, rows):
        self.rows, self.own = rows, np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        drawn = [random.randrange(3, 99), int(np.random.randint(3, 99)), int(self.own.integers(3, 99))]
        return dict.fromkeys(("input_ids", "labels"), self.rows[index]["input_ids"] + drawn)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)))


def rarely_changing(rows):
    return collate(rows[:1] if random.random() < 1e-6 else rows)


def with_a_column(rows):
    """Of a batch with one row, that is a tensor with an odd stride."""
    batch = collate(rows)
    return batch | {"last": batch["input_ids"][:, -1], "none": torch.from_numpy(np.zeros((0, 4)))}


def data(kind, count):
    plain = [{"input_ids": row["input_ids"]} for row in ROWS[:count]]
    train_dataset, collator = {
        "plain": lambda: (ROWS[:count], collate),
        "masked": lambda: (plain, masking()),
        "seeded": lambda: (plain, masking(seed=7)),
        "augmented": lambda: (Augmented(ROWS[:count]), collate),
        "subset": lambda: (torch.utils.data.Subset(Augmented(ROWS), range(count)), collate),
        "rare": lambda: (ROWS[:count], rarely_changing),
        "column": lambda: (ROWS[: count - 3], with_a_column),
        "stream": lambda: (Stream(plain), masking()),
    }[kind]()
    return {
        "train_dataset": train_dataset,
        "data_collator": collator,
        "eval_dataset": (plain if kind in ("masked", "seeded", "stream") else ROWS)[:6],
    }


def _train_on(job, kind, count, **keywords):
    return train(job, **data(kind, count), **keywords)


WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
GROUPED = {"train_sampling_strategy": "group_by_length"}
ACCUMULATING = {"gradient_accumulation_steps": 2}
EVALUATING = {"eval_strategy": "epoch"}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("name", "kind", "options", "steps"),
    [
        sim("one", "masked", {}, [5]),
        ("one", "masked", WORKERS, [5]),
        ("one", "stream", {}, [6]),
        *(
            slow("one", kind, options, range(1, 10))
            for kind in ("plain", "masked", "seeded", "augmented", "stream")
            for options in (EVALUATING, ACCUMULATING, WORKERS, PERSISTENT)
        ),
        slow("one", "plain", PERSISTENT | EVALUATING, range(1, 10)),
        slow("one", "subset", {}, [3, 6]),
        slow("one", "column", WORKERS, [4]),
        *(slow("one", "masked", GROUPED | options, range(1, 10)) for options in ({}, PERSISTENT)),
        *(
            slow(name, kind, options, [1, 3, 4, 6])
            for name in ("ddp", "fsdp2", "zero2")
            for kind, options in (("masked", ACCUMULATING), ("masked", WORKERS), ("stream", {}))
        ),
    ],
)
def test_random_data_goes_on_as_it_would_have(job, on_layout, tmp_path, caplog, name, kind, options, steps):
    run = job(config=DROPOUT, max_steps=10, **options)  # a pass has four batches, and the last one is short
    here = (lambda _, function, *args, **named: function(*args, **named)) if name == "one" else on_layout
    expected = here(name, _train_on, run.saving(tmp_path, save_steps=1), kind, 22)
    for step in steps:
        resumed = here(name, _train_on, run, kind, 22, resume=f"{tmp_path}/checkpoint-{step}", save=tmp_path / "end")
        assert resumed == expected, step
        assert_same_files(tmp_path / "end", tmp_path / "checkpoint-10", tolerance=0)
    assert "other batches than" not in caplog.text


@pytest.mark.host
@pytest.mark.parametrize("options", [{}, pytest.param(WORKERS, marks=pytest.mark.slow)])
def test_the_unbroken_run_draws_as_stock_does(job, tmp_path, options):
    run = job(max_steps=6, **options).saving(tmp_path)
    expected = trained(run, stock=True, **data("masked", 22))
    forget_earlier_runs()
    assert_same_weights(trained(run, **data("masked", 22)), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "masked", "rare"])
def test_workers_make_earlier_batches_again_only_if_they_draw(job, tmp_path, caplog, kind):
    run = job(max_steps=32, **WORKERS)
    expected = trained(run.saving(tmp_path, save_steps=30), **data(kind, 200))
    assert_same_weights(trained(run, str(tmp_path / "checkpoint-30"), **data(kind, 200)), expected)
    assert ("workers draw random numbers" in caplog.text) == (kind != "plain")


@pytest.mark.slow
def test_a_stream_goes_on_in_its_pass_from_a_checkpoint_of_stock(job, tmp_path):
    datasets = pytest.importorskip("datasets")
    run, stream = job(max_steps=8), datasets.Dataset.from_list(ROWS[:18]).to_iterable_dataset()
    expected = trained(run.saving(tmp_path, save_steps=5), stock=True, train_dataset=stream)
    forget_earlier_runs()
    assert_same_weights(trained(run, str(tmp_path / "checkpoint-5"), train_dataset=stream), expected, 1e-4)


class Curriculum(hf.TrainerCallback):
    """Draws each epoch's examples, raises the weight decay for it, and ends some epochs early."""

    def __init__(self):
        self.rows = ROWS[:22]

    def on_epoch_begin(self, *args, optimizer, **_):
        self.rows[:] = random.sample(ROWS, 22)
        optimizer.param_groups[0]["weight_decay"] += 0.5

    def on_log(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 6

    def on_save(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 8


@pytest.mark.slow
def test_callbacks_that_shape_the_epochs_act_once_for_each(job, tmp_path, monkeypatch):
    def run_with_curriculum(folder, restart, *callbacks):
        as_start_of_job(folder, restart, monkeypatch)
        run, curriculum = job(max_steps=16).saving(tmp_path / folder, save_steps=1), Curriculum()
        return trained(run, train_dataset=curriculum.rows, callbacks=[curriculum, *callbacks])

    expected = run_with_curriculum("unbroken", 0)
    for step in range(1, 10):
        with pytest.raises(Crash):
            run_with_curriculum(str(step), 0, At("on_step_begin", crash, step))
        assert_same_weights(run_with_curriculum(str(step), 1), expected)


class OwnStreams(GaudiTrainer):
    def get_train_dataloader(self):
        rows = ROWS[: 3 * (4 - self.args.process_index)]
        return torch.utils.data.DataLoader(Stream(rows), 3, num_workers=1, collate_fn=collate)


@pytest.mark.slow
def test_ranks_whose_own_streams_end_in_different_batches_of_a_step(job, on_layout, tmp_path):
    run = job(average_tokens_across_devices=False, **ACCUMULATING).saving(tmp_path)
    expected = on_layout("ddp", train, run, trainer_class=OwnStreams)
    resume = str(tmp_path / "checkpoint-2")
    assert on_layout("ddp", train, run, trainer_class=OwnStreams, resume=resume, deadline=60) == expected


@pytest.mark.slow
def test_an_edited_step_wins_over_the_saved_place_in_the_data(job, tmp_path):
    train(run := job(max_steps=8).saving(tmp_path, save_steps=8))
    state = hf.TrainerState.load_from_json(path := str(tmp_path / "checkpoint-8/trainer_state.json"))
    state.global_step = state.epoch = 0
    state.save_to_json(path)
    assert len(train(run, resume=True).losses) == 16


def scored(run, stop=None, resume=None, stock=False, patience=9):
    """Its evaluations peak at step 4, and are higher still at step 7, which is not saved."""
    stopping = At("on_step_begin", lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM), stop and stop - 1)
    trainer = run.but(enable_jit_checkpoint=not stock).trainer(
        stock,
        train_dataset=ROWS[:12],
        eval_dataset=ROWS[:2],
        compute_metrics=lambda _: {"score": {4: 5, 6: 4, 7: 9}.get(trainer.state.global_step, 1)},
        callbacks=[hf.EarlyStoppingCallback(patience), *[stopping] * bool(stop)],
    )
    trainer.train(resume)
    return trainer


def outcome(trainer):
    evaluations = [(entry["step"], entry["eval_score"]) for entry in trainer.state.log_history if "eval_score" in entry]
    return Path(trainer.state.best_model_checkpoint or "none").name, trainer.state.global_step, evaluations


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.mark.parametrize(
    ("options", "patience", "stops"),
    [
        (BY_STEPS, 9, [4]),
        slow(BY_STEPS, 9, range(1, 10)),
        slow(BY_STEPS, 2, range(1, 9)),
        slow(BY_STEPS | {"save_total_limit": 1, "async_save": True}, 9, range(1, 10)),
        slow(BY_STEPS | {"eval_steps": 1}, 9, range(1, 10)),
        slow(BY_STEPS | {"save_strategy": "best"}, 9, range(1, 10)),
        slow({"eval_strategy": "epoch", "save_strategy": "epoch"}, 9, range(1, 10)),
    ],
)
def test_sigterm_at_any_step_changes_nothing(job, tmp_path, options, patience, stops):
    run = job(config=DROPOUT, max_steps=9, load_best_model_at_end=True, metric_for_best_model="score")
    unbroken = scored(run.saving(tmp_path / "unbroken", **options), patience=patience)
    for stop in stops:
        with pytest.raises(SystemExit, match="143"):
            scored(run.saving(tmp_path / str(stop), **options), stop, patience=patience)
        resumed = scored(run.saving(tmp_path / str(stop), **options), resume=True, patience=patience)
        assert outcome(resumed) == outcome(unbroken), stop
        assert_same_weights(resumed, unbroken)
    forget_earlier_runs()
    plain = {key: value for key, value in options.items() if key != "async_save"}
    assert outcome(unbroken) == outcome(scored(run.saving(tmp_path / "stock", **plain), stock=True, patience=patience))


def test_sigterm_has_its_earlier_handler_back_after_a_retry(job):
    class TooLarge(GaudiTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if len(inputs["input_ids"]) == 6:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, num_items_in_batch)

    before = signal.getsignal(signal.SIGTERM)
    trained(job(max_steps=1, enable_jit_checkpoint=True, auto_find_batch_size=True), trainer_class=TooLarge)
    assert signal.getsignal(signal.SIGTERM) is before


class Tempered(GaudiTrainer):
    """Trains a parameter that is not the model's."""

    def create_optimizer(self):
        self.scale = torch.nn.Parameter(torch.ones((), device=self.args.device))
        self.optimizer = torch.optim.AdamW([*self.model.parameters(), self.scale], lr=0.01)
        self.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        return self.optimizer

    def compute_loss(self, *args, **kwargs):
        return self.scale * super().compute_loss(*args, **kwargs)


def test_a_parameter_from_outside_the_model_is_restored(job, tmp_path):
    expected = trained(job().saving(tmp_path), trainer_class=Tempered)
    resumed = trained(job(), str(tmp_path / "checkpoint-2"), trainer_class=Tempered)
    assert resumed.scale.item() == expected.scale.item() != 1
    assert_same_weights(resumed, expected)


# A job that gaudi-spawn starts again


def test_a_restart_takes_its_own_checkpoints_and_no_others(job, tmp_path, monkeypatch, caplog):
    run = job(config=DROPOUT, max_steps=6).saving(tmp_path)
    expected = trained(job(config=DROPOUT, max_steps=6))
    as_start_of_job("earlier", 0, monkeypatch)
    trained(run.but(seed=1, save_steps=5))
    for restart, step in enumerate([1, 5]):  # before its first checkpoint, and after its second
        as_start_of_job("ours", restart, monkeypatch)
        with pytest.raises(Crash):
            trained(run, callbacks=[At("on_step_end", crash, step)])
    assert "Resuming" not in caplog.text and caplog.text.count("starts as it did the first time") == 1
    zero_a_block(tmp_path / "checkpoint-4/optimizer.pt")
    as_start_of_job("ours", 2, monkeypatch)
    assert_same_weights(trained(run), expected)
    assert f"Resuming from {tmp_path / 'checkpoint-2'}" in caplog.text


def two_stages(run, folder, callbacks=()):
    first = run.saving(folder / "first").trainer()
    first.train()
    return trained(run.saving(folder / "second"), model=first.model, callbacks=list(callbacks))


@pytest.mark.slow
def test_a_restart_of_a_script_that_trains_twice(job, tmp_path, monkeypatch, caplog):
    run = job(config=DROPOUT)
    expected = two_stages(run, tmp_path / "unbroken")
    as_start_of_job("ours", 0, monkeypatch)
    with pytest.raises(Crash):
        two_stages(run, tmp_path, [At("on_step_end", crash, 3)])
    as_start_of_job("ours", 1, monkeypatch, past_first_run=True)
    assert_same_weights(two_stages(run, tmp_path), expected)
    assert [line.split("/")[-2:] for line in caplog.messages if "Resuming" in line] == [
        ["first", "checkpoint-4."],
        ["second", "checkpoint-2."],
    ]


@pytest.mark.parametrize("second", [{"seed": 1}, slow({"train_dataset": ROWS[48:96]})])
def test_a_restart_that_leaves_out_a_finished_run_does_not_resume_it(job, tmp_path, monkeypatch, caplog, second):
    run = job(max_steps=2).saving(tmp_path)
    as_start_of_job("ours", 0, monkeypatch)
    trained(run, train_dataset=ROWS[:48])
    as_start_of_job("ours", 1, monkeypatch, past_first_run=True)
    trained(run.but(seed=second.get("seed", 42)), train_dataset=second.get("train_dataset", ROWS[:48]))
    assert "Resuming" not in caplog.text


@pytest.mark.slow
def test_a_restart_after_an_early_stop_trains_no_further(job, tmp_path, monkeypatch):
    run = job(max_steps=20, metric_for_best_model="score").saving(tmp_path, **BY_STEPS)
    as_start_of_job("ours", 0, monkeypatch)
    expected = scored(run, patience=1)
    as_start_of_job("ours", 1, monkeypatch)
    assert outcome(scored(run, patience=1)) == outcome(expected) and expected.state.global_step == 6


@pytest.mark.parametrize(
    ("options", "reason"), [({"save_only_model": True}, "saves the model only"), ({"save_strategy": "no"}, "saves no")]
)
def test_a_run_that_cannot_go_on_says_so_and_begins_again(job, tmp_path, monkeypatch, caplog, options, reason):
    for restart in (0, 1):
        as_start_of_job("ours", restart, monkeypatch)
        train(job(max_steps=2).saving(tmp_path, **options))
    assert f"This run {reason}" in caplog.text and "Resuming" not in caplog.text
