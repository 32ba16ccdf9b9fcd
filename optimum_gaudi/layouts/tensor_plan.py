"""Reads a model's own tensor-parallel plan: which layers are cut, along what, and to what padded size."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import cast

from torch import nn
from transformers import PreTrainedConfig

from ..structure import base_layer, find_blocks, pretrained_model
from ..tensors import round_up

OUTPUTS, INPUTS = 0, 1  # the dimensions of a linear layer's weight
_PAIRED = {"colwise": OUTPUTS, "unit_colwise": OUTPUTS, "rowwise": INPUTS, "unit_rowwise": INPUTS}
_ALONE = {"colwise_gather_output": OUTPUTS, "rowwise_split_input": INPUTS}
_INSIDE = "replicated_with_grad_allreduce"


@dataclass(frozen=True)
class Cut:
    dim: int
    size: int
    padded: int
    alone: bool  # the layer takes and gives whole activations


@dataclass
class TensorPlan:
    cuts: dict[nn.Module, Cut] = field(default_factory=dict)
    inside: list[nn.Module] = field(default_factory=list)  # whole modules that see only this rank's heads


def linear_of(layer: nn.Module) -> nn.Linear:
    """A layer of the plan's cuts, without its adapters."""
    return cast(nn.Linear, base_layer(layer))


def read_plan(model: nn.Module, parts: int) -> TensorPlan:
    """Embeddings, heads and experts are not cut: FSDP shards them, at any size."""
    pretrained = pretrained_model(model) or model
    styles = getattr(pretrained, "tp_plan", None) or {}
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    groups: dict[nn.Module, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in pretrained.named_modules():
        style = styles.get(name) or styles.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))
        if style is not None and module in in_blocks:
            groups[pretrained.get_submodule(name.rpartition(".")[0])][module] = style
    plan = TensorPlan()
    for parent, members in groups.items():
        linear = {layer: style for layer, style in members.items() if isinstance(base_layer(layer), nn.Linear)}
        for layer, style in linear.items():
            if style in _ALONE:
                size = linear_of(layer).weight.shape[_ALONE[style]]
                plan.cuts[layer] = Cut(_ALONE[style], size, round_up(size, parts), alone=True)
        paired = {layer: _PAIRED[style] for layer, style in linear.items() if style in _PAIRED}
        inside = [module for module, style in members.items() if style == _INSIDE]
        if cuts := _cut_together(parent, paired, inside, parts):
            plan.cuts |= cuts
            plan.inside += inside
    if not plan.cuts:
        raise ValueError(
            f"tensor_parallel_size={parts} needs a tensor-parallel plan for the model's linear layers, and "
            f"{type(pretrained).__name__} has none (config.base_model_tp_plan). Use fsdp alone."
        )
    return plan


def _cut_together(
    parent: nn.Module, layers: dict[nn.Module, int], inside: list[nn.Module], parts: int
) -> dict[nn.Module, Cut]:
    """Cut an attention or MLP module into whole units: groups of heads that share a KV head, or single neurons.

    Empty units are added until they divide. A module with weights that the plan does not explain stays whole.
    """
    known = {weight for module in (*layers, *inside) for weight in module.parameters()}
    if set(layers.values()) != {OUTPUTS, INPUTS} or not known.issuperset(parent.parameters()):
        return {}
    sizes = {layer: linear_of(layer).weight.shape[dim] for layer, dim in layers.items()}
    units = min(sizes.values())
    if (head_dim := getattr(parent, "head_dim", None)) is not None:
        units //= head_dim
    elif hasattr(parent, "is_causal"):
        units = cast(PreTrainedConfig, parent.config).num_attention_heads
    if not units or any(size % units for size in sizes.values()):
        return {}
    padded = round_up(units, parts)
    return {layer: Cut(layers[layer], size, size // units * padded, alone=False) for layer, size in sizes.items()}
