"""Translates the state dict of a model that stores weights in FP8 from and to that of the plain model."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ..structure import has_adapters, module_names, outermost_pretrained
from .stored import BYTES, SCALE, Record, as_codes, carried_as, is_whole, quantize, stored_modules, widen

Hold = Callable[[torch.Tensor], torch.Tensor]  # puts a tensor from the host where it is to be kept


def translate_state_dicts(model: nn.Module) -> None:
    """In its own `state_dict` and `load_state_dict`, from now on."""
    for part in {model, *outermost_pretrained(model)}:
        if has_adapters(part) or not has_adapters(model):  # a base under a learned prompt is never saved
            part.register_state_dict_post_hook(_widen_unless_adapted)
        part.register_load_state_dict_pre_hook(_quantize_for_loading)


def _stored_keys(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Record]]:
    """Each stored weight's key in the plain model's state dict, with its module, its name there, and its record."""
    names = module_names(model)
    for module, record in stored_modules(model).items():
        yield from ((f"{names[module]}.{name}", module, name, record) for name in record.shapes)


def widen_state(model: nn.Module, state: dict[str, torch.Tensor], hold: Hold, prefix: str = "") -> None:
    """Put the weights that they stand for in place of whole tensors of bytes."""
    for key, module, name, record in _stored_keys(model):
        if (stored := state.pop(prefix + key + BYTES, None)) is not None:
            codes = as_codes(stored.cpu(), record.shapes[name])
            state[prefix + key] = hold(widen(codes, module.get_buffer(name + SCALE).cpu()))


def _widen_unless_adapted(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: object) -> None:
    """PEFT asks for the whole state dict to save its adapter, and the widened base might not fit in memory."""
    if not has_adapters(model) and all(map(is_whole, stored_modules(model))):
        widen_state(model, state, lambda weight: weight, prefix)


def _quantize_for_loading(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """`load_state_dict` takes the plain model's weights, and rounds them."""
    for key, module, name, record in _stored_keys(model):
        if prefix + key in state and is_whole(module):
            stored, scale = quantize(state.pop(prefix + key), record.limit)
            state[prefix + key + BYTES] = stored
            module.get_buffer(name + SCALE).copy_(scale)


def quantized_state(model: nn.Module, state: Mapping[str, torch.Tensor], hold: Hold) -> dict[str, torch.Tensor]:
    """The bytes and scales, as the model carries them, for those of its stored weights that `state` has."""
    found = {}
    for key, module, name, record in _stored_keys(model):
        if key in state:
            stored, found[key + SCALE] = quantize(state[key], record.limit)
            found[key + BYTES] = carried_as(hold(stored), getattr(module, name + BYTES).dtype)
    return found
