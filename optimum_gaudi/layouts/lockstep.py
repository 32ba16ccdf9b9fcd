"""Stops all ranks where they take different paths through a model, and would hang or mix up each other's weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from .. import ranks
from ..structure import module_names

_END = "the end of the model"


class Lockstep:
    """Watches the forward passes of `model`. Each comparison costs the host one exchange of names."""

    def __init__(self, model: nn.Module, cure: str) -> None:
        self.model, self.cure, self.names = model, cure, module_names(model)
        self.in_pass = self.training = False  # the former is false while blocks are recomputed
        self.visited: dict[str, None] = {}
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end, always_call=True)

    def compare_at(self, entries: Iterable[nn.Module], exits: Iterable[nn.Module]) -> None:
        """For a layout that gathers weights as the pass goes on."""
        for module in entries:
            module.register_forward_pre_hook(partial(self._meet, f"'{self.names[module]}'"), prepend=True)
        for module in {self.model, *exits}:
            place = f"the end of '{self.names[module]}'" if self.names[module] else _END
            module.register_forward_hook(partial(self._meet, place), prepend=True)

    def record(self, modules: Iterable[nn.Module]) -> None:
        """For a layout that only reduces gradients. It must call `compare_records` before it does."""
        for module in modules:
            module.register_forward_pre_hook(partial(self._visit, f"'{self.names[module]}'"))

    def compare_records(self, in_order: bool) -> None:
        visited, self.visited = self.visited, {}
        self._compare([*(visited if in_order else sorted(visited)), _END])

    def _begin(self, model: nn.Module, inputs: object) -> None:
        self.in_pass, self.training = True, model.training and torch.is_grad_enabled()

    def _end(self, *_: object) -> None:
        self.in_pass = False

    def _visit(self, place: str, *_: object) -> None:
        if self.in_pass and self.training:
            self.visited[place] = None

    def _meet(self, place: str, *_: object) -> None:
        if self.in_pass:
            self._compare([place])

    @torch.compiler.disable
    def _compare(self, path: list[str]) -> None:
        for places in zip(*ranks.all_gather_json("a forward pass", path), strict=False):
            if (other := next((rank for rank, place in enumerate(places) if place != places[0]), None)) is not None:
                raise ValueError(
                    f"The ranks take different paths through the model: rank 0 goes on to {places[0]}, and rank "
                    f"{other} to {places[other]}. {self.cure}"
                )
