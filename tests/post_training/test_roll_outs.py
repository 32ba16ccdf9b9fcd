"""Generation inside a training step."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gaudi.devices.base import Memory

from ..support.internals import pretend_memory
from ..support.marks import sim, slow
from ..support.observe import FirstArguments, messages
from ..trainer import compare
from .runs import assert_resumes_exactly, assert_same, build, run

SHARDED = ("fsdp1", "fsdp2", "zero3")
# Each rank samples with a seed of its own, so only the likeliest tokens can be compared.
GREEDY = {"generation_kwargs": {"do_sample": False}, "max_steps": 3}


def with_places(tokenize, prompts):
    """So that a group's likeliest completions differ."""
    return tokenize([f"{prompt}<{5 + at % 2}>" for at, prompt in enumerate(prompts)])


def noting(job, stock=False, memory=None, **keywords):
    """The outcome, each roll-out's completions, and what was said."""
    completions = []

    def reward(completion_ids, **_):
        completions.append(completion_ids)
        return [sum(tokens) / 1000 for tokens in completion_ids]

    with messages() as said:
        trainer = build(job, "GRPO", stock, rollout_func=None, reward_funcs=reward, **keywords)
        trainer._tokenize_prompts = partial(with_places, trainer._tokenize_prompts)
        if memory:
            pretend_memory(trainer, memory)
        return compare.outcome(trainer), completions, " ".join(said)


def assert_same_completions(results, expected):
    joined = [[row for part in step for row in part] for step in zip(*(result[1] for result in results), strict=True)]
    assert joined == expected[1] and len({tuple(row) for row in joined[0]}) > 1


@pytest.mark.parametrize(
    ("layout", "lora"),
    [sim("fsdp1", True), slow("zero3", False), slow("zero3", True), slow("fsdp1", False)]
    + [slow(each, lora) for each in ("ddp", "fsdp2", "zero2") for lora in (False, True)],
)
def test_the_completions_are_those_of_one_process(job, on_layout, layout, lora):
    planned = job("untied", lora, eval_strategy="steps", eval_steps=2, **GREEDY)
    results, expected = on_layout(layout, noting, planned), compare.one_process(noting, planned)
    assert_same_completions(results, expected)
    assert_same([result[0] for result in results], expected[0])


@pytest.mark.sim
def test_they_are_made_outside_fp8(job):
    planned = job("untied", config={"initializer_range": 0.3}, learning_rate=0.0, **GREEDY)
    expected = compare.one_process(noting, planned)
    assert_same_completions([noting(planned.but(fp8=True, fp8_config={"fp8_format": "E5M2"}))], expected)


@pytest.mark.host
@pytest.mark.parametrize("more", [{}, slow({"repetition_penalty": 1.3}), slow({"top_p": 0.8, "temperature": 0.7})])
def test_sampling_in_few_shapes_draws_trls_tokens_and_learns_as_it_does(job, more):
    planned = job("untied", **more)
    expected, found = compare.one_process(noting, planned), noting(planned.but(shape_buckets=True))
    assert_same_completions([found], expected)
    assert_same([found[0]], expected[0])
    assert ("since generate has repetition_penalty set" in found[2]) == ("repetition_penalty" in more)


@pytest.mark.parametrize(("buckets", "shapes"), [sim(True, range(2, 3)), slow([0], range(10, 40))])
def test_attention_sees_one_shape_for_prompts_and_one_for_tokens(job, buckets, shapes):
    trainer = build(
        job(shape_buckets=buckets, beta=0.0, attn_implementation="eager", skip_padding=True), "GRPO", rollout_func=None
    )
    with FirstArguments(nn.functional.softmax, lambda scores, *_: scores.ndim == 4, training=False) as seen:
        trainer.add_callback(
            type("AfterProbes", (hf.TrainerCallback,), {"on_train_begin": lambda *_, **__: seen.clear()})
        )
        trainer.train()
    assert len(set(seen)) in shapes


class Gathers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.values = 0

    def __torch_dispatch__(self, function, types, positional=(), keywords=None):
        if "allgather" in str(function):
            self.values += sum(tensor.numel() for tensor in torch.utils._pytree.tree_leaves(positional[0]))
        return function(*positional, **keywords or {})


def gathered(job, memory=None):
    """How often the first roll-out gathers the weights, and what was said."""
    trainer, counts = build(job, "GRPO", rollout_func=None), []
    weights, stock = trainer.model.num_parameters(), trainer._generate_single_turn

    def counted(*positional, **keywords):
        with Gathers() as gathers:
            output = stock(*positional, **keywords)
        counts.append(gathers.values / weights)
        return output

    trainer._generate_single_turn = counted
    if memory:
        pretend_memory(trainer, memory)
    with messages() as said:
        trainer.train()
    return max(counts), " ".join(said)


@pytest.mark.parametrize("layout", ["fsdp2", slow("fsdp1"), slow("zero3")])
def test_weights_are_gathered_once_where_they_fit(job, on_layout, layout):
    planned = job(max_steps=2, generation_kwargs={"min_new_tokens": 10})
    if layout == "zero3":  # it would keep so small a model anyway
        from ..support.layouts import zero

        config = zero(3)
        config["deepspeed"]["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0}
        planned = planned.but(**config)
    times, said = on_layout(layout, gathered, planned)[0]
    assert 0.5 < times < 1.1 and "for each token" not in said
    times, said = on_layout(layout, gathered, planned, Memory(0, 0, 100_000))[0]
    assert times > 5 and "gathers the weights again for each token" in said


@pytest.mark.slow
@pytest.mark.parametrize("layout", SHARDED)
def test_weights_that_do_not_fit_give_the_same_completions(job, on_layout, layout):
    planned = job("untied", **GREEDY)
    results = on_layout(layout, noting, planned, memory=Memory(0, 0, 100_000))
    assert_same_completions(results, compare.one_process(noting, planned))


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        sim("one", {"fp8": True, "fp8_config": {"interval": 2}, "steps_per_generation": 3}),
        *(slow(each, {"num_iterations": 3, "fp8": True}) for each in ("ddp", *SHARDED)),
        slow("fsdp2", {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0, "bf16": True}),
    ],
)
def test_a_run_resumes_in_the_middle_of_a_roll_out(job, on_layout, tmp_path, layout, more):
    assert_resumes_exactly(on_layout, layout, job(max_steps=8, **more), "GRPO", tmp_path, rollout_func=None)


@pytest.mark.slow
def test_with_other_batches_the_roll_out_is_made_anew_and_that_is_said(job, tmp_path):
    planned = job(num_iterations=3)
    run(planned.saving(tmp_path), "GRPO")
    with messages() as said:
        run(planned.but(per_device_train_batch_size=2), "GRPO", resume=str(tmp_path / "checkpoint-2"))
    assert any("the one under way is made anew" in message for message in said)


@pytest.mark.slow
def test_tensor_parallelism_is_refused(job, on_layout):
    with pytest.raises(AssertionError, match="tensor_parallel_size=2 cannot be used with GaudiGRPOTrainer"):
        on_layout("tp", run, job(), "GRPO")


class SelfTaught(hf.Trainer):
    """Another library's trainer, which learns from its own continuations."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        prompts = inputs["input_ids"][:, :4]
        mask, options = torch.ones_like(prompts), {"max_new_tokens": 5, "min_new_tokens": 5}
        tokens = self.model.generate(prompts, attention_mask=mask, **options)
        self.made.append(tokens.tolist())
        return model(input_ids=tokens, use_cache=False).logits.square().mean()


@pytest.mark.host
def test_a_copy_that_is_made_within_a_step_belongs_to_itself(job):
    class Copying(SelfTaught):
        def compute_loss(self, model, *given, **named):
            self.copies, self.made = {"latest": copy.deepcopy(model)}, []
            return super().compute_loss(model, *given, **named)

    trainer = job(max_steps=1).trainer(trainer_class=compare.mixed(Copying, False))
    trainer.train()
    (twin := trainer.copies["latest"]).activation_checkpointing_enable()
    assert twin.is_activation_checkpointing and not trainer.model.is_activation_checkpointing
    assert twin.generate.__self__ is twin


def self_taught(job, stock=False):
    trainer = job.trainer(stock, trainer_class=compare.mixed(SelfTaught, stock))
    trainer.made = []
    return compare.outcome(trainer), trainer.made


@pytest.mark.parametrize("layout", ["one", *map(slow, SHARDED)])
def test_any_trainer_that_generates_in_its_step(job, on_layout, layout):
    planned = job("untied", lora=True)
    results = on_layout(layout, self_taught, planned.but(shape_buckets=True))
    expected = compare.one_process(self_taught, planned)
    assert_same_completions(results, expected)
    compare.assert_same([result[0] for result in results], expected[0])
