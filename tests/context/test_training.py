"""Runs with context parallelism end on the weights and numbers of stock Trainer in one process."""

import random
from functools import partial

import pytest
import torch
import transformers as hf
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..layouts import script as whole_script
from ..post_training import runs as trl_runs
from ..support.marks import slow
from ..support.models import collate
from ..support.ranks import RanksFailed, rank
from ..support.runs import forget_earlier_runs, train
from ..trainer.compare import assert_same, one_process, outcome
from .runs import COLLATORS, PAIR, ReadsEverything, assert_equals_stock, script

CHECKPOINTED = {"activation_checkpointing": True, "gradient_accumulation_steps": 2}
# The layout, the ranks in all, the ranks of a row, and whether it trains adapters.
QUICK = ("fsdp2", 2, 2, True)
CELLS = [
    (layout, count, size, lora)
    for layout in ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")
    for count, size in ((2, 2), (4, 2), (4, 4))
    for lora in (False, True)
]


@pytest.mark.parametrize(
    ("layout", "count", "size", "lora"),
    [pytest.param(*cell, marks=pytest.mark.sim if cell == QUICK else pytest.mark.slow) for cell in CELLS],
)
def test_a_whole_script_equals_stocks_and_resumes_exactly(job, on_layout, tmp_path, layout, count, size, lora):
    """It ends epochs on a short batch, counts tokens, evaluates with metrics, and saves."""
    run, sizes = job("llama", lora, **CHECKPOINTED), whole_script.SHORT_BATCHES
    stock = whole_script.run_script(run, tmp_path / "stock", sizes, stock=True)
    forget_earlier_runs()
    run = run.but(context_parallel_size=size)
    ours = on_layout(layout, whole_script.run_script, run, tmp_path / "ours", sizes, count=count)
    assert not [*whole_script.differences(ours, stock)]
    resumed = on_layout(layout, whole_script.run_script, run, tmp_path / "again", sizes, resume=ours[0], count=count)
    rounding = 1e-6 if (layout, count, lora) == ("ddp", 4, False) else 0  # DDP sorts its buckets after a first step
    assert not [*whole_script.differences_after_resuming(resumed[0], ours[0], rounding)]


@pytest.mark.slow
@pytest.mark.host
@pytest.mark.parametrize("lora", [False, True])
def test_four_ranks_a_row_beside_data_parallelism(job, on_layout, lora):
    assert_equals_stock(on_layout, job("llama", lora), "fsdp2", count=8, ours={"context_parallel_size": 4})


WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    "plain": ("llama", {}),
    "window": ("qwen2", WINDOW),
    "sinks": ("gpt_oss", {"sliding_window": 5}),  # on eager attention
    "soft cap": ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}),
    "learned positions": ("gpt2", {}),
}
QUICK_BATCHES = [("window", "left"), ("window", "packed"), ("sinks", "left")]
BATCHES = [(model, collator) for model in MODELS for collator in COLLATORS]


@pytest.mark.parametrize(
    ("model", "collator"),
    [pytest.param(*case, marks=[] if case in QUICK_BATCHES else pytest.mark.slow) for case in BATCHES],
)
def test_each_kind_of_batch_and_attention(job, on_layout, model, collator):
    kind, config = MODELS[model]
    # Under eager attention, padding with nothing in its window takes the mean of all columns, a bucket's too.
    exact_width = {"shape_buckets": False} if (model, collator) == ("soft cap", "labelled padding") else {}
    assert_equals_stock(on_layout, job(kind, config=config), ours=PAIR | exact_width, collator=collator)


@pytest.mark.slow
@pytest.mark.parametrize("collator", COLLATORS)
def test_with_the_buckets_of_a_gaudi(job, on_layout, collator):
    assert_equals_stock(
        on_layout, job("qwen2", config=WINDOW | {"sliding_window": 24}), collator=collator, buckets=True
    )


@pytest.mark.parametrize(
    ("size", "heads", "key_heads"),
    [
        (2, 3, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(2, 6, 3), (3, 4, 2), (4, 9, 3), (4, 2, 2), (4, 8, 2)]
        ),
    ],
)
def test_heads_need_not_divide(job, on_layout, size, heads, key_heads):
    config = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 8}
    assert_equals_stock(
        on_layout,
        job("gpt_oss" if size == 3 else "qwen3", config=config),
        count=size,
        ours={"context_parallel_size": size},
    )


def _two_tokens(rows):
    return collate([{"input_ids": row["input_ids"][:2], "labels": row["input_ids"][:2]} for row in rows[:1]])


@pytest.mark.slow
def test_a_row_may_be_shorter_than_its_group(job, on_layout):
    assert_equals_stock(on_layout, job(), count=4, ours={"context_parallel_size": 4}, collator=_two_tokens)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
OTHERS = {
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12},
        {},
    ),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12}, {}),
    "a router's loss": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}, {}),
    "a classifier": ("scorer", {}, {}),
    "images": ("llava", {}, {}),
    "label smoothing": ("llama", {}, {"label_smoothing_factor": 0.2}),
    "re-entrant checkpoints": (
        "qwen2",
        WINDOW,
        CHECKPOINTED | {"activation_checkpointing_kwargs": {"use_reentrant": True}},
    ),
    "a cache in the config": ("llama", {}, {"use_cache": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_other_models_and_options(job, on_layout, case):
    kind, config, args = OTHERS[case]
    assert_equals_stock(on_layout, job(kind, config=config, **args))


@pytest.mark.slow
@pytest.mark.host  # the device draws other numbers
def test_neftune_draws_the_noise_of_whole_rows(job, on_layout):
    assert_equals_stock(on_layout, job(neftune_noise_alpha=5.0))


def test_a_loss_gets_whole_outputs_and_true_gradients(job, on_layout):
    assert_equals_stock(on_layout, job(), kind=ReadsEverything)


def _with_adapter(config, trainer):
    torch.manual_seed(0)
    trainer.model = trainer.model_wrapped = get_peft_model(trainer.model, config).to(trainer.args.device)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_cut"), [(PromptTuningConfig, True), (PrefixTuningConfig, False)])
def test_learned_prompts(job, on_layout, kind, is_cut):
    change = partial(_with_adapter, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_equals_stock(on_layout, job(), change=change, is_cut=is_cut)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "count", "lora"),
    [
        ("SFT", "ddp", 2, True),
        ("SFT", "fsdp2", 4, False),
        ("DPO", "fsdp2", 4, False),
        ("DPO", "ddp", 2, True),
        ("DPO", "zero3", 2, False),
        ("KTO", "ddp", 2, True),
        ("Reward", "fsdp1", 2, False),
    ],
)
def test_trls_trainers(job, on_layout, name, layout, count, lora):
    run = trl_runs.job_for(job, name, lora, eval_strategy="steps", eval_steps=4)
    trl_runs.assert_same(
        on_layout(layout, trl_runs.run, run.but(**PAIR), name, count=count), trl_runs.oracle(run, name)
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("options", [{"fp8": True}, {"bf16": True}, {"fp8_frozen_weights": True, "fp8": True}], ids=str)
def test_lower_precisions_stay_near_one_process(job, on_layout, layout, options):
    run = job("llama", True, **CHECKPOINTED | options)
    cut, whole = on_layout(layout, train, run.but(**PAIR))[0], on_layout("one", train, run)[0]
    torch.testing.assert_close(cut.losses, whole.losses, rtol=0.01, atol=0)
    torch.testing.assert_close(cut.norms, whole.norms, rtol=0.1, atol=0)


def _in_lazy_mode(job, **keywords):
    import hpusim

    with hpusim.lazy_mode():
        return script(job.but(use_lazy_mode=True), **keywords)


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize(("layout", "collator"), [("ddp", "right"), ("ddp", "packed"), ("zero3", "left")])
def test_in_lazy_mode(job, on_layout, layout, collator):
    run = job("qwen2", config=WINDOW, **CHECKPOINTED)
    results = on_layout(layout, _in_lazy_mode, run.but(**PAIR), collator=collator)
    assert_same(results, one_process(script, run, collator=collator)[:2])


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize(("layout", "lora"), [("ddp", False), ("fsdp2", True)])
def test_with_compiled_blocks(job, on_layout, layout, lora):
    ours = PAIR | {"torch_compile": None, "shape_buckets": [32]}
    said = assert_equals_stock(on_layout, job("llama", lora, **CHECKPOINTED), layout, ours=ours)
    assert "compiling: off" not in said and "uncompiled" not in said


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_under_hybrid_sharding(job, on_layout, version):
    ours = PAIR | {"fsdp": "hybrid_shard", "fsdp_config": {"version": version}}
    assert_equals_stock(on_layout, job(**CHECKPOINTED), "fsdp2", count=4, ours=ours)


class _Largest(TorchDispatchMode):
    """The most values in any tensor that an op returns."""

    values = 0

    def __torch_dispatch__(self, function, types, positional=(), keywords=None):
        result = function(*positional, **keywords or {})
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.values = max([self.values, *sizes])
        return result


LONG = 3000  # and as many words, so that logits and a mask would have one size


def _largest_tensor(job, shorter_by):
    rows = [{"input_ids": [5] * (LONG - shorter_by), "labels": [5] * (LONG - shorter_by)}]
    trainer = job.trainer(train_dataset=rows, eval_dataset=rows, data_collator=partial(collate, width=LONG))
    with _Largest() as largest:
        trainer.train()
        trainer.evaluate()
    return largest.values


@pytest.mark.slow
@pytest.mark.host  # the simulator's attention makes a square of scores
@pytest.mark.parametrize(("window", "shorter_by"), [({}, 0), ({}, 7), (WINDOW, 0)], ids=str)
def test_no_rank_holds_a_rows_logits_or_a_square_mask(job, on_layout, window, shorter_by):
    config = {"vocab_size": LONG, "max_position_embeddings": LONG} | window
    run = job("qwen2", config=config, max_steps=1, per_device_train_batch_size=1, per_device_eval_batch_size=1, **PAIR)
    assert max(on_layout("ddp", _largest_tensor, run, shorter_by)) <= LONG * LONG / 2


def _global_batch(job):
    trainer = job.trainer()
    return trainer.get_total_train_batch_size(trainer.args)


@pytest.mark.slow
def test_a_group_counts_once_in_the_global_batch(job, on_layout):
    run = job(per_device_train_batch_size=5, gradient_accumulation_steps=3, **PAIR)
    assert on_layout("ddp", _global_batch, run, count=4) == [2 * 5 * 3] * 4


def _shuffling(rows):
    return collate([row | {"input_ids": random.sample(row["input_ids"], len(row["input_ids"]))} for row in rows])


@pytest.mark.slow
def test_the_loaders_workers_draw_one_batch_for_the_group(job, on_layout):
    assert_equals_stock(on_layout, job(dataloader_num_workers=1, eval_strategy="no"), collator=_shuffling)


def _each_its_own(rows):
    batch = collate(rows)
    batch["input_ids"][0, 0] = 3 + rank()
    return batch


def _each_its_own_labels(rows):
    batch = collate(rows)
    batch["labels"][0, -1] = 3 + rank()
    return batch


class _DrawsOnRankZero(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            torch.rand(3), random.random()

    on_step_end = on_epoch_end = on_step_begin


@pytest.mark.slow
@pytest.mark.host  # the device draws other numbers
def test_a_group_follows_its_first_ranks_random_numbers(job, on_layout):
    run = job(neftune_noise_alpha=5.0, max_steps=5)
    assert_equals_stock(on_layout, run, collator=_shuffling, callbacks=[_DrawsOnRankZero])


def _drawing(job, resume=None):
    return outcome(job.trainer(data_collator=_shuffling, callbacks=[_DrawsOnRankZero]), resume)[1]


@pytest.mark.slow
def test_resuming_with_a_collator_that_draws(job, on_layout, tmp_path):
    run = job("llama", {"dropout": 0.1})
    unbroken = on_layout("ddp", _drawing, run.saving(tmp_path / "cut", **PAIR))[0]
    resumed = on_layout("ddp", _drawing, run.but(**PAIR), str(tmp_path / "cut" / "checkpoint-2"))[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    on_layout("ddp", _drawing, run.saving(tmp_path / "whole"))
    assert on_layout("ddp", _drawing, run.but(**PAIR), str(tmp_path / "whole" / "checkpoint-2"))[0]


@pytest.mark.slow
@pytest.mark.parametrize("ours", [PAIR, {"fsdp": True, "tensor_parallel_size": 2}], ids=str)
def test_labels_count_once_without_averaging_over_devices(job, on_layout, ours):
    assert_equals_stock(on_layout, job(average_tokens_across_devices=False), ours=ours)


@pytest.mark.slow
def test_so_do_the_labels_of_trls_own_head(job, on_layout):
    run = trl_runs.job_for(job, "SFT", average_tokens_across_devices=False)
    trl_runs.assert_same(on_layout("ddp", trl_runs.run, run.but(**PAIR), "SFT"), trl_runs.oracle(run, "SFT"))


@pytest.mark.slow
def test_without_averaging_two_groups_train_as_two_ranks_do(job, on_layout):
    run = job(average_tokens_across_devices=False, gradient_accumulation_steps=2)
    log, weights, _ = on_layout("ddp", script, run)[0]
    incidental = ("imbalance", "graph_compilations", "cpu_fallbacks")  # of the layout, or of all that a rank has run
    log = [{key: value for key, value in entry.items() if not any(part in key for part in incidental)} for entry in log]
    assert_same(on_layout("fsdp2", script, run.but(**PAIR), count=4), (log, weights))


def _one_of_two_trainers(job, which, stock=False):
    arguments = [run.arguments(stock) for run in (job, job if stock else job.but(**PAIR), job)]
    return outcome([job.trainer(stock, args=args) for args in arguments][which])


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1, 2])
def test_each_trainer_deals_batches_in_its_own_way(job, on_layout, which):
    assert_same(on_layout("ddp", _one_of_two_trainers, job(), which), one_process(_one_of_two_trainers, job(), which))


def _hooked(trainer):
    trainer.model.model.layers[0].register_forward_hook(lambda *_: None)


@pytest.mark.slow
def test_a_hook_is_told_that_it_sees_a_part(job, on_layout):
    assert "sees only this rank's positions" in assert_equals_stock(on_layout, job(), change=_hooked)


ALORA = {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}
REFUSED = {
    "an own attention": ("bloom", False, {}, "BloomForCausalLM: it has an attention of its own"),
    "an encoder": ("bert", False, {}, "no decoder-only model"),
    "an adapter that counts positions": ("llama", ALORA, {}, "Use another kind of adapter"),
    "other batches": ("llama", False, {"collator": _each_its_own}, "needs the same batch on all ranks of a group"),
    "other labels": ("llama", False, {"collator": _each_its_own_labels}, "needs the same batch"),
}


@pytest.mark.parametrize("case", map(slow, REFUSED))
def test_what_cannot_be_cut_is_refused(job, on_layout, case):
    kind, lora, keywords, message = REFUSED[case]
    with pytest.raises(RanksFailed, match=f"ValueError: context_parallel_size=2 .*{message}"):
        on_layout("ddp", script, job(kind, lora, **PAIR), **keywords)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "does not divide this job's 1 device"),
        ({"tensor_parallel_size": 2, "fsdp": True}, "does not go with tensor_parallel_size"),
        ({"use_hpu_graphs_for_inference": True}, "does not go with use_hpu_graphs_for_inference"),
    ],
)
def test_conflicting_arguments_are_refused(job, args, message):
    with pytest.raises(ValueError, match=f"context_parallel_size=2 {message}"):
        job(per_device_train_batch_size=2, **PAIR | args).arguments()
