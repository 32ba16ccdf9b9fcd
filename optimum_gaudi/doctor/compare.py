"""How the trials compare a result from the HPU with the CPU's."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import nn

from . import bridge

HPU = torch.device("hpu")
# Changes or wraps the model that is trained on the HPU.
Prepare = Callable[[nn.Sequential], nn.Module]

# Allowed error, as a share of the expected tensor's norm: above each format's rounding, below a wrong formula.
FP32, BF16, FP8 = 5e-3, 3e-2, 0.2


def expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def agree(what: str, actual: torch.Tensor | None, expected: torch.Tensor | None, tolerance: float = FP32) -> None:
    if actual is None or expected is None:  # as a gradient may be
        raise AssertionError(f"there is no {what}")
    expect(actual.shape == expected.shape, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).norm() / expected.norm())
    expect(error <= tolerance, f"{what} is off by {error:.1%}; {tolerance:.1%} is allowed")


def agree_in_training(
    on_hpu: Callable[..., torch.Tensor],
    on_cpu: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    dtype: torch.dtype = torch.float32,
    tolerance: float | None = None,
) -> None:
    """Compare two functions' outputs and, unless gradients are off, their inputs' gradients."""
    backward, tolerance = torch.is_grad_enabled(), tolerance or (BF16 if dtype == torch.bfloat16 else FP32)
    moved = [tensor.to(HPU, dtype).requires_grad_(backward) for tensor in inputs]
    plain = [tensor.to(dtype).float().clone().requires_grad_(backward) for tensor in inputs]
    actual, expected = on_hpu(*moved), on_cpu(*plain)
    agree("output", actual, expected, tolerance)
    if backward:
        upstream = torch.randn_like(expected)
        actual.backward(upstream.to(HPU, actual.dtype))
        expected.backward(upstream)
        for index, (ours, theirs) in enumerate(zip(moved, plain, strict=True)):
            agree(f"gradient of input {index}", ours.grad, theirs.grad, tolerance)


def small_model() -> nn.Sequential:
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: torch.Tensor) -> torch.Tensor:
    """Learn to copy the input. Returns each step's output, so later ones show the earlier updates."""
    mark_step, outputs = bridge.module("core").mark_step, []
    for batch in batches:
        output = model(batch)
        outputs.append(output.detach().cpu().clone())
        nn.functional.mse_loss(output, batch).backward()
        mark_step()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
    return torch.stack(outputs)


def train_like_the_cpu(prepare: Prepare, model: nn.Sequential | None = None, tolerance: float = FP32) -> None:
    """Train a model on the CPU and a prepared copy on the HPU, and compare each step."""
    model, batches = model or small_model(), torch.randn(8, 16).repeat(3, 1, 1)
    moved = prepare(deepcopy(model).to(HPU))
    actual = train(moved, torch.optim.SGD(moved.parameters(), lr=1.0), batches.to(HPU))
    expected = train(model, torch.optim.SGD(model.parameters(), lr=1.0), batches)
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True), 1):
        agree(f"output of step {step}", ours, theirs, tolerance)
