"""Rank 0's model is the truth: the other ranks check their skeleton against it and receive its values."""

import json
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from transformers.utils.logging import tqdm

from .. import ranks
from ..internals.pretrained import weight_conversions
from ..internals.zero import is_zero3_parameter, whole_shape
from ..messages import warn_rank_zero
from ..structure import first_names, named_tensors, pretrained_model
from ..tensors import dtype_name
from .host_memory import is_private


def agree_on_model(model: nn.Module) -> dict[str, torch.dtype]:
    """Stop every rank if any has another structure than rank 0. Returns rank 0's dtype for each parameter."""
    tensors = named_tensors(model)
    first = first_names(tensors)
    own = {
        name: f"shape {list(whole_shape(tensor))}, {'trainable' if tensor.requires_grad else 'not trainable'}"
        + (f", tied to {first[name]}" if first[name] != name else "")
        for name, tensor in tensors.items()
    }
    dtypes = {name: dtype_name(weight.dtype) for name, weight in model.named_parameters()}
    generation = getattr(pretrained_model(model), "generation_config", None)
    settings = generation.to_json_string() if generation is not None else None
    truth, dtypes, true_settings = ranks.broadcast_json("the model's structure", (own, dtypes, settings))
    with ranks.together("comparing the models"):
        for name in truth | own:
            if truth.get(name) != own.get(name):
                raise ValueError(
                    f"The ranks disagree on '{name}'. Rank 0: {truth.get(name, 'absent')}. Rank {ranks.rank()}: "
                    f"{own.get(name, 'absent')}. Make the same changes to the model on every rank."
                )
        if ranks.rank() == 0 and (empty := [name for name, tensor in tensors.items() if tensor.is_meta]):
            raise ValueError(f"'{empty[0]}' is on the meta device on rank 0, so it has no values. Load them there.")
    if generation is not None and true_settings and true_settings != settings:
        # Ranks that generate by different rules would leave each other waiting.
        vars(generation).update(vars(type(generation).from_dict(json.loads(true_settings))))
    return {name: getattr(torch, dtype) for name, dtype in dtypes.items()}


def warn_of_private_copies(model: nn.Module) -> None:
    inner = pretrained_model(model)
    if weight_conversions(inner) is None or hasattr(inner, "_loaded_for_sharding"):
        return
    weights = list(model.parameters())
    private, total = sum(w.nbytes for w in weights if is_private(w)), sum(w.nbytes for w in weights)
    if 2 * private > total and not any(map(is_zero3_parameter, weights)):
        warn_rank_zero(
            f"Every rank holds its own {private / 2**20:,.0f} MiB copy of the weights, because from_pretrained "
            "converted their dtype or fused them. Load with optimum_gaudi.from_pretrained(model_class, name, "
            "dtype=...), and only rank 0 reads them, one at a time."
        )


def send_from_rank_zero(sources: dict[str, torch.Tensor], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield rank 0's tensors on every rank, one at a time. Each is valid until the next is asked for."""
    plan = ranks.broadcast_json(
        "sending weights", [(name, t.shape, dtype_name(t.dtype)) for name, t in sources.items()]
    )
    sender, alone = ranks.rank() == 0, ranks.world_size() == 1
    if not sender:
        sources.clear()
    for name, shape, dtype in tqdm(plan, desc="Sending weights", disable=alone or not sender):
        if sender:
            whole = sources.pop(name).detach().contiguous().to(device)
        else:
            whole = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        if not alone and whole.numel():
            dist.broadcast(whole, src=0)
        yield name, whole
        del whole
