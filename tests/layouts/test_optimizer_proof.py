"""Optimizers that users write: which of them a layout takes, and that those train and resume as in one process."""

import random

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.optim import Optimizer

from optimum_gaudi.layouts.optimizers import require_elementwise

from ..support.runs import assert_same_files, oracle, train

FLAT = ("FSDP1", "ZeRO-2", "ZeRO-3")


class Plain(Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def direction(self, weight, state):
        return weight.grad

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.sub_(self.direction(weight, self.state[weight]), alpha=group["lr"])


class History(Plain):
    """Keeps a list of tensors and a float for each weight."""

    def direction(self, weight, state):
        state["recent"] = [*state.get("recent", [])[-1:], weight.grad.clone()]
        state["scale"] = 0.9 * state.get("scale", 1.0)
        return state["scale"] * sum(state["recent"])


class Anchored(Plain):
    """Makes its state in the constructor, from the weights."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["start"] = weight.detach().clone()

    def direction(self, weight, state):
        return weight.grad + weight - state["start"]


class OwnTable(Plain):
    """Keeps its momentum in an attribute, which no checkpoint holds."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.momentum = {id(p): torch.zeros_like(p) for group in self.param_groups for p in group["params"]}

    def direction(self, weight, state):
        return self.momentum[id(weight)].mul_(0.9).add_(weight.grad)


class Counting(Plain):
    """Counts its steps outside any weight's state."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        super().step()

    def direction(self, weight, state):
        return weight.grad * (1 / self.calls + 1 / self.state["total"])

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]


class Wrapper(Optimizer):
    def __init__(self, params):
        self.inner = torch.optim.Adam(params)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


class Normalized(Plain):
    def direction(self, weight, state):
        # On `hpu`, torch gives `Tensor.norm` to an older op that fails on a DTensor, so that form is refused.
        return weight.grad / (torch.linalg.vector_norm(weight.grad) + 1)


class DecaysMatrices(Plain):
    def direction(self, weight, state):
        return weight.grad + (weight if weight.ndim > 1 else 0)


class Flattening(Plain):
    def direction(self, weight, state):
        state["sum"] = state.get("sum", 0) + torch.cat([weight.grad.flatten()] * 2)
        return weight.grad


class Noisy(Plain):
    def direction(self, weight, state):
        return weight.grad + torch.randn_like(weight) + random.random() + np.random.rand()


class Idle(Plain):
    def step(self, closure=None):
        pass


class NeedsClosure(Plain):
    def step(self, closure):
        pass


class Swapping(Plain):
    def eval(self):
        pass


class NormalizedAdamW(torch.optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        super().step()


def built(kind):
    return kind([{"params": [nn.Parameter(torch.ones(size))]} for size in (6, 4, ())])


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        (Plain, FLAT),
        (History, FLAT),
        (Wrapper, FLAT),
        (torch.optim.RAdam, FLAT),
        (Anchored, ["FSDP1"]),
        (OwnTable, ["FSDP1"]),
        (Counting, ["FSDP1"]),
        (Swapping, ["FSDP1"]),
    ],
)
def test_an_element_wise_optimizer_is_taken(kind, layouts):
    for layout in layouts:
        require_elementwise(built(kind), layout)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "layout", "reason"),
    [
        (Normalized, "FSDP1", "updates a piece of a weight otherwise"),
        (NormalizedAdamW, "FSDP1", "updates a piece of a weight otherwise"),
        (DecaysMatrices, "ZeRO-1", "updates a piece of a weight otherwise"),
        (hf.Adafactor, "ZeRO-3", "updates a piece of a weight otherwise"),
        (Counting, "ZeRO-2", "updates a piece of a weight otherwise"),  # ZeRO calls `step` once for each group
        (Anchored, "ZeRO-2", "fails on the pieces"),
        (Flattening, "FSDP1", "checkpoints cannot put together"),
        (Idle, "FSDP1", "does not update the weights"),
        (NeedsClosure, "FSDP1", "cannot be tried out"),
        (Swapping, "ZeRO-2", "other weights for evaluation"),
    ],
)
def test_any_other_is_refused(kind, layout, reason):
    with pytest.raises(ValueError, match=rf"\.{kind.__name__} does not go with \w+ \({layout}\): .*{reason}.* DDP"):
        require_elementwise(built(kind), layout)


@pytest.mark.host
def test_the_trial_leaves_no_trace():
    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    optimizer, noisy, hooked = built(History), built(Noisy), []
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.0)
    optimizer.register_step_post_hook(lambda *_: hooked.append(True))
    weights = [group["params"][0] for group in optimizer.param_groups]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    hf.set_seed(0)
    expected = draw()
    hf.set_seed(0)
    require_elementwise(optimizer, "FSDP1")
    with pytest.raises(ValueError, match="otherwise"):
        require_elementwise(noisy, "FSDP1")
    assert draw() == expected
    assert not optimizer.state and not hooked and optimizer.param_groups[0]["lr"] == 0
    assert all((weight == 1).all() and (weight.grad == 1).all() for weight in weights)


def _train_with(job, kind, **keywords):
    return train(job, optimizer_cls_and_kwargs=(kind, {}), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, layout) for kind in (History, Anchored, Counting) for layout in ("fsdp1", "fsdp2")),
        (History, "tp"),
        (History, "zero2"),
        (Normalized, "fsdp2"),  # its norm spans the ranks
    ],
)
def test_it_trains_and_resumes(job, on_layout, tmp_path, kind, layout):
    if kind is Normalized and torch.__version__ < "2.13":
        pytest.skip("on torch 2.9 its update of a DTensor differs from the whole weight's, so it is refused")
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    oracle(job().saving(stock), save=stock, optimizer_cls_and_kwargs=(kind, {}))
    on_layout(layout, _train_with, job().saving(ours), kind, save=ours)
    assert_same_files(ours, stock, tolerance=1e-5)
    for start in (ours,) if layout == "zero2" else (ours, stock):
        on_layout(layout, _train_with, job(), kind, resume=str(start / "checkpoint-2"), save=tmp_path / "resumed")
        assert_same_files(tmp_path / "resumed", ours, tolerance=0 if start is ours else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_state_in_an_attribute(job, on_layout, tmp_path, layout):
    oracle(job(), save=tmp_path / "stock", optimizer_cls_and_kwargs=(OwnTable, {}))
    on_layout(layout, _train_with, job(), OwnTable, save=tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "stock", tolerance=1e-5)


def _train_twice(job):
    trainer = job.trainer(optimizer_cls_and_kwargs=(History, {}))
    trainer.train()
    trainer.train()
    return trainer.state.global_step


@pytest.mark.slow
def test_a_second_run_keeps_the_optimizer(job, on_layout):
    assert on_layout("fsdp1", _train_twice, job()) == [4, 4]


def _refused_under_tensor_parallelism(job):
    with pytest.raises(ValueError, match=r"Normalized does not go with fsdp \(FSDP2\)"):
        _train_with(job, Normalized)


@pytest.mark.slow
def test_a_norm_is_refused_under_tensor_parallelism(job, on_layout):
    on_layout("tp", _refused_under_tensor_parallelism, job())


@pytest.mark.slow
@pytest.mark.host
@pytest.mark.parametrize(("optim", "lora"), [("ademamix", False), ("adafactor", True)])
def test_fsdp1_resumes_stocks_checkpoint_and_its_own(job, on_layout, tmp_path, optim, lora):
    """AdEMAMix stacks two moments in one tensor. Adapters stay whole, so any optimizer will do for them."""
    run, stock, ours = job(lora=lora, optim=optim), tmp_path / "stock", tmp_path / "ours"
    oracle(run.saving(stock), save=stock)
    on_layout("fsdp1", train, run.saving(ours))
    for start in (stock, ours):
        on_layout("fsdp1", train, run, resume=str(start / "checkpoint-2"), save=tmp_path / "resumed")
        assert_same_files(tmp_path / "resumed", stock, run.weights_file)
