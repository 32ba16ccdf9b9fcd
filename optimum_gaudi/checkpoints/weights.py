"""Between a model's live weights and the files that stock transformers and PEFT read."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..sharding.host_memory import loading_into_files
from ..sharding.layout import Layout
from ..structure import first_names, has_adapters, named_tensors, unique_tensors, unwrapped

Tensors = dict[str, torch.Tensor]
EXTRA_WEIGHTS = "extra_weights.safetensors"


def outline_of(model: nn.Module, layout: Layout) -> Tensors:
    """The model's state dict with no values, one stand-in per tensor so that ties show."""
    tensors = named_tensors(model)
    first = first_names(tensors)
    stand_ins = {
        name: torch.empty(layout.shape(name, tensors[name]), dtype=tensors[name].dtype, device="meta")
        for name in first.values()
    }
    keys = layout.state_keys or model.state_dict()
    return {key: stand_ins[first[key]] for key in keys if key in first}


def adapter_keys(model: nn.Module, outline: Tensors, **options: Any) -> dict[str, dict[str, str]]:
    """For each adapter, the key in PEFT's file of each tensor that it stores unchanged."""
    from peft import get_peft_model_state_dict

    names = {id(stand_in): name for name, stand_in in reversed(outline.items())}
    prefix = "base_model.model." if isinstance(model, PreTrainedModel) else ""
    keys = {}
    for adapter in model.peft_config:
        try:
            with unwrapped(model):
                stored = get_peft_model_state_dict(model, dict(outline), adapter, **options)
        except NotImplementedError:  # it needs the values, as AdaLoRA does to prune, so nothing is stored unchanged
            stored = {}
        keys[adapter] = {prefix + key: names[id(value)] for key, value in stored.items() if id(value) in names}
    return keys


def save_extra_weights(model: nn.Module, layout: Layout, folder: Path, leader: bool) -> None:
    """Trained weights that PEFT's file leaves out or changes, such as a prompt encoder's. Resuming needs them."""
    if not has_adapters(model):
        return
    tensors = unique_tensors(model)
    with ranks.together():
        keys = adapter_keys(model, outline_of(model, layout), save_embedding_layers=False) if leader else {}
    stored = {name for adapter in keys.values() for name in adapter.values()}
    names = ranks.from_rank_zero([name for name, t in tensors.items() if t.requires_grad and name not in stored])
    extra = {name: layout.read(name, tensors[name]).cpu().contiguous() for name in names}
    if extra and leader:
        save_file(extra, folder / EXTRA_WEIGHTS)


def _read_extra_weights(folder: Path) -> Tensors:
    return load_file(folder / EXTRA_WEIGHTS) if (folder / EXTRA_WEIGHTS).exists() else {}


def load_extra_weights(model: nn.Module, layout: Layout, folder: Path) -> None:
    if ranks.from_rank_zero((folder / EXTRA_WEIGHTS).exists()):
        layout.load(model, _read_extra_weights(folder))


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return [path for path in [folder / "model.safetensors"] if path.exists()]


def load_weights(model: nn.Module, layout: Layout, folder: Path) -> None:
    """Rank 0 reads a saved model or adapter, and every rank takes its share."""
    layout.settle(model)
    sources: Tensors = {}
    with ranks.together():
        if ranks.rank() == 0:
            sources = _read(model, layout, folder)
    layout.load(model, sources)


def _read(model: nn.Module, layout: Layout, folder: Path) -> Tensors:
    outline, tensors = outline_of(model, layout), named_tensors(model)
    saved = _read_extra_weights(folder)
    if has_adapters(model):
        for adapter, keys in adapter_keys(model, outline, save_embedding_layers=True).items():
            path = folder / ("" if adapter == "default" else adapter) / "adapter_model.safetensors"
            path = path if path.exists() else folder / "adapter_model.safetensors"
            saved |= {keys[key]: value for key, value in load_file(path).items() if key in keys}
    else:
        for path in weight_files(folder):
            saved |= load_file(path)
        if isinstance(model, PreTrainedModel) and any(key not in outline for key in saved):
            # The file has the keys of the original checkpoint, which transformers renames or fuses on load.
            model_class: Any = next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))
            dtype = max(
                (value.dtype for value in saved.values() if value.is_floating_point()), key=lambda d: d.itemsize
            )
            with loading_into_files():
                saved = model_class.from_pretrained(folder, dtype=dtype).state_dict()
    first = first_names(tensors)
    sources = {first[key]: value for key, value in saved.items() if key in outline}
    for key, stand_in in outline.items():
        value = sources.get(first[key])
        if tensors[key].requires_grad if value is None else value.shape != stand_in.shape:
            found = "no such tensor" if value is None else f"shape {list(value.shape)}"
            raise ValueError(
                f"The model needs '{key}' of shape {list(stand_in.shape)}, and {folder} has {found}. "
                "Build the model as in the run that wrote the checkpoint."
            )
    return sources
