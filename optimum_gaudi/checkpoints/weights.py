"""Between a model's live weights and the files that stock transformers and PEFT read."""

import json
from pathlib import Path
from typing import Literal, cast

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from .. import ranks
from ..fp8.stored_state import quantized_state
from ..layouts.base import Layout
from ..loading.host_memory import loading_into_files, scratch
from ..structure import first_names, has_adapters, named_tensors, unique_tensors, unwrapped

Tensors = dict[str, torch.Tensor]
EXTRA_WEIGHTS = "extra_weights.safetensors"


def meta_state_dict(model: nn.Module, layout: Layout) -> Tensors:
    """The model's state dict with no values, one placeholder per tensor so that ties show."""
    tensors = named_tensors(model)
    first = first_names(tensors)
    placeholders = {
        name: torch.empty(layout.full_shape(name, tensors[name]), dtype=tensors[name].dtype, device="meta")
        for name in first.values()
    }
    keys = layout.state_keys or model.state_dict()
    return {key: placeholders[first[key]] for key in keys if key in first}


def adapter_keys(
    model: nn.Module, meta_state: Tensors, embeddings: bool | Literal["auto"] = "auto"
) -> dict[str, dict[str, str]]:
    """For each adapter, the key in PEFT's file of each tensor that it stores unchanged."""
    from peft import get_peft_model_state_dict

    names = {id(placeholder): name for name, placeholder in reversed(meta_state.items())}
    prefix = "base_model.model." if isinstance(model, PreTrainedModel) else ""
    keys = {}
    for adapter in getattr(model, "peft_config", ()):
        try:
            with unwrapped(model):
                stored = get_peft_model_state_dict(model, dict(meta_state), adapter, save_embedding_layers=embeddings)
        except NotImplementedError:  # it needs the values, as AdaLoRA does to prune, so nothing is stored unchanged
            stored = {}
        keys[adapter] = {prefix + key: names[id(value)] for key, value in stored.items() if id(value) in names}
    return keys


def save_extra_weights(model: nn.Module, layout: Layout, folder: Path, leader: bool) -> None:
    """Trained weights that PEFT's file leaves out or changes, such as a prompt encoder's. Resuming needs them."""
    if not has_adapters(model):
        return
    tensors = unique_tensors(model)
    with ranks.together("listing adapter weights"):
        keys = adapter_keys(model, meta_state_dict(model, layout), embeddings=False) if leader else {}
    stored = {name for adapter in keys.values() for name in adapter.values()}
    names = ranks.broadcast_json(
        "extra weights", [name for name, t in tensors.items() if t.requires_grad and name not in stored]
    )
    extra = {name: layout.gather_full(name, tensors[name]).cpu().contiguous() for name in names}
    if extra and leader:
        save_file(extra, folder / EXTRA_WEIGHTS)


def _read_extra_weights(folder: Path) -> Tensors:
    return load_file(folder / EXTRA_WEIGHTS) if (folder / EXTRA_WEIGHTS).exists() else {}


def load_extra_weights(model: nn.Module, layout: Layout, folder: Path) -> None:
    if ranks.broadcast_json("looking for extra weights", (folder / EXTRA_WEIGHTS).exists()):
        layout.load_from_rank_zero(model, _read_extra_weights(folder))


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return [path for path in [folder / "model.safetensors"] if path.exists()]


def load_weights(model: nn.Module, layout: Layout, folder: Path) -> None:
    """Rank 0 reads a saved model or adapter, and every rank takes its share."""
    layout.reshard(model)
    sources: Tensors = {}
    with ranks.together("reading weights"):
        if ranks.rank() == 0:
            sources = _read(model, layout, folder)
    layout.load_from_rank_zero(model, sources)


def _adapter_file(model: nn.Module, adapter: str, folder: Path) -> Path:
    """PEFT puts the default adapter at the top and each other one in a folder. transformers saves the active one."""
    own, top = folder / adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors"
    names = list(getattr(model, "peft_config", ()))
    at_top = (
        model.active_adapters() if isinstance(model, PreTrainedModel) else names if len(names) == 1 else ["default"]
    )
    return top if adapter in at_top and not own.exists() else own


def _read(model: nn.Module, layout: Layout, folder: Path) -> Tensors:
    meta_state, tensors = meta_state_dict(model, layout), named_tensors(model)
    saved = _read_extra_weights(folder)
    if has_adapters(model):
        for adapter, keys in adapter_keys(model, meta_state, embeddings=True).items():
            if (path := _adapter_file(model, adapter, folder)).exists():
                saved |= {keys[key]: value for key, value in load_file(path).items() if key in keys}
    else:
        for path in weight_files(folder):
            saved |= load_file(path)
        if isinstance(model, PreTrainedModel) and any(key not in meta_state for key in saved):
            # The file has the keys of the original checkpoint, which transformers renames or fuses on load.
            model_class = next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))
            dtype = max((t.dtype for t in saved.values() if t.is_floating_point()), key=lambda dtype: dtype.itemsize)
            with loading_into_files():
                saved = cast(type[PreTrainedModel], model_class).from_pretrained(folder, dtype=dtype).state_dict()
    first = first_names(tensors)
    sources = {first[key]: value for key, value in saved.items() if key in meta_state}
    for key, placeholder in meta_state.items():
        value = sources.get(first[key])
        missing = value is None and tensors[key].requires_grad
        if missing or (value is not None and value.shape != placeholder.shape):
            found = "no such tensor" if value is None else f"shape {list(value.shape)}"
            raise ValueError(
                f"The model needs '{key}' of shape {list(placeholder.shape)}, and {folder} has {found}. "
                "Build the model as in the run that wrote the checkpoint."
            )
    return sources | quantized_state(model, saved, scratch().spill)
