"""FSDP1 puts views of one flat tensor in the places of a unit's weights, and only while the root's forward runs."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from ..fp8.stored import record_of
from ..internals.modules import intercept_calls, own_parameters
from ..structure import base_layer
from .quantized import packed_layers

Method = Callable[..., object]


def note_use(unit: nn.Module, weights: dict[str, nn.Parameter], used: set[str]) -> None:
    """Add to `used` the names of the unit's `weights` that get a gradient. The flat one has zeros for the others."""
    names = {weight: name for name, weight in weights.items()}
    places = [(names[w], m, key) for m in unit.modules() for key, w in m.named_parameters(recurse=False) if w in names]

    def note(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            used.add(name)

    def watch(*_: object) -> None:
        for name, owner, key in places:
            if (view := getattr(owner, key)).grad_fn is not None:
                view.register_hook(partial(note, name))

    unit.register_forward_pre_hook(watch)
    for name, weight in weights.items():
        if weight.requires_grad:
            weight.register_hook(partial(_refuse_gradient_of_piece, name))


def _refuse_gradient_of_piece(name: str, gradient: torch.Tensor) -> NoReturn:
    raise ValueError(
        f"The loss reads '{name}' outside the forward of its block, where FSDP1 holds only a flat piece of it. "
        "Compute that term inside the block, use weight_decay for a penalty, or train without fsdp (DDP)."
    )


def lend_parameters(model: nn.Module) -> None:
    """PEFT's adapters on fused experts, and 4-bit layers, replace their weight. FSDP1 must get its own view back."""
    packed, modules = set(packed_layers(model)), set(model.modules())
    inner = {module.base_layer for module in modules if base_layer(module) is not module}
    for layer in modules:
        if record_of(base_layer(layer)):  # FP8 weights come with a Parameter for each call
            continue
        if "parameter_name" in vars(layer) or (base_layer(layer) in packed and layer not in inner):
            key = vars(layer).get("parameter_name", "weight")
            intercept_calls(layer, partial(_with_parameter, base_layer(layer), key))


def _with_parameter(owner: nn.Module, key: str, call: Method, /, *positional: object, **keywords: object) -> object:
    view = getattr(owner, key)
    if view.requires_grad:
        return call(*positional, **keywords)
    setattr(owner, key, nn.Parameter(view.data, requires_grad=False))
    try:
        return call(*positional, **keywords)
    finally:
        own_parameters(owner)[key] = view


def route_through_root(model: nn.Module, root: FullyShardedDataParallel, root_layers: list[nn.Module]) -> None:
    """Scripts call `trainer.model` and its `generate`, and only the wrapper gathers the weights."""
    intercept_calls(model, partial(_call, root))
    if generate := getattr(model, "generate", None):
        vars(model)["generate"] = partial(_inside_forward, root, generate)
    for layer in root_layers:
        layer.register_forward_pre_hook(partial(_refuse_outside_root, root), prepend=True)


def _is_idle(root: FullyShardedDataParallel) -> bool:
    return root.training_state.name == "IDLE"


def _call(root: FullyShardedDataParallel, call: Method, /, *positional: object, **keywords: object) -> object:
    if callable(instead := keywords.get("gaudi_instead_of_forward")):
        return instead()
    return (root if _is_idle(root) else call)(*positional, **keywords)


def _inside_forward(
    root: FullyShardedDataParallel, method: Method, /, *positional: object, **keywords: object
) -> object:
    """`summon_full_params` would give the root's weights another dtype than they have in a forward pass."""
    if not _is_idle(root):
        return method(*positional, **keywords)
    outcome: list[object] = []

    def run() -> None:
        try:  # the wrapper's forward must run to its end
            outcome.append(method(*positional, **keywords))
        except Exception as error:
            outcome.append(error)

    with torch.no_grad():
        root(gaudi_instead_of_forward=run)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _refuse_outside_root(root: FullyShardedDataParallel, layer: nn.Module, inputs: object) -> None:
    if _is_idle(root) and all(isinstance(weight, nn.Parameter) for weight in layer.parameters(recurse=False)):
        raise ValueError(
            f"This {type(layer).__name__} was called outside the model's forward, where FSDP1 holds only a flat "
            'piece of its weights. Call the whole model, or use FSDP2: fsdp_config={"version": 2}.'
        )
