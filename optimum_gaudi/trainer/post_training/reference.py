"""`sync_ref_model`, which moves the reference towards the policy, under any layout."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...layouts.base import Layout
from ...structure import unique_tensors
from ..second_models import SecondModel
from .upstream import Mix, mixing_of

if TYPE_CHECKING:
    from ..mixin import GaudiTrainerMixin


def moving_reference(trainer: "GaudiTrainerMixin") -> SecondModel | None:
    """Every rank must ask."""
    moves = getattr(trainer.args, "sync_ref_model", False)
    seconds = trainer._gaudi.prepare_second_models(trainer) if moves else ()
    return next((second for second in seconds if second.name == "ref_model"), None)


def sync_by_whole_values(trainer: "GaudiTrainerMixin") -> None:
    """TRL pairs up what each rank holds, and two sharded models need not hold the same pieces."""
    if (reference := moving_reference(trainer)) is None or not trainer._gaudi.layout.shards_weights:
        return
    for callback in trainer.callback_handler.callbacks:
        if mix := mixing_of(callback):
            vars(callback)["sync_target_model"] = partial(_sync, mix, trainer._gaudi.layout, reference)


def _sync(mix: Mix, layout: Layout, reference: SecondModel, model: nn.Module, target: nn.Module, alpha: float) -> None:
    layout.reshard(model)
    reference.layout.reshard(reference.model)
    for (name, weight), (own_name, own) in zip(_weights(model), _weights(reference.model), strict=True):
        whole = reference.layout.gather_full(own_name, own)
        mix(_holding(layout.gather_full(name, weight)), _holding(whole), alpha)
        reference.layout.load_full(own_name, own, whole)


def _weights(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return sorted((name, t) for name, t in unique_tensors(model).items() if isinstance(t, nn.Parameter))


def _holding(values: torch.Tensor) -> nn.Module:
    return nn.ParameterList([nn.Parameter(values, requires_grad=False)])
