"""A sharded model as the state dict that stock `save_pretrained` expects, without holding it in memory."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from .. import ranks
from ..batching.known import foreign_origin
from ..fp8.stored import stored_modules
from ..fp8.stored_state import widen_state
from ..internals.modules import copy_of_structure
from ..internals.pretrained import keys_not_saved, weight_conversions
from ..internals.zero import is_zero3_parameter
from ..layouts.base import Layout
from ..layouts.pieces import assemble, host_group, local
from ..loading.host_memory import releasing_freed_memory, scratch
from ..overrides import override
from ..structure import first_names, has_adapters, named_tensors, unwrapped
from .background import Action, Snapshots
from .weights import Tensors, adapter_keys, meta_state_dict

FILE_SIZE = "5GB"
IN_MEMORY_BYTES = 1 << 30  # a larger model passes through scratch files
Hold = Callable[[torch.Tensor], torch.Tensor]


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
        if keep and not has_adapters(model):
            widen_state(model, state_dict, hold)
        if keep and isinstance(model, PreTrainedModel) and not has_adapters(model):
            state_dict, options = _for_save_pretrained(model, state_dict, hold)
            stack.enter_context(override(model, "save_pretrained", partial(model.save_pretrained, **options)))
        with unwrapped(model):
            yield state_dict


def can_export_later(model: nn.Module) -> bool:
    """Whether its files depend on nothing but its tensors and configs. Adapters are too small to be worth it."""
    return (
        isinstance(model, PreTrainedModel)
        and type(model).save_pretrained is PreTrainedModel.save_pretrained
        and foreign_origin(model.save_pretrained) is None
        and not any(getattr(model, name, None) for name in ("peft_config", "hf_quantizer", "hf_device_map"))
        and getattr(model.config, "distributed_config", None) is None
        and not stored_modules(model)
    )


def export_later(model: PreTrainedModel, layout: Layout, folder: Path, keep: bool, snapshots: Snapshots) -> Action:
    """Copy what this rank holds. What is returned writes the model's files, and all ranks call it from any thread."""
    layout.reshard(model)
    with unwrapped(model):
        skeleton = copy_of_structure(model)
    skeleton.config = copy.deepcopy(model.config)
    if model.can_generate():
        skeleton.generation_config = copy.deepcopy(model.generation_config)
    hold = scratch(folder).spill
    collect = _copy_weights(model, layout, snapshots, hold if keep else None)

    def write() -> None:
        if state_dict := collect():
            options: dict[str, Any] = {}
            if layout.storage != "whole":  # the same files as a save that blocks
                state_dict, options = _for_save_pretrained(skeleton, state_dict, hold)
            PreTrainedModel.save_pretrained(skeleton, folder, state_dict=state_dict, **options)

    return write


def _copy_weights(model: nn.Module, layout: Layout, snapshots: Snapshots, hold: Hold | None) -> Callable[[], Tensors]:
    """What is returned gives the state dict on the ranks that have a `hold`, and an empty one on the others."""
    tensors = named_tensors(model)
    if layout.storage != "shards" and not any(map(is_zero3_parameter, tensors.values())):
        snapshots.weights = snapshots.tree(model.state_dict(keep_vars=True)) if hold else {}
        return snapshots.weights.copy
    first, keys = first_names(tensors), list(meta_state_dict(model, layout))
    pieces, wholes = {}, {}
    for name in dict.fromkeys(first[key] for key in keys):
        if piece := layout.piece(name):
            values = local(tensors[name])
            pieces[name] = piece, snapshots.tensor(values if piece.owner else values.new_empty(0))
            continue
        whole = layout.gather_full(name, tensors[name])
        if hold:
            wholes[name] = hold(whole.to("cpu", copy=True))
    group = host_group(dist.group.WORLD) if pieces else None

    def collect() -> Tensors:
        values = wholes | (assemble(pieces, group, hold) if group else {})
        wholes.clear()
        return {key: values[first[key]] for key in keys} if hold else {}

    return collect


def _for_save_pretrained(model: PreTrainedModel, state_dict: Tensors, hold: Hold) -> tuple[Tensors, dict[str, Any]]:
    """The tensors to pass, and the options."""
    large = sum(tensor.nbytes for tensor in state_dict.values()) > IN_MEMORY_BYTES
    if large and any(isinstance(conversion, WeightConverter) for conversion in weight_conversions(model) or ()):
        return _unfuse(model, state_dict, hold), {"max_shard_size": FILE_SIZE, "save_original_format": False}
    return state_dict, {"max_shard_size": FILE_SIZE}


def _unfuse(model: PreTrainedModel, state_dict: Tensors, hold: Hold) -> Tensors:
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
