"""TRL's other trainers, mixed by hand. They generate, or read a teacher's head, in ways of their own."""

import os
import tempfile

import pytest
import torch

from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainer, GaudiTrainerMixin

from ..support.runs import DEFAULTS
from ..trainer import compare
from .runs import BATCH, assert_same, classes, first_token, rows, run, tokenizer, trl
from .test_roll_outs import with_places


def mixed_by_hand(job, name, teacher_job, stock=False):
    size = BATCH // int(os.environ.get("WORLD_SIZE", 1))
    settings = DEFAULTS | {"per_device_train_batch_size": size, "bf16": False, "max_completion_length": 6, "top_k": 1}
    settings |= {"use_cpu": True} if stock else {"torch_compile": False}
    config = getattr(trl, f"{name}Config")
    if not stock:
        globals()["Mixed"] = config = type("Mixed", (GaudiArgumentsMixin, config), {"__module__": __name__})
    args = config(tempfile.mkdtemp(), **settings | job.args)
    given = {"reward_funcs": first_token} if name == "RLOO" else {"teacher_model": teacher_job.model(stock)}
    kind, model = compare.mixed(getattr(trl, f"{name}Trainer"), stock), job.model(stock)
    trainer = kind(model, args=args, train_dataset=rows("GRPO"), processing_class=tokenizer(), **given)
    tokenize = trainer._tokenize_prompts
    trainer._tokenize_prompts = lambda prompts: with_places(tokenize, prompts)
    torch.manual_seed(0)
    return compare.outcome(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name", "more"),
    [
        *((layout, name, {}) for layout in ("fsdp1", "fsdp2", "zero3") for name in ("RLOO", "Distillation")),
        ("zero3", "RLOO", {"ds3_gather_for_generation": False}),
    ],
)
def test_they_learn_as_in_one_process(job, on_layout, layout, name, more):
    if not hasattr(trl, f"{name}Trainer"):
        pytest.skip(f"TRL {trl.__version__} has no {name}Trainer")
    planned, teacher = job("untied", **more, **{"num_generations": 2} if name == "RLOO" else {}), job("qwen3")
    expected = compare.one_process(mixed_by_hand, planned, name, teacher)
    assert_same(on_layout(layout, mixed_by_hand, planned, name, teacher), expected)


def with_own_loss(job, stock=False):
    class Own(classes("DPO", stock)[0]):
        def compute_loss(self, *positional, **keywords):
            return 2 * super().compute_loss(*positional, **keywords)

    return run(job, "DPO", stock, trainer_class=Own)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("layout", ["fsdp1", "zero3"])
def test_a_subclass_with_its_own_loss(job, on_layout, layout, lora):
    planned = job("untied", lora)
    expected = compare.one_process(with_own_loss, planned)
    assert_same(on_layout(layout, with_own_loss, planned), expected, ignored=["accuracies"])


@pytest.mark.host
@pytest.mark.parametrize("ours", [GaudiTrainerMixin, GaudiTrainer])
def test_a_script_keeps_its_overrides_on_either_side_of_the_mixin(ours):
    class Below(trl.DPOTrainer):
        def log(self, *_): ...

    class Above(ours, Below):
        def _prepare_dataset(self, *_): ...

    class Later(Above): ...

    assert Later._prepare_dataset is vars(Above)["_prepare_dataset"]
    assert Later._precompute_ref_logps is not Below._precompute_ref_logps
    assert Later.__mro__.index(GaudiTrainerMixin) < Later.__mro__.index(Below)
