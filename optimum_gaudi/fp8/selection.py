"""Decides from a model's structure which layers run in FP8."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..experts import find_experts, stacks
from ..internals.modules import run_with_weights
from ..internals.zero import whole_shape
from ..structure import adapter_modules, base_layer, find_blocks, pretrained_model

_HEAD_ROLES = re.compile(r"(^|[._])(heads?|classifier|score)($|[._])")
_ROUTER_ROLES = re.compile(r"(^|[._])(router|gating)($|[._])")


@dataclass
class Selection:
    layers: dict[str, nn.Linear | Conv1D]
    experts: dict[str, nn.Module]
    left_out: Counter[str]
    values: int  # in the weights that were selected
    share: float

    def describe(self) -> str:
        reasons = ", ".join(f"{number} {reason}" for reason, number in self.left_out.items()) or "none"
        converted = f"{len(self.layers)} layers" + (f" and {len(self.experts)} sets of experts" if self.experts else "")
        return f"{converted} converted, {self.share:.0%} of the matrix weights; left out: {reasons}"


def select_layers(model: nn.Module, excluded: tuple[str, ...] = (), option: str = "fp8") -> Selection:
    adapters = adapter_modules(model)
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in adapters
    }
    mixtures = find_experts(model)
    for pattern in excluded:
        if not any(_matches(name, pattern) for name in (*linears, *mixtures)):
            raise ValueError(
                f"fp8_config exclude_modules: '{pattern}' matches no linear layer. "
                f"Use a name or glob such as '{next(iter(linears), 'layers.0.*')}'."
            )
    body, routers = _body(model, linears), _routers(model)
    layers, left_out = {}, Counter[str]()
    for name, module in linears.items():
        if module not in body:
            left_out["head or outer layer(s)"] += 1
        elif module in routers or _ROUTER_ROLES.search(name):
            left_out["router(s)"] += 1
        elif any(_matches(name, pattern) for pattern in excluded):
            left_out["excluded by fp8_config"] += 1
        elif not _is_plain_product(module):
            left_out["custom or quantized layer(s)"] += 1
        else:
            layers[name] = module
    experts = {name: m for name, m in mixtures.items() if not any(_matches(name, pattern) for pattern in excluded)}
    if len(experts) < len(mixtures):
        left_out["excluded by fp8_config"] += len(mixtures) - len(experts)
    others = {
        weight
        for module in model.modules()
        if module not in adapters and not isinstance(module, nn.Embedding | nn.Linear | Conv1D)
        for weight in module.parameters(recurse=False)
        if sum(size > 1 for size in whole_shape(weight)) >= 2
    }
    if unstacked := others - {weight for module in mixtures.values() for weight in module.parameters()}:
        left_out["other weight(s), such as routers or convolutions"] = len(unstacked)
    converted = {module.weight for module in layers.values()}
    converted |= {stack.weight for module in experts.values() for stack in stacks(module)}
    total = _size(others | {module.weight for module in linears.values()})
    selection = Selection(layers, experts, left_out, _size(converted), _size(converted) / max(total, 1))
    if not converted:
        raise ValueError(
            f"{option}=True found nothing to convert in {type(model).__name__} ({selection.describe()}). FP8 needs "
            f"nn.Linear or Conv1D layers other than heads and routers. Train this model with {option}=False."
        )
    return selection


def _size(weights: Iterable[torch.Tensor]) -> int:
    return sum(whole_shape(weight).numel() for weight in weights)


def _matches(name: str, pattern: str) -> bool:
    """A pattern names the layer or a module around it, from any level down."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _body(model: nn.Module, linears: dict[str, nn.Linear | Conv1D]) -> set[nn.Module]:
    """The modules that are no head."""
    pretrained = pretrained_model(model)
    if pretrained is not None and (blocks := find_blocks(model)):
        return {module for block in blocks for module in block.modules()}
    return {module for name, module in list(linears.items())[:-1] if not _HEAD_ROLES.search(name)}


def _routers(model: nn.Module) -> set[nn.Module]:
    """Layers with one output per expert of a group beside them, or a single gating output."""
    routers: set[nn.Module] = set()
    for parent in model.modules():
        for group in parent.children():
            counts = {whole_shape(w)[0] for w in group.parameters(recurse=False) if len(whole_shape(w)) == 3}
            if isinstance(group, nn.ModuleList | nn.ModuleDict) and len(group) > 1:
                counts.add(len(group))
            if not counts or isinstance(group, nn.Conv1d) or base_layer(parent) is not parent:
                continue
            beside = (module for child in parent.children() if child is not group for module in child.modules())
            routers |= {m for m in beside if isinstance(m, nn.Linear) and m.out_features in counts | {1}}
    return routers


def _is_plain_product(module: nn.Module) -> bool:
    """Whether the layer computes `x @ W.T + b` and nothing else. A subclass is tried on small values."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        return False
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):  # its owner never calls it
        return False
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    values = torch.linspace(-30, 50, 23, device="cpu")
    inputs, matrix, bias = values[:5].view(1, 5), values[5:20].view(3, 5), values[20:]
    output = None if any(module.children()) else run_with_weights(module, inputs, weight=matrix, bias=bias)
    return output is not None and output.shape == (1, 3) and torch.allclose(output, inputs @ matrix.T + bias)
