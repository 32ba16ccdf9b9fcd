"""References, reward models and teachers get what the trained model gets."""

import math
from dataclasses import replace

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn

from ..support.marks import sim, slow
from ..support.observe import FirstArguments, messages
from ..support.runs import values_held
from ..trainer import compare
from .runs import arguments, assert_resumes_exactly, assert_same, build, numbers, oracle, rows, run, tokenizer

SHARDED = ("fsdp1", "fsdp2", "zero3")


def by_name(job, stock):
    return job.folder


def held(model):
    return sum(map(values_held, model.parameters()))


def loaded_by_name(job, name, **keywords):
    """The outcome, the files that this rank opened, and its share of each second model."""
    opened, stock = [], hf.modeling_utils.safe_open
    hf.modeling_utils.safe_open = lambda path, *given, **named: opened.append(path) or stock(path, *given, **named)
    try:
        trainer = build(job, name, model=by_name, **keywords)
    finally:
        hf.modeling_utils.safe_open = stock
    found = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    seconds = {model: model.num_parameters() for model in found if isinstance(model, nn.Module)}
    return compare.outcome(trainer), opened, [held(model) / whole for model, whole in seconds.items()]


@pytest.mark.parametrize(
    ("layout", "name"),
    [sim("fsdp1", "GRPO"), slow("fsdp2", "GRPO"), slow("zero3", "GRPO"), *(slow(each, "DPO") for each in SHARDED)],
)
def test_rank_zero_reads_them_and_each_rank_holds_its_share(job, on_layout, layout, name):
    judge = {"reward_funcs": job("scorer").folder, "reward_processing_classes": tokenizer()} if name == "GRPO" else {}
    results = on_layout(layout, loaded_by_name, job(), name, **judge)
    assert_same([result[0] for result in results], oracle(job(), name, model=by_name, **judge))
    assert results[0][1] and not results[1][1]
    for _, _, shares in results:
        assert shares == pytest.approx([0.5] * (1 + bool(judge)), rel=0.1)


@pytest.mark.parametrize(
    ("layout", "name", "lora"),
    [sim("one", "DPO", False), slow("ddp", "KTO", False), slow("zero2", "DPO", False), slow("fsdp1", "Reward", True)]
    + [slow("one", name, True) for name in ("SFT", "Reward", "GRPO")],
)
def test_a_model_given_by_name(job, on_layout, layout, name, lora):
    """A reward model's head and the adapters are drawn at random, so this needs the same numbers too."""
    planned = job("llama", lora)
    assert_same(on_layout(layout, run, planned, name, model=by_name), oracle(planned, name, model=by_name))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("fsdp2", "DPO"),
        slow("fsdp1", "GRPO"),
        *(slow(each, "DPO") for each in ("ddp", "fsdp1", "zero2", "zero3", "tp")),
    ],
)
def test_a_reference_that_follows_the_policy_is_saved_with_it(job, on_layout, tmp_path, layout, name):
    planned = job(sync_ref_model=True, ref_model_sync_steps=1)
    assert_same(on_layout(layout, run, planned, name), oracle(planned, name))
    assert_resumes_exactly(on_layout, layout, planned, name, tmp_path)


def resumed(job, name, checkpoint):
    with messages() as said:
        run(job, name, resume=checkpoint)
    return " ".join(said)


@pytest.mark.host
def test_a_checkpoint_without_that_reference_says_so(job, tmp_path):
    run(job().saving(tmp_path), "DPO")
    assert not (tmp_path / "checkpoint-2" / "reference").exists()
    assert "holds no reference model" in resumed(job(sync_ref_model=True), "DPO", str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize(
    ("layout", "name", "lora"),
    [
        sim("fsdp1", "DPO", False),
        *(slow(each, "DPO", False) for each in ("ddp", "fsdp2", "zero2", "zero3", "tp")),
        *(slow(each, "KTO", True) for each in ("ddp", *SHARDED)),
    ],
)
def test_precomputed_log_probabilities(job, on_layout, layout, name, lora):
    planned = job("llama", lora, precompute_ref_log_probs=True, eval_strategy="steps", eval_steps=4)
    # At the first step, rounding decides which of two rewards of 0 is the larger.
    assert_same(
        on_layout(layout, run, planned.but(skip_padding=True), name), oracle(planned, name), ignored=["accuracies"]
    )


def precomputed_by_another(job, stock=False):
    return run(job, "DPO", stock, args=arguments(job, "DPO", stock), ref_model=job.model(stock))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "zero2", "zero3"])
def test_precomputed_by_a_given_reference(job, on_layout, layout):
    planned = job("untied", precompute_ref_log_probs=True)
    expected = compare.one_process(precomputed_by_another, planned)
    assert_same(on_layout(layout, precomputed_by_another, planned.but(skip_padding=True)), expected, ["accuracies"])


def evaluated_first(job, name, stock=False):
    trainer = build(job, name, stock)
    return [trainer.evaluate(), trainer.evaluate(rows(name, 4))]


@pytest.mark.slow
@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("layout", SHARDED)
def test_an_evaluation_without_training(job, on_layout, layout, precompute):
    planned = job(precompute_ref_log_probs=precompute)
    expected = numbers(compare.one_process(evaluated_first, planned, "DPO"), ["accuracies", "time"])
    for found in on_layout(layout, evaluated_first, planned, "DPO"):
        torch.testing.assert_close(numbers(found, ["accuracies", "time"]), expected, rtol=1e-4, atol=1e-5)


def with_trained_adapter(job, stock):
    model = replace(job, lora=False).model(stock)
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
@pytest.mark.parametrize("layout", ["ddp", *SHARDED])
def test_a_copy_of_the_adapter_as_the_reference(job, on_layout, tmp_path, layout, name):
    given = {"model": with_trained_adapter}
    assert_same(on_layout(layout, run, job(), name, **given), oracle(job(), name, **given))
    assert_resumes_exactly(on_layout, layout, job(), name, tmp_path, **given)


# The same arithmetic


@pytest.mark.parametrize(
    ("layout", "name", "lora", "more"),
    [
        sim("one", "DPO", False, {}),
        sim("one", "KTO", True, {}),
        sim("one", "GRPO", False, {"steps_per_generation": 3}),
        slow("one", "GRPO", True, {"num_iterations": 3, "fp8_config": {"interval": 1, "amax_history_len": 4}}),
        slow("one", "DPO", True, {"fp8_config": {"interval": 1, "amax_history_len": 4}}),
        slow("one", "DPO", False, {"gradient_accumulation_steps": 3, "activation_checkpointing": False}),
        slow("one", "DPO", False, {"precompute_ref_log_probs": True}),
        *(
            slow(each, "DPO", lora, {"bf16": True})
            for each in ("ddp", "fsdp1", "fsdp2", "tp")
            for lora in (False, True)
        ),
        slow("zero3", "DPO", False, {}),
    ],
)
def test_in_fp8_an_unchanged_policy_is_its_reference(job, on_layout, layout, name, lora, more):
    """Without a margin, and with new scales at every other step, any difference in them would show."""
    settings = {"fp8": True, "fp8_config": {"interval": 2, "margin": 0}, "learning_rate": 0.0, "max_steps": 9}
    planned = job("llama", lora, config={"initializer_range": 0.3}, **settings | more)
    steps = numbers(on_layout(layout, run, planned, name)[0][0])[:-1]
    keys = ("kl", "rewards/chosen", "rewards/rejected", "clip_ratio/region_mean")
    assert max(abs(step[key]) for step in steps for key in keys if key in step) < 1e-6
    if name == "DPO":
        assert [step["loss"] for step in steps] == pytest.approx([math.log(2)] * 9)


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("more", [{"torch_compile": None}, {"flash_attention_fp8": True}], ids=str)
def test_so_is_one_that_is_compiled_or_attends_in_fp8(job, monkeypatch, lora, more):
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", "GAUDI3")
    settings = {"fp8": True, "fp8_config": {"interval": 2, "margin": 0}, "learning_rate": 0.0, "max_steps": 5}
    with messages() as said:
        log = run(job("llama", lora, config={"initializer_range": 0.3}, bf16=True, **settings | more), "DPO")[0]
    assert [step["rewards/chosen"] for step in log[:-1]] == [0] * 5
    assert not any("uncompiled" in message for message in said)


@pytest.mark.slow
def test_so_is_one_with_experts(job):
    log = run(job("mixtral", fp8=True, learning_rate=0.0, router_aux_loss_coef=0.0), "DPO")[0]
    assert [step["rewards/chosen"] for step in log[:-1]] == [0] * 4


@pytest.mark.host
def test_a_reference_with_other_layers_stays_out_of_fp8(job):
    with messages() as said:
        run(job(fp8=True, max_steps=2), "DPO", ref_model=job("qwen2", config={"intermediate_size": 40}).model())
    assert any("ref_model has other layers" in message for message in said)


@pytest.mark.simulator
@pytest.mark.parametrize("lora", [False, slow(True)])
def test_the_reference_leaves_the_engine_alone(job, lora):
    """It must not measure, nor cost the policy the engine's own way of recomputing a checkpoint."""
    import hpusim

    with hpusim.record() as events:
        run(job("llama", lora, fp8=True, fp8_config={"interval": 2}, max_steps=5), "DPO")
    calls = [event.details for event in events if event.kind == "vendor" and event.op == "te.Linear"][14:]
    assert len(calls) == 4 * 3 * 14 and sum(call["recompute"] for call in calls) == 4 * 14
    assert sum(call["measured"] for call in calls) == 2 * 14


@pytest.mark.hpu
def test_the_reference_gets_the_fused_kernels(job):
    with messages() as said:
        run(job(max_steps=1), "DPO")
    assert any("4 x FusedSDPA, 10 x FusedRMSNorm, 4 x fused rotary" in message for message in said)


def reference_used_twice(job):
    reference = job.arguments() and job.model()
    return [run(job, "DPO", ref_model=reference) for _ in range(2)][1]


@pytest.mark.slow
@pytest.mark.parametrize("layout", SHARDED)
def test_a_second_trainer_takes_the_same_reference(job, on_layout, layout):
    assert_same(on_layout(layout, reference_used_twice, job()), oracle(job(), "DPO"))


# Another library's trainer


class Distiller(hf.Trainer):
    def __init__(self, teacher, way, **keywords):
        super().__init__(**keywords)
        self.teacher = teacher
        if way == "handed over":
            self.teacher = self.accelerator.prepare_model(teacher, evaluation_mode=True)
        elif way == "moved":
            self._move_model_to_device(teacher, self.args.device)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        call = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "use_cache": False}
        with torch.no_grad():
            wanted = self.teacher(**call).logits.softmax(-1)
        losses = -(wanted * model(**call).logits.log_softmax(-1)).sum(-1) * inputs["attention_mask"]
        return losses.sum(-1).mean()


def distilled(job, teacher_job, way, stock=False):
    args = job.arguments(stock)
    teacher = teacher_job.model(stock or way != "from_pretrained")
    whole = sum(getattr(weight, "ds_numel", weight.numel()) for weight in teacher.parameters())
    with messages() as said, FirstArguments(nn.functional.silu, training=False) as shapes:
        trainer = job.trainer(stock, args=args, trainer_class=compare.mixed(Distiller, stock), teacher=teacher, way=way)
        outcome = compare.outcome(trainer)
    if held(teacher) < whole:
        with pytest.raises(RuntimeError, match="Save it before training"):
            teacher.save_pretrained(args.output_dir)
    return outcome, held(teacher) / whole, " ".join(said), shapes


@pytest.mark.parametrize(
    ("layout", "way", "share"),
    [
        sim("fsdp1", "handed over", 0.5),
        ("fsdp2", "from_pretrained", 0.5),
        slow("zero3", "handed over", 0.5),
        slow("zero3", "from_pretrained", 0.5),
        slow("fsdp2", "moved", 1),
        slow("ddp", "moved", 1),
        slow("ddp", "handed over", 1),
    ],
)
def test_a_teacher_is_sharded_if_it_is_handed_over(job, on_layout, layout, way, share):
    planned, teacher = job(shape_buckets=[32]), job("qwen3", config={"intermediate_size": 40})
    results = on_layout(layout, distilled, planned, teacher, way)
    compare.assert_same([result[0] for result in results], compare.one_process(distilled, job(), teacher, way)[0])
    _, found, said, shapes = results[0]
    assert found == pytest.approx(share, rel=0.1)
    assert ("teacher is whole on every rank" in said) == (share == 1 and layout != "ddp")
    assert {shape for shape in shapes[-8:] if shape[-1] == 40} == {(3, 32, 40)}
