"""Stops all ranks where they take different paths through a model, and would hang or mix up each other's weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from .. import ranks
from ..structure import module_names

_END = "the end of the model"


class Lockstep:
    """Watches the forward passes of `model`. It costs the host one exchange of names for each comparison."""

    def __init__(self, model: nn.Module, cure: str) -> None:
        self.cure, self.names = cure, module_names(model)
        self.visited: dict[str, None] | None = None  # None outside a pass, as when blocks are recomputed
        self.before_backward = False
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end)

    def compare_at(self, entries: Iterable[nn.Module], exits: Iterable[nn.Module]) -> None:
        """For a layout that gathers weights as the pass goes on."""
        for module in entries:
            module.register_forward_pre_hook(partial(self._meet, f"'{self.names[module]}'"), prepend=True)
        for module in filter(self.names.get, exits):
            module.register_forward_hook(partial(self._meet, f"the end of '{self.names[module]}'"))

    def compare_before_backward(self, modules: Iterable[nn.Module]) -> None:
        """For a layout that only reduces gradients, in the order in which they come."""
        self.before_backward = True
        for module in modules:
            module.register_forward_pre_hook(partial(self._visit, f"'{self.names[module]}'"))

    def _begin(self, model: nn.Module, inputs: object) -> None:
        self.visited = {} if not self.before_backward or (model.training and torch.is_grad_enabled()) else None

    def _visit(self, place: str, *_: object) -> None:
        if self.visited is not None:
            self.visited[place] = None

    def _meet(self, place: str, *_: object) -> None:
        if self.visited is not None:
            self._compare([place])

    def _end(self, *_: object) -> None:
        visited, self.visited = self.visited, None
        if visited is not None:
            self._compare([*visited, _END])

    @torch.compiler.disable
    def _compare(self, path: list[str]) -> None:
        for places in zip(*ranks.all_gather_json("a forward pass", path), strict=False):
            if (other := next((rank for rank, place in enumerate(places) if place != places[0]), None)) is not None:
                raise ValueError(
                    f"The ranks take different paths through the model: rank 0 goes on to {places[0]}, and rank "
                    f"{other} to {places[other]}. {self.cure}"
                )
