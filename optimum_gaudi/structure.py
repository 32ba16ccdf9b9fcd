"""Finds blocks, ties and adapters from a model's structure, never from its name."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .internals.fsdp import FSDP1_CHILD
from .internals.modules import submodules

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def pretrained_model(model: nn.Module) -> PreTrainedModel | None:
    """The outermost transformers model inside PEFT's or the user's wrappers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def outermost_pretrained(module: nn.Module) -> list[PreTrainedModel]:
    """All of them, for a wrapper that holds several."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(inner for child in module.children() for inner in outermost_pretrained(child)))


def input_embedding(model: PreTrainedModel | None) -> nn.Module | None:
    try:
        return None if model is None else model.get_input_embeddings()
    except NotImplementedError:  # a model with several towers has none of its own
        return None


def find_decoder(model: PreTrainedModel) -> PreTrainedModel | None:
    """The part of a decoder-only model that takes tokens and returns hidden states, or None for another model."""
    causal = model.can_generate() or any(vars(module).get("is_causal") for module in model.modules())
    if not causal or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return None
    embedding = input_embedding(model)
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel) and not part.can_generate()]
    parts = [part for part in parts if any(module is embedding for module in part.modules())]
    if model.config.get_text_config() is not model.config:  # the text decoder would get ready-made masks
        parts = [part for part in parts if part.base_model is part][:1]
    return parts[-1] if parts else None


def text_part(decoder: PreTrainedModel) -> PreTrainedModel:
    """Of what `find_decoder` gives, without the towers of a model that also takes images or sound."""
    return decoder.get_decoder() if decoder.config.get_text_config() is not decoder.config else decoder


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def base_layer(module: nn.Module) -> nn.Module:
    """The original layer under any PEFT tuner layers."""
    while (inner := submodules(module).get("base_layer")) is not None:
        module = inner
    return module


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT added beside an original layer."""
    return {
        module
        for tuner in model.modules()
        if base_layer(tuner) is not tuner
        for name, child in tuner.named_children()
        if name != "base_layer"
        for module in child.modules()
    }


def copied_modules(model: nn.Module) -> set[nn.Module]:
    """PEFT's `modules_to_save`: each adapter's copy of a part of the model, and the original."""
    wrappers = (module for module in model.modules() if "modules_to_save" in submodules(module))
    return {module for wrapper in wrappers for module in wrapper.modules()}


def parameter_adapters(model: nn.Module) -> list[nn.Module]:
    """PEFT's wrappers that add an adapter to a weight, such as a stack of experts, for the length of each call."""
    return [
        module for module in model.modules() if "parameter_name" in vars(module) and base_layer(module) is not module
    ]


def adapts_parameters(module: nn.Module) -> bool:
    return bool(parameter_adapters(module))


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
        not isinstance(module, CONTAINERS)
        and base_layer(module) is module
        and any(weight.ndim != 1 for child in module.children() for weight in child.parameters())
        and not any(isinstance(inner, GradientCheckpointingLayer) for inner in module.modules())
    )


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer under each of its names, as the unwrapped model spells them."""
    pairs = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name.replace(f"{FSDP1_CHILD}.", ""): tensor for name, tensor in pairs}


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """As the unwrapped model spells them."""
    return {module: name.replace(f".{FSDP1_CHILD}", "") for name, module in model.named_modules()}


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Hide FSDP1's wrappers. PEFT matches keys against module names, and before 0.22 found none behind a wrapper."""
    with ExitStack() as stack:
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if FSDP1_CHILD in submodules(child):
                    submodules(parent)[name] = submodules(child)[FSDP1_CHILD]
                    stack.callback(submodules(parent).__setitem__, name, child)
        yield


def first_names(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """Maps every name to the first name of the same tensor. They differ for tied weights."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def unique_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    tensors = named_tensors(model)
    return {name: tensors[name] for name in first_names(tensors).values()}


def replace_tensors(model: nn.Module, replacements: Mapping[str, torch.Tensor]) -> None:
    """Put new tensors, keyed by first name, in place of the old ones. Ties and `requires_grad` stay."""
    tensors = named_tensors(model)
    wrapped = {
        name: nn.Parameter(new, tensors[name].requires_grad) if isinstance(tensors[name], nn.Parameter) else new
        for name, new in replacements.items()
    }
    set_tensors(model, {name: wrapped[first] for name, first in first_names(tensors).items() if first in wrapped})


def restore_ties(model: nn.Module, ties: dict[str, str]) -> None:
    """Tie again what a move between devices pulled apart. `ties` is `first_names` from before the move."""
    tensors = named_tensors(model)
    set_tensors(model, {name: tensors[first] for name, first in ties.items() if tensors[name] is not tensors[first]})


def set_tensors(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Put these very tensors under their names."""
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
