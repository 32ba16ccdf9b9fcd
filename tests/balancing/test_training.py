"""A balanced run against stock Trainer in one process: the weights, every logged number, and fewer passes."""

from functools import partial

import pytest
import torch
import transformers as hf

from ..support.internals import judge_exchanges_between_nodes
from ..support.layouts import LAYOUTS
from ..support.marks import sim, slow
from ..support.models import VOCABULARY, collate
from ..support.observe import token_shapes
from ..support.ranks import on_ranks
from ..trainer.compare import assert_same, one_process
from .runs import ACCUMULATION, DEALS, STEPS, oracle, run, uneven_rows

MICRO_BATCHES = ACCUMULATION * STEPS - 1
QUICK = {("one", 1, False), ("ddp", 2, True), ("fsdp1", 2, False), ("fsdp2", 2, True)}
CELLS = [("one", 1), ("tp", 2), ("2x2", 4)]
CELLS += [(name, count) for name in ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3") for count in (1, 2, 3, 4)]
CASES = [(*cell, lora) for cell in CELLS for lora in (False, True)]


def replicas(layout, count):
    return count // LAYOUTS[layout][1].get("tensor_parallel_size", 1)


def assert_balanced(results, expected, most=MICRO_BATCHES - 2):
    assert_same(results, expected)
    assert DEALS in results[0].said
    assert len({len(result.shapes) for result in results}) == 1
    assert STEPS <= len(results[0].shapes) <= most


@pytest.mark.parametrize(("layout", "count", "lora"), [case if case in QUICK else slow(*case) for case in CASES])
def test_every_layout_trains_as_stock_does_in_one_process(job, on_layout, layout, count, lora):
    batch = replicas(layout, count)
    results = on_layout(layout, run, job(lora=lora), batch, count=count)
    assert_balanced(results, oracle(job(lora=lora), batch))


@pytest.mark.parametrize(
    "ours",
    [
        sim({"shape_buckets": True}),
        {"chunked_loss": False},
        slow({"skip_padding": False}),
        slow({"skip_padding": False, "shape_buckets": [16, 32, 64]}),
        slow({"shape_buckets": [16, 32, 64]}),
        slow({"activation_checkpointing": False, "dataloader_num_workers": 1}),
    ],
    ids=str,
)
def test_with_and_without_the_shortcuts(job, on_layout, ours):
    assert_balanced(on_layout("fsdp2", run, job(**ours), 4), oracle(job(), 4))


@pytest.mark.parametrize("dispatch", [None, slow(False)])
def test_a_stream(job, on_layout, dispatch):
    streamed = job(max_steps=STEPS)
    results = on_layout("ddp", run, streamed.but(accelerator_config={"dispatch_batches": dispatch}), 2, stream=True)
    # transformers 5.25 carries a stream's short last step over into the next pass over it, so it runs more batches.
    stock = one_process(run, streamed, 2, stream=True)
    assert_balanced(results, stock[:2], most=len(stock.shapes) - 2)


@pytest.mark.parametrize(
    ("kind", "settings", "keywords"),
    [
        ("gpt2", {}, {"data_collator": partial(collate, side="left")}),
        slow("llama", {}, {"data_collator": partial(collate, side="left")}),
        slow("llama", {}, {"data_collator": partial(collate, width=70)}),
        slow("llama", {"label_smoothing_factor": 0.1}, {}),
        slow("llama", {"include_num_input_tokens_seen": "non_padding"}, {}),
        slow("llama", {"train_sampling_strategy": "group_by_length"}, {}),
        slow("mixtral", {}, {}),
        slow("bloom", {}, {}),
    ],
)
def test_other_models_and_batches(job, kind, settings, keywords):
    ours = run(job(kind, **settings), 2, **keywords)
    assert_same([ours], oracle(job(kind, **settings), 2, **keywords))
    assert DEALS in ours.said


@pytest.mark.slow
def test_a_pad_token_that_the_embedding_lacks(job):
    unpadded = job("bloom", config={"pad_token_id": VOCABULARY})
    ours = run(unpadded, 1)
    assert_same([ours], oracle(unpadded, 1))
    assert DEALS in ours.said


@pytest.mark.host
@pytest.mark.slow
def test_a_state_space_layers_chunks_count_as_padding(job):
    def mamba():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 32}
        return hf.Mamba2ForCausalLM(hf.Mamba2Config(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))

    rows, model = [{"input_ids": [5] * size, "labels": [5] * size} for size in (64, *[8] * 7)], mamba()
    with token_shapes(model) as shapes:
        ours = run(job(gradient_accumulation_steps=8), 1, rows=rows, model=model)
    assert_same([ours], one_process(run, job(gradient_accumulation_steps=8), 1, rows=rows, model=mamba())[:2])
    assert sorted(shapes) == [(1, 8), (1, 64), (2, 8), (2, 8), (2, 8)]


def test_rows_wider_than_a_sliding_window(job):
    windowed = job("gemma2", config={"sliding_window": 8})
    ours = run(windowed, 2)
    assert_same([ours], oracle(windowed, 2))
    assert DEALS in ours.said


@pytest.mark.parametrize("layout", ["fsdp2", slow("ddp"), slow("zero3")])
def test_a_rank_that_is_dealt_nothing(job, on_layout, layout):
    """The first pass takes 40 tokens and 20 + 19, which leaves one example for the second."""
    rows = [{"input_ids": [*range(3, 3 + size)], "labels": [*range(3, 3 + size)]} for size in (40, 20, 19, 5)]
    sequential = job(train_sampling_strategy="sequential", num_train_epochs=2)
    results = on_layout(layout, run, sequential.but(shape_buckets=False, balance_steps=True), 2, rows=rows)
    assert_same(results, oracle(sequential, 2, rows=rows))
    assert sorted(result.shapes[1] for result in results) == [(1, 1), (1, 5)]


def test_steps_and_rows_without_labels(job, on_layout):
    rows = uneven_rows(2 * ACCUMULATION * STEPS)
    for row in rows[3:6] + rows[8:16]:
        row["labels"] = [-100] * len(row["labels"])
    sequential = job(train_sampling_strategy="sequential", gradient_accumulation_steps=ACCUMULATION)
    ours, plain = (on_layout("ddp", run, sequential.but(balance_steps=on), 2, rows=rows) for on in (None, False))
    torch.testing.assert_close(ours[0].weights, plain[0].weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(*([entry.get("loss", 0) for entry in side[0].log] for side in (ours, plain)))
    assert DEALS in ours[0].said


@pytest.mark.host
def test_full_rows_stay_as_they_are(job, on_layout):
    rows = [{"input_ids": [at + 3] * 20, "labels": [at + 3] * 20} for at in range(2 * ACCUMULATION)]
    ours, plain = (on_layout("ddp", run, job(balance_steps=on), 2, rows=rows) for on in (None, False))
    torch.testing.assert_close(ours[0].weights, plain[0].weights, atol=0, rtol=0)
    assert "balance_steps" not in ours[0].said and len(ours[0].shapes) == ACCUMULATION
    assert ours[0].log[0]["rank_imbalance"] == 0


@pytest.mark.host
@pytest.mark.parametrize("ours", [{}, {"skip_padding": False}], ids=str)
def test_no_pass_is_larger_than_stocks_largest_of_that_step(job, ours):
    rows = uneven_rows(2 * ACCUMULATION * 6, seed=1)
    for start in range(0, len(rows), 2 * ACCUMULATION):
        step = rows[start : start + 2 * ACCUMULATION]
        largest = 2 * max(len(row["input_ids"]) for row in step)
        assert max(rows * width for rows, width in run(job(**ours), 2, rows=step).shapes) <= largest


@pytest.mark.host
@pytest.mark.parametrize("layout", ["fsdp2", slow("ddp")])
def test_the_log_says_by_how_much_the_slowest_rank_exceeded_the_mean(job, on_layout, layout):
    found = {}
    for on in (None, False):
        settings = {"balance_steps": on, "logging_steps": STEPS}
        results = on_layout(layout, run, job(**settings), 2, rows=uneven_rows(2 * ACCUMULATION * STEPS))
        if on is False or layout == "fsdp2":  # each pass is one row, or DDP's steps cannot be told apart
            work = torch.tensor([[rows * width for rows, width in result.shapes] for result in results]).float()
            work = work if layout == "fsdp2" else work.view(2, STEPS, ACCUMULATION).sum(2)
            expected = float(work.amax(0).sum() / work.mean(0).sum() - 1)
            assert results[1].log[0]["rank_imbalance"] == pytest.approx(expected, abs=1e-4)
        assert results[0].log[-1]["train_rank_imbalance"] == results[1].log[0]["rank_imbalance"]
        found[on] = results[0].log[0]["rank_imbalance"]
    assert found[None] < found[False] / 2


class Events(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def note(self, args, state, control, lr_scheduler, **_):
        self.seen.append((state.global_step, state.epoch, state.num_input_tokens_seen, lr_scheduler.get_last_lr()))

    on_step_begin = on_pre_optimizer_step = on_step_end = on_epoch_end = note


@pytest.mark.host
def test_callbacks_see_stocks_steps(job):
    ours, theirs = Events(), Events()
    oracle(job(), 1, callbacks=[theirs])
    assert DEALS in run(job(), 1, callbacks=[ours]).said
    assert ours.seen == theirs.seen and len(ours.seen) == 3 * STEPS + 1


@pytest.mark.parametrize("layout", [sim("fsdp2"), slow("ddp"), slow("zero2")])
def test_fp8_stays_as_close_to_full_precision_as_without(job, on_layout, layout):
    exact = torch.tensor([entry["loss"] for entry in oracle(job(), 2)[0][:-1]])
    ours = on_layout(layout, run, job(fp8=True), 2)[0]
    losses = torch.tensor([entry["loss"] for entry in ours.log[:-1]])
    assert DEALS in ours.said and 0 < (losses - exact).abs().max() < 0.03


@pytest.mark.parametrize("settings", [{"fp8": True}, slow({})], ids=str)
def test_a_resumed_run_is_the_unbroken_one(job, on_layout, tmp_path, settings):
    unbroken = on_layout("fsdp2", run, job(**settings).saving(tmp_path, save_steps=1), 2)[0]
    resumed = on_layout("fsdp2", run, job(**settings), 2, resume=str(tmp_path / "checkpoint-1"))[0]
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
    assert DEALS in resumed.said and resumed.shapes == unbroken.shapes[-len(resumed.shapes) :]


@pytest.mark.parametrize(("layout", "count"), [("one", 1), slow("fsdp2", 4)])
def test_a_run_that_was_not_balanced_resumes_on_other_ranks(job, on_layout, tmp_path, layout, count):
    on_layout("fsdp2", run, job(balance_steps=False).saving(tmp_path, save_steps=1), 4)
    resumed = on_layout(layout, run, job(), 4, resume=str(tmp_path / "checkpoint-1"), count=count)[0]
    log, weights = oracle(job(), 4)
    assert_same([(resumed.log[:-1], resumed.weights)], (log[:-1], weights))
    assert DEALS in resumed.said


def _on_nodes(job, worth_it):
    judge_exchanges_between_nodes(worth_it)
    return run(job, 4)


@pytest.mark.host
@pytest.mark.slow
@pytest.mark.parametrize("worth_it", [True, False])
def test_two_nodes(job, worth_it):
    results = on_ranks(4, _on_nodes, job(fsdp=True), worth_it, per_node=2)
    assert_balanced(results, oracle(job(), 4))
