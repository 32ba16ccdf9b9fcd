"""A sharded model as the state dict that stock `save_pretrained` expects, without holding it in memory."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from .. import ranks
from ..internals import keys_not_saved, weight_conversions
from ..layouts.base import Layout
from ..loading.host_memory import releasing_freed_memory, scratch
from ..overrides import override
from ..structure import first_names, has_adapters, named_tensors, unwrapped
from .weights import Tensors, adapter_keys, meta_state_dict

FILE_SIZE = "5GB"
IN_MEMORY_BYTES = 1 << 30  # a larger model passes through scratch files


@contextmanager
def exporting(model: nn.Module, layout: Layout, folder: Path, keep: bool) -> Iterator[Tensors]:
    """All ranks gather, and those that `keep` get the values. Under adapters the base model has none."""
    layout.reshard(model)
    meta_state, tensors = meta_state_dict(model, layout), named_tensors(model)
    first = first_names(tensors)
    wanted = list(meta_state)
    if has_adapters(model):
        with ranks.together("listing adapter weights"):
            stored = adapter_keys(model, meta_state).values() if ranks.rank() == 0 else ()
        trainable = [name for name in meta_state if tensors[name].requires_grad]
        wanted = ranks.broadcast_json(
            "weights to export", [*trainable, *(name for keys in stored for name in keys.values())]
        )
    large = sum(meta_state[key].nbytes for key in wanted) > IN_MEMORY_BYTES
    hold = scratch(folder).spill if large else lambda tensor: tensor
    with ExitStack() as stack:
        stack.enter_context(releasing_freed_memory())
        values = {}
        for name in dict.fromkeys(first[key] for key in wanted):
            whole = layout.gather_full(name, tensors[name])
            if keep:
                values[name] = hold(whole.cpu())
            del whole
        state_dict = {key: values.get(first[key], placeholder) for key, placeholder in meta_state.items()}
        values.clear()
        if keep and isinstance(model, PreTrainedModel) and not has_adapters(model):
            save = partial(model.save_pretrained, max_shard_size=FILE_SIZE)
            if large and any(isinstance(c, WeightConverter) for c in weight_conversions(model) or ()):
                state_dict, save = _unfuse(model, state_dict, hold), partial(save, save_original_format=False)
            stack.enter_context(override(model, "save_pretrained", save))
        with unwrapped(model):
            yield state_dict


def _unfuse(model: PreTrainedModel, state_dict: Tensors, hold: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    """Back to the original checkpoint's tensors one layer at a time; stock would copy all layers at once."""
    ties = model.all_tied_weights_keys.items()
    dropped = {tied for tied, source in ties if state_dict.get(tied) is state_dict.get(source)}
    layers: dict[str, Tensors] = defaultdict(dict)
    for key in state_dict.keys() - dropped - keys_not_saved(model):
        layers[layer[0] if (layer := re.match(r".*?\.\d+\.", key)) else ""][key] = state_dict.pop(key)
    original: Tensors = {}
    for name in sorted(layers):
        original |= {k: hold(v.contiguous()) for k, v in revert_weight_conversion(model, layers.pop(name)).items()}
    return original
