"""Trains a small model on the HPU and on the CPU, and compares the two."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn

from ..devices.hpu_checks import FP32, HPU, agree
from . import bridge

# Changes or wraps the model that is trained on the HPU.
Prepare = Callable[[nn.Sequential], nn.Module]


def small_model() -> nn.Sequential:
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


def _train(model: nn.Module, batch: torch.Tensor) -> list[torch.Tensor]:
    """Learn to copy the input. Returns each step's output, so later ones show the earlier updates."""
    optimizer, mark_step, outputs = torch.optim.SGD(model.parameters(), lr=1.0), bridge.module("core").mark_step, []
    for _ in range(3):
        output = model(batch)
        outputs.append(output.detach().cpu().clone())
        nn.functional.mse_loss(output, batch).backward()
        mark_step()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
    return outputs


def train_like_the_cpu(
    prepare: Prepare, model: nn.Sequential | None = None, tolerance: float = FP32, rank: int = 0, ranks: int = 1
) -> nn.Module:
    """Train a prepared copy on this rank's rows, and compare each step with the CPU's on all rows. Returns the copy."""
    model, batch = model or small_model(), torch.randn(8, 16)
    moved = prepare(deepcopy(model).to(HPU))
    outputs = zip(_train(moved, batch.chunk(ranks)[rank].to(HPU)), _train(model, batch), strict=True)
    for step, (actual, expected) in enumerate(outputs, 1):
        agree(f"output of step {step}", actual, expected.chunk(ranks)[rank], tolerance)
    return moved
