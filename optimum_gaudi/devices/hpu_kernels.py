"""Fits Intel's fused RMSNorm and AdamW to any model and to torch's checkpoints."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from ..forwards import StandIn, replace_forward
from ..internals import run_with_weights, whole_shape
from ..overrides import override


class _FusedNorm(StandIn):
    def __init__(self, module: nn.Module, kernel: Any, eps: float) -> None:
        self.module, self.kernel, self.eps = module, kernel, eps

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        weight = self.module.weight
        if hidden_states.device.type != "hpu" or hidden_states.dtype != weight.dtype:
            return self.original(hidden_states)
        return self.kernel.apply(hidden_states, weight, self.eps)


def fuse_rms_norms(model: nn.Module, kernel: Any) -> int:
    found = {module: eps for module in model.modules() if (eps := _rms_norm_eps(module)) is not None}
    for module, eps in found.items():
        replace_forward(_FusedNorm(module, kernel, eps))
    return len(found)


def _rms_norm_eps(module: nn.Module) -> float | None:
    """The module's epsilon, if it computes exactly `weight * x / sqrt(mean(x**2) + eps)`."""
    weights = dict(module.named_parameters())
    if list(weights) != ["weight"] or any(module.children()) or len(shape := whole_shape(weights["weight"])) != 1:
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2:  # such as a gate
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator)
    # One row is so small that epsilon decides its result.
    inputs = (torch.randn(1, 3, shape[0], generator=generator) + 0.5) * torch.tensor([[1e-4], [1.0], [50.0]])
    output = run_with_weights(module, inputs, weight=weight)
    if output is None or output.shape != inputs.shape:
        return None
    for eps in (value for value in vars(module).values() if isinstance(value, float)):
        if torch.allclose(output, nn.functional.rms_norm(inputs, shape, weight, eps), rtol=1e-5, atol=1e-9):
            return eps
    return None


@cache
def portable_adamw(fused: Any) -> type[torch.optim.Optimizer]:
    class FusedAdamW(fused):
        """Takes torch's parameter groups and reads and writes torch's state.

        Intel's class cannot step an empty group, and counts steps per group where torch counts per parameter.
        """

        param_groups: list[dict[str, Any]]

        def __init__(self, params: list[dict[str, Any]], **settings: object) -> None:
            super().__init__([group for group in params if group["params"]], **settings)
            filled = iter(self.param_groups)
            self.param_groups = [next(filled) if group["params"] else self.defaults | group for group in params]

        def step(self, closure: Callable[[], float] | None = None) -> float | None:
            with override(self, "param_groups", [group for group in self.param_groups if group["params"]]):
                return super().step(closure)

        def state_dict(self) -> dict[str, Any]:
            saved = super().state_dict()
            for group in saved["param_groups"]:
                steps = float(group.pop("step", 0))
                for key in filter(saved["state"].__contains__, group["params"]):
                    saved["state"][key] = saved["state"][key] | {"step": torch.tensor(steps)}
            return saved

        def load_state_dict(self, saved: dict[str, Any]) -> None:
            steps = {key: int(entries["step"]) for key, entries in saved["state"].items()}
            groups = [
                own | group | {"step": max((steps.get(key, 0) for key in group["params"]), default=0)}
                for own, group in zip(self.param_groups, saved["param_groups"], strict=True)
            ]
            state = {key: entries | {"step": 0} for key, entries in saved["state"].items()}
            super().load_state_dict({"state": state, "param_groups": groups})

    return FusedAdamW
