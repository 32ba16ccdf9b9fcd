"""`memory_budget` changes what is recomputed and gathered, and never a result."""

import gc
import re

import pytest
import torch
import transformers as hf
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gaudi import GaudiTrainer

from ..layouts.script import weight_differences
from ..support.models import examples
from ..support.observe import FirstArguments, messages
from ..support.runs import leaving_no_state
from ..trainer.compare import assert_same, one_process, outcome
from .runs import BLOCKS, DEEP, WIDE, assert_identical, choices, long_rows, run

AMPLE = "1GiB"


def alone(function, *positional, **keywords):
    with leaving_no_state():
        return function(*positional, **keywords)


def share_of_ample(runner, job, share, **keywords):
    """A budget that is this share of what the job takes with nothing recomputed."""
    said = runner(run, job.but(memory_budget=AMPLE, max_steps=1), **keywords)[2]
    return f"{choices(said)[0][1] * share:.2f}MiB"


@pytest.mark.sim
def test_it_recomputes_the_blocks_that_it_says_and_trains_as_stock_does(job):
    plain = job(config=WIDE, max_steps=3)
    budgeted = plain.but(memory_budget=share_of_ample(alone, plain, 0.7))
    with FirstArguments(torch.nn.functional.silu) as forward_passes:
        result = alone(run, budgeted)
    assert len(forward_passes) >= 3 * BLOCKS
    ((recomputed, _),) = choices(result[2])
    assert 0 < recomputed < BLOCKS
    assert_same([result], one_process(run, plain)[:2])


class Activations(TorchDispatchMode):
    """Counts the runs of the blocks' activation function, in the backward pass too."""

    count = 0

    def __torch_dispatch__(self, function, types, positional=(), keywords=None):
        self.count += function is torch.ops.aten.silu.default and type(positional[0]) is torch.Tensor
        return function(*positional, **keywords or {})


def activations_per_step(job):
    totals = []

    class Reading(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            totals.append(counted.count)

    with Activations() as counted:
        said = alone(run, job, callbacks=[Reading()])[2]
    return totals[-1] - totals[-2], said


@pytest.mark.parametrize(("share", "checkpointing"), [(0.7, False), (0.7, True), (2, True)])
def test_only_the_blocks_that_the_budget_demands_run_twice(job, share, checkpointing):
    plain = job(config=WIDE, max_steps=2, activation_checkpointing=checkpointing)
    runs, said = activations_per_step(plain.but(memory_budget=share_of_ample(alone, plain, share)))
    ((recomputed, _),) = choices(said)
    assert runs == BLOCKS + recomputed and (recomputed > 0) == (share < 1) and recomputed < BLOCKS


KINDS = {
    "dropout": ("llama", {"dropout": 0.2}, WIDE, {}),
    "fp8": ("llama", False, WIDE, {"fp8": True, "gradient_accumulation_steps": 2, "bf16": True}),
    "fp8 weights": ("llama", True, WIDE, {"fp8": True, "fp8_frozen_weights": True}),
    "experts": ("mixtral", True, DEEP, {}),
    "router loss": ("mixtral", False, DEEP | {"output_router_logits": True}, {}),
    "cache": ("llama", False, WIDE, {"use_cache": True}),
    "compiled": ("llama", True, WIDE, {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
    "4 bits": ("qlora", True, DEEP, {}),
}


MARKS = {"dropout": (), "fp8": (), "4 bits": (pytest.mark.slow, pytest.mark.host)}  # the simulator has no 4-bit op


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, pytest.mark.slow)) for n in KINDS])
def test_any_budget_gives_the_same_bits(job, name):
    kind, lora, config, args = KINDS[name]
    plain = job(kind, lora, config=config, **args)
    expected, result = alone(run, plain), alone(run, plain.but(memory_budget=share_of_ample(alone, plain, 0.85)))
    assert choices(result[2])[0][0] > 0
    assert_identical(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bert", "vit", "llava", "whisper", "gpt2", "scorer", "module"])
def test_other_kinds_of_model(job, kind):
    plain = job(kind, activation_checkpointing=kind != "module")
    rows = {"train_dataset": examples(plain.task)}
    result = alone(run, plain.but(memory_budget=AMPLE), **rows)
    assert choices(result[2])[0][0] == 0
    assert_identical(result, alone(run, plain, **rows))


def on_rank_zero(on_layout, layout):
    return lambda function, job, **keywords: on_layout(layout, function, job, **keywords)[0]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.8, 2])
@pytest.mark.parametrize(
    ("layout", "lora", "args"),
    [
        ("ddp", False, {}),
        ("ddp", True, {"fp8": True}),
        ("ddp", True, {"context_parallel_size": 2}),
        ("fsdp1", True, {"bf16": True}),
        ("fsdp1", True, {"fp8": True, "fp8_frozen_weights": True}),
        ("fsdp2", True, {"bf16": True}),
        ("fsdp2", {"target_modules": ["q_proj"], "layers_to_transform": [0, 2]}, {}),
        ("fsdp2", False, {}),
        ("tp", True, {}),
        ("zero3", True, {}),
    ],
)
def test_every_layout_trains_evaluates_and_saves_the_same_bits(job, on_layout, tmp_path, layout, lora, args, share):
    rows = {"train_dataset": long_rows([128, 40, 90, 64] * 12)}
    pauses = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": layout != "zero3"}
    plain = job(lora=lora, config=WIDE, gradient_accumulation_steps=2, **args)
    runner = on_rank_zero(on_layout, layout)
    budget = share_of_ample(runner, plain, share, **rows)
    result = runner(run, plain.saving(tmp_path / "a", memory_budget=budget, **pauses), **rows)
    assert (choices(result[2])[-1][0] > 0) == (share < 1)
    assert_identical(result, runner(run, plain.saving(tmp_path / "b", **pauses), **rows))


class Gathers(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, positional=(), keywords=None):
        if function is torch.ops.c10d._allgather_base_.default:
            self.bytes += positional[0].nbytes
        elif function is torch.ops.c10d.allgather_.default:  # FSDP1's on a CPU, and that of small values
            self.bytes += sum(piece.nbytes for piece in positional[0][0] if piece.is_floating_point())
        return function(*positional, **keywords or {})


def gathered_in_second_step(job):
    """By difference, since a hook of ours in the loop would have the weights dropped."""
    with Gathers() as one_step:
        run(job.but(max_steps=1))
    with Gathers() as two_steps:
        result = run(job.but(max_steps=2))
    return two_steps.bytes - one_step.bytes, result


@pytest.mark.parametrize("layout", [pytest.param("fsdp1", marks=pytest.mark.slow), "fsdp2"])
def test_frozen_weights_are_gathered_once_and_adapters_stay_fresh(job, on_layout, layout):
    plain = job(lora={"target_modules": ["q_proj"], "r": 2}, config=WIDE)
    whole, expected = on_layout(layout, gathered_in_second_step, plain)[0]
    kept, result = on_layout(layout, gathered_in_second_step, plain.but(memory_budget=AMPLE))[0]
    assert kept < 0.02 * whole
    assert_identical(result, expected)


class Shrinking(hf.TrainerCallback):
    """Changes frozen weights in a way that leaves no mark on them."""

    def on_step_end(self, *_, model, **__):
        for weight in model.parameters():
            if not weight.requires_grad:
                weight.data.mul_(0.9)


class ShrinkingStep(GaudiTrainer):
    def training_step(self, model, *positional):
        Shrinking().on_step_end(model=model)
        return super().training_step(model, *positional)


class ShrinkingLoss(GaudiTrainer):
    def compute_loss(self, model, *positional, **keywords):
        Shrinking().on_step_end(model=model)
        return super().compute_loss(model, *positional, **keywords)


class ShrinkingHook(GaudiTrainer):
    def create_optimizer(self, *positional):
        optimizer = super().create_optimizer(*positional)
        optimizer.register_step_post_hook(lambda *_: Shrinking().on_step_end(model=self.model))
        return optimizer


class ShrinkingLog(GaudiTrainer):
    def log(self, *positional):
        with torch.no_grad():
            torch._foreach_mul_([weight for weight in self.model.parameters() if not weight.requires_grad], 0.9)
        super().log(*positional)


class ShrinkingClip(GaudiTrainer):
    def _get_grad_norm(self, model, grad_norm=None):
        Shrinking().on_step_end(model=model)
        return super()._get_grad_norm(model, grad_norm)


class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.9)
        return super().step(closure)


class ShrinkingOptimizer(GaudiTrainer):
    def create_optimizer(self, *_):
        self.optimizer = self.optimizer or Decaying(self.model.parameters(), lr=1e-2)
        return self.optimizer


class ShrinkingGlobalHook(GaudiTrainer):
    def train(self, **keywords):
        with register_optimizer_step_post_hook(lambda *_: Shrinking().on_step_end(model=self.model)):
            return super().train(**keywords)


class OwnLogging(ShrinkingHook):
    def _maybe_log_save_evaluate(self, loss, *_, **__):
        self.log({"loss": loss.item()})


class ShrinkingEvaluation(GaudiTrainer):
    def __init__(self, args, **keywords):
        args.set_evaluate("steps", steps=1, delay=0)
        super().__init__(args=args, **keywords)

    def evaluate(self, **_):
        Shrinking().on_step_end(model=self.model)
        return {}


class OnOneRank(hf.TrainerCallback):
    def on_log(self, *_, **__):
        pass


def with_callback_on_rank_zero(job):
    return run(job, callbacks=[OnOneRank()] * (torch.distributed.get_rank() == 0))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_code_that_changes_frozen_weights_is_followed(job, on_layout, layout):
    plain, runner = job(lora=True, config=WIDE), on_rank_zero(on_layout, layout)
    untouched = runner(run, plain)
    classes = (ShrinkingStep, ShrinkingLoss, ShrinkingHook, ShrinkingLog, ShrinkingClip)
    classes += (ShrinkingOptimizer, ShrinkingGlobalHook, OwnLogging, ShrinkingEvaluation)
    for change in ({"callbacks": [Shrinking()]}, *({"trainer_class": kind} for kind in classes)):
        expected = runner(run, plain, **change)
        assert [*weight_differences(expected[1][0], untouched[1][0], "")]
        assert_identical(runner(run, plain.but(memory_budget=AMPLE), **change), expected)
    assert_identical(runner(with_callback_on_rank_zero, plain.but(memory_budget=AMPLE)), untouched)


def test_a_block_with_a_hook_runs_as_often_as_without_a_budget(job):
    plain = job(config=WIDE, max_steps=2)
    budgeted, calls = plain.but(memory_budget=share_of_ample(alone, plain, 0.8)), []
    model = budgeted.model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert choices(run(budgeted, model=model)[2])[0][0] > 0
    assert sum(calls) == 2


class Capturing(GaudiTrainer):
    def compute_loss(self, model, inputs, *_, **__):
        seen = []
        with self.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.append(output)):
            return model(**inputs).loss + seen[0].square().mean()


@pytest.mark.sim
def test_a_hook_that_the_loss_attaches_keeps_its_gradient(job):
    plain = job(config=WIDE, max_steps=2, fp8=True)
    result = alone(run, plain.but(memory_budget=AMPLE), trainer_class=Capturing)
    assert_identical(result, alone(run, plain, trainer_class=Capturing))


def with_statistics(job):
    model = job.model()
    for block in model.model.layers[:2]:
        block.mlp.act_fn = torch.nn.InstanceNorm1d(128, track_running_stats=True)
    return run(job.but(skip_padding=False, shape_buckets=False), model=model)


def with_prefix(job):
    from peft import PrefixTuningConfig, get_peft_model

    return run(job, model=get_peft_model(job.model(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)))


def with_late_adapter(job):
    from peft import LoraConfig

    trainer = job.trainer(train_dataset=long_rows())
    trainer.evaluate()
    trainer.model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    with messages() as said:
        return *outcome(trainer), said


@pytest.mark.slow
@pytest.mark.parametrize(("script", "share"), [(with_statistics, 0.9), (with_prefix, 1.1), (with_late_adapter, 0.8)])
def test_scripts_that_change_the_model(job, script, share):
    plain = job(config=WIDE)
    ample = choices(alone(script, plain.but(memory_budget=AMPLE, max_steps=1))[2])[0][1]
    assert_identical(alone(script, plain.but(memory_budget=f"{share * ample}MiB")), alone(script, plain))


class Thawing(hf.TrainerCallback):
    def on_step_end(self, *_, model, **__):
        model.requires_grad_(True)


def test_unfreezing_is_planned_for(job):
    plain = job(config=WIDE, max_steps=2)
    budgeted = plain.but(memory_budget=share_of_ample(alone, plain, 0.7))
    model = budgeted.model()
    model.requires_grad_(False).model.norm.requires_grad_(True)
    first, second = (blocks for blocks, _ in choices(run(budgeted, model=model, callbacks=[Thawing()])[2]))
    assert first == 0 < second


def test_the_longest_row_is_planned_for_before_it_comes(job):
    rows = long_rows([16] * 18 + [128] * 6)
    plain = job(config=WIDE, train_sampling_strategy="sequential")
    budgeted = plain.but(memory_budget=share_of_ample(alone, plain, 0.7))
    said = alone(run, budgeted, train_dataset=rows)[2]
    assert len(choices(said)) == 1 and "6 x 128 tokens" in "".join(said)


class Unseen(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_a_larger_pass_is_planned_anew_and_ends_no_run(job):
    rows = {"train_dataset": Unseen(long_rows([16] * 6 + [128] * 6 + [512] * 6))}
    plain = job(config=WIDE, train_sampling_strategy="sequential", max_steps=3)
    result = alone(run, plain.but(memory_budget=share_of_ample(alone, plain, 0.7)), **rows)
    first, second, third = (blocks for blocks, _ in choices(result[2]))
    assert first == 0 < second < third == BLOCKS
    assert any("memory_budget is exceeded" in line for line in result[2])
    assert_identical(result, alone(run, plain, **rows))


@pytest.mark.parametrize("budget", ["1MiB", "5MiB"], ids=["the weights", "a pass"])
def test_a_budget_that_cannot_be_met_is_an_error_with_the_plan(job, budget):
    trainer = job(config=WIDE, memory_budget=budget).trainer(train_dataset=long_rows())
    with pytest.raises(ValueError, match=rf"(?s)memory_budget='{budget}' cannot be met.*optimizer .*activations .*--"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.host
@pytest.mark.parametrize("budget", [0, 1.5, -0.5, "80", "lots", "0GiB", "-1GiB", True, float("nan"), "80 GiG"])
def test_a_bad_budget_is_refused(job, budget):
    with pytest.raises(ValueError, match=rf"memory_budget={re.escape(repr(budget))} is neither.*0.85.*80GiB"):
        job(memory_budget=budget).arguments()


@pytest.mark.host
def test_a_budget_beyond_the_device_is_refused(job):
    with pytest.raises(ValueError, match="memory_budget='9000GiB' is more than the device's"):
        job(memory_budget="9000GiB").trainer().train()


class TwoViews(GaudiTrainer):
    def compute_loss(self, model, inputs, *_, **__):
        return model(**inputs).loss + model(**inputs).loss


def peak_of(job, **keywords):
    gc.collect()
    torch.hpu.reset_peak_memory_stats()
    said = run(job, **keywords)[2]
    return torch.hpu.max_memory_allocated() / 2**20, said


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("dropout", "keywords"),
    [(0, {}), (0.1, {}), (0, {"trainer_class": TwoViews})],
    ids=["plain", "dropout", "two calls"],
)
def test_the_cards_peak_stays_within_the_budget(job, dropout, keywords):
    plain = job(config=WIDE | {"attention_dropout": float(dropout)}, max_steps=3)
    budget = 0.7 * alone(peak_of, plain, **keywords)[0]
    peak, _ = alone(peak_of, plain.but(memory_budget=f"{budget}MiB"), **keywords)
    assert 0.7 * budget < peak <= budget


@pytest.mark.simulator
def test_what_else_is_on_the_card_is_counted(job):
    others = torch.empty(2 * 2**20, dtype=torch.uint8, device="hpu")
    budgeted = job(config=WIDE, max_steps=1, memory_budget=AMPLE)
    crowded = choices(alone(peak_of, budgeted)[1])[0][1]
    del others
    assert crowded - choices(alone(peak_of, budgeted)[1])[0][1] == pytest.approx(2.1, abs=0.15)


@pytest.mark.simulator
def test_a_budget_adds_no_wait_for_the_card(job):
    from ..devices.events import syncs

    assert syncs(job(memory_budget=0.5)) == alone(syncs, job())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_trls_trainers(job, on_layout, name):
    from ..post_training import runs

    plain = runs.job_for(job, name, lora=True)
    expected = on_layout("fsdp2", runs.run, plain, name)[0]
    assert_identical(on_layout("fsdp2", runs.run, plain.but(memory_budget=AMPLE), name)[0], expected)


@pytest.mark.slow
def test_batches_that_are_not_the_models_inputs_are_refused(job):
    from ..post_training import runs

    with pytest.raises(ValueError, match=r"memory_budget=0.5 cannot be used.*not the model's inputs.*Drop the option"):
        runs.run(runs.job_for(job, "GRPO", memory_budget=0.5), "GRPO")
