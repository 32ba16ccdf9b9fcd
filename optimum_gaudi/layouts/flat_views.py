"""During a unit's forward pass, FSDP1 puts views of one flat tensor in the places of its weights."""

from functools import partial

import torch
from torch import nn

from ..internals import own_parameters


class FlatViews:
    """Notes in `used` which of the unit's `weights` get a gradient: the flat one has zeros for the others."""

    def __init__(self, unit: nn.Module, weights: dict[str, nn.Parameter], used: set[str]) -> None:
        names = {weight: name for name, weight in weights.items()}
        self.places = [
            (names[weight], owner, attribute)
            for owner in unit.modules()
            for attribute, weight in owner.named_parameters(recurse=False)
            if weight in names
        ]
        self.used = used
        self.replaced: list[tuple[nn.Module, str, torch.Tensor]] = []
        unit.register_forward_pre_hook(self._before, prepend=True)
        unit.register_forward_hook(self._after, always_call=True)

    def _before(self, *_: object) -> None:
        for name, owner, attribute in self.places:
            if isinstance(view := getattr(owner, attribute), nn.Parameter):
                continue
            if view.requires_grad:
                view.register_hook(partial(self._note, name))
            else:  # PEFT's adapters on fused experts, among others, need a real Parameter
                self.replaced.append((owner, attribute, view))
                setattr(owner, attribute, nn.Parameter(view.data, requires_grad=False))

    def _note(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.used.add(name)

    def _after(self, *_: object) -> None:
        while self.replaced:
            owner, attribute, view = self.replaced.pop()
            own_parameters(owner)[attribute] = view
