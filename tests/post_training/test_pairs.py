"""Less work for the same result: a pair's prompt is computed once, and the head scores labelled positions only."""

import pytest
import torch
from torch import nn

from ..support.marks import sim, slow
from ..support.observe import FirstArguments, messages
from ..trainer import compare
from .runs import assert_same, build, job_for, oracle, run

ONE_EPOCH = {"max_steps": 3, "activation_checkpointing": False}


def counted(job, name, change=lambda trainer: None, stock=False, **keywords):
    """The outcome, the positions that a block computes with gradients and without, and what was said."""
    trainer = build(job, name, stock, **keywords)
    change(trainer)
    with (
        FirstArguments(nn.functional.silu, lambda values: len(values[0]) > 11) as trained,
        FirstArguments(nn.functional.silu, lambda values: len(values[0]) > 11, training=False) as frozen,
        messages() as said,
    ):
        outcome = compare.outcome(trainer)
    return outcome, [sum(rows * width for rows, width, _ in side) // 2 for side in (trained, frozen)], " ".join(said)


def tokens(job, prompts):
    pairs = compare.one_process(build, job, "DPO").train_dataset
    return sum(prompts * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in pairs)


WIDE = {"hidden_size": 256}  # beside attention, a position of a tiny model costs too little to be worth saving


@pytest.mark.parametrize(("name", "lora"), [sim("DPO", False), slow("DPO", True), ("Reward", False)])
def test_a_prompt_is_computed_once(job, name, lora):
    planned = job_for(job, name, lora, config=WIDE, **ONE_EPOCH)
    outcome, (trained, frozen), _ = counted(planned.but(shape_buckets=[0]), name)
    assert_same([outcome], oracle(planned, name))
    assert 0.95 <= trained / tokens(job(), prompts=1) <= 1.15
    assert frozen == (trained if name == "DPO" else 0)


def test_so_is_a_group_of_completions(job):
    planned = job(config=WIDE, num_generations=4, beta=0.0, **ONE_EPOCH)
    expected, ours = compare.one_process(counted, planned, "GRPO"), counted(planned.but(shape_buckets=[0]), "GRPO")
    assert_same([ours[0]], expected[0])
    assert ours[1][0] < 0.5 * expected[1][0]


def hook_on_embedding(trainer):
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * (1 + len(output) / 9))


def hook_in_block(trainer):
    trainer.model.model.layers[0].register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))


def reading_decoder(trainer):
    def scale(module, inputs, output):
        output.last_hidden_state = output.last_hidden_state * (1 + output.last_hidden_state.shape[1] / 99)

    trainer.model.model.register_forward_hook(scale)


@pytest.mark.host
@pytest.mark.parametrize(
    ("change", "more", "prompts"),
    [
        (hook_on_embedding, {}, 2),
        slow(hook_in_block, {}, 2),
        slow(reading_decoder, {}, 1),
        slow(lambda _: None, {"neftune_noise_alpha": 5.0}, 2),
        slow(lambda _: None, {"disable_dropout": False, "config": WIDE | {"attention_dropout": 0.2}}, 2),
    ],
)
def test_code_that_could_notice_gets_every_row_whole(job, change, more, prompts):
    planned = job(**{"config": WIDE} | ONE_EPOCH | more)
    outcome, (trained, _), _ = counted(planned, "DPO", change)
    assert_same([outcome], compare.one_process(counted, planned, "DPO", change)[0], ignored=["accuracies"])
    assert (trained >= tokens(job(), prompts=2)) == (prompts == 2)


@pytest.mark.slow
@pytest.mark.parametrize("config", [{"attention_dropout": 0.2}, {}])
def test_with_dropout_each_row_keeps_its_prompt_also_where_it_is_packed(job, config):
    planned = job("llama", {"lora_dropout": 0.0 if config else 0.2}, WIDE | config, disable_dropout=False, **ONE_EPOCH)
    _, (trained, _), _ = counted(planned.but(skip_padding=True, shape_buckets=[0]), "DPO")
    assert 1 <= trained / tokens(job(), prompts=2) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in ("gpt2", "gemma2", "cohere", "qwen3", "phi3", "neox", "bloom", "mixtral")),
        ("gemma2", {"sliding_window": 20}),
        ("gemma2", {"sliding_window": 50}),
    ],
)
def test_other_architectures(job, kind, config):
    planned = job(kind, config=config, router_aux_loss_coef=0.0, use_weighting=True, ld_alpha=0.5)
    assert_same([run(planned, "DPO")], oracle(planned, "DPO"), ignored=["accuracies"])


@pytest.mark.parametrize("chunked", [None, slow(False)])
def test_the_head_scores_labelled_positions_only(job, chunked):
    trainer = build(job(chunked_loss=chunked, shape_buckets=[0], **ONE_EPOCH), "DPO")
    labelled = sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in trainer.train_dataset)
    with FirstArguments(torch.mm, training=False) as products:
        trainer.train()
    ratio = sum(rows for rows, _ in products) / (2 * labelled)  # for the policy and the reference
    assert ratio == 1 if chunked is None else ratio > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "KTO"])
@pytest.mark.parametrize(("layout", "length"), [("ddp", 7), ("ddp", 6), ("fsdp2", 5), ("tp", 7)])
def test_a_short_last_batch(job, on_layout, name, layout, length):
    results, expected = on_layout(layout, run, job(), name, length=length), oracle(job(), name, length=length)
    assert_same(results, expected)


def said_at_construction(job, name):
    with messages() as said:
        build(job, name)
    return " ".join(said)


@pytest.mark.slow
def test_a_loss_that_each_rank_takes_alone_is_named(job, on_layout):
    assert "With loss_type=aot, TRL takes" in on_layout("ddp", said_at_construction, job(loss_type="aot"), "DPO")[0]
    assert "TRL takes" not in on_layout("ddp", said_at_construction, job(), "DPO")[0]
