"""Finds blocks, ties and adapters from a model's structure, never from its name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_FSDP1_CHILD = "_fsdp_wrapped_module"


def pretrained_model(model: nn.Module) -> PreTrainedModel | None:
    """The outermost transformers model inside PEFT's or the user's wrappers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def base_layer(module: nn.Module) -> nn.Module:
    """The original layer under any PEFT tuner layers."""
    while "base_layer" in module._modules:
        module = module.base_layer
    return module


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT added beside an original layer."""
    return {
        module
        for tuner in model.modules()
        if "base_layer" in tuner._modules
        for name, child in tuner.named_children()
        if name != "base_layer"
        for module in child.modules()
    }


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated units of a model, such as its decoder layers, in order. None contains another."""
    return list(dict.fromkeys(_blocks_under(model)))


def _blocks_under(parent: nn.Module) -> Iterator[nn.Module]:
    siblings = [type(child) for child in parent.children()]
    for child in parent.children():
        repeated = isinstance(parent, nn.ModuleList) or (
            isinstance(parent, nn.Sequential) and siblings.count(type(child)) > 1
        )
        if isinstance(child, GradientCheckpointingLayer) or (repeated and _is_unit(child)):
            yield child
        else:
            yield from _blocks_under(child)


def _is_unit(module: nn.Module) -> bool:
    return (
        not isinstance(module, _CONTAINERS)
        and base_layer(module) is module
        and any(weight.ndim != 1 for child in module.children() for weight in child.parameters())
        and not any(isinstance(inner, GradientCheckpointingLayer) for inner in module.modules())
    )


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer under each of its names, as the unwrapped model spells them."""
    pairs = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name.replace(f"{_FSDP1_CHILD}.", ""): tensor for name, tensor in pairs}


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Hide FSDP1's wrappers. PEFT matches keys against module names, and before 0.22 found none behind a wrapper."""
    with ExitStack() as stack:
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if _FSDP1_CHILD in child._modules:
                    parent._modules[name] = child._modules[_FSDP1_CHILD]
                    stack.callback(parent._modules.__setitem__, name, child)
        yield


def first_names(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """Maps every name to the first name of the same tensor. They differ for tied weights."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def unique_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    tensors = named_tensors(model)
    return {name: tensors[name] for name in first_names(tensors).values()}


def replace_tensors(model: nn.Module, replacements: dict[str, torch.Tensor]) -> None:
    """Put new tensors, keyed by first name, in place of the old ones. Ties and `requires_grad` stay."""
    tensors = named_tensors(model)
    wrapped = {
        name: nn.Parameter(new, tensors[name].requires_grad) if isinstance(tensors[name], nn.Parameter) else new
        for name, new in replacements.items()
    }
    set_tensors(model, {name: wrapped[first] for name, first in first_names(tensors).items() if first in wrapped})


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """ZeRO-3 empties its parameters and keeps their shape aside."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def restore_ties(model: nn.Module, ties: dict[str, str]) -> None:
    """Tie again what a move between devices pulled apart. `ties` is `first_names` from before the move."""
    tensors = named_tensors(model)
    set_tensors(model, {name: tensors[first] for name, first in ties.items() if tensors[name] is not tensors[first]})


def run_with_weights(module: nn.Module, inputs: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor | None:
    """What a leaf module's class computes from these weights, or None if it cannot. The module is not touched."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | weights)
    try:
        output = type(module).forward(twin, inputs)
    except Exception:
        return None
    return output if isinstance(output, torch.Tensor) else None


def replace_forward(module: nn.Module, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Route one layer through `stand_in`. As a bound method, which lets compiled blocks share one graph."""
    module._stand_in = stand_in
    module.forward = MethodType(_call_stand_in, module)


def _call_stand_in(module: nn.Module, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
    return module._stand_in(*inputs, *named.values())


_call_stand_in.__name__ = "forward"  # a pickled method is looked up by name, so a loaded model gets the class's own


def set_tensors(model: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """Put these very tensors under their names."""
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
