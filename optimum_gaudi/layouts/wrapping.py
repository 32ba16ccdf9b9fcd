"""Chooses FSDP's units: the modules whose weights are gathered and freed together."""

from collections import Counter
from typing import TypedDict

from torch import nn

from ..settings.fsdp import FsdpOptions
from ..structure import find_blocks
from .paths import optional_parts


class FsdpArguments(TypedDict):
    fsdp: bool
    fsdp_config: dict[str, object]


def get_fsdp_training_args(model: nn.Module) -> FsdpArguments:
    """The `fsdp` and `fsdp_config` keyword arguments for `model`, with the blocks to wrap found from it.

    Use it as in `GaudiTrainingArguments("out", **get_fsdp_training_args(model))`.
    """
    config: dict[str, object] = {"cpu_ram_efficient_loading": True}
    if names := _block_names(model):
        config["transformer_layer_cls_to_wrap"] = names
    return {"fsdp": True, "fsdp_config": config}


def find_units(model: nn.Module, options: FsdpOptions) -> list[nn.Module]:
    """Inner units come first. What is in no unit belongs to the model itself, the root."""
    if options.wrap_policy == "NO_WRAP":
        return []
    if options.wrap_policy == "SIZE_BASED_WRAP":
        units = _always_run(model, _by_size(model, options.min_num_params)[0])
    elif options.wrap_classes:
        units = _by_class(model, options.wrap_classes)
    else:
        units = _always_run(model, find_blocks(model))
    # A reversible layer runs its parts again outside its forward, where only the root's weights are gathered.
    units = [unit for unit in units if not any(name.startswith("backward") for name in dir(type(unit)))]
    # A tied weight must belong to one unit, so a module that shares one with the outside stays with the root.
    uses = _uses(model)
    return [unit for unit in units if unit is not model and all(uses[w] == n for w, n in _uses(unit).items())]


def _always_run(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """A rank that skipped a unit would leave the others waiting to gather it."""
    optional = {module for part in optional_parts(model) for module in part.modules()}
    return [unit for unit in units if unit not in optional]


def _block_names(model: nn.Module) -> list[str]:
    return sorted({type(block).__name__ for block in _always_run(model, find_blocks(model))})


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for inner in module.modules() for weight in inner.parameters(recurse=False))


def _by_class(model: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    present = {type(module).__name__ for module in model.modules()}
    names = tuple(name if name in present else name.removeprefix("Gaudi") for name in names)  # optimum-habana's forks
    if missing := [name for name in names if name not in present]:
        raise ValueError(
            f"fsdp_config transformer_layer_cls_to_wrap: the model has no {', '.join(missing)}. "
            f"Remove the setting to wrap the blocks found in the model: {', '.join(_block_names(model)) or 'none'}."
        )
    return [module for module in reversed(list(model.modules())) if type(module).__name__ in names]


def _by_size(module: nn.Module, minimum: int) -> tuple[list[nn.Module], int]:
    """The units under `module`, and the number of weights that they leave over."""
    units: list[nn.Module] = []
    size = sum(weight.numel() for weight in module.parameters(recurse=False))
    for child in module.children():
        inner, rest = _by_size(child, minimum)
        units, size = units + inner, size + rest
    if size >= minimum and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterDict):
        return [*units, module], 0
    return units, size
