"""Takes over the experts of a mixture, whose weights are stacked, through transformers' experts interface."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Protocol

import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .internals.pretrained import experts_name, is_expert_parallel, set_experts_name

_PREFIX = "gaudi_"  # before the name of the implementation that serves whenever no runner does
_STOCK = ("eager", "auto", "grouped_mm", "batched_mm")
Role = Literal["fp8", "fused"]
_ROLES: tuple[Role, ...] = ("fp8", "fused")  # in the order in which they are asked


class Runner(Protocol):
    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, /) -> torch.Tensor | None:
        """For each token, the weighted sum of its chosen experts' outputs. None leaves this call to the next one."""


class Stack(NamedTuple):
    """One projection of all the experts."""

    weight: torch.Tensor
    bias: torch.Tensor | None


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Those that run one of transformers' own implementations on plain weights."""
    return {
        name: module
        for name, module in model.named_modules()
        if {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()
        and stock_name(module) in _STOCK
        and not is_expert_parallel(module)
        and all(stack.weight.is_floating_point() and stack.weight.element_size() > 1 for stack in stacks(module))
    }


def stock_name(module: nn.Module) -> str:
    return experts_name(module).removeprefix(_PREFIX)


def stack_names(module: nn.Module) -> list[tuple[str, str]]:
    """Of the weight and the bias of the up projection, and of the down projection."""
    return [(name, f"{name}_bias") for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")]


def stacks(module: nn.Module) -> list[Stack]:
    """The up and the down projection, as the module holds them at this moment."""
    return [
        Stack(getattr(module, weight), getattr(module, bias) if module.has_bias else None)
        for weight, bias in stack_names(module)
    ]


def set_runner(module: nn.Module, role: Role, runner: Runner | None) -> None:
    vars(module).setdefault("_runners", {})[role] = runner
    set_experts_name(module, _PREFIX + stock_name(module))


def runner_of(module: nn.Module, role: Role) -> Runner | None:
    return getattr(module, "_runners", {}).get(role)  # a model that only shares the config has none


def _run(
    stock: str, module: nn.Module, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    for role in _ROLES:
        runner = runner_of(module, role)
        if runner is not None and (output := runner(hidden_states, top_k_index, top_k_weights)) is not None:
            return output
    forward = _class_loop(type(module)) if stock == "eager" else ALL_EXPERTS_FUNCTIONS[stock]
    return forward(module, hidden_states, top_k_index, top_k_weights)


def _class_loop(kind: type) -> Callable[..., torch.Tensor]:
    """The `forward` that the class had before transformers gave it the interface."""
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return [loop for forward in forwards if (loop := getattr(forward, "__wrapped__", None))][-1]


for _name in _STOCK:  # on import, so that a pickled model finds them
    ALL_EXPERTS_FUNCTIONS.register(_PREFIX + _name, partial(_run, _name))
